"""Noticing gradients that were edited between a backward and the update."""

import torch
from torch import Tensor

from stoke_like.errors import StokeError


class Seal:
    """Remembers one parameter's gradient. Clipping or clearing the model's touches that one too."""

    __slots__ = ("_copy", "_decoy", "_gradient", "_leaf", "_version", "_watched")

    def __init__(self, leaf: Tensor, may_wait: bool) -> None:
        gradient = leaf.grad
        # Where the library hides the gradients, clipping them would do nothing, in silence.
        self._decoy = gradient is None
        if gradient is None:
            gradient = leaf.grad = torch.zeros_like(leaf)
        self._leaf, self._gradient = leaf, gradient
        self._watched: Tensor = getattr(gradient, "_local_tensor", gradient)
        self._version = self._watched._version
        # A DTensor does not count its edits, and comparing values waits for the device.
        by_value = self._watched is not gradient and (may_wait or gradient.is_cpu)
        self._copy = self._watched.clone() if by_value else None

    def open(self, *, check: bool) -> None:
        intact = self._leaf.grad is self._gradient and self._watched._version == self._version
        intact = intact and (self._copy is None or torch.equal(self._copy, self._watched))
        if self._decoy:
            self._leaf.grad = None
        # An update that is not finite is skipped or lost, whatever was done to it.
        if check and not intact and self._watched.to_dense().isfinite().all():
            raise StokeError(
                "The gradients were changed after backward(), as by clip_grad_norm_ or "
                "model.zero_grad(). Until the update they may be scaled, partial, sharded or "
                "hidden. Pass grad_clip=ClipGradNormConfig(...) to Stoke; s.step() clears them."
            )
