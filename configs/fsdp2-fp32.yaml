# PyTorch's FSDP2: shards parameters, gradients and optimizer state.
backend: fsdp2
precision: fp32
gpu: auto
