"""The state dict of a model that has no save or load code of its own, read off its layers.

Running torch's code on deferred tensors would give the same, at several times the cost per tensor.
"""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from stoke_like.model.state_keys import StateKeys

_METHODS = frozenset(
    {
        "state_dict",
        "_save_to_state_dict",
        "get_extra_state",
        "load_state_dict",
        "_load_from_state_dict",
        "set_extra_state",
    }
)
_HOOK_TABLES = [name for name in vars(nn.Module()) if "state_dict" in name]
# The norms' load code only upgrades old state dicts, whose keys are not the model's.
_TORCHS_OWN = {
    *(getattr(nn.Module, name) for name in _METHODS),
    nn.BatchNorm1d._load_from_state_dict,
    nn.InstanceNorm1d._load_from_state_dict,
}


@attrs.frozen
class PlainState:
    """What `state_dict()` would hold."""

    #: By key, a parameter's name in the table, or else the buffer.
    entries: dict[str, str | Tensor] = attrs.Factory(dict)
    metadata: dict[str, Any] = attrs.Factory(dict)


def plain_state(keys: StateKeys) -> PlainState | None:
    """Return the model's state, or None if a layer has a hook or an override that touches it."""
    state = PlainState()
    is_plain_class: Callable[[type], bool] = functools.cache(_is_plain_class)

    def add(layer: nn.Module, prefix: str) -> bool:
        attributes, names = vars(layer), keys.places.get(layer)
        if names is None or not is_plain_class(type(layer)) or not _METHODS.isdisjoint(attributes):
            return False
        for table in map(attributes.get, _HOOK_TABLES):
            if table and not table.keys() <= keys._added_hooks.get(layer, set()):
                return False
        if not names and layer._parameters:
            return False
        state.metadata[prefix[:-1]] = {"version": layer._version}
        for key, name in names.items():
            if name:
                state.entries[prefix + key] = name
        for key, buffer in layer._buffers.items():
            if buffer is not None and key not in layer._non_persistent_buffers_set:
                state.entries[prefix + key] = buffer
        children = layer._modules.items()
        return all(child is None or add(child, f"{prefix}{key}.") for key, child in children)

    return state if add(*keys.root()) else None


def _is_plain_class(kind: type) -> bool:
    is_scripted = issubclass(kind, torch.jit.ScriptModule)
    return not is_scripted and all(getattr(kind, name) in _TORCHS_OWN for name in _METHODS)
