# Fairscale's FSDP: shards parameters, gradients and optimizer state.
# Computes in bfloat16, over fp32 master weights.
backend: fairscale-fsdp
precision: bf16
gpu: auto
