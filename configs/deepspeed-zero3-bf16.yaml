# ZeRO stage 3: shards parameters, gradients and optimizer state.
# Computes in bfloat16, over fp32 master weights.
backend: deepspeed-zero3
precision: bf16
gpu: auto
