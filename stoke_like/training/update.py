"""The step of the optimizer, its result, and the hooks that run around it."""

import enum
import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoke_like.training.clipping import GradientClipper
from stoke_like.training.optimizer_step import step_optimizer


@attrs.frozen(repr=False, eq=False)
class StepResult:
    """What `step` or `flush` did. It is true when the weights changed.

    A false one has `skipped` set if an update was due and was left out, because its gradient was
    not finite or its window had no weight.
    """

    _applied: bool = False
    skipped: bool = False
    _norm: Tensor | None = None
    #: With `norms=True`, each trained parameter's name with its gradient's norm before clipping.
    grad_norms: dict[str, float] | None = None
    #: With `norms=True`, each trained parameter's name with its norm after the update.
    weight_norms: dict[str, float] | None = None

    def __bool__(self) -> bool:
        return self._applied

    @property
    def grad_norm(self) -> float | None:
        """The gradient's norm before clipping, or None if nothing needed it.

        Reading it waits for the device.
        """
        return None if self._norm is None else float(self._norm)

    def __repr__(self) -> str:
        return f"StepResult({self._applied}, skipped={self.skipped}, grad_norm={self.grad_norm})"


NOT_DUE = StepResult()
APPLIED = StepResult(True)
WEIGHTLESS = StepResult(skipped=True)
OVERFLOWED = StepResult(False, True, torch.tensor(math.inf, device="cpu"))


class Signal(enum.Enum):
    """Something that one rank has learnt and all must act on.

    Signals ride on the message that every update sends anyway, so they cost no collective.
    """

    SAVE_FAILED = enum.auto()
    SIGTERM = enum.auto()
    SIGTERM_OVERDUE = enum.auto()
    WEIGHTS_EDITED = enum.auto()
    BUFFERS_CHANGED = enum.auto()


NO_SIGNALS: frozenset[Signal] = frozenset()


class UpdateHook:
    """Code that runs at each update, on every rank. A subclass overrides what it needs."""

    #: The update's message may leave as the window's last backward ends, and a later signal then
    #: waits for the next update. True sends the message again in `step`, so that none waits.
    has_urgent_signals = False

    def signals(self) -> frozenset[Signal]:
        """What this rank has to tell the others. It may be asked more than once for an update."""
        return NO_SIGNALS

    def before_update(self, signals: frozenset[Signal]) -> None:
        """Called with the signals of all ranks, before the backend or any weight has changed."""

    def before_step(self) -> None:
        """Called when the masters have their final, clipped gradients. A skip leaves it out."""

    def after_step(self) -> None:
        """Called when the optimizer has changed the masters, before the model takes them."""

    def before_scheduler(self, signals: frozenset[Signal]) -> None:
        """Called when the model has the new weights, if a scheduler is about to step."""

    def after_update(self, result: StepResult, signals: frozenset[Signal]) -> None:
        """Called last, also after a skip, with the signals of all ranks. It may save or exit."""

    def before_close(self) -> None:
        """Called by the script's `close`, while the run is still open. It may save or exit."""


@attrs.define(eq=False)
class Updater:
    """Turns the masters' gradients into new master weights."""

    #: The one that the script sees as `s.optimizer`.
    optimizer: Optimizer
    scheduler: LRScheduler | None
    clipper: GradientClipper
    hooks: list[UpdateHook] = attrs.Factory(list)

    def step(self, masters: Sequence[Tensor], factor: float) -> StepResult:
        """Multiply the gradients by `factor`, clip them, and step unless they are not finite."""
        is_finite, norm = self.clipper.scale_and_clip(masters, factor)
        if is_finite:
            for hook in self.hooks:
                hook.before_step()
            step_optimizer(self.optimizer)
            for hook in self.hooks:
                hook.after_step()
        return APPLIED if norm is None else StepResult(is_finite, not is_finite, norm)
