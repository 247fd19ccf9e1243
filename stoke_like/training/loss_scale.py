"""Dynamic loss scaling for fp16."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from stoke_like.catalog import PRECISIONS
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.runtime.warning import warn_the_script
from stoke_like.status import StokeStatus
from stoke_like.training.reducer import BackwardCall, Reducer

# Far below any useful scale. It only keeps the division by the scale defined.
_FLOOR = 2.0**-40


@attrs.define(eq=False)
class LossScale:
    """The factor on an fp16 loss that keeps its gradients from rounding to zero.

    It falls at each overflow, and rises after enough clean updates. It reads like torch's
    `GradScaler`, which we cannot use because that also owns the unscaling and the step.
    """

    value: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    minimum: float = _FLOOR
    maximum: float = 2.0**100
    verbose: bool = False
    clean_updates: int = 0

    def update(self, overflow: bool) -> None:
        """Adapt the scale to the outcome of one update."""
        self.clean_updates = 0 if overflow else self.clean_updates + 1
        if overflow:
            before, self.value = self.value, max(self.value * self.backoff_factor, self.minimum)
            if self.verbose:
                print(f"Stoke -- Gradient overflow: update skipped, loss scale {self.value:g}")
            if self.value == self.minimum < before:
                warn_the_script(
                    f"The loss scale has fallen to its minimum, {self.minimum:g}. If updates are "
                    f'still skipped, the model itself overflows fp16: try precision="bf16".'
                )
        elif self.clean_updates >= self.growth_interval:
            self.value, self.clean_updates = min(self.value * self.growth_factor, self.maximum), 0

    def get_scale(self) -> float:
        """The current scale."""
        return self.value

    def state_dict(self) -> dict[str, Any]:
        """The state, under the keys of a `GradScaler`."""
        return {
            "scale": self.value,
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
            "growth_interval": self.growth_interval,
            "_growth_tracker": self.clean_updates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the scale and its progress. How it moves stays this run's setting."""
        self.value = min(max(float(state["scale"]), self.minimum), self.maximum)
        self.clean_updates = int(state.get("_growth_tracker", 0))


def _loss_scale_for(status: StokeStatus) -> LossScale | None:
    """Build the run's loss scale. It is None where there is no scaling, or the engine does it."""
    if status.precision == "fp16":
        amp = status.amp_config
        return LossScale(amp.init_scale, amp.growth_factor, amp.backoff_factor, amp.growth_interval)
    if not status.is_fp16_apex:
        return None
    apex = status.apex_config
    minimum = apex.min_loss_scale or _FLOOR
    return LossScale(
        max(min(2.0**16, apex.max_loss_scale), minimum),
        minimum=minimum,
        maximum=apex.max_loss_scale,
        verbose=apex.verbosity > 0 and status.ranks.rank == 0,
    )


class ScalePerLoss:
    """Apex's one scale for each loss of a list, which takes one backward for each.

    Gradients are kept at the smallest of the scales, which `common` holds.
    """

    def __init__(
        self, common: LossScale, count: int, table: ParameterTable, world: Communicator
    ) -> None:
        self.scales = [attrs.evolve(common) for _ in range(count)]
        self._common = common
        self._leaves = [entry.parameter for entry in table.trainable]
        self._world = world
        self._norms = torch.zeros(count, device=world.device)

    def backward(self, losses: Sequence[Tensor], factor: float, reducer: Reducer) -> None:
        """Run a backward for each loss at its own scale. The gradients stay on this rank."""
        leaves = self._leaves
        for index, (loss, scale) in enumerate(zip(losses, self.scales, strict=True)):
            earlier = [leaf.grad for leaf in leaves]
            for leaf in leaves:
                leaf.grad = None
            keep_graph = index < len(losses) - 1
            reducer.backward(BackwardCall(loss, factor * scale.value, False, False, keep_graph))
            for leaf, before in zip(leaves, earlier, strict=True):
                if leaf.grad is None:
                    leaf.grad = before
                    continue
                leaf.grad *= self._common.value / scale.value
                self._norms[index] += leaf.grad.norm(math.inf)
                if before is not None:
                    leaf.grad += before

    def update(self, overflow: bool) -> None:
        """Lower the scale of the loss that overflowed, and let the others grow."""
        overflowed = [False] * len(self.scales)
        if overflow:
            sizes = self._world.all_reduce(self._norms.nan_to_num(math.inf, math.inf), "max")
            # If no loss overflowed by itself their sum did, and the largest takes the blame.
            overflowed = (sizes == sizes.max()).tolist()
        for scale, own in zip(self.scales, overflowed, strict=True):
            scale.update(own)
        self._norms.zero_()
        self.align()

    def align(self) -> None:
        """Set the common scale to the smallest."""
        self._common.value = min(scale.value for scale in self.scales)


class LossScaling:
    """A run's loss scaling in any of its forms: none, ours, one for each loss, or the library's."""

    def __init__(
        self,
        status: StokeStatus,
        losses: int,
        table: ParameterTable,
        world: Communicator,
        reducer: Reducer,
    ) -> None:
        self._reducer = reducer
        #: Whether gradients can overflow, whoever scales the loss.
        self.in_fp16 = PRECISIONS[status.precision].scales_loss
        #: Ours. The gradients that the backend holds are multiplied by it.
        self.scale = _loss_scale_for(status)
        self.per_loss = None
        if self.scale and status.is_fp16_apex and status.apex_config.scaler_per_loss and losses > 1:
            self.per_loss = ScalePerLoss(self.scale, losses, table, world)

    @property
    def value(self) -> float:
        """The factor that we have put on the backend's gradients."""
        return 1.0 if self.scale is None else self.scale.value

    def update(self, *, overflow: bool) -> None:
        """Adapt our scales to the outcome of one update."""
        if scale := self.per_loss or self.scale:
            scale.update(overflow)

    def states(self) -> list[dict[str, Any]]:
        """The state of each scale, with its value under the key "scale"."""
        return self._reducer.own_scale_states() or [scale.state_dict() for scale in self._scales()]

    def load_states(self, states: list[dict[str, Any]]) -> list[str]:
        """Restore the scales from those of any form, and return warnings for the user."""
        if not states:
            fresh = ["The loss scale starts afresh, because the checkpoint has none."]
            return fresh if self.states() else []
        smallest = min(states, key=lambda state: state["scale"])
        self._reducer.load_own_scale_state(smallest)
        scales = self._scales()
        for index, scale in enumerate(scales):
            scale.load_state_dict(states[index] if len(states) == len(scales) else smallest)
        if self.per_loss is not None:
            self.per_loss.align()
        return []

    def _scales(self) -> list[LossScale]:
        return self.per_loss.scales if self.per_loss else [self.scale] if self.scale else []
