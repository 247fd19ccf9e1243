"""The batches that `is_filler`, `gather` and `log` are about. `FOCUS` is the one instance."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from stoke_like.data.in_hand import IN_HAND, Batch, rows_of
from stoke_like.runtime.nests import tensors_in
from stoke_like.runtime.warning import warn_the_script


class Focus:
    """Follows what the loop is working on: what it last computed with, or else has just drawn."""

    def __init__(self) -> None:
        self._batches: Sequence[Batch] = ()
        self._set_at = 0
        # Whether the next forward starts anew, and does not add its batches to these.
        self._settled = True
        self._outputs = WeakTensorKeyDictionary()
        self._logged: Batch | None = None

    def on_forward(self, batches: Sequence[Batch], now: int) -> None:
        """Record the batches of a forward."""
        if not self._settled and self._set_at > IN_HAND.moved_at:
            # Without those of a pass that has ended, which a loop over a list goes through in turn.
            earlier = [b for b in self._batches if b not in batches and b is b.feed.latest]
            batches = [*(batch for batch in earlier if batch.of_pass.live), *batches]
        self._batches, self._set_at, self._settled = batches, now, False

    def settle_on(self, batches: Sequence[Batch], now: int) -> None:
        """Record the batches of a loss or a backward, which replace those of the forwards."""
        self._batches, self._set_at, self._settled = batches, now, True

    def on_output(self, output: Any, batches: Sequence[Batch]) -> None:
        """Remember which batches the tensors of `output` were computed from."""
        for tensor in tensors_in(output):
            self._outputs[tensor] = batches

    def is_filler(self) -> bool:
        """Whether the loop is working on fillers alone."""
        return _all_fillers(self._current(), "s.is_filler is False")

    def counts_in_log(self) -> bool:
        """Whether this rank's values count in a call of `log`."""
        batches, before = self._current(), self._logged
        self._logged = batch = batches[-1] if batches else None
        if batch is None or not all(b.filler for b in batches):
            return True
        IN_HAND.filler_is_unnoticed = False
        # After the end of a pass, only a loop that logs every batch is still logging this one.
        follows = before and before.feed is batch.feed and before.number == batch.number - 1
        return not (batch.of_pass.live or follows)

    def for_gather(self, nest: Any) -> tuple[bool | Callable[[Any], bool], int | None]:
        """Return whether to leave `nest` out, or a test for each part, and its batch's rows."""
        tensors = list(tensors_in(nest))
        known = [batch for tensor in tensors for batch in self._sources(tensor)]
        batches = known or self._current()
        self._settled = True
        if not known:
            # What is gathered after the end of a pass may have been collected over all of it.
            rows = rows_of(tensors[0]) if tensors else len(nest) if type(nest) is list else 0
            batches = [batch for batch in batches if batch.of_pass.live or batch.rows == rows]
        outcome = "s.gather keeps this rank's rows, with any repeats"
        size = batches[0].rows or None if batches else None
        if known and len({batch.filler for batch in known}) > 1:
            return lambda part: _all_fillers(self._sources(part) or known, outcome), size
        return _all_fillers(batches, outcome), size

    def _sources(self, part: Any) -> Sequence[Batch]:
        if not isinstance(part, Tensor):
            return ()
        found: Sequence[Batch] = IN_HAND.batches_of(part) or self._outputs.get(part, ())
        return found

    def _current(self) -> Sequence[Batch]:
        if self._batches and self._set_at > IN_HAND.moved_at:
            return self._batches
        drawn = []
        tails = [feed for feed in IN_HAND.tails() if feed.latest.held]
        behind = {feed.course for feed in tails}
        for feed in (*tails, *(feed for feed in list(IN_HAND.live) if feed.course not in behind)):
            if feed.lags and feed.waiting:
                drawn.append(feed.waiting[0])
            elif feed.latest.drawn_at > self._set_at and not IN_HAND.is_early(feed.latest):
                drawn.append(feed.latest)
        # Batches are in use together if they have been drawn in turns, as zip draws them.
        newest = max(drawn, key=lambda batch: batch.feed.latest.drawn_at, default=None)
        since = newest.feed.previous_at if newest else 0
        together = [batch for batch in drawn if batch.feed.latest.drawn_at > since]
        return together or IN_HAND.current()[-1:]


def _all_fillers(batches: Sequence[Batch], outcome: str) -> bool:
    """Whether there are batches, and only fillers. If some are, a warning gives the `outcome`."""
    fillers = sum(batch.filler for batch in batches)
    if batches:
        IN_HAND.filler_is_unnoticed = False
    if 0 < fillers < len(batches):
        warn_the_script(
            f"The loop has several batches in hand, of which only some are fillers, so {outcome}. "
            f"Ask stoke_like.data.batch_of(x).filler of each batch, and gather each result right "
            f"after its forward, or pass drop_last=True to the loaders."
        )
    return 0 < fillers == len(batches)


FOCUS = Focus()
