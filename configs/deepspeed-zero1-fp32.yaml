# ZeRO stage 1: shards optimizer state.
backend: deepspeed-zero1
precision: fp32
gpu: auto
