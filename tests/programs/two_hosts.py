"""Four ranks on two hosts train with one backend after another, each beside plain torch."""

import ctypes
import gc
import os
import socket
import sys
from pathlib import Path

from contract.job import Job
from namespaces import ADDRESSES

from stoke_like import ClipGradNormConfig, FSDP2Config

CLIP = ClipGradNormConfig(max_norm=0.1, norm_type=2.0)
RUNS = {
    "ddp": ("ddp", {}),
    "fsdp2": ("fsdp2", {}),
    "hybrid": ("fsdp2", {"configs": [FSDP2Config(shard_size=2)]}),
    "hybrid-clipped": ("fsdp2", {"configs": [FSDP2Config(shard_size=2)], "grad_clip": CLIP}),
    "zero3": ("deepspeed-zero3", {}),
    "horovod": ("horovod", {}),
}


def rename_host(name):
    """For this process alone, in a new UTS namespace."""
    if ctypes.CDLL(None).unshare(0x04000000):
        raise OSError("unshare(CLONE_NEWUTS) failed")
    socket.sethostname(name)


gc.freeze()
folder = Path(sys.argv[1])
for name, (backend, options) in RUNS.items():
    with Job(backend, folder) as job:
        if backend == "horovod":
            with job.refused("'localhost' does not", "/etc/hosts"):
                job.stoke()
            rename_host(ADDRESSES[job.rank // 2])
        s = job.compare(grad_accum_steps=2, **options)
        assert (s.world_size, s.local_rank) == (4, s.rank % 2)
    (folder / f"{name}.{os.environ['RANK']}").touch()
gc.freeze()
