# One process.
# Computes in bfloat16, over fp32 master weights.
backend: single
precision: bf16
gpu: auto
