"""What a model keeps outside its parameters and buffers: counters, histories, own generators."""

import contextlib
import copy
import inspect
import io
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from stoke_like.memory.fakes import Untraceable

#: How many objects and containers deep an attribute is followed.
_DEPTH = 4
#: The bytes up to which an array is copied. A larger one is made read-only.
_LARGEST_ARRAY = 2**20
_ATOMS = (int, float, str, np.generic)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_TORCHS_OWN = frozenset(vars(nn.Module()))


def separate(twin: nn.Module) -> None:
    """Give a copy of a model its own of the objects that a forward could change in the original."""
    made: dict[int, tuple[Any, Any]] = {}

    def own(value: Any, depth: int) -> Any:
        if not depth or isinstance(value, _ATOMS):
            return value
        if id(value) not in made:
            made[id(value)] = value, copied(value, depth - 1)
        return made[id(value)][1]

    def copied(value: Any, depth: int) -> Any:
        if isinstance(value, _GENERATORS):
            return copy.deepcopy(value)
        if isinstance(value, np.ndarray):
            if value.nbytes <= _LARGEST_ARRAY:
                return value.copy()
            (view := value.view()).setflags(write=False)
            return view
        if type(value) is tuple:
            return tuple(own(item, depth) for item in value)
        # The end of a copy that has a finalizer would close what the original still uses.
        if (parts := _parts(value)) is not None and not hasattr(type(value), "__del__"):
            with contextlib.suppress(Exception):  # It cannot be copied, as a file cannot.
                if (clone := copy.copy(value)) is not value:
                    holder: Any = clone if isinstance(clone, dict | list | deque) else vars(clone)
                    for key, item in parts.items():
                        holder[key] = own(item, depth)
                    return clone
        return value

    for name, layer, key in _attributes(twin):
        value = vars(layer)[key]
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            raise Untraceable(f"it holds the iterator {name!r}, which a trace would advance")
        vars(layer)[key] = own(value, _DEPTH)


def marks(twin: nn.Module) -> dict[str, Any]:
    """Each thing that a forward could change, in words, with a value that differs once it has."""
    found = {repr(name): _mark(vars(layer)[key], _DEPTH) for name, layer, key in _attributes(twin)}
    return found | {
        "Python's random state": random.getstate(),
        "NumPy's random state": _mark(np.random.get_state(legacy=False), _DEPTH),
    }


def _attributes(module: nn.Module) -> list[tuple[str, nn.Module, str]]:
    """The dotted name, the layer and the key of each attribute that is the model's own."""
    return [
        (f"{name}.{key}".lstrip("."), layer, key)
        for name, layer in module.named_modules()
        for key in vars(layer)
        if key not in _TORCHS_OWN
    ]


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a changeable container or object holds. None for code, layers and torch's objects."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | deque):
        return dict(enumerate(value))
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    is_torchs = isinstance(value, nn.Module | Tensor) or type(value).__module__.startswith("torch.")
    return None if is_code or is_torchs or not hasattr(value, "__dict__") else dict(vars(value))


def _mark(value: Any, depth: int) -> Any:
    if isinstance(value, Tensor):
        # One with a history is a result of this pass, and no state.
        if value.grad_fn or value.is_inference():
            return None
        return WeakIdRef(value), value._version
    if isinstance(value, _ATOMS):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes <= _LARGEST_ARRAY else None
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return _mark(value.bit_generator.state, _DEPTH)
    if isinstance(value, np.random.RandomState):
        return _mark(value.get_state(legacy=False), _DEPTH)
    parts = dict(enumerate(value)) if isinstance(value, tuple) else _parts(value)
    return [_mark(item, depth - 1) for item in parts.values()] if parts and depth else None
