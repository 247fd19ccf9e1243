"""The config of the Apex precisions."""

# ruff: noqa: RUF009 (`setting` returns an attrs field, not a shared default)

import attrs
import torch

from stoke_like.configs.checks import float_dtype, integer, optional, positive
from stoke_like.configs.fields import Config, flag, setting


@attrs.define
class ApexConfig(Config):
    """`apex_O1` and `apex_O2`, whether NVIDIA's `apex.amp` or torch implements them."""

    cast_model_outputs: torch.dtype | None = setting(optional(float_dtype), None)
    convert_to_sync_batch_norm: bool = flag(False)
    max_loss_scale: float = setting(positive, 2.0**24)
    min_loss_scale: float | None = setting(optional(positive), None)
    scaler_per_loss: bool = flag(False)
    verbosity: int = setting(integer(), 0)
