# ZeRO stage 2: shards gradients and optimizer state.
# Computes in bfloat16, over fp32 master weights.
backend: deepspeed-zero2
precision: bf16
gpu: auto
