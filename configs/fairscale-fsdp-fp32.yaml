# Fairscale's FSDP: shards parameters, gradients and optimizer state.
backend: fairscale-fsdp
precision: fp32
gpu: auto
