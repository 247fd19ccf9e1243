"""Configs of the Fairscale backends. Fields are named after Fairscale's own arguments."""

# ruff: noqa: RUF009 (`setting` returns an attrs field, not a shared default)

import attrs
import torch

from stoke_like.configs.checks import (
    boolean,
    float_dtype,
    integer,
    non_negative,
    optional,
    positive,
)
from stoke_like.configs.fields import Config, flag, setting


@attrs.define
class FairscaleOSSConfig(Config):
    """The sharded optimizer of `fairscale-oss` and `fairscale-sddp`."""

    broadcast_fp16: bool = flag(False)
    force_broadcast_object: bool = flag(False)


@attrs.define
class FairscaleSDDPConfig(Config):
    """The model wrapper of `fairscale-sddp`."""

    auto_refresh_trainable: bool = flag(True)
    broadcast_buffers: bool = flag(True)
    reduce_buffer_size: int = setting(integer(), 2**23)
    reduce_fp16: bool = flag(False)
    sync_models_at_startup: bool = flag(True)
    warn_on_trainable_params_changed: bool = flag(True)


@attrs.define
class FairscaleFSDPConfig(Config):
    """The model wrapper of `fairscale-fsdp`."""

    bucket_cap_mb: float = setting(non_negative, 25)
    buffer_dtype: torch.dtype | None = setting(optional(float_dtype), None)
    clear_autocast_cache: bool = flag(False)
    compute_dtype: torch.dtype | None = setting(optional(float_dtype), None)
    disable_reshard_on_root: bool = flag(True)
    flatten_parameters: bool = flag(True)
    force_input_to_fp32: bool = flag(False)
    fp32_reduce_scatter: bool = flag(False)
    gradient_predivide_factor: float | None = setting(optional(positive), None)
    gradient_postdivide_factor: float | None = setting(optional(positive), None)
    move_grads_to_cpu: bool | None = setting(optional(boolean), None)
    move_params_to_cpu: bool = flag(False)
    no_broadcast_optim_state: bool = flag(False)
    reshard_after_forward: bool = flag(True)
    verbose: bool = flag(False)


@attrs.define
class ResolvedFairscaleFSDPConfig(FairscaleFSDPConfig):
    """What the status hands out: `mixed_precision` follows from `precision`, so is not a choice."""

    mixed_precision: bool = flag(False, kw_only=True)
