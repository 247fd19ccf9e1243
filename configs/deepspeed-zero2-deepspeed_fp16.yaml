# ZeRO stage 2 with the engine's own float16 and loss scale.
backend: deepspeed-zero2
precision: deepspeed_fp16
gpu: auto
