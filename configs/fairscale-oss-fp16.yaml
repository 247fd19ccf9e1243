# Fairscale's OSS: shards optimizer state.
# Computes in float16 with a dynamic loss scale, over fp32 master weights.
backend: fairscale-oss
precision: fp16
gpu: auto
