# ZeRO stage 3: shards parameters, gradients and optimizer state.
# Computes in float16 with a dynamic loss scale, over fp32 master weights.
backend: deepspeed-zero3
precision: fp16
gpu: auto
