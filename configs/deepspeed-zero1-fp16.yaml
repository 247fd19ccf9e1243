# ZeRO stage 1: shards optimizer state.
# Computes in float16 with a dynamic loss scale, over fp32 master weights.
backend: deepspeed-zero1
precision: fp16
gpu: auto
