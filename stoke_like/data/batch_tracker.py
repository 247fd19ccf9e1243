"""Which of the batches in hand a Stoke's forward, loss and backward belong to."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stoke_like.data import inference
from stoke_like.data.collating import Unsure
from stoke_like.data.course import Course
from stoke_like.data.focus import FOCUS
from stoke_like.data.in_hand import IN_HAND, UNEVEN, Batch, rows_of
from stoke_like.runtime.autograd import graph_nodes
from stoke_like.runtime.nests import tensors_in
from stoke_like.runtime.warning import warn_the_script

_LOST = (
    "The model's inputs were computed from a batch that the loop has stored or prefetched, and it "
    "cannot be told from which, so a short batch or a filler gets a wrong weight. Give s.model or "
    "s.loss one of the batch's own tensors, or pass drop_last=True to the loader."
)
_UNSURE = (
    "collate_fn has returned fewer rows than it was given samples, and their shapes do not show "
    "whether it drops samples or packs them, so the batch is weighted by the samples that were "
    "read. Pass s.backward(loss, weight=...) with the number of things that the loss is a mean of."
)
_IN_DOUBT = (
    "The inputs seem to hold a batch that was evaluated for pseudo-labels, and that is not as full "
    "as the others. No one weight is right for them. Pass drop_last=True to the loaders."
)
_OTHER_SIZE = (
    "This micro-batch comes from a loader with a batch_size of its own, so an update does not have "
    "global_batch_size samples. Leave the loader's batch_size out, or give Stoke grad_accum_steps "
    "in place of global_batch_size."
)
# Forwards with gradients that never get a backward, as in an evaluation, must not pile up.
_FORWARDS_KEPT = 256


class _Forward:
    """The batches of one forward, and whether they were inferred and not seen in its inputs."""

    __slots__ = ("batches", "behind_output", "inferred", "rows", "tagged", "with_gradients")

    def __init__(self, batches: list[Batch], inferred: bool, with_gradients: bool) -> None:
        self.batches = batches
        #: Those that `gather` takes its output to be of.
        self.behind_output = batches
        self.inferred = inferred
        #: Of its first input, if its batches were inferred.
        self.rows = 0
        self.with_gradients = with_gradients
        #: Whether it can be found from a loss, in the metadata of its outputs' graph nodes.
        self.tagged = False


class BatchTracker:
    """Follows one Stoke from the forwards of a micro-batch to its backward."""

    def __init__(self) -> None:
        #: Whether an update has several micro-batches or ranks, without which weights cancel.
        self.weights_matter = True
        #: The loaders whose batches do not add up to the `global_batch_size` that was asked for.
        self.off_global_batch_size: weakref.WeakSet[Course] = weakref.WeakSet()
        # Stands for this Stoke in batches and graphs, which may outlive it.
        self._key = object()
        self._latest: _Forward | None = None
        # The latest forward with gradients, and the graph nodes of its output.
        self._unmarked: tuple[_Forward, list[Any]] | None = None
        self._forwards: list[_Forward] = []
        self._members: list[Batch] = []
        self._last: list[Batch] = []
        self._inferred = False

    def on_forward(self, args: Any, kwargs: Any, with_gradients: bool, training: bool) -> None:
        """Work out which batches a forward was given: by their tensors, or else by inference."""
        if self._unmarked is not None:
            self._mark_output()
        if not (self._last or self._forwards) and IN_HAND.is_idle():
            self._latest = None
            return
        inputs = (args, kwargs) if kwargs else args
        batches = IN_HAND.batches_of(inputs)
        inferred, rows = not batches, 0
        if inferred and (IN_HAND.live or IN_HAND.ended):
            rows = rows_of(next(tensors_in(inputs), None))
            if with_gradients:
                taken = self._forwards[-1].batches if self._forwards else ()
                batches = inference.for_training(rows, self._key, taken, self._last)
            else:
                batches = inference.for_evaluation(rows)
        self._latest = forward = _Forward(batches, inferred, with_gradients)
        forward.rows = rows
        if with_gradients:
            self._forwards.append(forward)
            if len(self._forwards) > _FORWARDS_KEPT:
                del self._forwards[0]
        if inferred and len(IN_HAND.live) > 1:
            forward.behind_output = inference.behind_output(batches, with_gradients=with_gradients)
        now = _see(batches, evaluated=not (with_gradients or training))
        FOCUS.on_forward(forward.behind_output, now)

    def on_output(self, output: Any) -> Any:
        """Record `output` as that of the latest forward, and return it."""
        forward = self._latest
        if forward is None or not forward.batches:
            return output
        if not forward.with_gradients:
            FOCUS.on_output(output, forward.behind_output)
        elif type(output) is Tensor:
            self._unmarked = forward, [output.grad_fn]
        else:
            self._unmarked = forward, [tensor.grad_fn for tensor in tensors_in(output)]
        return output

    def on_loss(self, args: Any, kwargs: Any) -> None:
        """Correct the inference for the latest forward, if the loss is given a batch's labels."""
        forward = self._latest
        if forward is None or not forward.inferred:
            return
        known = IN_HAND.batches_of((args, kwargs) if kwargs else args)
        if known and known == forward.batches == forward.behind_output:
            forward.inferred = False
        elif known:
            courses = {batch.feed.course for batch in known}
            for batch in forward.batches:
                if batch.feed.course in courses and batch not in known:
                    batch.seen_at = 0
            forward.batches = [b for b in forward.batches if b.feed.course not in courses] + known
            forward.inferred = len(forward.batches) > len(known)
            evaluated = known[0].evaluated and not forward.with_gradients
            FOCUS.settle_on(known, _see(forward.batches, evaluated=evaluated))

    def on_differentiable_gather(self, nest: Any) -> None:
        """Tell `FOCUS` which batches the tensors of `nest` were computed from, by their graphs."""
        self._mark_output()
        forwards = [forward for forward in self._forwards if forward.batches]
        several = any(forward.batches != forwards[0].batches for forward in forwards)
        for tensor in tensors_in(nest):
            behind = forwards if tensor.grad_fn else []
            if several:
                marks = (node.metadata.get(self._key) for node in graph_nodes([tensor]))
                behind = list(filter(None, marks))
            if batches := list(dict.fromkeys(b for f in behind for b in f.behind_output)):
                FOCUS.on_output(tensor, batches)

    def in_filler(self) -> bool:
        """Whether the latest forward, and so its loss and its batch norm, had only fillers."""
        if self._latest is not None and (batches := self._latest.batches):
            return batches[0].filler and all(batch.filler for batch in batches)
        latest = IN_HAND.latest()
        return latest is not None and latest.filler

    def for_backward(self) -> Batch | None:
        """The last of the batches that the next backward trains on."""
        batches = next((f.batches for f in reversed(self._forwards) if f.batches), None)
        return batches[-1] if batches else IN_HAND.latest()

    def weigh(self, losses: Sequence[Tensor], given: Any) -> Any:
        """Return the weight of a backward on `losses`: the one `given`, or else by its batches.

        Several batches weigh the mean of their samples. That is right for any loss if they are
        equally full, and for a mean over all their samples even if they are not.
        """
        forwards = self._forwards
        if len(forwards) == 1:
            members, self._inferred = forwards[0].batches, forwards[0].inferred
        elif forwards or self._last or not IN_HAND.is_idle():
            members = self._batches_behind(losses)
        else:
            self._members = []
            return given
        self._members = members
        if self.weights_matter and IN_HAND.ended:
            members = self._members = members or self._prefetched_last()
            if inference.may_be_mistaken(members, inferred=self._inferred):
                warn_the_script(_LOST)
        if not members:
            return given
        off = self.off_global_batch_size
        # Beside a loader of the run's own size, another one is an addition to the global batch.
        if off and all(batch.feed.course in off for batch in members):
            off.clear()
            warn_the_script(_OTHER_SIZE)
        samples: float = members[0].samples
        if len(members) > 1:
            samples = self._mean_samples(members, weighted=given is not None)
        if given is not None:
            return given if samples else 0
        if type(members[-1].samples) is Unsure and self.weights_matter:
            warn_the_script(_UNSURE)
        elif self._inferred and self.weights_matter and len(IN_HAND.live) > 1:
            rows = sum(forward.rows for forward in forwards)
            if inference.may_hold_labelled(members, rows):
                warn_the_script(_IN_DOUBT)
        return samples

    def begin_backward(self) -> None:
        """Mark the batches that `weigh` has found as trained on."""
        members, self._unmarked = self._members, None
        if not (members or self._last or self._forwards) and IN_HAND.is_idle():
            return
        if len(IN_HAND.live) > 1:
            IN_HAND.suspect_others(members, weights_matter=self.weights_matter)
        if not members:
            # One next(iter(loader)) is a peek. One before each backward is the training data.
            for feed in filter(inference.is_lone_draw, list(IN_HAND.ended.values())):
                feed.course.suspected += not feed.latest.seen_at
                if feed.course.suspected > 1:
                    feed.mark_trained()
        IN_HAND.backward_at = now = IN_HAND.tick()
        for batch in members:
            IN_HAND.mark_trained_on(batch, self._key)
        FOCUS.settle_on(members, now)
        self._last, self._forwards = members, []

    def end_backward(self) -> None:
        """Forget the micro-batch. Until now a recomputed batch norm may have asked about it."""
        self._latest = None

    def _mark_output(self) -> None:
        """Let a loss lead back to the latest forward. A micro-batch of only one needs no mark."""
        if self._unmarked is not None:
            (forward, nodes), self._unmarked = self._unmarked, None
            for node in filter(None, nodes):
                node.metadata[self._key], forward.tagged = forward, True

    def _batches_behind(self, losses: Sequence[Tensor]) -> list[Batch]:
        """Return the batches of those forwards that `losses` depend on."""
        self._mark_output()
        forwards = [forward for forward in self._forwards if forward.batches]
        several = any(forward.batches != forwards[0].batches for forward in forwards)
        if several or (not self._forwards and self._last):
            reached = []
            for node in graph_nodes(losses):
                if (forward := node.metadata.get(self._key)) and forward not in reached:
                    reached.append(forward)
                    if forwards and all(forward in reached for forward in forwards):
                        break
            # Where no output could be marked, a forward counts unless its pass has moved on.
            unmarked = [
                f for f in forwards if not f.tagged and all(b is b.feed.latest for b in f.batches)
            ]
            forwards = reached + unmarked or forwards[-1:]
            if len(forwards) == 1:
                self._latest = forwards[0]  # A recomputed batch norm asks about this one.
        self._inferred = not forwards or any(forward.inferred for forward in forwards)
        if not forwards:
            return inference.for_training(0, self._key, (), self._last)
        # Of a finished pass, as in a loop over a list, what was seen outranks what was inferred.
        seen = {batch.feed for f in forwards if not f.inferred for batch in f.batches}
        found = dict.fromkeys(
            batch
            for forward in forwards
            for batch in forward.batches
            if not (forward.inferred and batch.feed in seen and not batch.of_pass.live)
        )
        return sorted(found, key=lambda batch: batch.drawn_at)

    def _mean_samples(self, members: list[Batch], *, weighted: bool) -> float:
        """Return the mean of the batches' samples, and warn if no one weight is right for them."""
        # A batch that was taken from a loader once and is kept is a constant, like a prompt.
        members = [batch for batch in members if not _is_constant(batch)] or members
        fills = {batch.fill for batch in members}
        if len(fills) > 1 and self.weights_matter and (0 in fills or not weighted):
            warn_the_script(UNEVEN)
        return sum(batch.samples for batch in members) / len(members)

    def _prefetched_last(self) -> list[Batch]:
        """Return the last batch of a finished pass, if the loop turns out to have run one ahead.

        That batch has then given its weight to the one before it.
        """
        last = [b for b in self._last if b.feed.ahead and b.of_pass.exhausted and not b.feed.lags]
        for batch in last:
            batch.feed.ahead = False
            if batch.fill != 1:
                warn_the_script(_LOST)
        return last


def _see(batches: list[Batch], *, evaluated: bool) -> int:
    """Record that a forward has had `batches`, and return the time."""
    now = IN_HAND.tick()
    for batch in batches:
        batch.seen_at, batch.evaluated = now, evaluated
        feed = batch.feed
        if batch is not feed.latest:
            feed.lags |= batch in feed.waiting
        elif feed.lags and batch.of_pass.live:
            feed.lags = False
    return now


def _is_constant(batch: Batch) -> bool:
    dropped = not (batch.of_pass.live or batch.of_pass.exhausted)
    return dropped and (batch.drawn_at < IN_HAND.backward_at or IN_HAND.is_early(batch))
