# PyTorch's FSDP2: shards parameters, gradients and optimizer state.
# Computes in bfloat16, over fp32 master weights.
backend: fsdp2
precision: bf16
gpu: auto
