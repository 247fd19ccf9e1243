"""The batches that the loop has in hand, and what it has done with them so far.

The record belongs to the process and not to a Stoke, because a filler must count for nothing in
every model that it reaches, whichever Stoke made the loader. `IN_HAND` is its one instance.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled

from stoke_like.data.course import Course
from stoke_like.data.passes import Pass
from stoke_like.runtime.nests import tensors_in
from stoke_like.runtime.warning import warn_the_script

UNEVEN = (
    "This micro-batch draws on several batches, of which some are short or fillers and others are "
    "not. No one weight is right for all of them, so the update can differ from that of one "
    "process, and a filler's repeated samples count. Pass drop_last=True to the loaders."
)
# How many passes are remembered after their end, and how many unused batches of each.
_ENDED_KEPT, _WAITING_KEPT = 8, 256


class Batch:
    """What a loader knows about a batch that it has yielded."""

    __slots__ = (
        "drawn_at",
        "evaluated",
        "feed",
        "filler",
        "held",
        "number",
        "of_pass",
        "rows",
        "samples",
        "seen_at",
        "used_by",
    )

    def __init__(self, samples: int, feed: "Feed", drawn_at: int) -> None:
        #: How many real samples it has.
        self.samples = samples
        #: Whether it has none, and only keeps this rank in step with the others.
        self.filler = samples == 0
        self.feed = feed
        self.of_pass = feed.of_pass
        #: Its place among the batches of its pass, from 1.
        self.number = feed.drawn
        #: The first dimension of its first tensor, which a filler has too.
        self.rows = 0
        #: Whether it has tensors, and all of them still exist.
        self.held = False
        #: When it was yielded and when a forward last had it, by `BatchesInHand.clock`, or 0.
        self.drawn_at, self.seen_at = drawn_at, 0
        #: Whether that forward was in eval mode and without gradients, or it was drawn without.
        self.evaluated = False
        #: What stands for each Stoke that has trained on it.
        self.used_by: tuple[object, ...] = ()

    @property
    def fill(self) -> float:
        """Its samples as a share of a whole batch of its loader."""
        return self.samples / (self.feed.whole or 1)

    def __repr__(self) -> str:
        return f"Batch(samples={self.samples})"


class Feed:
    """One pass as the loop takes it: the batches that it has yielded, and their use."""

    latest: Batch

    def __init__(self, of_pass: Pass, course: Course, whole: int, opened_at: int) -> None:
        self.of_pass = of_pass
        self.course = course
        #: When it began, and when it yielded the batch before its latest.
        self.opened_at, self.previous_at = opened_at, 0
        #: The samples of a whole batch: the batch size, or the most that one has had.
        self.whole = whole
        #: How many batches it has yielded, and how many of those have lost a tensor since.
        self.drawn = self.released = 0
        #: Whether one of them was short or a filler.
        self.uneven = False
        #: Those that the loop is not done with, oldest first.
        self.waiting: deque[Batch] = deque(maxlen=_WAITING_KEPT)
        #: The batch last trained on, when that was, `drawn` then, and how many of those were new.
        self.last_used: Batch | None = None
        self.used_at = self.drawn_when_used = self.drawn_for_last = 0
        #: Whether several were drawn before the first backward, as by a loop that prefetches.
        self.ahead = False
        #: Whether the last forward had a batch other than the latest, which shows such a loop.
        self.lags = False
        #: How many were drawn for a backward without being seen in any forward.
        self.suspected = 0
        #: Whether it is taken to feed training, which is more than counting as an epoch.
        self.trains = False

    def mark_trained(self) -> None:
        """Record that the pass feeds training."""
        self.trains = True
        self.count_as_epoch()

    def count_as_epoch(self) -> None:
        """Make the pass count as an epoch, even if it is cut off."""
        self.of_pass.trained_on = self.course.trained = True
        self.course.new = False

    def drop_seen(self) -> None:
        """Stop waiting for the batches that a forward has had, since the loop has moved on."""
        waiting = self.waiting
        while waiting and waiting[0].seen_at:
            waiting.popleft()


class _Origin(weakref.ref[Tensor]):
    """The batch that a tensor came in. An attribute would be saved and copied with the tensor."""

    __slots__ = ("batch", "key")
    batch: Batch
    key: int


class BatchesInHand:
    """Knows the passes under way, their batches, and the batch that any live tensor came in."""

    def __init__(self) -> None:
        #: What is called with each new batch and its data.
        self.on_new_batch: list[Callable[[Batch, Any], object]] = []
        #: The passes under way that have yielded a batch, with the most recent last.
        self.live: dict[Feed, None] = {}
        #: The last pass that has ended, for each of a few loaders.
        self.ended: dict[Course, Feed] = {}
        #: Orders events. The others are the times of the last draw or end of a pass, and backward.
        self.clock = self.moved_at = self.backward_at = 0
        #: Whether the last batch was a filler, until something shows that the loop allows for it.
        self.filler_is_unnoticed = False
        self._origins: dict[int, _Origin] = {}
        # Batches drawn for the last backward that no forward has had: whether one is enough to
        # make its pass count, and whether it would have needed another weight.
        self._suspects: list[tuple[Batch, bool, bool]] = []
        self._in_doubt = False

    def tick(self) -> int:
        """Return a time that is later than all before."""
        self.clock += 1
        return self.clock

    def open(self, of_pass: Pass, course: Course, batch_size: int | None) -> Feed:
        """Begin the record of a pass."""
        return Feed(of_pass, course, batch_size or 0, self.tick())

    def set_current(self, data: Any, samples: int, feed: Feed) -> None:
        """Record `data` as the current batch of a pass."""
        if self._suspects or self._in_doubt:
            self._judge_suspects()
            self.warn_of_doubts()
        self.clock = self.moved_at = now = self.clock + 1
        feed.previous_at = feed.latest.drawn_at if feed.drawn else 0
        feed.drawn += 1
        feed.latest = batch = Batch(samples, feed, now)
        if samples != feed.whole:
            feed.uneven |= feed.whole > 0 or not samples
            feed.whole = max(feed.whole, samples)
        if feed.waiting:
            feed.drop_seen()
        batch.evaluated = not is_grad_enabled()
        feed.waiting.append(batch)
        if len(self.live) != 1 or feed not in self.live:
            self.live.pop(feed, None)
            self.live[feed] = None
        for tensor in tensors_in(data):
            origin = _Origin(tensor, self._forget)
            origin.key, origin.batch = id(tensor), batch
            self._origins[origin.key] = origin
            if not batch.held:
                batch.rows, batch.held = rows_of(tensor), True
        self.filler_is_unnoticed = batch.filler and data is not None
        for listener in self.on_new_batch:
            listener(batch, data)

    def close(self, feed: Feed) -> None:
        """Record that a pass has ended."""
        self._judge_suspects()
        if feed in self.live:
            del self.live[feed]
            self.moved_at = self.tick()
            feed.drop_seen()
            self.ended.pop(feed.course, None)
            self.ended[feed.course] = feed
            if len(self.ended) > _ENDED_KEPT:
                del self.ended[next(iter(self.ended))]

    def current(self) -> list[Batch]:
        """The current batch of each pass under way, with the most recent last."""
        return [feed.latest for feed in self.live]

    def latest(self) -> Batch | None:
        """The batch most recently yielded by a pass that is still under way."""
        return next(reversed(self.live)).latest if self.live else None

    def is_idle(self) -> bool:
        """Whether no batch is left, and no loader has moved since the last backward."""
        return not (self.live or self._origins) and self.moved_at <= self.backward_at

    def tails(self) -> list[Feed]:
        """The finished passes whose last batches a loop that prefetches has yet to work on."""
        return [
            feed
            for feed in list(self.ended.values())
            if feed.lags and feed.waiting and feed.of_pass.exhausted
            if not feed.latest.seen_at or (feed.latest.seen_at > self.moved_at and not self.live)
        ]

    def batch_of(self, inputs: Any) -> Batch | None:
        """The batch that holds one of the tensors in `inputs`, or of which one is a view."""
        return next(iter(self.batches_of(inputs)), None)

    def batches_of(self, inputs: Any) -> list[Batch]:
        """All batches that `batch_of` could name, each once."""
        found: list[Batch] = []
        if origins := self._origins:
            for tensor in tensors_in(inputs):
                origin = origins.get(id(tensor)) or origins.get(id(tensor._base))
                if origin and origin.batch not in found:
                    found.append(origin.batch)
        return found

    def is_early(self, batch: Batch) -> bool:
        """Whether it was drawn before some pass under way began, as a peek at a loader is."""
        return any(batch.drawn_at < feed.opened_at for feed in list(self.live))

    def mark_trained_on(self, batch: Batch, by: object = None) -> None:
        """Record that a batch has had a backward, so that its pass counts even if it is cut off."""
        feed = batch.feed
        if feed.last_used is None:
            feed.ahead = feed.drawn > 1
            feed.mark_trained()
        if feed.used_at != self.backward_at:
            feed.drawn_for_last = feed.drawn - feed.drawn_when_used
        feed.last_used, feed.used_at, feed.drawn_when_used = batch, self.backward_at, feed.drawn
        if by not in batch.used_by:
            batch.used_by += (by,)
        waiting = feed.waiting
        while waiting and waiting[0].number <= batch.number:
            waiting.popleft()
        self.filler_is_unnoticed = False

    def suspect_others(self, members: Sequence[Batch], *, weights_matter: bool) -> None:
        """Note the batches that were drawn for a backward on `members`, but are not among them.

        They may have gone into the loss unseen, or be about to be evaluated. The next draw tells.
        """
        feeds = {batch.feed for batch in members}
        for batch in self.current():
            if batch.feed in feeds or batch.seen_at or batch.drawn_at < self.backward_at:
                continue
            early = self.is_early(batch)
            zipped = not early and any(member.number == 1 for member in members)
            uneven = weights_matter and not early and any(m.fill != batch.fill for m in members)
            self._suspects.append((batch, zipped, uneven))

    def warn_of_doubts(self) -> None:
        """Warn if a batch that may have been trained on unseen would have needed another weight."""
        if self._in_doubt:
            self._in_doubt = False
            warn_the_script(UNEVEN)

    def warn_of_unnoticed_filler(self) -> None:
        """Warn if the pass that has just ended had a filler that its loop took for data."""
        if self.filler_is_unnoticed and not self.live:
            self.filler_is_unnoticed = False
            warn_the_script(
                "The last pass ended with a filler batch on this rank, whose samples are repeats, "
                "and results collected over it count them. Call s.gather inside the loop, or leave "
                "a batch out when s.is_filler."
            )

    def _judge_suspects(self) -> None:
        """Count a pass as trained on if it is drawn from in step with training, and not once."""
        suspects, self._suspects = self._suspects, []
        for batch, zipped, uneven in suspects:
            if not (batch.seen_at or batch.evaluated):
                batch.feed.suspected += 1
                if zipped or batch.feed.suspected > 1:
                    batch.feed.mark_trained()
                    self._in_doubt |= uneven

    def _forget(self, origin: _Origin) -> None:
        self._origins.pop(origin.key, None)
        batch = origin.batch
        if batch.held:
            batch.held = False
            batch.feed.released += 1


def rows_of(tensor: Tensor | None) -> int:
    """Return the first dimension of `tensor`, or 0 if it has none."""
    try:
        return 0 if tensor is None else tensor.size(0)
    except IndexError:
        return 0


IN_HAND = BatchesInHand()
current_batch = IN_HAND.latest
batch_of = IN_HAND.batch_of
