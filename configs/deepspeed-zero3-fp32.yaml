# ZeRO stage 3: shards parameters, gradients and optimizer state.
backend: deepspeed-zero3
precision: fp32
gpu: auto
