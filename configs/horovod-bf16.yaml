# Horovod: every rank holds the whole model.
# Computes in bfloat16, over fp32 master weights.
backend: horovod
precision: bf16
gpu: auto
