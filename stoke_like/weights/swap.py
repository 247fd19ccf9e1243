"""Giving the model other weights for a while, and then its own back.

The values go to the masters, from which every backend knows how to refresh the model.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor

from stoke_like.errors import StokeError, StokeWarning
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.runtime.nests import tensors_in
from stoke_like.weights.edits import WeightEdits
from stoke_like.weights.sharded import ShardedEdits

#: For some parameters, a tensor like this rank's master.
Values = Mapping[ParameterEntry, Tensor]


class Model(Protocol):
    """What a swap needs of a backend."""

    def copy_masters_to_model(self) -> None:
        """Bring the module up to date with the masters."""

    def shows_whole_parameters(self) -> bool:
        """Whether the module's parameters have all their values at this moment."""


class WeightSwap:
    """Runs the blocks of `Average.applied`, which may be nested."""

    def __init__(
        self, table: ParameterTable, mesh: Mesh, model: Model, edits: WeightEdits, undo: ExitStack
    ) -> None:
        self._mesh, self._model, self._edits = mesh, model, edits
        #: For each open block, what the masters were before it. Empty outside all blocks.
        self.set_aside: list[Values] = []
        self._is_closed = False
        self._model_has_copies = mesh.shard.size > 1 or any(
            entry.shard.master is not entry.parameter for entry in table.values()
        )
        undo.callback(self._close)

    @contextlib.contextmanager
    def applied(self, values: Values, *, warn_of_edits: bool) -> Iterator[None]:
        """A context in which the masters, and so the model, have these values."""
        if self._is_closed:
            raise StokeError("The Stoke of this average is closed.")
        if self._edits.share_rewritten is not None:
            raise StokeError(
                "An average cannot be applied inside unsharded(write=True), whose edits are for "
                "the trained weights. Apply it before or after that block."
            )
        is_gathered = isinstance(self._edits, ShardedEdits) and self._model.shows_whole_parameters()
        if is_gathered or self._edits.uncut is not None:
            raise StokeError(
                "unsharded() has already gathered the weights, so an average cannot take their "
                "place. Apply it first: `with average.applied(), s.unsharded() as module:`."
            )
        with self._together("applied()"):
            self._edits.settle_together()
            self.set_aside.append({entry: entry.shard.master.data.clone() for entry in values})
            self._write(values)
        try:
            yield
        finally:
            if self.set_aside:
                self._restore(values if warn_of_edits else {})

    def undo(self) -> None:
        """Put the trained weights back now, because the run ends inside a block."""
        while self.set_aside:
            self._restore({})

    def refuse(self, what: str) -> None:
        """Raise inside a block, since `what` needs the trained weights."""
        if self.set_aside:
            raise StokeError(
                f"{what} needs the trained weights, but inside `with average.applied():` the model "
                f"has the averaged ones. Move it after that block."
            )

    def without_gradients(self, inputs: Any) -> AbstractContextManager[Any]:
        """The context of a forward in a block, whose weights are gone by the backward."""
        if any(tensor.requires_grad for tensor in tensors_in(inputs)):
            raise StokeError(
                "An input of s.model() requires a gradient, but none can flow through the model "
                "inside `with average.applied():`. Detach the input, or use torch.no_grad()."
            )
        return torch.no_grad()

    def _restore(self, expected: Values) -> None:
        """End the innermost block, and warn if the masters are no longer as `expected`."""
        with self._together("the end of applied()"):
            # Or an edit that is still on its way would reach the trained weights.
            self._edits.settle_together()
            edited = next((e.name for e, values in expected.items() if _differs(e, values)), None)
            self._write(self.set_aside.pop())
        if edited:
            warnings.warn(
                f"Parameter {edited!r} was edited inside `with average.applied():`. The edit ends "
                f"with the block, and reaches neither the average nor the trained weights.",
                StokeWarning,
                stacklevel=4,
            )

    def _write(self, values: Values) -> None:
        # Through .data: a forward that awaits its backward has saved these tensors.
        masters, device = [entry.shard.master.data for entry in values], self._mesh.device
        if device.type == "cuda" and any(master.is_cpu for master in masters):
            torch.cuda.synchronize(device)  # Offloaded masters may be on their way to the device.
        if masters:
            torch._foreach_copy_(masters, list(values.values()))
        if self._model_has_copies:
            self._model.copy_masters_to_model()
            self._edits.masters_replaced()
        torch.clear_autocast_cache()

    def _together(self, name: str) -> AbstractContextManager[None]:
        """The call to open. Where the masters are the model, a rank needs no other."""
        return self._mesh.world.call(name) if self._model_has_copies else contextlib.nullcontext()

    def _close(self) -> None:
        self._is_closed = True
        # After a failure the other ranks may be gone, and closing must go on.
        with contextlib.suppress(StokeError):
            self.undo()


def _differs(entry: ParameterEntry, values: Tensor) -> bool:
    master = entry.shard.master.data
    return not torch.allclose(master, values.to(master.dtype), rtol=0, atol=0, equal_nan=True)
