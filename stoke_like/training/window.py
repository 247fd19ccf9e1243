"""The micro-batches of one update, and the update itself.

The gradient that is applied is `sum(w * g) / sum(w)` over all micro-batches on all ranks. Each
backward runs on `loss * w / (reference * size)`, the backend averages over ranks, and one
factor at the end puts the true total of the weights in place of `reference * size`.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoke_like.backends.base import Backend
from stoke_like.errors import StokeError
from stoke_like.training.gradients import Finisher, dense_values
from stoke_like.training.loss_scale import ScalePerLoss, loss_scale_for
from stoke_like.training.zero_weight import gradients_zeroed


@attrs.frozen(repr=False, eq=False)
class StepResult:
    """True when the weights changed. `skipped` tells a refused update from one not yet due."""

    _applied: bool = False
    skipped: bool = False
    _norm: Tensor | None = None

    def __bool__(self) -> bool:
        return self._applied

    @property
    def grad_norm(self) -> float | None:
        """Before clipping, or None when nothing needed it. Reading it waits for the device."""
        return None if self._norm is None else float(self._norm)

    def __repr__(self) -> str:
        return f"StepResult({self._applied}, skipped={self.skipped}, grad_norm={self.grad_norm})"


NOT_DUE = StepResult()


class Window:
    def __init__(
        self, backend: Backend, optimizer: Optimizer, scheduler: LRScheduler | None, losses: int
    ) -> None:
        status, communicator = backend.status, backend.communicator
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.size = status.grad_accum
        self.count = self.backward_steps = self.optimizer_steps = 0
        self.scale = loss_scale_for(status)
        self.per_loss = None
        if self.scale and status.is_fp16_apex and status.apex_config.scaler_per_loss and losses > 1:
            self.per_loss = ScalePerLoss(self.scale, losses, communicator)
        #: A typical weight, the same on all ranks. Raw token counts would overflow fp16.
        self.reference = 0.0
        self.has_gradients = False
        self.stepping = False
        self._backend = backend
        self._communicator = communicator
        self._weight = 0.0
        self._masters = [backend.shards[name].master for name in backend.watch.names]
        self._finisher = Finisher(
            status.grad_clip, status.skip_nonfinite, backend.shard_group, communicator.device
        )

    def backward(self, losses: Sequence[Tensor], weight: float) -> None:
        if not self.reference:
            with self._communicator.call("backward()"):
                self.reference = self._communicator.all_reduce(float(weight), "max")
        backend, watch = self._backend, self._backend.watch
        factor = weight and weight / (self.reference * self.size)
        if self.scale is not None:
            losses = [loss.float() for loss in losses]
        self.has_gradients = True
        watch.begin()
        try:
            with contextlib.nullcontext() if weight else gradients_zeroed(losses):
                self._run_backward(losses, factor)
        finally:
            watch.end(counts=weight > 0)
            backend.forwards = 0
        self._weight += weight
        self.count += 1
        self.backward_steps += 1

    def _run_backward(self, losses: Sequence[Tensor], factor: float) -> None:
        backend: Any = self._backend
        if self.per_loss is not None and len(losses) == len(self.per_loss.scales):
            self.per_loss.backward(
                [loss * factor for loss in losses],
                backend.leaves,
                lambda loss, keep: backend.backward(loss, closes_window=False, keep_graph=keep),
            )
            return
        loss = sum(losses[1:], losses[0])
        if self.scale is not None:
            factor *= self.scale.value
        if factor != 1 or loss.grad_fn is None:
            loss = loss * factor
        backend.backward(loss, closes_window=self.count + 1 >= self.size)

    def apply(self) -> StepResult:
        if not self.has_gradients:
            self.count = 0
            return StepResult(skipped=True)
        total, unused = self._tally()
        factor = self._communicator.world_size * self.reference * self.size / (total or 1)
        if self.scale is not None:
            factor /= self.scale.value
        # What stands if the library finds an overflow by itself.
        result = StepResult(False, True, torch.tensor(math.inf) if total else None)

        def update_masters() -> None:
            nonlocal result
            if total:
                result = self._update_masters(factor, unused)

        self._backend.update(update_masters)
        if total:
            self._adapt_scale(result.skipped, total)
        self._start_afresh()
        self.count = 0
        if result:
            self.optimizer_steps += 1
            if self.scheduler is not None:
                self.scheduler.step()
        return result

    def _tally(self) -> tuple[float, Sequence[int]]:
        """The update's one message: the total weight, and the parameters that no rank used."""
        used, count = self._backend.watch.used, len(self._masters)
        if self._communicator.world_size == 1:
            return self._weight, () if len(used) == count else list(set(range(count)) - used)
        flags = [1] * count if len(used) == count else [index in used for index in range(count)]
        message = torch.tensor([*flags, self._weight], dtype=torch.float64, device="cpu")
        self._communicator.sum_on_host(message)
        *users, total = message.tolist()
        return total, [index for index, number in enumerate(users) if not number]

    def _update_masters(self, factor: float, unused: Sequence[int]) -> StepResult:
        for index in unused:
            self._masters[index].grad = None
        gradients = [dense_values(master) for master in self._masters if master.grad is not None]
        fit, norm = self._finisher.finish(gradients, factor)
        if fit:
            self.stepping = True
            try:
                self.optimizer.step()
            finally:
                self.stepping = False
        return StepResult(fit, not fit, norm)

    def _adapt_scale(self, overflow: bool, total: float) -> None:
        if scale := self.per_loss or self.scale:
            scale.update(overflow)
        if self._backend.precision.low == torch.float16 and self.count:
            typical = total / (self._communicator.world_size * self.count)
            self.reference = max(self.reference, typical)

    def discard(self) -> None:
        """Drop the gradients, with their weights. The count stays."""
        self._backend.clear_gradients()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._weight = 0.0
        self.has_gradients = False
        self._backend.forwards = 0
        self._backend.watch.used.clear()

    def refuse_outside_step(self, *_: object) -> None:
        if not self.stepping:
            raise StokeError(
                "optimizer.step() was called directly, on gradients that are not yet weighted or "
                "shared with the other ranks. Call s.step()."
            )


def checked_losses(loss: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    losses = loss if isinstance(loss, (list, tuple)) else (loss,)
    for item in losses:
        if not isinstance(item, Tensor):
            raise TypeError(f"backward takes tensors, not {type(item).__name__}.")
        if item.numel() != 1:
            raise ValueError(
                f"backward takes the micro-batch's mean loss, not a tensor of shape "
                f"{tuple(item.shape)}. Pass loss.mean(), with weight=loss.numel()."
            )
    attached = [item.reshape(()) if item.ndim else item for item in losses if item.requires_grad]
    if not attached:
        raise StokeError(
            "The loss has no graph: it was detached, or computed under no_grad, frozen() or "
            "unsharded(). Compute it from s.model(...) outside them."
        )
    return attached


def checked_weight(weight: Any) -> float:
    if isinstance(weight, (str, bytes, list, tuple)) or getattr(weight, "numel", lambda: 1)() != 1:
        raise ValueError(f"weight must be one number, such as mask.sum(), not {weight!r}.")
    number = float(weight.detach() if isinstance(weight, Tensor) else weight)
    if not 0 <= number < math.inf:
        raise ValueError(f"weight must be finite and not negative, not {number}.")
    return number
