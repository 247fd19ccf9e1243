"""What the ranks have written into a checkpoint, as it is merged on the way to rank 0.

A *flat* index lists every span of every tensor in `state.json`. Where each rank has a shard of each
tensor, that is their product. A *divided* index, which needs format 3, leaves each rank's spans in
that rank's own file, and says only which rank has which elements.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import attrs

from stoke_like.checkpoint.snapshot import RankSnapshot, check_complete
from stoke_like.errors import CheckpointError
from stoke_like.parallel.holders import Progression, joined
from stoke_like.parallel.regions import Span

# An index of up to so many spans, or of two for each tensor, stays flat, for older readers.
_FLAT_SPANS = 1024

#: A span's file, its offset in that file, its first element and its number of elements.
Run = tuple[str, int, int, int]


class Census(NamedTuple):
    """How many tensors and spans some ranks are about to write."""

    tensors: int
    spans: int

    @classmethod
    def of(cls, snapshot: RankSnapshot) -> "Census":
        """One rank's. A tensor counts for the rank that has its first element."""
        starts = [start for _, start, _ in snapshot.spans]
        starts += [region.bounds().start for _, region, _ in snapshot.scattered]
        return cls(starts.count(0), len(starts))

    def merge(self, other: "Census") -> "Census":
        """The count of both."""
        return Census(self.tensors + other.tensors, self.spans + other.spans)

    @property
    def needs_divided_index(self) -> bool:
        """Whether a flat index of so many spans would be too large."""
        return self.spans > max(_FLAT_SPANS, 2 * self.tensors)


@attrs.define
class Index:
    """What a range of ranks has written: its part of the manifest and of `state.json`."""

    format_version: int
    #: Each file's size and checksum.
    files: dict[str, list[int]]
    #: Each tensor's type and shape, and its `runs` or its `writers`.
    tensors: dict[str, dict[str, Any]]
    optimizer_state: dict[str, Any]

    @classmethod
    def of(
        cls,
        snapshot: RankSnapshot,
        files: dict[str, list[int]],
        runs: dict[str, list[Run]],
        *,
        is_divided: bool,
    ) -> "Index":
        """One rank's, which has written its snapshot as these `files`."""
        tensors = {}
        for key, form in snapshot.tensors.items():
            own = runs.get(key, [])
            place = {"writers": _writers(own, snapshot.rank)} if is_divided else {"runs": own}
            tensors[key] = form | place
        version = max(snapshot.format_version, 3 if is_divided else 1)
        return cls(version, files, tensors, snapshot.optimizer_state)

    def merge(self, later: "Index") -> "Index":
        """Add what the next ranks have written, and return this index."""
        self.format_version = max(self.format_version, later.format_version)
        self.files |= later.files
        self.optimizer_state |= later.optimizer_state
        for key, theirs in later.tensors.items():
            if (ours := self.tensors.setdefault(key, theirs)) is theirs:
                continue
            if "runs" in ours:
                ours["runs"] += theirs["runs"]
            else:
                ours["writers"] = joined([*ours["writers"], *theirs["writers"]])
        return self

    def check(self) -> None:
        """Refuse an index of all ranks in which a tensor has a gap or an overlap."""
        for key, tensor in self.tensors.items():
            spans = [Span(*run[2:]) for run in tensor.get("runs", ())]
            spans += [progression.span for progression in tensor.get("writers", ())]
            check_complete(key, sum(span.size for span in spans), tensor["shape"])
            if any(sum(a) > b.start for a, b in itertools.pairwise(sorted(spans))):
                raise CheckpointError(f"several ranks have written the same elements of {key}.")


def _writers(runs: Iterable[Run], rank: int) -> list[Progression]:
    """A rank's spans, without the cuts between its files, which differ from rank to rank."""
    spans: list[Span] = []
    for start, size in sorted(run[2:] for run in runs):
        if spans and sum(spans[-1]) == start:
            spans[-1] = Span(spans[-1].start, spans[-1].size + size)
        else:
            spans.append(Span(start, size))
    return [Progression.of(span, rank) for span in spans]
