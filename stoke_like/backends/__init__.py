"""The backends, each imported only when it is chosen."""

import importlib

from stoke_like.backends.base import Backend

_CLASSES = {
    "single": "replicated.Single",
    "ddp": "ddp.DDP",
    "fsdp2": "fsdp2.backend.FSDP2",
    "fairscale-oss": "fairscale.oss.OSS",
    "fairscale-sddp": "fairscale.oss.ShardedDDP",
    "fairscale-fsdp": "fairscale.fsdp.FSDP",
    "deepspeed-zero0": "deepspeed.stages.Zero0",
    "deepspeed-zero1": "deepspeed.stages.Zero1",
    "deepspeed-zero2": "deepspeed.stages.Zero2",
    "deepspeed-zero3": "deepspeed.stages.Zero3",
    "horovod": "horovod.backend.Horovod",
}


def backend_class(name: str) -> type[Backend]:
    module, _, attribute = _CLASSES[name].rpartition(".")
    found: type[Backend] = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    return found
