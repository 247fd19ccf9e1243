# ZeRO stage 2: shards gradients and optimizer state.
backend: deepspeed-zero2
precision: fp32
gpu: auto
