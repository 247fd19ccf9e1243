# DeepSpeed without ZeRO: every rank holds the whole model.
backend: deepspeed-zero0
precision: fp32
gpu: auto
