"""Which epoch a loader is in, and how far into it."""

import warnings
from collections import deque
from typing import Any, NamedTuple

from stoke_like.errors import StokeWarning

# Counts of what has been consumed, the same on all ranks. Empty at the start of an epoch.
Position = tuple[int, ...]
# Everything that a position's meaning depends on.
Layout = dict[str, Any]


class Mark(NamedTuple):
    """A place from which a loader can go on."""

    epoch: int
    position: Position = ()
    layout: Layout | None = None

    def obstacle(self, layout: Layout) -> str | None:
        """Why the position means nothing under `layout`, if so."""
        if not self.position or self.layout is None or self.layout == layout:
            return None
        changes = ", ".join(
            f"{key} was {self.layout.get(key)} and is {layout.get(key)}"
            for key in sorted({*self.layout, *layout})
            if self.layout.get(key) != layout.get(key)
        )
        return (
            f"The loader's position in epoch {self.epoch} cannot carry over ({changes}), so that "
            f"epoch starts again and repeats samples. Resume with the set-up that saved it, or "
            f"from a checkpoint taken between epochs."
        )


class Progress:
    """One pass over a loader."""

    def __init__(self, start: Mark, memory: int, outer: "Progress | None" = None) -> None:
        self.start = start
        self.epoch = start.epoch
        self.layout = start.layout
        # The position before each recent batch, and then the position now.
        self.positions = deque([start.position], maxlen=memory + 1)
        self.outer = outer
        self.claimed = False
        self.live = False

    def begin(self, layout: Layout) -> Position:
        """Where the source starts, now that it knows how its data is laid out."""
        if obstacle := self.start.obstacle(layout):
            warnings.warn(obstacle, StokeWarning, stacklevel=2)
            self.start = Mark(self.epoch)
            self.positions[0] = ()
        self.layout = layout
        return self.start.position

    def marks(self) -> list[Mark]:
        if not (self.live or self.claimed):
            return [self.start]
        return [Mark(self.epoch, position, self.layout) for position in self.positions]


class Cursor:
    """Decides where each pass starts. A pass that was only looked at leaves no trace."""

    def __init__(self, start: Mark, memory: int) -> None:
        self.memory = memory
        self.newest = Progress(start, memory)
        self._earlier: deque[Mark] = deque(maxlen=memory)
        self._trained = False

    @property
    def latest(self) -> Progress:
        """The pass that counts: not an evaluation that has ended inside a training pass."""
        newest, outer = self.newest, self.newest.outer
        if outer and outer.live and outer.claimed and not (newest.live or newest.claimed):
            return outer
        return newest

    def open(self) -> Progress:
        last = self.latest
        start = last.start
        if last.claimed:
            start = Mark(last.epoch + 1)
            self._retire(last)
        self.newest = Progress(start, self.memory, outer=last if last.live else last.outer)
        self.newest.live = True
        return self.newest

    def close(self, progress: Progress, exhausted: bool) -> None:
        counts = progress is self.latest
        outer, progress.outer = progress.outer, None
        outer = outer if outer and outer.live and not progress.claimed else None
        if exhausted:
            if progress.claimed or not (self._trained or outer):
                self._retire(progress)
            self.newest = Progress(Mark(progress.epoch + 1), self.memory, outer)
        elif counts:
            self.newest = outer or progress
        progress.live = False

    def moved_to(self, epoch: int) -> "Cursor":
        """A loop that names the epoch it is about to run must not lose a loaded position."""
        if epoch == self.latest.epoch and not self.latest.claimed:
            return self
        cursor = Cursor(Mark(epoch), self.memory)
        cursor._trained = self._trained
        cursor._earlier.extend(self._marks()[:-1])
        return cursor

    def mark(self, back: int) -> Mark:
        marks = self._marks()
        if not 0 <= back < len(marks):
            raise ValueError(f"This loader can go back 0 to {len(marks) - 1} batches, not {back}.")
        return marks[-1 - back]

    def _marks(self) -> list[Mark]:
        return [m for m in self._earlier if m.epoch < self.latest.epoch] + self.latest.marks()

    def _retire(self, progress: Progress) -> None:
        while self._earlier and self._earlier[-1].epoch >= progress.epoch:
            self._earlier.pop()
        self._earlier.extend(progress.marks()[:-1])
        self._trained |= progress.claimed
