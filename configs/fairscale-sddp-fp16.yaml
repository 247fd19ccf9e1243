# Fairscale's sharded DDP: shards gradients and optimizer state.
# Computes in float16 with a dynamic loss scale, over fp32 master weights.
backend: fairscale-sddp
precision: fp16
gpu: auto
