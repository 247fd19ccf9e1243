"""Which modules FSDP2 gathers as one."""

import warnings
from collections import Counter

from torch import nn

from stoke_like.configs import FSDP2Config
from stoke_like.errors import StokeWarning
from stoke_like.model.blocks import named_blocks, repeated_blocks


def choose_units(module: nn.Module, config: FSDP2Config) -> dict[str, nn.Module]:
    """The units below the root, inner ones first. Tied weights end up in a unit that has both."""
    if config.wrap is None:
        blocks = repeated_blocks(module)
    else:
        blocks = named_blocks(module, config.wrap, "FSDP2Config.wrap")
    owners = _owners(module)
    units = {}
    for name, block in blocks.items():
        tied = any(owners[key] != count for key, count in _owners(block).items())
        if tied and config.wrap is not None:
            warnings.warn(
                f"{name!r} shares a parameter with a module outside it, so it is gathered with "
                f"the unit around both.",
                StokeWarning,
                stacklevel=2,
            )
        if not tied and block is not module:
            units[name] = block
    return dict(sorted(units.items(), key=lambda item: -item[0].count(".")))


def _owners(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for layer in module.modules() for p in layer.parameters(recurse=False))
