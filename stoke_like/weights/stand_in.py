"""Parameters that hold no values, and fetch them when the script uses them.

ZeRO-3 and Fairscale's FSDP leave a parameter empty or cut between forwards. Its norm would read 0
and an edit of it would be lost, both without a word. So while it is in that state, it is given
this module's class, which passes each operation on to a tensor that has the values.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.runtime.callers import operation_is_a_librarys
from stoke_like.runtime.nests import map_tensors
from stoke_like.weights.operations import (
    BY_EXAMPLE,
    CONVERSIONS,
    OF_FORM,
    OF_THE_OBJECT,
    OF_VALUES,
    name_of,
)
from stoke_like.weights.piece_operations import guard, on_cut_tensors
from stoke_like.weights.pieces import mark_of
from stoke_like.weights.reading import with_whole_values
from stoke_like.weights.watch import watch_of


class Form(NamedTuple):
    """The shape and type that a stand-in reports."""

    shape: torch.Size
    dtype: torch.dtype


class Source:
    """Where a stand-in gets its form and its values. It must be kept for as long as it serves."""

    def __init__(
        self,
        name: str,
        parameter: Tensor,
        form: Callable[[], Form],
        values: Callable[[], Tensor],
        kind: "type[StandIn] | None" = None,
    ) -> None:
        self.name, self.parameter, self.form, self.values = name, parameter, form, values
        self._kind, self._own_kind = kind or StandIn, type(parameter)
        _sources[id(parameter)] = self
        self.hide()

    def hide(self) -> None:
        """Make the parameter a stand-in."""
        if self._own_kind is nn.Parameter:
            self.parameter.__class__ = self._kind
        else:
            self.parameter.__class__ = _combined(self._kind, self._own_kind)

    def show(self) -> None:
        """Make it an ordinary parameter, since it has its values."""
        self.parameter.__class__ = self._own_kind
        if mark_of(self.parameter):
            guard([self.parameter])

    def close(self) -> None:
        """Make it a stand-in for good, whose values cannot be had."""
        self.hide()
        _sources.pop(id(self.parameter), None)


_sources: "weakref.WeakValueDictionary[int, Source]" = weakref.WeakValueDictionary()


def source_of(parameter: Tensor) -> Source | None:
    """A stand-in's source, unless its Stoke is closed."""
    return _sources.get(id(parameter))


class StandIn(nn.Parameter):
    """A parameter whose values are elsewhere. The libraries that manage it see it as it is."""

    __slots__ = ()
    intercepts_pieces = True
    # Through `__torch_function__`, and not through the property of a watched parameter.
    data = vars(torch._C.TensorBase)["data"]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A copy has values of its own, so it is an ordinary parameter."""
        return nn.Parameter(*args, **kwargs)

    def set_(self, source: Any, *args: Any, **kwargs: Any) -> Any:
        """Take the values of `source`. torch's own does not go through `__torch_function__`."""
        if args or kwargs or operation_is_a_librarys():
            return super().set_(source, *args, **kwargs)
        self.data = source.detach()
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is pickled as an ordinary parameter, without the library's attributes."""
        return nn.Parameter, (with_whole_values(self), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        source = source_of(self)
        about = f" {source.name!r} of shape {tuple(source.form().shape)}" if source else ""
        return f"Sharded parameter{about}"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not operation_is_a_librarys():
            if (result := on_cut_tensors(func, args, kwargs)) is not NotImplemented:
                return result
            name, is_attribute = name_of(func)
            is_own = name not in OF_VALUES if is_attribute else name in OF_THE_OBJECT
            if (name in OF_FORM or not is_own) and not _is_left_after_close(name, args):
                return _for_the_script(func, name, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def _is_left_after_close(name: str, args: Any) -> bool:
    """Whether this only describes or moves what a closed Stoke has left, which does no harm."""
    is_closed = bool(args) and isinstance(args[0], StandIn) and source_of(args[0]) is None
    return is_closed and (name in OF_FORM or name in CONVERSIONS or _assigns_data(name, args))


def _assigns_data(name: str, args: Any) -> bool:
    return name == "data" and len(args) == 2


def _for_the_script(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    first = args[0] if args else None
    if name in BY_EXAMPLE:
        args = (first, *map_tensors(_blank, args[1:]))
    if isinstance(first, StandIn):
        if name in OF_FORM:
            shape, dtype = _open_source(first).form()
            return func(torch.empty(shape, dtype=dtype, device="meta"), *args[1:], **kwargs)
        if name.endswith("_like") or name.startswith("new_"):
            args = (_blank(first), *args[1:])
        elif name in CONVERSIONS and _changes_nothing(func, first, args[1:], kwargs):
            return first
        elif _assigns_data(name, args) and args[1] is first:
            return None
    stand_ins: dict[int, Tensor] = {}

    def values_of(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, StandIn):
            return tensor
        values = _open_source(tensor).values()
        stand_ins[id(values)] = tensor
        return values

    with torch.set_grad_enabled(torch.is_grad_enabled() and name not in ("data", "detach")):
        args, kwargs = map_tensors(values_of, (args, kwargs))
    if name == "data" and (watch := watch_of(args[0])) is not None:
        return watch.assign_data(args[1]) if args[1:] else watch.read_data()
    result = func(*args, **kwargs)
    # An in-place operation returns its own tensor.
    return stand_ins.get(id(result), result)


def _open_source(parameter: Tensor) -> Source:
    if (source := source_of(parameter)) is None:
        raise StokeError(
            "This parameter was sharded by a Stoke that is closed, so its values are gone. Take "
            "s.full_state_dict() or a checkpoint before closing, and load it into a new model."
        )
    return source


def _blank(tensor: Tensor) -> Tensor:
    """For a stand-in, a tensor of its form that takes no memory."""
    if not isinstance(tensor, StandIn):
        return tensor
    shape, dtype = _open_source(tensor).form()
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.new_empty((), dtype=dtype).expand(shape)


def _changes_nothing(func: Any, parameter: Tensor, args: Any, kwargs: Any) -> bool:
    sample = _blank(parameter).new_empty(())
    return "memory_format" not in kwargs and func(sample, *args, **kwargs) is sample


@functools.cache
def _combined(kind: type[StandIn], own_kind: type[Tensor]) -> type[Any]:
    """The stand-in class for a library's own subclass of `Parameter`."""
    return type(own_kind.__name__, (kind, own_kind), {"__slots__": ()})
