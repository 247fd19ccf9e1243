"""Which epoch a loader is in, and how far into it."""

from typing import Any, NamedTuple

from stoke_like.runtime.warning import warn_the_script

# Counts of what has been consumed, the same on all ranks. Empty at the start of an epoch.
Position = tuple[int, ...]
# Everything that a position's meaning depends on, such as the kind of order and the dataset's
# length. A loader's saved state has it under the key "layout".
Ordering = dict[str, Any]


class ResumePoint(NamedTuple):
    """A place from which a loader can go on."""

    epoch: int
    position: Position = ()
    ordering: Ordering | None = None

    def why_incompatible(self, ordering: Ordering) -> str | None:
        """Say why the position means nothing under `ordering`, or return None if it holds."""
        if not self.position or self.ordering is None or self.ordering == ordering:
            return None
        changes = ", ".join(
            f"{key} was {self.ordering.get(key)} and is {ordering.get(key)}"
            for key in sorted({*self.ordering, *ordering})
            if self.ordering.get(key) != ordering.get(key)
        )
        return (
            f"The loader's position in epoch {self.epoch} cannot carry over ({changes}), so that "
            f"epoch starts again and repeats samples. Resume with the set-up that saved it, or "
            f"from a checkpoint taken between epochs."
        )


class Pass:
    """One iteration over a loader: where it started, how far it is, and if it was trained on."""

    def __init__(self, start: ResumePoint, outer: "Pass | None" = None) -> None:
        self.start = start
        self.epoch = start.epoch
        self.ordering = start.ordering
        self.position = start.position
        #: What is added to `epoch` where it seeds something: see `Course`.
        self.first_epoch = 0
        #: The pass over the same loader that was under way when this one began.
        self.outer = outer
        #: Whether one of its batches has had a backward.
        self.trained_on = False
        #: Whether it has begun and not yet ended.
        self.live = False
        #: Whether it has run to its end.
        self.exhausted = False

    def begin(self, ordering: Ordering) -> Position:
        """Record the source's `ordering`, and return the position at which the source starts.

        If the loaded position does not fit that ordering, this warns and starts the epoch again.
        """
        if reason := self.start.why_incompatible(ordering):
            warn_the_script(reason)
            self.start = ResumePoint(self.epoch)
            self.position = ()
        self.ordering = ordering
        return self.start.position

    def resume_point(self) -> ResumePoint:
        """Return where a resumed run goes on. A pass that was left untrained is repeated."""
        if not (self.live or self.trained_on):
            return self.start
        return ResumePoint(self.epoch, self.position, self.ordering)


class Cursor:
    """Keeps track of a loader's passes, and decides where each one starts.

    A pass counts as an epoch if it runs to its end or is trained on. One that was only looked at,
    as by `next(iter(loader))`, leaves no trace.
    """

    def __init__(self, start: ResumePoint) -> None:
        #: The pass that was last opened or yielded a batch. Between epochs, the one to come.
        self.newest = Pass(start)

    @property
    def latest(self) -> Pass:
        """The pass that says where the loader is.

        That is the newest, unless the newest is an evaluation that has ended inside a training
        pass.
        """
        newest, outer = self.newest, self.newest.outer
        if outer and outer.live and outer.trained_on and not (newest.live or newest.trained_on):
            return outer
        return newest

    def open(self) -> Pass:
        """Begin a pass: the next epoch if the latest was trained on, and else the same again."""
        last = self.latest
        start = ResumePoint(last.epoch + 1) if last.trained_on else last.start
        self.newest = Pass(start, outer=last if last.live else last.outer)
        self.newest.live = True
        return self.newest

    def close(self, this_pass: Pass, exhausted: bool) -> None:
        """End `this_pass`. `exhausted` says that it ran to its end, and was not left early."""
        counts = this_pass is self.latest
        outer, this_pass.outer = this_pass.outer, None
        outer = outer if outer and outer.live and not this_pass.trained_on else None
        if exhausted:
            self.newest = Pass(ResumePoint(this_pass.epoch + 1), outer)
        elif counts:
            self.newest = outer or this_pass
        this_pass.live, this_pass.exhausted = False, exhausted

    def moved_to(self, epoch: int) -> "Cursor":
        """Return a cursor whose next pass is `epoch`.

        If that is so already, it is this cursor, so that a loop which sets the epoch before each
        pass does not lose a loaded position.
        """
        if epoch == self.latest.epoch and not self.latest.trained_on:
            return self
        return Cursor(ResumePoint(epoch))
