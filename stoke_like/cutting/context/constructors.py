"""Giving whole tensors to those of torch's functions that do not ask a subclass.

`torch.tensor(x)` and its like read a tensor's memory directly, which for a part is this rank's
positions. A part may outlive its run, so they stay replaced for the rest of the process. For any
other argument they are as before. The private names here are known for torch 2.11 to 2.14.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.vmap
import torch.jit._builtins
import torch.utils._device

from stoke_like.cutting.context.part import Part, whole

_FUNCTIONS = ("tensor", "as_tensor", "asarray")
#: Each with its owner, and the place of the first argument whose values it reads.
_OTHERS: tuple[tuple[object, str, int], ...] = (
    *((torch.Tensor, name, 1) for name in ("new_tensor", "new", "__new__")),
    (torch.autograd.Variable, "__new__", 1),
    (torch.nested, "nested_tensor", 0),
    (torch._functorch.vmap, "_flat_vmap", 0),
)


@functools.cache
def gather_for_constructors() -> None:
    """Replace the functions, also where a module has imported one by its name."""
    # `with torch.device(...)` lists the originals, once.
    torch.utils._device._device_constructors()
    namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    for name in _FUNCTIONS:
        original = getattr(torch, name)
        gathering = _gathering(original)
        # By these pickle finds it.
        gathering.__module__, gathering.__qualname__ = "torch", name
        torch.jit._builtins._register_builtin(gathering, f"aten::{name}")
        for names in namespaces:
            is_torchs = str(names.get("__name__")).startswith("torch.")
            if names.get(name) is original and not is_torchs:
                names[name] = gathering
    for owner, name, place in _OTHERS:
        gathering = _gathering(getattr(owner, name), place)
        setattr(owner, name, staticmethod(gathering) if name == "__new__" else gathering)


def _gathering(original: Callable[..., Any], place: int = 0) -> Any:
    """`original`, which gets whole tensors in its arguments from `place` on."""

    @functools.wraps(original)
    def gathering(*args: Any, **kwargs: Any) -> Any:
        given = [_whole(value) for value in args[place:]]
        return original(*args[:place], *given, **{k: _whole(v) for k, v in kwargs.items()})

    return gathering


def _whole(value: Any) -> Any:
    # A list of a million numbers is not worth a look at each.
    if type(value) in (list, tuple) and any(isinstance(v, torch.Tensor) for v in value[:8]):
        return type(value)(map(_whole, value))
    return whole(value) if isinstance(value, Part) else value
