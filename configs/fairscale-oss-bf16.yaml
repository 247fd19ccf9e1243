# Fairscale's OSS: shards optimizer state.
# Computes in bfloat16, over fp32 master weights.
backend: fairscale-oss
precision: bf16
gpu: auto
