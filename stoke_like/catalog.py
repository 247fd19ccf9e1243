"""The backends and precisions by name, with what the rules need to know about each.

It does not import torch, so that commands such as `stoke-like plan` start at once.
"""

from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    import torch

#: As `backend` or `batch_size_per_device`, it leaves the choice to `Stoke`.
AUTO = "auto"
#: Elements. DeepSpeed's default of 5e8 reserves gigabytes a rank, whatever the model's size.
LARGEST_ZERO_BUCKET = 25_000_000
#: The most that a rank sends, or receives, in one collective between shards and their owners.
OWNER_BUCKET_BYTES = 2**26
#: The arguments that say how many ranks share one batch, each with the launcher's variable for it.
CUT_VARIABLES = {
    "tensor_parallel": "STOKE_TENSOR_PARALLEL",
    "context_parallel": "STOKE_CONTEXT_PARALLEL",
}


@attrs.frozen
class BackendInfo:
    """One value of `backend`: what is known of it without importing its library."""

    name: str
    #: Its family, which is what `Stoke.distributed` reads: "ddp" for any backend on torch's own
    #: process group, which `DDPConfig` then sets up, or "deepspeed", "horovod", or None for none.
    distributed: str | None
    #: What it shards, as ZeRO counts: 1 optimizer state, 2 also gradients, 3 also parameters.
    stage: int = 0
    #: The package to import, and the command that installs it. None where torch is enough.
    library: str | None = None
    install_hint: str | None = None
    #: Stoke 0.2's Fairscale flags that are true for it.
    flags: tuple[str, ...] = ()
    #: Whether Stoke 0.2's `distributed` can stand for it. False for any new backend.
    in_stoke: bool = True
    #: Whether the Apex precisions work with it, as with any `Replicated` that shards nothing.
    takes_apex: bool = False
    #: Whether `compile=True` works with it.
    compiles: bool = True
    #: Its class, as "module:Class" within `stoke_like.backends`.
    implementation: str = attrs.field(default="", kw_only=True)

    @property
    def cuts_tensors(self) -> bool:
        """Whether `tensor_parallel` works with it, for which it must run on a group of ranks."""
        return self.library in (None, "deepspeed")


@attrs.frozen
class PrecisionInfo:
    """One value of `precision`."""

    name: str
    _dtype: "torch.dtype | str"
    #: Stoke 0.2's spelling, as `fp16`.
    fp16: str | None = None
    scales_loss: bool = False
    apex: bool = False
    #: The library whose backends alone can run it.
    library: str | None = None
    #: Whether the module is held in 16 bits beside fp32 masters, and not run under autocast.
    half_model: bool = False

    @property
    def mixed(self) -> bool:
        """Whether the forward pass computes in fewer bits than the master weights have."""
        return self.name != "fp32"

    @property
    def dtype(self) -> "torch.dtype":
        """The type that the forward pass computes in."""
        import torch

        return getattr(torch, self._dtype) if isinstance(self._dtype, str) else self._dtype

    def runs_on(self, backend: BackendInfo) -> bool:
        """Whether the two can be combined."""
        return (backend.takes_apex or not self.apex) and self.library in (None, backend.library)


_FAIRSCALE = ("fairscale", 'pip install "stoke_like[fairscale]"')
_DEEPSPEED = ("deepspeed", 'pip install "stoke_like[deepspeed]"')
_HOROVOD = ("horovod", "stoke-like install-horovod")
_OSS, _SDDP, _FSDP = FAIRSCALE_FLAGS = ("fairscale_oss", "fairscale_sddp", "fairscale_fsdp")

BACKENDS: dict[str, BackendInfo] = {
    info.name: info
    for info in (
        BackendInfo("single", None, takes_apex=True, implementation="replicated:Single"),
        BackendInfo("ddp", "ddp", takes_apex=True, implementation="ddp:DDP"),
        BackendInfo("fsdp2", "ddp", 3, in_stoke=False, implementation="fsdp2.backend:FSDP2"),
        BackendInfo(
            "fairscale-oss",
            "ddp",
            1,
            *_FAIRSCALE,
            flags=(_OSS,),
            implementation="fairscale.oss:OSS",
        ),
        BackendInfo(
            "fairscale-sddp",
            "ddp",
            2,
            *_FAIRSCALE,
            flags=(_OSS, _SDDP),
            implementation="fairscale.oss:ShardedDDP",
        ),
        BackendInfo(
            "fairscale-fsdp",
            "ddp",
            3,
            *_FAIRSCALE,
            flags=(_FSDP,),
            compiles=False,
            implementation="fairscale.fsdp:FSDP",
        ),
        BackendInfo(
            "deepspeed-zero0",
            "deepspeed",
            0,
            *_DEEPSPEED,
            compiles=False,
            implementation="deepspeed.stages:Zero0",
        ),
        BackendInfo(
            "deepspeed-zero1",
            "deepspeed",
            1,
            *_DEEPSPEED,
            compiles=False,
            implementation="deepspeed.stages:Zero1",
        ),
        BackendInfo(
            "deepspeed-zero2",
            "deepspeed",
            2,
            *_DEEPSPEED,
            compiles=False,
            implementation="deepspeed.stages:Zero2",
        ),
        BackendInfo(
            "deepspeed-zero3",
            "deepspeed",
            3,
            *_DEEPSPEED,
            compiles=False,
            implementation="deepspeed.stage3:Zero3",
        ),
        BackendInfo(
            "horovod",
            "horovod",
            0,
            *_HOROVOD,
            takes_apex=True,
            implementation="horovod.backend:Horovod",
        ),
    )
}

#: What an argument, a flag or a file may give as the backend.
BACKEND_OPTIONS = (*BACKENDS, AUTO)

PRECISIONS: dict[str, PrecisionInfo] = {
    info.name: info
    for info in (
        PrecisionInfo("fp32", "float32"),
        PrecisionInfo("bf16", "bfloat16"),
        PrecisionInfo("fp16", "float16", "amp", scales_loss=True),
        PrecisionInfo("apex_O1", "float16", "apex_O1", scales_loss=True, apex=True),
        PrecisionInfo(
            "apex_O2", "float16", "apex_O2", scales_loss=True, apex=True, half_model=True
        ),
        PrecisionInfo(
            "deepspeed_fp16",
            "float16",
            "deepspeed",
            scales_loss=True,
            library="deepspeed",
            half_model=True,
        ),
    )
}
