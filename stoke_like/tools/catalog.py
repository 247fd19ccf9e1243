"""The names of the backends and precisions, for commands that must not wait for torch."""

#: What each backend shards, as ZeRO counts.
STAGES = {
    "single": 0,
    "ddp": 0,
    "fsdp2": 3,
    "fairscale-oss": 1,
    "fairscale-sddp": 2,
    "fairscale-fsdp": 3,
    "deepspeed-zero0": 0,
    "deepspeed-zero1": 1,
    "deepspeed-zero2": 2,
    "deepspeed-zero3": 3,
    "horovod": 0,
}
PRECISIONS = ("fp32", "bf16", "fp16", "apex_O1", "apex_O2", "deepspeed_fp16")


def combines(backend: str, precision: str) -> bool:
    if precision.startswith("apex"):
        return backend in ("single", "ddp", "horovod")
    return precision != "deepspeed_fp16" or backend.startswith("deepspeed")
