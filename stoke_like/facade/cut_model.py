"""What surrounds each call of the loop, when ranks share the work of one forward."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch

from stoke_like.cutting.base import Cut
from stoke_like.data.same_batch import SameBatch
from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.runtime.autograd import requiring_grad
from stoke_like.training.gradient_tracker import GradientTracker
from stoke_like.weights.cut_parameters import CutParameters


class CutModel:
    """Makes forwards and backwards calls that all ranks make together, since they communicate.

    `pieces` are the cut parameters, and None where only the sequence is cut.
    """

    def __init__(
        self,
        cuts: list[Cut],
        world: Communicator,
        same_batch: SameBatch,
        pieces: CutParameters | None,
    ) -> None:
        self._cuts, self._world, self._same_batch, self.pieces = cuts, world, same_batch, pieces
        self._in_use = contextlib.nullcontext if pieces is None else pieces.in_use
        self._is_uncut = False

    @contextlib.contextmanager
    def forward(self, inputs: Any) -> Iterator[None]:
        """The context of `s.model()`."""
        if self._is_uncut:
            yield
            return
        name = "model()" if torch.is_grad_enabled() else "model(), no_grad"
        with self._world.call(name):
            self._same_batch.check(inputs)
            yield

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """The context of `s.backward()`."""
        self._refuse_while_uncut("backward()")
        with self._world.call("backward()"), self._in_use():
            yield

    def check_direct_call(self, inputs: Any) -> None:
        """Compare the inputs of a forward, unless `s.model()` has started it."""
        if not (self._is_uncut or self._world.is_in_call):
            with self._world.call("a call of the module"):
                self._same_batch.check(inputs)

    def update(self) -> AbstractContextManager[None]:
        """The context of an update."""
        self._refuse_while_uncut("An update")
        return self._in_use()

    @contextlib.contextmanager
    def uncut(self, unsharded: AbstractContextManager[None]) -> Iterator[None]:
        """The backend's context `unsharded`, in which the model is not cut either."""
        with unsharded, ExitStack() as stack:
            if not self._is_uncut:
                if self.pieces is not None:
                    stack.enter_context(self.pieces.made_whole())
                for cut in self._cuts:
                    stack.enter_context(cut.suspended())
                self._is_uncut = True
                stack.callback(setattr, self, "_is_uncut", False)
            yield

    def _refuse_while_uncut(self, what: str) -> None:
        if self._is_uncut:
            raise StokeError(
                f"{what} needs the model as it is cut, but inside `with s.unsharded():` it is "
                f"whole. Move it after that block."
            )


def refuse_partial_gradients(
    table: ParameterTable, tracker: GradientTracker, undo: ExitStack
) -> None:
    """Under a context cut, refuse a parameter's gradient that the backend will not average."""

    def check(name: str, _: torch.Tensor) -> None:
        if not tracker.in_backward:
            raise StokeError(
                f"The gradient of parameter {name!r} was taken outside s.backward(), as by "
                f"torch.autograd.grad or a bare loss.backward(). Under context_parallel it has "
                f"only this rank's positions. Call s.backward(loss), or pass context_parallel=1."
            )

    for entry in table.trainable:
        with requiring_grad([entry.parameter], True):
            undo.enter_context(entry.parameter.register_hook(partial(check, entry.name)))
