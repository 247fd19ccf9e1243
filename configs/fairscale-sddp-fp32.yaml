# Fairscale's sharded DDP: shards gradients and optimizer state.
backend: fairscale-sddp
precision: fp32
gpu: auto
