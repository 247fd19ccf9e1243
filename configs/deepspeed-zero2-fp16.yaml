# ZeRO stage 2: shards gradients and optimizer state.
# Computes in float16 with a dynamic loss scale, over fp32 master weights.
backend: deepspeed-zero2
precision: fp16
gpu: auto
