# Horovod: every rank holds the whole model.
backend: horovod
precision: fp32
gpu: auto
