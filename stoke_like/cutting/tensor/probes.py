"""Inputs for the self-check, made from those of a real call."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from stoke_like.runtime.nests import map_tensors, tensors_in

_LENGTH, _RUN = 32, 8
_MOST_ITEMS = 16


def form_of(value: Any) -> object:
    """What in a call's arguments may send it down another path, or show another fault."""
    if isinstance(value, Tensor):
        return tuple([n > 1 for n in value.shape]), value.requires_grad
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, (tuple, list)):
        return tuple([form_of(item) for item in value[:_MOST_ITEMS]])
    if isinstance(value, Mapping):
        return tuple([(key, form_of(item)) for key, item in value.items()][:_MOST_ITEMS])
    return type(value)


@attrs.frozen
class Probe:
    """One way to make inputs from a call's: with dimensions cut to `length`, and without caches."""

    call: Any
    length: int | None
    keeps_caches: bool

    def inputs(self, dtype: torch.dtype) -> tuple[Any, dict[str, Tensor]]:
        """New arguments and keywords, and by name the tensors that get their gradients.

        The first activation and all that need gradients are random, since real ones may be zeros.
        """
        generator, leaves = torch.Generator().manual_seed(1), {}
        first = next(tensors_in(self.call), None)
        places = {id(x): place for place, x in enumerate(tensors_in(self.call))}
        made: dict[int, Tensor] = {}

        def tensor(real: Tensor) -> Tensor:
            if id(real) in made:
                return made[id(real)]
            with torch._C.DisableTorchFunctionSubclass():
                x = _shortened(real.detach().as_subclass(Tensor), self.length, real is first)
                is_random = x.is_floating_point() and (real is first or real.requires_grad)
            if is_random:
                values = torch.randn(x.shape, generator=generator, device="cpu")
                x = leaves[f"input {places[id(real)]}"] = values.to(x.device, dtype)
                x.requires_grad_()
            made[id(real)] = x.to(dtype if x.is_floating_point() else x.dtype, copy=True)
            return made[id(real)]

        return map_tensors(tensor, self.call, self._other), leaves

    def _other(self, value: Any) -> Any:
        if isinstance(value, nn.Module) or "cache" not in type(value).__name__.lower():
            return _copy_if_possible(value)
        return copy.deepcopy(value) if self.keeps_caches else None


def _copy_if_possible(value: Any) -> Any:
    if callable(value):
        return value
    try:
        return copy.deepcopy(value)
    except (RuntimeError, TypeError):
        return copy.copy(value) if hasattr(value, "__dict__") else value


def probes(call: Any) -> Iterator[Probe]:
    """The probes to try until the uncut block accepts one, from the cheapest to the call itself."""
    lengths: list[int | None] = [_LENGTH]
    first = next(tensors_in(call), None)
    with torch._C.DisableTorchFunctionSubclass():
        # A mask is longer than the activations beside a cache, and under context parallelism.
        if first is not None and first.ndim > 2 and first.shape[-2] < _LENGTH:
            lengths.append(first.shape[-2])
    for length in [*lengths, None]:
        yield Probe(call, length, keeps_caches=False)
        yield Probe(call, length, keeps_caches=True)


def _shortened(x: Tensor, length: int | None, is_first: bool) -> Tensor:
    """Keep `length` places of each longer dimension, apart from that of the features."""
    if length is None or not x.ndim:
        return x
    is_mask = not is_first and x.ndim in (2, 4) and x.shape[-2] in (1, x.shape[-1])
    for dim in range(x.ndim - (x.is_floating_point() and not is_mask)):
        if (size := x.shape[dim]) > length:
            # Runs of neighbours from all over, since the start or the end may be only padding.
            places = torch.arange(length, device=x.device)
            gap = (size - length) // max((length - 1) // _RUN, 1)
            x = x.index_select(dim, places + places // _RUN * gap)
    return x


def per_head_places(call: Any, ranks: int) -> list[int]:
    """The inputs that could have a slice for each head, as (batch, heads, rows, columns)."""
    return [
        place
        for place, x in enumerate(tensors_in(call))
        if place and x.ndim == 4 and x.shape[1] % ranks == 0
    ]
