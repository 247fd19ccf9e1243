"""Which epoch a loader is in, and how far into it."""

import warnings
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

    def __init__(self, start: Mark, outer: "Progress | None" = None) -> None:
        self.start = start
        self.epoch = start.epoch
        self.layout = start.layout
        self.position = start.position
        self.outer = outer
        self.claimed = False
        self.live = False

    def begin(self, layout: Layout) -> Position:
        """Where the source starts, now that it knows how its data is laid out."""
        if obstacle := self.start.obstacle(layout):
            warnings.warn(obstacle, StokeWarning, stacklevel=2)
            self.start = Mark(self.epoch)
            self.position = ()
        self.layout = layout
        return self.start.position

    def mark(self) -> Mark:
        if not (self.live or self.claimed):
            return self.start
        return Mark(self.epoch, self.position, self.layout)


class Cursor:
    """Decides where each pass starts. A pass that was only looked at leaves no trace."""

    def __init__(self, start: Mark) -> None:
        self.newest = Progress(start)

    @property
    def latest(self) -> Progress:
        """The pass that counts: not an evaluation that has ended inside a training pass."""
        newest, outer = self.newest, self.newest.outer
        if outer and outer.live and outer.claimed and not (newest.live or newest.claimed):
            return outer
        return newest

    def open(self) -> Progress:
        last = self.latest
        start = Mark(last.epoch + 1) if last.claimed else last.start
        self.newest = Progress(start, outer=last if last.live else last.outer)
        self.newest.live = True
        return self.newest

    def close(self, progress: Progress, exhausted: bool) -> None:
        counts = progress is self.latest
        outer, progress.outer = progress.outer, None
        outer = outer if outer and outer.live and not progress.claimed else None
        if exhausted:
            self.newest = Progress(Mark(progress.epoch + 1), outer)
        elif counts:
            self.newest = outer or progress
        progress.live = False

    def moved_to(self, epoch: int) -> "Cursor":
        """A loop that names the epoch it is about to run must not lose a loaded position."""
        if epoch == self.latest.epoch and not self.latest.claimed:
            return self
        return Cursor(Mark(epoch))
