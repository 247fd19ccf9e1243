# One process.
# Computes in float16 with a dynamic loss scale, over fp32 master weights.
backend: single
precision: fp16
gpu: auto
