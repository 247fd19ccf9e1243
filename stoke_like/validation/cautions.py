"""The table of warnings, for settings that are accepted but cannot do quite what they say."""

import math
from collections.abc import Callable

import attrs

from stoke_like.configs import (
    DDPConfig,
    DeepspeedConfig,
    FairscaleFSDPConfig,
    FairscaleSDDPConfig,
    TensorParallelConfig,
)
from stoke_like.configs.deepspeed_keys import REMOVED
from stoke_like.configs.fields import Config, is_default
from stoke_like.validation.resolution import Resolution


@attrs.frozen
class Caution:
    """A warning, given when `condition` holds."""

    condition: Callable[[Resolution], object]
    message: str


def _set_under_deepspeed(path: str) -> Callable[[Resolution], bool]:
    """A condition: DeepSpeed runs, and the field at `path` in its config is not at its default."""
    *sections, name = path.split(".")

    def condition(resolution: Resolution) -> bool:
        owner: Config | None = resolution.config(DeepspeedConfig)
        for section in sections:
            owner = getattr(owner, section, None)
        if resolution.backend.library != "deepspeed" or owner is None:
            return False
        return getattr(owner, name) is not None and not is_default(owner, name)

    return condition


def _fp16_reduction_with_buckets(config: FairscaleSDDPConfig) -> bool:
    return config.reduce_fp16 and config.reduce_buffer_size > 0


def _divisors_miss(config: FairscaleFSDPConfig, world_size: int) -> bool:
    before, after = config.gradient_predivide_factor, config.gradient_postdivide_factor
    return bool(before and after and not math.isclose(before * after, world_size))


CAUTIONS: tuple[Caution, ...] = (
    *(
        Caution(_set_under_deepspeed(path), f"DeepspeedConfig.{path} has no effect: {why}.")
        for path, why in REMOVED.items()
    ),
    Caution(
        lambda r: _set_under_deepspeed("fp16")(r) and r.precision.name != "deepspeed_fp16",
        'DeepspeedConfig.fp16 is ignored: a DeepspeedFP16Config needs precision="deepspeed_fp16".',
    ),
    Caution(
        _set_under_deepspeed("activation_checkpointing"),
        "DeepspeedConfig.activation_checkpointing affects only a model that calls "
        "deepspeed.checkpointing itself. For any other, pass activation_checkpointing to Stoke.",
    ),
    Caution(
        lambda r: r.backend.library == "deepspeed" and r.backend.stage <= 1 and r.zero.overlap_comm,
        "DeepspeedZeROConfig.overlap_comm is turned off: below stage 2, gradients are reduced "
        "at the update, with no backward pass left to overlap with.",
    ),
    Caution(
        lambda r: (
            r.backend.name in ("ddp", "fairscale-oss")
            and r.grad_accum > 1
            and r.config(DDPConfig).static_graph
            and r.config(DDPConfig).no_sync
        ),
        "DDPConfig.static_graph rules out no_sync, so gradients are reduced on every "
        "micro-batch and not once per update.",
    ),
    Caution(
        lambda r: (
            r.backend.name == "fairscale-sddp"
            and _fp16_reduction_with_buckets(r.config(FairscaleSDDPConfig))
        ),
        "FairscaleSDDPConfig.reduce_fp16 works only without buckets, so reduce_buffer_size is "
        "taken as 0.",
    ),
    Caution(
        lambda r: (
            r.backend.name == "fairscale-fsdp"
            and _divisors_miss(r.config(FairscaleFSDPConfig), r.world_size)
        ),
        "FairscaleFSDPConfig.gradient_predivide_factor times gradient_postdivide_factor is not "
        "the world size, so Fairscale's reduction is not an average.",
    ),
    Caution(
        lambda r: r.backend.name == "horovod" and r.gpu and not r.machine.horovod_has_nccl(),
        "This Horovod was built without NCCL, so every gradient passes through host memory. Run "
        "`stoke-like install-horovod --force` on this machine.",
    ),
    Caution(
        lambda r: TensorParallelConfig in r.request.given_configs and r.tensor_parallel == 1,
        "TensorParallelConfig has no effect, so nothing is cut: pass tensor_parallel=N, or launch "
        "with --tensor-parallel N.",
    ),
)


def find_warnings(resolution: Resolution) -> tuple[str, ...]:
    """The message of every caution that applies."""
    return tuple(caution.message for caution in CAUTIONS if caution.condition(resolution))
