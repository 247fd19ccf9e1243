"""Noticing gradients that were edited between a backward and the update."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stoke_like.errors import StokeError


class GradientEditGuard:
    """Refuses edits of gradients that are still scaled, partial, sharded or hidden.

    The window arms it with one parameter only, because clipping or clearing the model's gradients
    touches that one too. `GradientReadGuard` adds those that it sees torch reach for.
    """

    def __init__(self) -> None:
        self._remembered: dict[int, _RememberedGradient] = {}

    def arm(self, leaf: Tensor) -> None:
        """Remember the gradient of `leaf` as it is now, unless it is remembered already."""
        if id(leaf) not in self._remembered:
            self._remembered[id(leaf)] = _RememberedGradient(leaf)

    def expect_edit(self, leaf: Tensor) -> None:
        """Like `arm`, for a hidden gradient that torch is about to clip or clear.

        Its stand-in of zeros would not show that if it is a DTensor, which is compared by value.
        """
        self.arm(leaf)
        self._remembered[id(leaf)].outdate_stand_in()

    def check(self) -> None:
        """Disarm, and raise if a gradient was edited since `arm`."""
        if self._remembered and self.disarm():
            raise StokeError(
                "The gradients were changed after backward(), as by clip_grad_norm_ or "
                "model.zero_grad(). Until the update they may be scaled, partial, sharded or "
                "hidden. Pass grad_clip=ClipGradNormConfig(...) to Stoke; s.step() clears them."
            )

    def disarm(self) -> bool:
        """Stop watching, and return whether a gradient was edited."""
        edited = False
        while self._remembered:
            edited |= self._remembered.popitem()[1].release()
        return edited


class _RememberedGradient:
    """A leaf's gradient, with what it takes to tell later whether it has changed."""

    __slots__ = ("_copy", "_gradient", "_is_stand_in", "_leaf", "_version", "_watched")

    def __init__(self, leaf: Tensor) -> None:
        gradient = leaf.grad
        # Where the library hides the gradients, clipping them would do nothing, in silence.
        self._is_stand_in = gradient is None
        if gradient is None:
            gradient = leaf.grad = torch.zeros_like(leaf)
        self._leaf, self._gradient = leaf, gradient
        is_plain = type(gradient) is Tensor
        self._watched = gradient if is_plain else getattr(gradient, "_local_tensor", gradient)
        self._version = self._watched._version
        self._copy: Tensor | None = None
        # A DTensor does not count its edits, so its values are compared. On a GPU that waits for
        # the device, and is done only if the script has looked at the gradient.
        if self._watched is not gradient and self._watched.is_cpu:
            self._take_copy()
        elif self._watched is not gradient:
            _call_before_next_use(gradient, self._take_copy)

    def _take_copy(self) -> None:
        self._copy = self._watched.clone()

    def outdate_stand_in(self) -> None:
        """Count the gradient as edited, if it only stands in for a hidden one."""
        if self._is_stand_in:
            self._version = -1

    def release(self) -> bool:
        """Leave the leaf as the backend had it, and return whether an edit matters."""
        if self._watched is not self._gradient:
            _stop_watching(self._gradient)
        intact = self._leaf.grad is self._gradient and self._watched._version == self._version
        intact = intact and (self._copy is None or torch.equal(self._copy, self._watched))
        if self._is_stand_in:
            self._leaf.grad = None
        # An update that is not finite is skipped or lost, whatever was done to it.
        return not intact and bool(self._watched.to_dense().isfinite().all())


def _call_before_next_use(tensor: Tensor, callback: Callable[[], None]) -> None:
    vars(tensor)["_before_use"] = callback
    tensor.__class__ = _watched_subclass(type(tensor))


def _stop_watching(tensor: Tensor) -> Callable[[], None] | None:
    """Undoes `_call_before_next_use`, and returns the callback if it was still due."""
    callback: Callable[[], None] | None = vars(tensor).pop("_before_use", None)
    if callback is not None:
        tensor.__class__ = type(tensor).__bases__[0]
    return callback


@functools.cache
def _watched_subclass(kind: type[Tensor]) -> type[Tensor]:
    def on_use(cls: type[Tensor], func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for item in tree_leaves((args, kwargs)):
            if isinstance(item, cls) and (callback := _stop_watching(item)):
                callback()
        return func(*args, **(kwargs or {}))

    members = {"__slots__": (), "__torch_function__": classmethod(on_use)}
    return type(kind.__name__, (kind,), members)
