# Fairscale's OSS: shards optimizer state.
backend: fairscale-oss
precision: fp32
gpu: auto
