# PyTorch's FSDP2: shards parameters, gradients and optimizer state.
# Computes in float16 with a dynamic loss scale, over fp32 master weights.
backend: fsdp2
precision: fp16
gpu: auto
