"""The parts of a training run, and the one sequence that involves most of them: an update."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_like.backends.base import Backend
from stoke_like.checkpoint.manager import Checkpoints
from stoke_like.cutting.base import Cut
from stoke_like.data.batch_tracker import BatchTracker
from stoke_like.data.registry import LoaderRegistry
from stoke_like.data.same_batch import SameBatch
from stoke_like.errors import StokeError
from stoke_like.facade.cut_model import CutModel
from stoke_like.model.changes import ChangeGuard
from stoke_like.model.precision import Precision
from stoke_like.model.state_keys import StateKeys
from stoke_like.monitoring.log import Log
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.status import StokeStatus
from stoke_like.training.edit_guard import GradientEditGuard
from stoke_like.training.loss_scale import LossScaling
from stoke_like.training.losses import LossFunctions, LossTracker
from stoke_like.training.norms import ParameterNorms
from stoke_like.training.optimizer_binding import BoundOptimizer
from stoke_like.training.update import NO_SIGNALS, StepResult, UpdateHook, Updater
from stoke_like.training.window import Window
from stoke_like.weights.average import Averages
from stoke_like.weights.buffers import SharedBuffers
from stoke_like.weights.edits import WeightEdits
from stoke_like.weights.swap import WeightSwap


class Run:
    """Everything that one `Stoke` delegates to. The steps of `assembly` add the parts."""

    # In the order in which they are made.
    user_optimizer: Optimizer
    mesh: Mesh
    loaders: LoaderRegistry
    same_batch: SameBatch
    #: As the backend sees the model: under tensor parallelism, with this rank's pieces.
    table: ParameterTable
    state_keys: StateKeys
    precision: Precision
    backend: Backend
    #: The same masters, with the uncut model's shapes. Without a cut it is `table` itself.
    uncut: ParameterTable
    bound: BoundOptimizer
    edits: WeightEdits
    swap: WeightSwap
    averages: Averages
    buffers: SharedBuffers
    changes: ChangeGuard
    updater: Updater
    scaling: LossScaling
    window: Window
    checkpoints: Checkpoints

    def __init__(self, module: nn.Module, loss: LossFunctions, status: StokeStatus) -> None:
        self.module = module
        self.loss_functions = loss
        self.status = status
        self.losses = LossTracker(status.ema_weight, loss.width)
        self.batches = BatchTracker()
        self.edit_guard = GradientEditGuard()
        self.cuts: list[Cut] = []
        #: None unless there are cuts.
        self.cut_model: CutModel | None = None
        self.hooks: list[UpdateHook] = []
        #: Reverses every change to the user's objects and to the process, latest first.
        self.undo = ExitStack()
        self.undo.callback(self._drop_hooks)
        self.why_closed: str | None = None
        #: False for a run without an optimizer.
        self.trains = True

    @functools.cached_property
    def log(self) -> Log:
        """The log. It has a thread, so it is made at its first use."""
        log = Log(self.mesh.world)
        self.undo.callback(log.close)
        return log

    def require_open(self) -> "Run":
        """This run, unless it is closed."""
        if self.why_closed is not None:
            raise StokeError(f"This Stoke is closed, because {self.why_closed}.")
        return self

    def forward(self, args: Any, kwargs: dict[str, Any], with_gradients: bool) -> Any:
        """Check the model and its inputs, and call it through the backend."""
        if with_gradients:
            self.changes.check()
            self.window.count_forward()
        self.edits.settle_for_forward()
        self.batches.on_forward(args, kwargs, with_gradients, self.module.training)
        return self.batches.on_output(self.backend.forward(args, kwargs, self.window.forwards > 0))

    def backward(self, losses: Sequence[Tensor], weight: float | None) -> None:
        """Add a micro-batch to the window."""
        self.changes.check()
        self.batches.begin_backward()
        self.window.backward(losses, weight)
        self.losses.confirm(losses, counts=weight != 0)
        self.batches.end_backward()

    def update(self, *, norms: bool = False) -> StepResult:
        """Apply the window, and bring all that follows the weights up to date."""
        if self.cut_model is None:
            return self._update(norms)
        with self.cut_model.update():
            return self._update(norms)

    def _update(self, norms: bool) -> StepResult:
        signals, world = NO_SIGNALS, self.mesh.world
        for hook in self.hooks:
            signals |= hook.signals()
        measured = ParameterNorms(self.table, self.mesh.model) if norms else None
        # The norms take a collective, so ranks that differ in asking for them must be told.
        with world.call("step(norms=True)" if norms else "step()", ends_update=True):
            result, signals = self.window.update(signals, measured)
            # All ranks take rank 0's buffers, so that they evaluate one model.
            if world.size > 1 and self.backend.shares_buffers:
                self.buffers.share(signals)
        self.losses.new_window()
        self.changes.new_window()
        for hook in self.hooks:
            hook.after_update(result, signals)
        return result

    def figures_of_pass(self) -> Callable[[], list[str]]:
        """Start a pass of the progress bar. Returns what gives its loss and learning rate."""
        before = self.window.backward_steps

        def figures() -> list[str]:
            # A pass without a backward is an evaluation, of which the training loss says nothing.
            if self.window.backward_steps == before:
                return []
            loss, rate = self.losses.ema, self.updater.optimizer.param_groups[0].get("lr")
            losses = " / ".join(f"{x:.4g}" for x in (loss if isinstance(loss, list) else [loss]))
            return [f"loss {losses}", *([] if rate is None else [f"lr {float(rate):.3g}"])]

        return figures

    def close(self, why: str = "close() was called") -> None:
        """End the run. A later use of it raises an error that says `why`."""
        self.why_closed = self.why_closed or why
        self.undo.close()

    def _drop_hooks(self) -> None:
        """Break the cycle through the hooks, which would keep a closed run's memory.

        Until then the model leads here by way of `undo`. So a run that the script has dropped
        without closing it can still be closed, when its model is wrapped again.
        """
        self.hooks.clear()
