# Fairscale's sharded DDP: shards gradients and optimizer state.
# Computes in bfloat16, over fp32 master weights.
backend: fairscale-sddp
precision: bf16
gpu: auto
