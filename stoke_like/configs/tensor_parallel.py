"""The config of tensor parallelism."""

# ruff: noqa: RUF009 (`setting` returns an attrs field, not a shared default)

from collections.abc import Mapping
from typing import Any

import attrs

from stoke_like.configs.checks import ConfigTypeError, optional
from stoke_like.configs.fields import Config, setting


def _plan(value: Any) -> dict[str, str]:
    items = value.items() if isinstance(value, Mapping) else [(None, None)]
    if not all(isinstance(name, str) and isinstance(style, str) for name, style in items):
        raise ConfigTypeError(
            f'must map names of layers to styles, as in {{"blocks.*.up": "colwise"}}, not {value!r}'
        )
    return dict(value)


@attrs.define
class TensorParallelConfig(Config):
    """Configures `tensor_parallel`.

    Attributes:
        plan: Which layers are cut, and how: a style such as "colwise" or "rowwise" for each dotted
            name, in which `*` stands for any one part. `None` takes the model's own plan.
    """

    plan: dict[str, str] | None = setting(optional(_plan), None)
