"""Configs for what PyTorch does itself: the optimizer, clipping, loss scaling, DDP and FSDP2."""

import math
from typing import Any, TypedDict

import attrs
import torch

from stoke_like.configs import checks
from stoke_like.configs.checks import integer, one_of, optional, positive, positive_or_inf, real
from stoke_like.configs.enums import BackendOptions
from stoke_like.configs.fields import Config, flag, setting


class StokeOptimizer(TypedDict):
    """An optimizer yet to be built: some backends must wrap the model first."""

    optimizer: type[torch.optim.Optimizer]
    optimizer_kwargs: dict[str, Any]


@attrs.define
class ClipGradConfig(Config):
    """Clamp each element of the averaged gradient to [-clip_value, clip_value]."""

    clip_value: float = setting(positive_or_inf)


@attrs.define
class ClipGradNormConfig(Config):
    """Scale the averaged gradient down until its norm over all parameters is `max_norm`."""

    max_norm: float = setting(positive_or_inf)
    norm_type: float = setting(positive_or_inf, 2.0)


@attrs.define
class AMPConfig(Config):
    """The dynamic loss scale of `precision="fp16"`."""

    backoff_factor: float = setting(real("a number between 0 and 1", lambda x: 0 < x < 1), 0.5)
    growth_factor: float = setting(real("a finite number above 1", lambda x: 1 < x < math.inf), 2.0)
    growth_interval: int = setting(integer(1), 2000)
    init_scale: float = setting(positive, 2.0**16)


def _device_index(value: Any) -> int | None:
    # Scripts with a --local_rank option use -1 for "not given".
    index = None if value is None else integer(-1)(value)
    return None if index == -1 else index


@attrs.define
class DDPConfig(Config):
    """Torch's DDP wrapper, and the process group of `ddp`, `fsdp2` and the Fairscale backends."""

    local_rank: int | None = setting(_device_index, None)
    auto_mpi_discovery: bool = flag(False)
    convert_to_sync_batch_norm: bool = flag(False)
    backend: str = setting(one_of(BackendOptions), "nccl")
    broadcast_buffers: bool = flag(True)
    bucket_cap_mb: float = setting(checks.non_negative, 25)
    find_unused_parameters: bool = flag(False)
    gradient_as_bucket_view: bool = flag(False)
    init_method: str = setting(checks.text, "env://")
    no_sync: bool = flag(True)
    static_graph: bool = flag(False)


@attrs.define
class FSDP2Config(Config):
    """Torch's `fully_shard`.

    `wrap` names the blocks that are gathered one at a time, by class, class name or dotted
    module name; None finds the model's repeated blocks. `shard_size` is the number of ranks in
    a shard group, for hybrid sharding.
    """

    wrap: tuple[type[torch.nn.Module] | str, ...] | None = setting(
        optional(checks.several(checks.module_class_or_name)), None
    )
    reshard_after_forward: bool = flag(True)
    shard_size: int | None = setting(optional(integer(1)), None)
    cpu_offload: bool = flag(False)
