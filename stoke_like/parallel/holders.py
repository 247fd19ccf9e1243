"""Which rank has which span of a tensor, in a form that does not grow with the number of ranks."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs

from stoke_like.parallel.regions import Piece, Region, Span


class Progression(NamedTuple):
    """Adjacent spans of `size` elements from `start` on, one for each of `ranks` ranks.

    The first is with rank `first`, and each later one with the rank `step` further on. Even shards
    make one progression, however many there are.
    """

    start: int
    size: int
    ranks: int
    first: int
    step: int

    @classmethod
    def of(cls, span: Span, rank: int) -> "Progression":
        """The progression of one rank's span, which must not be empty."""
        return cls(span.start, span.size, 1, rank, 0)

    @property
    def span(self) -> Span:
        """All its elements."""
        return Span(self.start, self.size * self.ranks)

    def within(self, span: Span) -> Iterator[tuple[int, Span]]:
        """Each rank that has any element of `span`, with that rank's own span."""
        begin = max(0, (span.start - self.start) // self.size)
        end = min(self.ranks, -((self.start - span.start - span.size) // self.size))
        for index in range(begin, end if span.size else 0):
            yield self.first + index * self.step, Span(self.start + index * self.size, self.size)


def joined(progressions: Iterable[Progression]) -> list[Progression]:
    """The same spans in ascending order, with each progression joined to one that it continues."""
    result: list[Progression] = []
    for later in sorted(progressions):
        if result:
            last = result[-1]
            step = later.first - last.first - (last.ranks - 1) * last.step
            is_adjacent = sum(last.span) == later.start and last.size == later.size
            if is_adjacent and all(p.ranks == 1 or p.step == step for p in (last, later)):
                result[-1] = last._replace(ranks=last.ranks + later.ranks, step=step)
                continue
        result.append(later)
    return result


@attrs.define
class Holders:
    """The regions that some ranks hold of one tensor. Iterating gives each rank with its region."""

    _by_piece: dict[Piece | None, list[Progression]] = attrs.Factory(dict)

    @classmethod
    def of(cls, region: Region, rank: int) -> "Holders":
        """One rank with its region, or nobody if that is empty."""
        piece, span = region.in_piece()
        return cls({piece: [Progression.of(span, rank)]} if region.size else {})

    def merge(self, other: "Holders") -> "Holders":
        """Add the holders of `other` to these, and return them."""
        for piece, theirs in other._by_piece.items():
            self._by_piece[piece] = joined([*self._by_piece.get(piece, ()), *theirs])
        return self

    @property
    def size(self) -> int:
        """The number of elements that they hold together."""
        return sum(p.span.size for of_piece in self._by_piece.values() for p in of_piece)

    def __iter__(self) -> Iterator[tuple[int, Region]]:
        for piece, progressions in self._by_piece.items():
            for progression in progressions:
                for rank, span in progression.within(progression.span):
                    yield rank, Region(span.start, span.size, piece)
