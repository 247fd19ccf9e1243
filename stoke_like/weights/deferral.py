"""Tensors whose values are computed only when they are needed.

A module's own save and load code expects whole tensors, and a sharded model has no room for them.
So that code is given *deferred* ones. An operation on them is recorded and not run, and a write
replaces the record. Afterwards each result can be computed alone, from the few tensors that it
depends on, and one that was only passed along needs no computing at all.
"""

import gc
import re
import weakref
from functools import partial
from typing import Any, cast

import attrs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stoke_like.runtime.nests import map_tensors, tensors_in
from stoke_like.weights.deferred import Call, Deferred, Memory, Value, Views, viewed
from stoke_like.weights.operations import OF_FORM, OF_VALUES, name_of
from stoke_like.weights.refusals import other_form_error
from stoke_like.weights.watch import form_of

_OF_THE_OBJECT = {"requires_grad_", "detach_", "is_floating_point", "is_complex", "__hash__"}
_CONVERSIONS = {"to", "cpu", "cuda", "type", "type_as"}
_RESHAPING = re.compile(r"(t|transpose|(un)?squeeze|resize(_as)?|swap\w+|as_strided)_")


class Deferral(TorchFunctionMode):
    """Makes deferred tensors, and within its context records the operations on them."""

    def __init__(self) -> None:
        super().__init__()
        #: By the id of a real tensor, the deferred one that an operation gets in its place.
        self.substitutes: dict[int, Deferred] = {}
        self._detached: dict[int, tuple[Tensor, Tensor]] = {}
        self._alive: dict[int, weakref.ref[Deferred]] = {}

    def tensor(
        self, memory: Memory, like: Tensor, device: torch.device, views: Views = ()
    ) -> Deferred:
        """A deferred tensor with the shape, strides and type of `like`."""
        made = Tensor._make_wrapper_subclass(
            Deferred, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        made.memory, made.views = memory, views
        self._alive[id(made)] = weakref.ref(made)
        return made

    def before_detach(self, tensor: Tensor) -> Tensor:
        """The real tensor of which this one is a `detach()`, or else itself."""
        while id(tensor) in self._detached:
            tensor = self._detached[id(tensor)][1]
        return tensor

    def end(self) -> None:
        """Turn each deferred tensor that someone has kept into a real one."""
        self.substitutes.clear()
        if any(reference() is not None for reference in self._alive.values()):
            gc.collect()
        for tensor in [reference() for reference in self._alive.values()]:
            if tensor is not None:
                self._make_real(tensor)

    def _make_real(self, tensor: Deferred) -> None:
        if tensor.memory.real is None:
            values = tensor.value().compute().clone()
        else:
            values = viewed(tensor.memory.real, tensor.views).detach()
        del self._alive[id(tensor)]
        torch.utils.swap_tensors(tensor, values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_attribute = name_of(func)
        if name == "__deepcopy__":
            return self._deep_copy(func, *args)
        tensors = list(tensors_in((args, kwargs) if kwargs else args))
        if not self.substitutes.keys().isdisjoint(map(id, tensors)):
            args, kwargs = map_tensors(lambda t: self.substitutes.get(id(t), t), (args, kwargs))
        elif Deferred not in map(type, tensors):
            result = func(*args, **kwargs)
            if name == "detach" and args:
                self._detached[id(result)] = result, args[0]
            return result
        if name in OF_FORM or name in _OF_THE_OBJECT or (is_attribute and name not in OF_VALUES):
            return func(*args, **kwargs)
        with torch.no_grad():
            if args and isinstance(args[0], Deferred):
                result = self._without_operation(func, name, args, kwargs)
                if result is not NotImplemented:
                    return result
            return self._record(Call(func, name, args, kwargs), (args, kwargs))

    def _deep_copy(self, func: Any, tensor: Tensor, memo: Any) -> Any:
        if not isinstance(tensor, Deferred):
            return func(tensor, memo)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(tensor.value().compute().clone(), tensor.requires_grad)
        return self.__torch_function__(Tensor.clone, (), (tensor,))

    def _without_operation(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Handle what only passes values along, or changes a tensor's form or device."""
        first, other = args[0], args[1] if args[1:] else None
        if name in ("detach", "data") and other is None:
            return self.tensor(first.memory, first, first.device, first.views)
        if name == "clone" and not (first.views or kwargs):
            return self.tensor(Memory(first.value()), first, first.device)
        is_whole = isinstance(other, Tensor) and other.shape == first.shape and not first.views
        if name in ("copy_", "data") and is_whole and first.is_contiguous():
            other = cast(Tensor, other)
            is_same = form_of(other) == form_of(first) and other.is_contiguous()
            if is_same or first.memory.parameter:
                value = _value_of(other)
                first.memory.write(value if is_same else _converted(value, first))
                return first if name == "copy_" else None
        if name == "data" or _RESHAPING.fullmatch(name):
            if first.memory.parameter:
                raise other_form_error(first.memory.parameter)
            self._make_real(first)
            return self.__torch_function__(func, (), args, kwargs)
        if name in _CONVERSIONS and "memory_format" not in kwargs:
            samples = map_tensors(lambda t: torch.empty(0, dtype=t.dtype, device=t.device), args)
            sample = func(*samples, **kwargs)
            if sample is samples[0] or not isinstance(sample, Tensor):
                return first if isinstance(sample, Tensor) else sample
            like = torch.empty(first.shape, dtype=sample.dtype, device="meta")
            value = attrs.evolve(_converted(first.value(), sample), stored=None)
            return self.tensor(Memory(value), like, sample.device)
        return NotImplemented

    def _record(self, call: Call, arguments: Any) -> Any:
        tensors = list(tensors_in(arguments))
        outline, metas = call.outline(tensors)
        written = [cast(Deferred, tensors[index]) for index in call.written]
        if outline is NotImplemented:
            result, given, changed = call.run(tensors)
            for tensor, values in zip(written, changed, strict=True):
                tensor.memory.write(Value(partial(viewed, values, ()), call.origins))
            own = dict(zip(map(id, given), tensors, strict=True))
            return map_tensors(lambda t: own.get(id(t), t), result)
        call.keep_copies(tensors)
        for number, tensor in enumerate(written):
            tensor.memory.write(call.value(partial(call.changed, number)))
        device = next(tensor.device for tensor in tensors if isinstance(tensor, Deferred))
        numbers = iter(range(len(list(tensors_in(outline)))))

        def deferred(meta: Tensor) -> Tensor:
            number = next(numbers)
            for index, (given, tensor) in enumerate(zip(metas, tensors, strict=True)):
                if meta is given:
                    return tensor
                if isinstance(tensor, Deferred) and torch._C._is_alias_of(meta, given):  # type: ignore[attr-defined]
                    views: Views = (*tensor.views, partial(call.view, index, number))
                    return self.tensor(tensor.memory, meta, tensor.device, views)
            return self.tensor(Memory(call.value(partial(call.result, number))), meta, device)

        return map_tensors(deferred, outline)


def _value_of(tensor: Tensor) -> Value:
    if isinstance(tensor, Deferred):
        return tensor.value()
    return Value(partial(viewed, tensor.detach().clone(), ()))


def _converted(value: Value, like: Tensor) -> Value:
    """`value` in the type and on the device of `like`, and contiguous."""
    device, dtype = like.device, like.dtype
    return attrs.evolve(
        value,
        compute=lambda: value.compute().to(device, dtype).contiguous(),
        operations=value.operations + 1,
    )
