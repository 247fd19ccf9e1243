# Fairscale's FSDP: shards parameters, gradients and optimizer state.
# Computes in float16 with a dynamic loss scale, over fp32 master weights.
backend: fairscale-fsdp
precision: fp16
gpu: auto
