# PyTorch's DDP: every rank holds the whole model.
backend: ddp
precision: fp32
gpu: auto
