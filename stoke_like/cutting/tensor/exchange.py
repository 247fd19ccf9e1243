"""The collectives of a cut layer, each of which has another as its derivative."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from stoke_like.cutting.tensor.styles import Shares, width_of
from stoke_like.parallel.communicator import Communicator

_Step = Callable[[Tensor], Tensor]
_CALL = "a layer that is cut by tensor_parallel"


class Exchange:
    """Moves activations between the ranks that share a layer."""

    def __init__(self, ranks: Communicator) -> None:
        self._ranks = ranks
        self.rank, self.size = ranks.rank, ranks.size

    def share(self, x: Tensor) -> Tensor:
        """A whole tensor of which each rank makes its own use, so that its gradient is summed."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        return _dual(x, Tensor.detach, self._sum)

    def sum(self, x: Tensor) -> Tensor:
        """The sum of the ranks' tensors."""
        return _dual(x, self._sum, Tensor.detach)

    def gather(self, x: Tensor, shares: Shares, dim: int = -1) -> Tensor:
        """The whole tensor of which each rank has its share."""
        return _dual(x, partial(self._gather, shares, dim), partial(self._split, shares, dim))

    def split(self, x: Tensor, shares: Shares, dim: int = -1) -> Tensor:
        """This rank's share of a whole tensor."""
        return _dual(x, partial(self._split, shares, dim), partial(self._gather, shares, dim))

    def objects(self, value: Any) -> list[Any]:
        """Each rank's object. Other groups take no part, since they may not run this block now."""
        values: list[Any] = [None] * self.size
        with self._ranks.any_call(_CALL):
            dist.all_gather_object(values, value, group=self._ranks.host_group)
        return values

    def _sum(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        with self._ranks.any_call(_CALL):
            dist.all_reduce(total, group=self._ranks.group_for(total))
        return total

    def _parts(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        with self._ranks.any_call(_CALL):
            dist.all_gather(parts, x, group=self._ranks.group_for(x))
        return parts

    def _gather(self, shares: Shares, dim: int, x: Tensor) -> Tensor:
        if missing := width_of(shares[0]) - x.shape[dim]:
            x = F.pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + (0, missing))
        found = {}
        for part, share in zip(self._parts(x.contiguous()), shares, strict=True):
            for number, span in enumerate(share):
                found[span.start] = part.narrow(dim, width_of(share[:number]), span.size)
        return torch.cat([found[start] for start in sorted(found)], dim)

    def _split(self, shares: Shares, dim: int, x: Tensor) -> Tensor:
        return torch.cat([x.narrow(dim, *span) for span in shares[self.rank]], dim)


class Rehearsal(Exchange):
    """An exchange that sends nothing, and lists what it would send. Only its shapes are right."""

    def __init__(self, real: Exchange) -> None:
        super().__init__(real._ranks)
        self.messages: list[tuple[str, torch.Size]] = []

    def _sum(self, x: Tensor) -> Tensor:
        self.messages.append(("sum", x.shape))
        return x.clone(memory_format=torch.contiguous_format)

    def _parts(self, x: Tensor) -> list[Tensor]:
        self.messages.append(("gather", x.shape))
        return [x] * self.size


def _dual(x: Tensor, forward: _Step, backward: _Step) -> Tensor:
    result: Tensor = _Dual.apply(x, forward, backward)  # type: ignore[no-untyped-call]
    return result


class _Dual(torch.autograd.Function):
    """A linear step and its transpose. Each is the other's derivative, to any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Step, backward: _Step) -> Tensor:
        ctx.steps = backward, forward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            return _dual(gradient, *ctx.steps), None, None
        return ctx.steps[0](gradient), None, None
