# DeepSpeed without ZeRO: every rank holds the whole model.
# Computes in bfloat16, over fp32 master weights.
backend: deepspeed-zero0
precision: bf16
gpu: auto
