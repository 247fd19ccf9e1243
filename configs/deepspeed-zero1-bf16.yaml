# ZeRO stage 1: shards optimizer state.
# Computes in bfloat16, over fp32 master weights.
backend: deepspeed-zero1
precision: bf16
gpu: auto
