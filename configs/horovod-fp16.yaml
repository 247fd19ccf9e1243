# Horovod: every rank holds the whole model.
# Computes in float16 with a dynamic loss scale, over fp32 master weights.
backend: horovod
precision: fp16
gpu: auto
