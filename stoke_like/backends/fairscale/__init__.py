"""Fairscale: OSS, sharded DDP and FSDP."""
