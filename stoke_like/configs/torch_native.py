"""Configs for what PyTorch does itself: the optimizer, clipping, loss scaling, DDP and FSDP2."""

import math
from typing import Any, TypedDict

import attrs
import torch

from stoke_like.configs import checks
from stoke_like.configs.checks import integer, one_of, optional, positive, positive_or_inf, real
from stoke_like.configs.enums import BackendOptions
from stoke_like.configs.fields import Config, choice, flag, setting


class StokeOptimizer(TypedDict):
    """An optimizer's class and keywords, from which `Stoke` builds it for the model.

    Attributes:
        optimizer: The class, such as `torch.optim.AdamW`.
        optimizer_kwargs: Its arguments other than the parameters, such as `{"lr": 1e-3}`.
    """

    optimizer: type[torch.optim.Optimizer]
    optimizer_kwargs: dict[str, Any]


@attrs.define
class ClipGradConfig(Config):
    """Clips the gradient by value.

    Attributes:
        clip_value: Each element of the averaged gradient is clamped to plus or minus this.
    """

    clip_value: float = setting(positive_or_inf)


@attrs.define
class ClipGradNormConfig(Config):
    """Clips the gradient by its norm: a gradient that is too large is scaled down as a whole.

    Attributes:
        max_norm: The largest norm of the averaged gradient, over all parameters.
        norm_type: The order of the norm: any number above 0, or `inf`.
    """

    max_norm: float = setting(positive_or_inf)
    norm_type: float = setting(positive_or_inf, 2.0)


@attrs.define
class AMPConfig(Config):
    """Configures the dynamic loss scale of `precision="fp16"`.

    An update is clean if it does not overflow.

    Attributes:
        backoff_factor: Multiplies the scale after an overflow.
        growth_factor: Multiplies the scale after `growth_interval` clean updates.
        growth_interval: Clean updates in a row before the scale grows.
        init_scale: The first scale.
    """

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
    """Configures torch's DDP wrapper and the process group.

    The first four fields and `init_method` also apply to `fsdp2` and the Fairscale backends.
    `fairscale-oss` uses the wrapper and so every field, and `fairscale-sddp` reads `no_sync` too.
    DeepSpeed and Horovod read only `local_rank`, and only where a process sees too few GPUs.

    Attributes:
        local_rank: This rank's GPU. `None` or -1 takes the launcher's local rank.
        auto_mpi_discovery: No effect: under `mpirun` the ranks always come from Open MPI's
            variables.
        convert_to_sync_batch_norm: Compute batch norm statistics over all ranks.
        backend: The kind of process group. The default means Gloo on the CPU, and NCCL with Gloo
            beside it on CUDA. `"gloo"` and `"mpi"` force that kind.
        broadcast_buffers: Copy rank 0's buffers to the others after each update.
        bucket_cap_mb: The size of a gradient bucket, in MB.
        find_unused_parameters: Have DDP itself look for unused parameters. They are handled either
            way.
        gradient_as_bucket_view: Keep gradients inside the buckets, saving a copy.
        init_method: How the ranks meet, as for `init_process_group`.
        no_sync: Reduce once per update and not once per micro-batch.
        static_graph: Promise that every step uses the same graph. Gradients are then reduced on
            every micro-batch.
    """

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
    """Configures the `fsdp2` backend, which is torch's `fully_shard`.

    Attributes:
        wrap: The blocks gathered one at a time: module classes, class names or dotted module names,
            one or several. `None` finds the repeated blocks.
        reshard_after_forward: Free a block's weights after its forward, and gather them again for
            the backward.
        shard_size: Ranks per shard group, for hybrid sharding. Must divide the world size.
        cpu_offload: Keep the shards in host memory.
        keep: What stays whole during a window of accumulation, to send less: `"nothing"`,
            `"weights"`, or `"gradients"` and weights.
    """

    wrap: tuple[type[torch.nn.Module] | str, ...] | None = setting(
        optional(checks.several(checks.module_class_or_name)), None
    )
    reshard_after_forward: bool = flag(True)
    shard_size: int | None = setting(optional(integer(1)), None)
    cpu_offload: bool = flag(False)
    keep: str = choice("nothing", "weights", "gradients")
