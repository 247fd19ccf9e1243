# PyTorch's DDP: every rank holds the whole model.
# Computes in bfloat16, over fp32 master weights.
backend: ddp
precision: bf16
gpu: auto
