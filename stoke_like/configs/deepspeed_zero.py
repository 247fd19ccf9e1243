"""DeepSpeed's ZeRO section. Fields are named after its JSON keys."""

# ruff: noqa: RUF009 (`setting` returns an attrs field, not a shared default)

from typing import Any

import attrs

from stoke_like.configs import checks
from stoke_like.configs.checks import boolean, integer, one_of, optional, several, text
from stoke_like.configs.deepspeed_keys import ZERO_RESERVED, pass_through
from stoke_like.configs.enums import OffloadDevice
from stoke_like.configs.fields import Config, flag, section, setting


@attrs.define
class DeepspeedOffloadOptimizerConfig(Config):
    """Keep optimizer state off the device. Needs stage 1 or above."""

    buffer_count: int = setting(integer(), 4)
    device: str = setting(one_of(OffloadDevice), "cpu")
    fast_init: bool = flag(False)
    nvme_path: str = setting(text, "/local_nvme")
    pin_memory: bool = flag(False)
    pipeline: bool = flag(False)
    pipeline_read: bool = flag(False)
    pipeline_write: bool = flag(False)
    extra: dict[str, Any] = setting(
        pass_through(lambda: DeepspeedOffloadOptimizerConfig, {}), attrs.Factory(dict), kw_only=True
    )


@attrs.define
class DeepspeedOffloadParamConfig(Config):
    """Keep parameters off the device. Needs stage 3."""

    buffer_count: int = setting(integer(), 5)
    buffer_size: int = setting(integer(), 10**8)
    device: str = setting(one_of(OffloadDevice), "cpu")
    max_in_cpu: int = setting(integer(), 10**9)
    nvme_path: str = setting(text, "/local_nvme")
    pin_memory: bool = flag(False)


def _class_name(value: Any) -> str:
    kind = checks.module_class_or_name(value)
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"


@attrs.define(kw_only=True)
class DeepspeedLeafModuleConfig(Config):
    """Modules that stage 3 gathers whole, because ranks may run different parts of them.

    `classes=None` keeps DeepSpeed's own list of mixture-of-experts blocks.
    """

    classes: tuple[str, ...] | None = setting(optional(several(_class_name)), None, kw_only=True)
    names: tuple[str, ...] = setting(several(text), (), kw_only=True)
    name_suffixes: tuple[str, ...] = setting(several(text), (), kw_only=True)


@attrs.define
class DeepspeedZeROConfig(Config):
    """How the engine shards. None leaves a value to DeepSpeed; `extra` holds any other key.

    Bucket sizes and the persistence threshold left at their defaults are fitted to the model.
    """

    allgather_bucket_size: int = setting(integer(1), 500_000_000)
    allgather_partitions: bool = flag(True)
    contiguous_gradients: bool | None = setting(optional(boolean), None)
    grad_hook: bool = flag(True)
    ignore_unused_parameters: bool = flag(True)
    legacy_stage1: bool = flag(False)
    offload_optimizer: DeepspeedOffloadOptimizerConfig | None = setting(
        optional(section(DeepspeedOffloadOptimizerConfig)), None
    )
    offload_param: DeepspeedOffloadParamConfig | None = setting(
        optional(section(DeepspeedOffloadParamConfig)), None
    )
    overlap_comm: bool | None = setting(optional(boolean), None)
    reduce_bucket_size: int = setting(integer(1), 500_000_000)
    reduce_scatter: bool = flag(True)
    round_robin_gradients: bool = flag(False)
    stage: int = setting(integer(0, 3), 0)
    stage3_max_live_parameters: int = setting(integer(), 10**9)
    stage3_max_reuse_distance: int = setting(integer(), 10**9)
    stage3_prefetch_bucket_size: int = setting(integer(), 500_000_000)
    stage3_param_persistence_threshold: int = setting(integer(), 10**6)
    stage3_gather_fp16_weights_on_model_save: bool = flag(False)
    sub_group_size: int = setting(integer(), 10**12)

    elastic_checkpoint: bool = flag(False, kw_only=True)
    leaf_module: DeepspeedLeafModuleConfig | None = setting(
        optional(section(DeepspeedLeafModuleConfig)), None, kw_only=True
    )
    load_from_fp32_weights: bool = flag(True, kw_only=True)
    memory_efficient_linear: bool = flag(True, kw_only=True)
    stage3_allgather_sequential: bool = flag(False, kw_only=True)
    stage3_model_persistence_threshold: int | None = setting(
        optional(integer()), None, kw_only=True
    )
    stage3_module_granularity_threshold: int = setting(integer(), 0, kw_only=True)
    stage3_use_all_reduce_for_fetch_params: bool = flag(False, kw_only=True)
    use_multi_rank_bucket_allreduce: bool = flag(True, kw_only=True)
    extra: dict[str, Any] = setting(
        pass_through(lambda: DeepspeedZeROConfig, ZERO_RESERVED), attrs.Factory(dict), kw_only=True
    )
