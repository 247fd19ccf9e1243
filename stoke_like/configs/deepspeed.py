"""The DeepSpeed engine's config and its sections, apart from ZeRO's."""

# ruff: noqa: RUF009 (`setting` returns an attrs field, not a shared default)

from typing import Any

import attrs

from stoke_like.configs.checks import (
    fraction,
    integer,
    non_negative,
    one_of,
    optional,
    positive,
    text,
)
from stoke_like.configs.deepspeed_keys import RESERVED, pass_through
from stoke_like.configs.deepspeed_zero import DeepspeedZeROConfig
from stoke_like.configs.enums import BackendOptions
from stoke_like.configs.fields import Config, flag, section, setting


@attrs.define
class DeepspeedActivationCheckpointingConfig(Config):
    """For models that call `deepspeed.checkpointing` themselves."""

    contiguous_memory_optimization: bool = flag(False)
    cpu_checkpointing: bool = flag(False)
    number_checkpoints: int | None = setting(optional(integer()), None)
    partition_activations: bool = flag(False)
    profile: bool = flag(False)
    synchronize_checkpoint_boundary: bool = flag(False)


@attrs.define
class DeepspeedAIOConfig(Config):
    """Disk access for NVMe offload."""

    block_size: int = setting(integer(1), 1048576)
    ignore_unused_parameters: bool = flag(True)
    overlap_events: bool = flag(True)
    queue_depth: int = setting(integer(1), 8)
    single_submit: bool = flag(False)
    thread_count: int = setting(integer(1), 1)


@attrs.define
class DeepspeedFlopsConfig(Config):
    """Turns on the engine's FLOPs profiler."""

    detailed: bool = flag(True)
    module_depth: int = setting(integer(-1), -1)
    output_file: str | None = setting(optional(text), None)
    profile_step: int = setting(integer(), 1)
    top_modules: int = setting(integer(), 1)


@attrs.define
class DeepspeedFP16Config(Config):
    """The loss scale of `precision="deepspeed_fp16"`. A `loss_scale` of 0 is dynamic."""

    hysteresis: int = setting(integer(), 2)
    initial_scale_power: int = setting(integer(), 32)
    loss_scale: float = setting(non_negative, 0.0)
    loss_scale_window: int = setting(integer(1), 1000)
    min_loss_scale: int = setting(integer(1), 1)


@attrs.define
class DeepspeedPLDConfig(Config):
    """Progressive layer dropping. DeepSpeed has removed it, so using this only warns."""

    theta: float = setting(fraction, 1.0)
    gamma: float = setting(non_negative, 0.001)


@attrs.define
class DeepspeedTensorboardConfig(Config):
    """Turns on the engine's TensorBoard log."""

    output_path: str = setting(text, "")
    job_name: str = setting(text, "DeepSpeedJobName")


def _zero_section(value: Any) -> Any:
    return DeepspeedZeROConfig() if value is None else section(DeepspeedZeROConfig)(value)


@attrs.define
class DeepspeedConfig(Config):
    """The engine and its process group. `extra` holds top-level JSON keys that have no field."""

    activation_checkpointing: DeepspeedActivationCheckpointingConfig | None = setting(
        optional(section(DeepspeedActivationCheckpointingConfig)),
        attrs.Factory(DeepspeedActivationCheckpointingConfig),
    )
    aio: DeepspeedAIOConfig | None = setting(
        optional(section(DeepspeedAIOConfig)), attrs.Factory(DeepspeedAIOConfig)
    )
    auto_mpi_discovery: bool = flag(True)
    disable_allgather: bool = flag(False)
    dist_backend: str = setting(one_of(BackendOptions), "nccl")
    distributed_port: int = setting(integer(1, 65535), 29500)
    dump_state: bool = flag(False)
    flops_profiler: DeepspeedFlopsConfig | None = setting(
        optional(section(DeepspeedFlopsConfig)), None
    )
    fp16: DeepspeedFP16Config | None = setting(optional(section(DeepspeedFP16Config)), None)
    fp32_allreduce: bool = flag(False)
    gradient_predivide_factor: float = setting(positive, 1.0)
    init_method: str = setting(text, "env://")
    prescale_gradients: bool = flag(False)
    progressive_layer_drop: DeepspeedPLDConfig | None = setting(
        optional(section(DeepspeedPLDConfig)), None
    )
    sparse_gradients: bool = flag(False)
    steps_per_print: int = setting(integer(1), 10)
    tensorboard: DeepspeedTensorboardConfig | None = setting(
        optional(section(DeepspeedTensorboardConfig)), None
    )
    verbose: bool = flag(True)
    wall_clock_breakdown: bool = flag(False)
    zero_optimization: DeepspeedZeROConfig = setting(
        _zero_section, attrs.Factory(DeepspeedZeROConfig)
    )
    extra: dict[str, Any] = setting(
        pass_through(lambda: DeepspeedConfig, RESERVED), attrs.Factory(dict), kw_only=True
    )
