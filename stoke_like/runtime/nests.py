"""Walking the tensors of a batch or a model's output, whatever holds them.

A "nest" is a tensor, or any nesting of lists, tuples, mappings, dataclasses, attrs classes and
namespaces. torch's pytree will not do, since it does not enter unregistered dataclasses.
"""

import copy
import dataclasses
from collections import UserDict, UserList
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import attrs
from torch import Tensor

_ATOMS = (str, bytes, int, float, type(None))


def map_tensors(
    fn: Callable[[Tensor], Any], nest: Any, other: Callable[[Any], Any] | None = None
) -> Any:
    """A copy of `nest`, of the same types, with `fn` applied to each tensor.

    `other` is applied to objects that are neither tensors, containers nor plain values.
    """
    # An inner function that called itself would keep whatever `fn` holds until the collector ran.
    if isinstance(nest, Tensor):
        return fn(nest)
    if isinstance(nest, _ATOMS):
        return nest
    if isinstance(nest, (list, tuple, UserList)):
        values = [map_tensors(fn, value, other) for value in nest]
        # Not a named tuple's constructor: PackedSequence checks its arguments there.
        is_named = isinstance(nest, tuple) and hasattr(nest, "_make")
        return nest._make(values) if is_named else type(nest)(values)  # type: ignore[union-attr]
    if isinstance(nest, Mapping):
        return _with_items(nest, {key: map_tensors(fn, v, other) for key, v in nest.items()})
    if fields := _fields(nest):
        clone = copy.copy(nest)
        for name in fields:
            object.__setattr__(clone, name, map_tensors(fn, getattr(nest, name), other))
        return clone
    return nest if other is None else other(nest)


def tensors_in(nest: Any) -> Iterator[Tensor]:
    """The tensors of `nest`, in the order in which `map_tensors` meets them."""
    if type(nest) in (tuple, list):
        # The usual batch, without a generator for each tensor or the slow checks for base classes.
        for value in nest:
            if type(value) is Tensor:
                yield value
            else:
                yield from tensors_in(value)
    elif isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, (list, tuple, UserList)):
        yield from tensors_in(list(nest))
    elif isinstance(nest, Mapping):
        yield from tensors_in(list(nest.values()))
    elif not isinstance(nest, _ATOMS):
        for name in _fields(nest):
            yield from tensors_in(getattr(nest, name))


def parts_of(nest: Any) -> dict[Any, Any] | None:
    """What a container holds, by index, key or attribute name. None if `nest` is no container."""
    if isinstance(nest, (list, tuple, UserList)):
        return dict(enumerate(nest))
    if isinstance(nest, Mapping):
        return dict(nest.items())
    if isinstance(nest, (Tensor, *_ATOMS)):
        return None
    return {name: getattr(nest, name) for name in _fields(nest)} or None


def with_parts(nest: Any, parts: dict[Any, Any]) -> Any:
    """A container like `nest` that holds `parts`, which are keyed as by `parts_of`."""
    if isinstance(nest, (list, tuple, UserList)):
        return getattr(nest, "_make", type(nest))(list(parts.values()))
    if isinstance(nest, Mapping):
        return _with_items(nest, parts)
    clone = copy.copy(nest)
    for name, value in parts.items():
        object.__setattr__(clone, name, value)
    return clone


def _with_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """Return a mapping of the same type as `mapping` that holds `items`."""
    if type(mapping) is dict:
        return items
    if not isinstance(mapping, (dict, UserDict)):
        return type(mapping)(items)  # type: ignore[call-arg]
    # A copy keeps what the constructor would lose: a default factory, a tokenizer's encodings.
    clone: MutableMapping[Any, Any] = copy.copy(mapping)
    for key, value in items.items():
        clone[key] = value
    return clone


def _fields(item: Any) -> list[str]:
    """Return the attribute names of a dataclass, attrs class or namespace, and else none."""
    kind = type(item)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif attrs.has(kind):
        names = [field.name for field in attrs.fields(kind)]
    else:
        names = list(vars(item)) if isinstance(item, SimpleNamespace) else []
    return [name for name in names if hasattr(item, name)]
