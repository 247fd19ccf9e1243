"""Arguments for a block's twin: the real ones, shortened, and copied for it to write to."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stoke_like.cutting.context.blocks import Arguments, hidden_states
from stoke_like.cutting.context.part import Part, whole
from stoke_like.runtime.nests import map_tensors, tensors_in

# Longer sequences are shortened to about this, so that the check needs little memory.
_SHORT = 32
_DEPTH_COPIED = 6


def random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Normal fp32 numbers of this shape, which are the same on each device."""
    values = torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.to(tensor.device)


def fresh_copy(arguments: Arguments) -> tuple[Arguments, list[Tensor]]:
    """A copy in fp32 that the twin may write to, with random hidden states, and its leaves."""
    hidden, copies, leaves = hidden_states(arguments), dict[int, Tensor](), []

    def fresh(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            made = whole(tensor).detach().clone()
            if tensor is hidden:
                made = random_like(made, torch.Generator().manual_seed(2))
            made = made.float() if made.is_floating_point() else made
            if tensor is hidden or tensor.requires_grad:
                leaves.append(made.requires_grad_())
            copies[id(tensor)] = made.clone()
        return copies[id(tensor)]

    return map_tensors(fresh, arguments, partial(_copied, depth=_DEPTH_COPIED)), leaves


def _copied(item: Any, depth: int) -> Any:
    """A copy of an object that a block may write to, such as a cache."""
    if isinstance(item, Tensor):
        return item.detach() if isinstance(item, Part) else item.detach().clone()
    if not depth or callable(item):
        return item
    if type(item) in (list, tuple):
        return type(item)(_copied(value, depth - 1) for value in item)
    if type(item) is dict:
        return {key: _copied(value, depth - 1) for key, value in item.items()}
    if not getattr(item, "__dict__", None) or (made := copy.copy(item)) is item:
        return item
    vars(made).update(_copied(vars(item), depth))
    return made


def shortenings(arguments: Arguments, length: int, ranks: int) -> Iterator[Arguments]:
    """Guesses at the arguments for fewer positions, and at last the arguments as they are.

    A dimension may have the sequence's size by chance, as the width of a head can.
    """
    short, hidden = -(-_SHORT // ranks) * ranks, hidden_states(arguments)

    def shortened(tensor: Tensor, only_first: bool) -> Tensor:
        dims = [dim for dim, size in enumerate(tensor.shape) if size == length]
        if tensor is hidden:
            dims = [dim for dim in dims if dim < 2]
        elif only_first and tensor.ndim <= 3:
            dims = dims[:1]
        result = tensor.detach()
        for dim in dims:
            result = result.narrow(dim, 0, short)
        return result.requires_grad_() if tensor.requires_grad else result

    for only_first in (False, True) if length > short else ():
        made = {id(t): shortened(t, only_first) for t in tensors_in(arguments)}
        yield map_tensors(lambda tensor, made=made: made[id(tensor)], arguments)  # type: ignore[misc]
    yield arguments
