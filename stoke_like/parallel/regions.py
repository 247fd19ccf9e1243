"""Which elements of a parameter a rank holds.

Libraries shard a parameter by flattening it, so a share is a span of the flattened elements and in
general no box of rows and columns. Tensor parallelism first cuts a piece out along one dimension,
and the library then shards that piece. A `Region` says both, and only this module computes with it.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import torch
from torch import Tensor


class Span(NamedTuple):
    """Consecutive elements of a flattened tensor."""

    start: int
    size: int


@attrs.frozen
class Piece:
    """What is left of a tensor of `shape` when only the `kept` spans of `dim` are taken.

    A fused weight, such as one for queries, keys and values, keeps a span of each of its sections.
    """

    shape: tuple[int, ...]
    dim: int
    kept: tuple[Span, ...]

    @property
    def own_shape(self) -> torch.Size:
        """The shape of the piece."""
        length = sum(span.size for span in self.kept)
        return torch.Size((*self.shape[: self.dim], length, *self.shape[self.dim + 1 :]))

    def read(self, whole: Tensor) -> Tensor:
        """The piece of `whole`."""
        return torch.cat([whole.narrow(self.dim, *span) for span in self.kept], self.dim)

    def spans(self) -> Iterator[Span]:
        """Where the flattened piece lies in the flattened tensor, in the piece's order."""
        inner, length = math.prod(self.shape[self.dim + 1 :]), self.shape[self.dim]
        for outer, kept in itertools.product(range(math.prod(self.shape[: self.dim])), self.kept):
            yield Span((outer * length + kept.start) * inner, kept.size * inner)


@attrs.frozen
class Region:
    """`size` consecutive elements of a flattened parameter, or of its flattened `piece`."""

    _start: int
    size: int
    _piece: Piece | None = None

    def within(self, piece: Piece) -> "Region":
        """This region of a piece, as one of the parameter that the piece was cut from."""
        return Region(self._start, self.size, piece)

    def spans(self) -> Iterator[Span]:
        """Where these elements lie in the flattened parameter, in the region's own order."""
        if self._piece is None:
            yield Span(self._start, self.size)
            return
        offset = 0
        for span in self._piece.spans():
            first, last = max(offset, self._start), min(offset + span.size, self._start + self.size)
            if first < last:
                yield Span(span.start + first - offset, last - first)
            offset += span.size

    def read(self, whole: Tensor) -> Tensor:
        """These elements of a tensor that has the parameter's shape, as a vector."""
        source = whole if self._piece is None else self._piece.read(whole)
        return source.reshape(-1)[self._start : self._start + self.size]

    def write(self, whole: Tensor, local: Tensor) -> None:
        """Copy a tensor that holds this region into a contiguous one of the parameter's shape."""
        for start, part in self.split(local):
            whole.view(-1)[start : start + part.numel()].copy_(part.reshape(-1))

    def split(self, local: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Cut a tensor that holds this region into views, each with the start of its span."""
        if self._piece is None:
            yield self._start, local
            return
        spans = list(self.spans())
        parts = local.view(-1).split([span.size for span in spans]) if spans else ()
        yield from zip((span.start for span in spans), parts, strict=True)
