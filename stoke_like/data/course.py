"""The sequence of orders that a loader follows, and how far along it is."""

from collections.abc import Callable

from stoke_like.data.passes import Cursor, ResumePoint
from stoke_like.runtime.warning import warn_the_script


class Course:
    """A loader's seed and cursor, which outlive it so that a successor can go on from there.

    Epoch `e` is shuffled by `seed` and `first_epoch + e`. A loader that replaces another takes its
    seed, and its next epoch as `first_epoch`. A loader that is built for each epoch thus has the
    orders of one that is kept, so a resumed run need not know which of the two it has.
    """

    def __init__(self, seed: int, *, given_seed: bool = False) -> None:
        self.seed = self._plain_seed = seed
        self.first_epoch = 0
        self.cursor = Cursor(ResumePoint(0))
        #: Whether the seed is that of the user's generator.
        self.given_seed = given_seed
        #: Whether the seed and `first_epoch` are settled, whatever other loaders there have been.
        self.fixed = given_seed
        #: Whether a pass has had a backward, or has finished the epoch of one that had.
        self.trained = False
        #: Whether no pass has counted yet, and no position has been loaded.
        self.new = True
        #: How often a batch may have been trained on, after its pass was dropped.
        self.suspected = 0
        #: Set by the registry until the first batch. It looks for a loader that this one replaces.
        self.succeed: Callable[[], None] | None = None
        #: Set by the registry until first use. It looks for a saved position that has come free.
        self.reclaim: Callable[[], None] | None = None
        #: A warning for the first pass, unless an epoch is set before it.
        self.caution: str | None = None

    @property
    def next_epoch(self) -> int:
        """The `first_epoch` of a successor."""
        latest = self.cursor.latest
        return self.first_epoch + latest.epoch + latest.trained_on

    def goes_on_from(self, other: "Course") -> bool:
        """Whether it is `other`, or has taken over from it."""
        follows = self.seed == other.seed and self.first_epoch >= other.next_epoch > 0
        return self is other or follows

    def look_for_position(self) -> None:
        """Take over a loaded position from a loader that has gone since this one was made."""
        reclaim, self.reclaim = self.reclaim, None
        if reclaim is not None:
            reclaim()

    def look_for_predecessor(self) -> None:
        """Go on from a loader that is gone, if there is one and no batch has been read yet."""
        if self.succeed is not None:
            self.succeed()

    def begin(self) -> None:
        """Settle the seed, since a pass is about to read its first batch."""
        self.look_for_predecessor()
        self.succeed = None
        caution, self.caution = self.caution, None
        if caution and not self.next_epoch:
            warn_the_script(caution)

    def finish_pass(self, *, empty: bool) -> None:
        """Record that a pass has run to its end. One resumed after its last batch is `empty`."""
        self.new = False
        self.trained |= empty

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass. A new loader then shuffles as if it were the only one."""
        self.look_for_position()
        if self.new:
            self.seed, self.first_epoch, self.fixed = self._plain_seed, 0, True
        self.caution = None
        self.cursor = self.cursor.moved_to(epoch)

    def restore(self, seed: int, first_epoch: int, point: ResumePoint) -> None:
        """Go on from a saved state."""
        self.seed, self.first_epoch, self.cursor = seed, first_epoch, Cursor(point)
        self.fixed, self.new, self.succeed, self.caution = True, False, None, None
        self.reclaim = None

    def reseed_run(self, seed: int) -> None:
        """Take the seed of a run that has been loaded as the one that `set_epoch` goes back to."""
        if not self.given_seed:
            self._plain_seed = seed
