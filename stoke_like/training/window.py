"""The window: the micro-batches whose gradients add up to one update."""

import enum
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from stoke_like.catalog import BACKENDS
from stoke_like.errors import StokeError
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.runtime.warning import warn_the_script
from stoke_like.status import StokeStatus
from stoke_like.training.edit_guard import GradientEditGuard
from stoke_like.training.gradient_reads import GradientReadGuard
from stoke_like.training.gradient_tracker import GradientTracker
from stoke_like.training.loss_scale import LossScaling
from stoke_like.training.norms import ParameterNorms
from stoke_like.training.reducer import BackwardCall, Reducer
from stoke_like.training.saved_gradients import SavedGradients
from stoke_like.training.shown_gradients import ShownGradients
from stoke_like.training.update import (
    NO_SIGNALS,
    OVERFLOWED,
    WEIGHTLESS,
    Signal,
    StepResult,
    Updater,
)
from stoke_like.training.weighting import Totals, Weighting
from stoke_like.training.zero_weight import gradients_zeroed


class Phase(enum.Enum):
    """Where the loop is between its calls of `backward` and `step`."""

    #: Ready for the next micro-batch.
    OPEN = enum.auto()
    #: A backward is running. If it raises, the window stays here until it is discarded.
    IN_BACKWARD = enum.auto()
    #: A backward has ended, and `step` has not been called since.
    AWAITING_STEP = enum.auto()
    #: The optimizer is running.
    STEPPING = enum.auto()


OPEN, IN_BACKWARD, AWAITING_STEP, STEPPING = Phase


class Window:
    """Accumulates weighted micro-batches, and applies them as one update.

    It alone writes the state of an update; other code reads its properties and calls its methods.
    A micro-batch takes it from `OPEN` through `IN_BACKWARD` to `AWAITING_STEP`. `step` takes it
    back to `OPEN`, by way of `STEPPING` if the window is full.

    Where the backend shows the ranks' mean, the backward that fills the window also makes the
    model's `.grad` *final*: they are plain torch's, and the script may read and edit them.
    """

    def __init__(
        self,
        status: StokeStatus,
        mesh: Mesh,
        table: ParameterTable,
        reducer: Reducer,
        tracker: GradientTracker,
        edit_guard: GradientEditGuard,
        read_guard: GradientReadGuard,
        scaling: LossScaling,
        updater: Updater,
    ) -> None:
        self._status = status
        self._size = status.grad_accum
        self._mesh = mesh
        self._reducer = reducer
        self._tracker = tracker
        self._edit_guard = edit_guard
        self._read_guard = read_guard
        self._scaling = scaling
        self._updater = updater
        self._masters = [entry.shard.master for entry in table.trainable]
        self._guarded = min((entry.parameter for entry in table.trainable), key=Tensor.numel)
        self._shown = ShownGradients(table, mesh.shard)
        self._shards_gradients = BACKENDS[status.backend].stage >= 2
        self._weighting = Weighting(mesh, self._size, len(self._masters))
        self._phase = OPEN
        self._count = self._backward_steps = self._optimizer_steps = self._forwards = 0
        #: The backwards whose gradients are in the backend, and not in `_saved`.
        self._in_backend = 0
        self._saved: SavedGradients | None = None
        self._is_final = self._counts_batches = self._has_collective = False
        #: While the optimizer steps: the indices of the trainable parameters that no rank has used.
        self.unused: Collection[int] = ()
        #: The answer to the update's message, if making the gradients final has sent it.
        self._totals: Totals | None = None
        #: Whether an edit that is accepted in one window could be refused in a later one.
        self._warns_of_edits = self._size > 1 or scaling.in_fp16

    @property
    def phase(self) -> Phase:
        """Where the loop is."""
        return self._phase

    @property
    def count(self) -> int:
        """The micro-batches in this window."""
        return self._count

    @property
    def backward_steps(self) -> int:
        """The micro-batches of the whole run."""
        return self._backward_steps

    @property
    def optimizer_steps(self) -> int:
        """The applied updates of the whole run."""
        return self._optimizer_steps

    @property
    def forwards(self) -> int:
        """The forwards with gradients since the last backward."""
        return self._forwards

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing for an update to do."""
        return not (self._count or self._in_backend or self._saved)

    # The loop.

    def count_forward(self) -> None:
        """Record a forward with gradients."""
        self._forwards += 1

    def expect_collective(self) -> None:
        """Record that the next backward's graph communicates, so that no gradient may overlap."""
        self._has_collective = True

    def backward(self, losses: Sequence[Tensor], weight: float | None) -> None:
        """Add a micro-batch: the gradients of the sum of `losses`, which count `weight` times.

        Without a weight it counts as one batch of the run's size.
        """
        self.refuse_if_failed()
        self._counts_batches, weight = weight is None, 1.0 if weight is None else weight
        self._check_edits()
        alone = self._size == 1 == self._mesh.world.size
        if alone and not (self._in_backend or self._saved or self._scaling.in_fp16):
            # The window's weight is known, which spares the multiplication that corrects a guess.
            self._weighting.replace_guess(weight)
        factor = self._weighting.factor(weight)
        self._phase, self._totals = IN_BACKWARD, None
        self._is_final = self._read_guard.listening = False
        self._in_backend += 1
        self._tracker.begin()
        try:
            if weight:
                self._run_backward(losses, factor)
            else:
                with gradients_zeroed(losses):
                    self._run_backward(losses, 0.0)
        finally:
            self._tracker.end(counts=weight > 0)
            self._forwards, self._has_collective = 0, False
        self._phase = AWAITING_STEP
        self._weighting.add(weight)
        self._count += 1
        self._backward_steps += 1
        if self._saved and self._count < self._size:
            # One at a time, so that the sum has the same order, and bits, as without the save.
            self._move_gradients_out_of_backend()
        elif self._count >= self._size and self._can_be_final():
            self._make_final()
        else:
            self._edit_guard.arm(self._guarded)
        self._guard_reads()

    def acknowledge_step(self) -> bool:
        """Record that the loop has called `step`, and return whether an update is due."""
        if self._phase is AWAITING_STEP:
            self._phase = OPEN
        return self._count >= self._size

    def update(
        self, signals: frozenset[Signal], norms: ParameterNorms | None = None
    ) -> tuple[StepResult, frozenset[Signal]]:
        """Apply the window, however full, and start the next. Also returns all ranks' signals."""
        self.refuse_if_failed()
        self._check_edits()
        self._read_guard.listening = False
        if self._totals is None or any(hook.has_urgent_signals for hook in self._updater.hooks):
            totals = self._weighting.exchange(self._tracker.used_this_window, signals)
        else:
            totals = self._totals
        for hook in self._updater.hooks:
            hook.before_update(totals.signals)
        # This stands if the library finds an overflow by itself, and so never calls `step`.
        result = OVERFLOWED if totals.weight else WEIGHTLESS

        def step() -> None:
            nonlocal result
            if totals.weight and not (self._saved and self._saved.overflowed):
                result = self._step(totals, norms)

        if self._in_backend:
            self._reducer.update(step)
        elif self._saved:
            step()
            for master in self._masters:
                master.grad = None
            self._reducer.copy_masters_to_model()
        if totals.weight and self._scaling.in_fp16:
            self._scaling.update(overflow=result.skipped)
            if self._count:
                self._weighting.raise_reference(totals.weight, self._count)
        self._forget_gradients()
        self._count = 0
        if not result.skipped:
            self._optimizer_steps += 1
            if self._updater.scheduler is not None:
                for hook in self._updater.hooks:
                    hook.before_scheduler(totals.signals)
                self._updater.scheduler.step()
        return result if norms is None else norms.add_to(result), totals.signals

    def discard(self) -> None:
        """Drop the gradients, with their weights. The count of micro-batches stays."""
        if not self._reducer.recovers:
            self.refuse_if_failed()
        self._edit_guard.disarm()
        self._reducer.clear_gradients()
        self._forget_gradients()

    def start_anew(self) -> None:
        """Count this window's micro-batches from 0. The gradients stay."""
        self._count = 0

    def refuse_if_failed(self) -> None:
        """Raise if a backward has raised, and its partial gradients are still there."""
        if self._phase is not IN_BACKWARD:
            return
        way_out = (
            "Call s.reset() to drop the window."
            if self._reducer.recovers
            else f"{self._status.backend} cannot go on from there: start anew and resume."
        )
        raise StokeError(f"An earlier backward() raised, and left partial gradients. {way_out}")

    def set_counters(self, backward_steps: int, optimizer_steps: int) -> None:
        """Set the run's counters, and count this window's micro-batches from 0."""
        self._count = 0
        self._backward_steps, self._optimizer_steps = backward_steps, optimizer_steps

    # Checkpoints.

    def state_dict(self) -> tuple[dict[str, Any], dict[int, Tensor]]:
        """The state of the open window, and its gradients by index. All ranks call it together."""
        self.refuse_if_failed()
        self._check_edits()
        if self._in_backend and not self._is_final:
            self._move_gradients_out_of_backend()
            self._guard_reads()
        saved = self._shown.copy() if self._is_final else self._saved or SavedGradients()
        totals = self._weighting.exchange(self._tracker.used_this_window)
        for index in totals.unused:
            saved.by_index.pop(index, None)
        state = {
            "samples": self._count * self._samples_per_micro_batch,
            "weight": totals.weight,
            "reference_weight": self._weighting.reference,
            "gradient_unit": self._weighting.gradient_to_weighted_sum(self._scaling.value),
            "overflowed": saved.overflowed,
        }
        if self._counts_batches and totals.weight:
            state["samples_per_weight"] = self._status.batch_size
        return state, saved.by_index

    def load_state_dict(self, state: dict[str, Any], gradients: dict[int, Tensor]) -> list[str]:
        """Restore an open window into an empty one, and return warnings for the user.

        Load the loss scale first, because the gradients are converted to it.
        """
        self._counts_batches = "samples_per_weight" in state
        if self._counts_batches:
            ratio = state["samples_per_weight"] / self._status.batch_size
            state = state | {key: state[key] * ratio for key in ("weight", "gradient_unit")}
        self._count, rest = divmod(state["samples"], self._samples_per_micro_batch)
        self._weighting.restore(state["weight"], state["reference_weight"])
        if state["weight"]:
            is_mean = self._count >= self._size and state["gradient_unit"] == state["weight"]
            if is_mean and not self._scaling.in_fp16:
                # Converting final gradients there and back would change their last bits.
                self._weighting.replace_guess(state["weight"])
            unit = self._weighting.gradient_to_weighted_sum(self._scaling.value)
            converted = {i: g.mul_(state["gradient_unit"] / unit) for i, g in gradients.items()}
            self._saved = SavedGradients(converted, state["overflowed"])
            self._tracker.mark_used(gradients)
            if self._count >= self._size:
                self._guard_reads()
        if rest:
            return [
                f"It was saved {state['samples']} samples into a window, which is no whole number "
                f"of this run's micro-batches. All samples count, but this window is {rest} longer."
            ]
        if self._count >= self._size:
            return ["It was saved before the step() of a full window. Call s.step() now."]
        return []

    @property
    def _samples_per_micro_batch(self) -> int:
        return self._status.batch_size * self._mesh.data.size

    def _run_backward(self, losses: Sequence[Tensor], factor: float) -> None:
        closes_window = self._count + 1 >= self._size
        single_forward = self._forwards == 1 and not self._has_collective
        scaling = self._scaling
        if scaling.scale is not None:
            losses = [loss.float() for loss in losses]
            if scaling.per_loss is not None and len(losses) == len(scaling.per_loss.scales):
                scaling.per_loss.backward(losses, factor, self._reducer)
                return
            factor *= scaling.scale.value
        loss = losses[0] if len(losses) == 1 else sum(losses[1:], losses[0])
        self._reducer.backward(BackwardCall(loss, factor, closes_window, single_forward))

    def _can_be_final(self) -> bool:
        overflowed = self._saved is not None and self._saved.overflowed
        return self._scaling.value == 1 and self._reducer.shows_mean_gradients() and not overflowed

    def _make_final(self) -> None:
        """Send the update's message now, and correct the model's `.grad` by the true weight."""
        weighting, world = self._weighting, self._mesh.world
        if world.group is not None or self._saved or not weighting.needs_no_factor(1.0):
            signals = NO_SIGNALS.union(*(hook.signals() for hook in self._updater.hooks))
            with world.call("backward()"):
                totals = weighting.exchange(self._tracker.used_this_window, signals)
                if totals.weight:
                    factor = weighting.gradient_to_weighted_sum(1.0) / totals.weight
                    self._shown.complete(self._saved, totals.unused, factor)
                    weighting.replace_guess(totals.weight)
            # One process sends nothing, so it may as well ask for the signals again.
            self._saved, self._totals = None, totals if world.size > 1 else None
        self._is_final = True
        if self._warns_of_edits:
            self._edit_guard.arm(self._shown.smallest())

    def _guard_reads(self) -> None:
        """Tell the read guard what is wrong with the model's `.grad`, if anything is."""
        guard = self._read_guard
        if self._is_final:
            guard.listen()
        elif self._shards_gradients and not self._reducer.shows_mean_gradients():
            guard.listen(hidden=True)
        elif self._scaling.in_fp16:
            guard.listen("is still multiplied by the loss scale")
        elif self._saved:
            guard.listen("lacks what a save or a load has set aside")
        elif self._count >= self._size:
            guard.listen("is this rank's own, and not yet weighted")
        else:
            # In one process it is the sum so far, as in plain torch.
            guard.listen("has only a part of the window" if self._mesh.world.size > 1 else "")

    def _check_edits(self) -> None:
        """Refuse an edit of gradients that are not final, and warn if a later one could be."""
        if not self._is_final:
            self._edit_guard.check()
        elif self._warns_of_edits and (self._edit_guard.disarm() or self._read_guard.saw_clipping):
            self._warns_of_edits = False
            warn_the_script(
                "The gradients were edited by hand, as by clip_grad_norm_. That is exact after the "
                "backward() that fills a window, but will be refused before the flush() of a "
                "shorter one, and under a loss scale. grad_clip=ClipGradNormConfig(...) clips "
                "every update."
            )

    def _step(self, totals: Totals, norms: ParameterNorms | None) -> StepResult:
        if self._saved:
            self._saved.add_to(self._masters)
        # Without a gradient the optimizer leaves a parameter alone. With zeros it would decay.
        self.unused = totals.unused
        for index in totals.unused:
            self._masters[index].grad = None
        factor = self._weighting.gradient_to_weighted_sum(self._scaling.value) / totals.weight
        if norms is not None:
            norms.measure_gradients(factor)
        before, self._phase = self._phase, STEPPING
        try:
            return self._updater.step(self._masters, factor)
        finally:
            self._phase = before

    def _move_gradients_out_of_backend(self) -> None:
        self._read_guard.listening = False
        saved = self._saved or SavedGradients()
        with self._mesh.world.call("backward() after a save"):
            saved.take_from(self._reducer, self._masters)
        self._saved, self._in_backend = saved, 0

    def _forget_gradients(self) -> None:
        self._phase, self._saved, self._totals = OPEN, None, None
        self._is_final = self._read_guard.listening = False
        self._in_backend = self._forwards = 0
        self._weighting.clear()
        self._tracker.new_window()
