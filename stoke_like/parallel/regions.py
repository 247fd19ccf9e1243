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
    The spans ascend, so the piece has its elements in the tensor's own order.
    """

    shape: tuple[int, ...]
    dim: int
    kept: tuple[Span, ...]

    def __attrs_post_init__(self) -> None:
        if any(a.start + a.size > b.start for a, b in itertools.pairwise(self.kept)):
            raise ValueError(f"The spans of a piece must ascend, unlike {self.kept}.")

    @property
    def own_shape(self) -> torch.Size:
        """The shape of the piece."""
        length = sum(span.size for span in self.kept)
        return torch.Size((*self.shape[: self.dim], length, *self.shape[self.dim + 1 :]))

    def read(self, whole: Tensor) -> Tensor:
        """The piece of `whole`, as a contiguous copy."""
        parts = [whole.narrow(self.dim, *span) for span in self.kept]
        return torch.cat(parts, self.dim).contiguous()

    def write(self, whole: Tensor, own: Tensor) -> None:
        """Copy a tensor of the piece's shape to its place in `whole`."""
        parts = own.split([span.size for span in self.kept], self.dim)
        for span, part in zip(self.kept, parts, strict=True):
            whole.narrow(self.dim, *span).copy_(part)

    def positions(self, own: Tensor) -> Tensor:
        """Where the elements at these indices of the flat piece lie in the flattened tensor."""
        rows = self.as_rows()
        columns = [torch.arange(at, at + size, device=own.device) for at, size in self.kept]
        kept, inner = torch.cat(columns), rows.length // self.shape[self.dim]
        return own // rows.own * rows.length + kept[own % rows.own // inner] * inner + own % inner

    def as_rows(self) -> "_Rows":
        """The tensor as a matrix, of which the piece is some columns."""
        inner = math.prod(self.shape[self.dim + 1 :])
        columns = [Span(start * inner, size * inner) for start, size in self.kept]
        return _Rows(self.shape[self.dim] * inner, sum(span.size for span in columns), columns)


class _Rows(NamedTuple):
    """A piece as the same `columns` of each row. A row has `length` elements, and keeps `own`."""

    length: int
    own: int
    columns: list[Span]

    def kept_before(self, position: int) -> int:
        """How many of the piece's elements lie before that one of the flattened tensor."""
        rows, column = divmod(position, self.length)
        return rows * self.own + sum(min(max(column - at, 0), size) for at, size in self.columns)


class _Stripe(NamedTuple):
    """`height` spans of `size` elements, one in each row, from `in_whole` and `in_region` on."""

    in_whole: int
    in_region: int
    size: int
    height: int


@attrs.frozen
class Region:
    """`size` consecutive elements of a flattened parameter, or of its flattened `piece`.

    A piece that is cut along a later dimension has a span in every row. Only `spans` and `split`
    go through them one by one; all other methods take a few strided copies.
    """

    _start: int
    size: int
    _piece: Piece | None = None

    def within(self, piece: Piece) -> "Region":
        """This region of a piece, as one of the parameter that the piece was cut from."""
        return Region(self._start, self.size, piece)

    def in_piece(self) -> tuple[Piece | None, Span]:
        """Its piece, if it has one, and its span of that. `Region(*span, piece)` is this region."""
        return self._piece, Span(self._start, self.size)

    def part(self, span: Span) -> "Region":
        """A span of these elements, which is counted in the region's own order."""
        return Region(self._start + span.start, span.size, self._piece)

    @property
    def is_cut(self) -> bool:
        """Whether it is a region of a piece."""
        return self._piece is not None

    @property
    def is_scattered(self) -> bool:
        """Whether its piece has a span in each of several rows."""
        return self._piece is not None and math.prod(self._piece.shape[: self._piece.dim]) > 1

    def bounds(self) -> Span:
        """The shortest span of the flattened parameter that has all these elements."""
        if self._piece is None or not self.size:
            return Span(self._start, self.size)
        length, stripes = self._piece.as_rows().length, list(self._stripes())
        first = min(stripe.in_whole for stripe in stripes)
        last = max(s.in_whole + (s.height - 1) * length + s.size for s in stripes)
        return Span(first, last - first)

    def clip(self, span: Span) -> tuple[slice, "Region"]:
        """Those of these elements that lie in a span of the flattened parameter.

        They are consecutive in this region. Returns their place in it, and their own region.
        """
        first, last = span.start, span.start + span.size
        if self._piece is not None and self.size:
            first, last = map(self._piece.as_rows().kept_before, (first, last))
        first, last = (min(max(at - self._start, 0), self.size) for at in (first, last))
        return slice(first, last), self.part(Span(first, last - first))

    def positions(self, own: Tensor) -> Tensor:
        """Where the elements at these indices of the region lie in the flattened parameter."""
        own = own + self._start
        return own if self._piece is None else self._piece.positions(own)

    def spans(self) -> Iterator[Span]:
        """Where these elements lie in the flattened parameter, in the region's own order."""
        if self._piece is None:
            return iter([Span(self._start, self.size)])
        length = self._piece.as_rows().length
        spans = (
            Span(stripe.in_whole + row * length, stripe.size)
            for stripe in self._stripes()
            for row in range(stripe.height)
        )
        return iter(sorted(spans))

    def read(self, whole: Tensor, start: int = 0) -> Tensor:
        """These elements of a tensor that has the parameter's shape, as a vector.

        With `start`, `whole` has only the flattened parameter's elements from there on.
        """
        flat = whole.reshape(-1)
        if self._piece is None:
            return flat[self._start - start : self._start - start + self.size]
        local = flat.new_empty(self.size)
        for there, here in self._views(flat, start, local):
            here.copy_(there)
        return local

    def write(self, whole: Tensor, local: Tensor, start: int = 0) -> None:
        """Copy a tensor that holds this region into a contiguous `whole`, as `read` takes it."""
        flat, local = whole.view(-1), local.reshape(-1)
        if self._piece is None:
            flat[self._start - start : self._start - start + local.numel()].copy_(local)
            return
        for there, here in self._views(flat, start, local):
            there.copy_(here)

    def split(self, local: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Cut a tensor that holds this region into views, each with the start of its span."""
        if self._piece is None:
            yield self._start, local
            return
        spans = list(self.spans())
        parts = local.reshape(-1).split([span.size for span in spans]) if spans else ()
        yield from zip((span.start for span in spans), parts, strict=True)

    def _stripes(self) -> Iterator[_Stripe]:
        """For each kept span, its part of the first row, of the whole rows, and of the last."""
        assert self._piece is not None
        rows, at, end = self._piece.as_rows(), self._start, self._start + self.size
        while at < end:
            row, first = divmod(at, rows.own)
            last = min(rows.own, first + end - at)
            count = (end - at) // rows.own if last - first == rows.own else 1
            before = 0
            for column in rows.columns:
                low, high = max(first, before), min(last, before + column.size)
                if low < high:
                    in_whole = row * rows.length + column.start + low - before
                    yield _Stripe(in_whole, at - self._start + low - first, high - low, count)
                before += column.size
            at += count * (last - first)

    def _views(self, flat: Tensor, start: int, local: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each stripe as a view of `flat`, which begins at element `start`, and of `local`."""
        assert self._piece is not None
        rows = self._piece.as_rows()
        for in_whole, in_region, size, count in self._stripes():
            there = flat.narrow(0, in_whole - start, (count - 1) * rows.length + size)
            here = local.narrow(0, in_region, (count - 1) * rows.own + size)
            yield there.unfold(0, size, rows.length), here.unfold(0, size, rows.own)
