"""Deferred tensors, and the record of one operation on them. `deferral.py` says what for."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from stoke_like.runtime.nests import map_tensors, tensors_in
from stoke_like.weights.operations import BY_EXAMPLE, written_by

# A second run of these would give other values.
_RANDOM = re.compile("rand|normal|uniform|bernoulli|dropout|exponential|multinomial|poisson")
# A value is computed anew for each use, so a longer record is computed once and kept.
_MOST_OPERATIONS = 48


@attrs.frozen(eq=False)
class Value:
    """How to compute a tensor. What `compute` returns must not be written to."""

    compute: Callable[[], Tensor]
    #: The names of the parameters that it depends on.
    origins: frozenset[str] = frozenset()
    #: The key of the stored tensor that it is, if it is one.
    stored: str | None = None
    operations: int = 0


@attrs.define(eq=False)
class Memory:
    """What a deferred tensor shares with its views."""

    value: Value
    #: The name of the parameter whose memory it is, if any.
    parameter: str | None = None
    #: Whether writes are ignored.
    is_fixed: bool = False
    #: The real memory, which a view that outlives the deferral goes on sharing.
    real: Tensor | None = None

    def write(self, value: Value) -> None:
        """Replace the whole content."""
        if not self.is_fixed:
            self.value = value


Views = tuple[Callable[[Tensor], Tensor], ...]


class Deferred(Tensor):
    """A tensor with a shape, a type and a device, which is `views` applied to `memory`."""

    memory: Memory
    views: Views
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """The few operations that bypass `Deferral` get the values at once."""
        args, kwargs = map_tensors(
            lambda t: t.value().compute() if isinstance(t, Deferred) else t, (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def value(self) -> Value:
        """Its present values, which later writes do not change."""
        base, views = self.memory.value, self.views
        if not views:
            return base
        return Value(lambda: viewed(base.compute(), views), base.origins, None, base.operations)


class Call:
    """One operation with its arguments as they are now. It refers to no deferred tensor."""

    def __init__(self, func: Any, name: str, args: Any, kwargs: Mapping[str, Any]) -> None:
        self._func = func
        self._blank = map_tensors(lambda _: torch.empty(0, device="meta"), (args, kwargs))
        tensors = list(tensors_in((args, kwargs)))
        self._deferred = {
            index: (tensor.memory.value, tensor.views)
            for index, tensor in enumerate(tensors)
            if isinstance(tensor, Deferred)
        }
        self._copies: list[Any] = []
        is_collective = str(getattr(func, "__module__", "")).startswith("torch.distributed")
        targets = written_by(name, args, dict(kwargs))
        targets += tensors if is_collective else tensors[:1] if kwargs.get("inplace") else []
        #: The positions, among all tensors, of the deferred ones that it writes to.
        self.written = [
            next(index for index in self._deferred if tensors[index] is target)
            for target in targets
            if isinstance(target, Deferred)
        ]
        values = [value for value, _ in self._deferred.values()]
        self.origins = frozenset().union(*(value.origins for value in values))
        self._operations = 1 + sum(value.operations for value in values)
        self._can_wait = not (
            is_collective
            or len(self.written) < len(targets)
            or (name in (*BY_EXAMPLE, "data") and 0 not in self._deferred)
            or _RANDOM.search(name)
            or self._operations > _MOST_OPERATIONS
        )

    def outline(self, tensors: list[Tensor]) -> tuple[Any, list[Tensor]]:
        """The result and the arguments on the meta device. `NotImplemented` if it needs values."""
        if not self._can_wait:
            return NotImplemented, []
        try:
            metas = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
                for t in tensors
            ]
            outline = self._with(metas)
        except Exception:
            # If the operation itself is at fault, it raises again with the values.
            return NotImplemented, []
        results = list(tensors_in(outline))
        is_dense = all(
            t.is_meta and t.layout == torch.strided and not t.is_quantized for t in results
        )
        return outline if is_dense and (results or self.written) else NotImplemented, metas

    def keep_copies(self, tensors: list[Tensor]) -> None:
        """Copy the real arguments, which may change before the operation is run."""
        self._copies = [None if isinstance(t, Deferred) else t.detach().clone() for t in tensors]

    def value(self, compute: Callable[[], Tensor]) -> Value:
        """One of its outcomes."""
        return Value(compute, self.origins, None, self._operations)

    def run(self, real: list[Any]) -> tuple[Any, list[Tensor], list[Tensor]]:
        """Returns the result, the tensors that it was given, and the memories that it wrote to."""
        given, changed = list(real), {}
        for index, (value, views) in self._deferred.items():
            base = value.compute()
            if index in self.written:
                base = changed[index] = base.clone()
            given[index] = viewed(base, views)
        return self._with(given), given, [changed[index] for index in self.written]

    def result(self, number: int) -> Tensor:
        """One tensor of the result."""
        return list(tensors_in(self.run(self._copies)[0]))[number]

    def changed(self, number: int) -> Tensor:
        """One of the memories that it writes to, as it is afterwards."""
        return self.run(self._copies)[2][number]

    def view(self, index: int, number: int, base: Tensor) -> Tensor:
        """One tensor of the result, which is a view of the argument at `index`, given that one."""
        given = list(self._copies)
        for other, (value, views) in self._deferred.items():
            given[other] = base if other == index else viewed(value.compute(), views)
        return list(tensors_in(self._with(given)))[number]

    def _with(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        args, kwargs = map_tensors(lambda _: next(remaining), self._blank)
        return self._func(*args, **kwargs)


def viewed(base: Tensor, views: Views) -> Tensor:
    """`base` with these views applied in turn."""
    for view in views:
        base = view(base)
    return base
