"""Which positions of a tensor each rank holds, and the collectives that change that.

The backend averages the ranks' gradients, so what is trained is the mean of their losses. Each
collective here has its adjoint as its backward, which makes that mean exact for any code around it.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator, as_bytes

Shape = Sequence[int]
_CALL = "a block under context_parallel, or a use of a tensor from inside one"


@attrs.frozen
class Layout:
    """A dimension whose `length` positions are dealt to the ranks in runs of nearly equal size.

    After a reshape the dimension may be a product, `outer * length * inner`, in that order.
    """

    ranks: Communicator
    length: int
    dim: int = 0
    outer: int = 1
    inner: int = 1

    def at(self, dim: int) -> "Layout":
        """The same positions in another dimension."""
        return self if dim == self.dim else attrs.evolve(self, dim=dim)

    @property
    def size(self) -> int:
        """The size of the whole dimension."""
        return self.outer * self.length * self.inner

    @property
    def counts(self) -> list[int]:
        """How many positions each rank has."""
        least, left_over = divmod(self.length, self.ranks.size)
        return [least + (rank < left_over) for rank in range(self.ranks.size)]

    @property
    def start(self) -> int:
        """This rank's first position."""
        return sum(self.counts[: self.ranks.rank])

    def whole_shape(self, shape: Shape) -> torch.Size:
        """The shape of the tensor of which a rank's part has `shape`."""
        return torch.Size(_with(shape, self.dim, self.size))

    def own_shape(self, shape: Shape, rank: int | None = None) -> list[int]:
        """The shape of this rank's part, or that of `rank`, of a tensor with `shape`."""
        count = self.counts[self.ranks.rank if rank is None else rank]
        return _with(shape, self.dim, self.outer * count * self.inner)

    def own(self, whole: Tensor) -> Tensor:
        """This rank's positions, as a view where that can be. It does not communicate."""
        count = self.counts[self.ranks.rank]
        own = self._unfolded(whole, self.length).narrow(self.dim + 1, self.start, count)
        return own.flatten(self.dim, self.dim + 2)

    def take(self, whole: Tensor) -> Tensor:
        """A copy of this rank's positions. `whole` gets the mean of the ranks' gradients."""
        own: Tensor = _Take.apply(whole, self)  # type: ignore[no-untyped-call]
        return own

    def join(self, own: Tensor) -> Tensor:
        """The whole tensor, from each rank's positions."""
        return self._joined([own] * self.ranks.size, own.shape)

    def total(self, own: Tensor) -> Tensor:
        """The sum of a tensor over the ranks."""
        total: Tensor = _Total.apply(own, self.ranks)  # type: ignore[no-untyped-call]
        return total

    def traded_for(self, other: "Layout", own: Tensor) -> Tensor:
        """All of these positions, for only this rank's share of the plain dimension `other`."""
        return self._joined(own.split(other.counts, other.dim), other.own_shape(own.shape))

    def agree(self, *what: object) -> None:
        """Raise unless all ranks have come to `what`, by one small message on the host.

        An exchange that only one rank starts would pair with the others' next, and mix the two.
        """
        ranks = self.ranks
        message = torch.zeros(ranks.size, dtype=torch.int64, device="cpu")
        message[ranks.rank] = zlib.crc32(repr((self.dim, self.size, what)).encode())
        with ranks.any_call(_CALL):
            ranks.sum_on_host(message)
        if len(set(message.tolist())) > 1:
            raise StokeError(
                f"Only some of the {ranks.size} ranks that share a sequence have used a tensor "
                f"from inside a block, as a hook or a log does that runs on rank 0 alone. Each "
                f"holds only some of its positions. Use it on all ranks and keep the result on "
                f"one, or hook the block itself, whose inputs and outputs are whole."
            )

    def _joined(self, sent: Sequence[Tensor], shape: Shape) -> Tensor:
        shapes = [self.own_shape(shape, rank) for rank in range(self.ranks.size)]
        parts = zip(_exchange(self.ranks, sent, shapes), self.counts, strict=True)
        joined = torch.cat([self._unfolded(*part) for part in parts], self.dim + 1)
        return joined.flatten(self.dim, self.dim + 2)

    def _unfolded(self, tensor: Tensor, positions: int) -> Tensor:
        return torch.unflatten(tensor, self.dim, (self.outer, positions, self.inner))


def with_mean_gradient(whole: Tensor, ranks: Communicator) -> Tensor:
    """`whole`, which all ranks have and each uses a part of. It gets their mean gradient."""
    same: Tensor = _MeanGradient.apply(whole, ranks)  # type: ignore[no-untyped-call]
    return same


def is_entry(node: Any) -> bool:
    """Whether this node of a graph is where an argument has entered a block."""
    return type(node).__name__ in ("_TakeBackward", "_MeanGradientBackward")


def _with(shape: Shape, dim: int, size: int) -> list[int]:
    return [*shape[:dim], size, *shape[dim + 1 :]]


def _exchange(ranks: Communicator, sent: Sequence[Tensor], shapes: Sequence[Shape]) -> Any:
    """Send a tensor to each rank, and return one of these shapes from each."""
    return _Exchange.apply(ranks, shapes, *sent)  # type: ignore[no-untyped-call]


class _Exchange(torch.autograd.Function):
    """An all-to-all of tensors, whose backward is the reverse one."""

    @staticmethod
    def forward(ctx: Any, ranks: Communicator, shapes: Sequence[Shape], *sent: Tensor) -> Any:
        ctx.ranks, ctx.shapes = ranks, [tensor.shape for tensor in sent]
        sizes_out, sizes_in = [t.numel() for t in sent], [math.prod(shape) for shape in shapes]
        message, answer = sent[0].new_empty(sum(sizes_out)), sent[0].new_empty(sum(sizes_in))
        for place, tensor in zip(message.split(sizes_out), sent, strict=True):
            place.view(tensor.shape).copy_(tensor)
        width = message.element_size()
        with ranks.any_call(_CALL):
            dist.all_to_all_single(
                as_bytes(answer),
                as_bytes(message),
                [size * width for size in sizes_in],
                [size * width for size in sizes_out],
                ranks.group_for(message),
            )
        return tuple(map(Tensor.view, answer.split(sizes_in), shapes))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *_exchange(ctx.ranks, gradients, ctx.shapes)


class _Take(torch.autograd.Function):
    """The node of `Layout.take`."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        return layout.own(whole).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.layout.join(gradient / ctx.layout.ranks.size), None


class _Total(torch.autograd.Function):
    """The node of `Layout.total`, which is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, ranks: Communicator) -> Tensor:
        ctx.ranks, total = ranks, own.clone(memory_format=torch.contiguous_format)
        with ranks.any_call(_CALL):
            dist.all_reduce(total, group=ranks.group_for(total))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Total.apply(gradient, ctx.ranks), None  # type: ignore[no-untyped-call]


class _MeanGradient(torch.autograd.Function):
    """The node of `with_mean_gradient`."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, ranks: Communicator) -> Tensor:
        ctx.ranks = ranks
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Total.apply(gradient / ctx.ranks.size, ctx.ranks), None  # type: ignore[no-untyped-call]
