"""`unsharded(write=True)`: whole master weights on every rank, of which rank 0's are kept."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.model.precision import Precision
from stoke_like.model.state_keys import StateKeys, is_flat
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.runtime.patching import around_forward
from stoke_like.runtime.torch_internals import swap_contents
from stoke_like.weights.buffers import SharedBuffers
from stoke_like.weights.edits import WeightEdits
from stoke_like.weights.watch import form_of, watch_of


@contextlib.contextmanager
def rewriting(
    unsharded: AbstractContextManager[None],
    table: ParameterTable,
    keys: StateKeys,
    edits: WeightEdits,
    buffers: SharedBuffers,
    precision: Precision,
) -> Iterator[None]:
    """The backend's context `unsharded`, after which all ranks have rank 0's model.

    As in plain torch, the edits that were made before an exception hold. The exception waits until
    its rank has left the block with the others, so a script that catches it can go on.
    """
    if edits.share_rewritten is not None:
        yield
        return
    failure = None
    with unsharded, contextlib.ExitStack() as stack:
        with keys.mesh.world.call("unsharded(write=True)"):
            edits.settle_together()
            block = _Block(table, keys, edits, buffers, stack)
        if precision.half_model:
            # Its inputs and buffers are still in 16 bits.
            around_forward(keys.module, precision.autocast, stack)
        edits.share_rewritten = block.share
        stack.callback(setattr, edits, "share_rewritten", None)
        try:
            yield
        except Exception as error:
            failure = error
        try:
            block.share()
        except StokeError:
            if failure is None:
                raise
            # The script's own error says more than one that follows from it.
            raise failure from None
    if failure is not None:
        raise failure


class _Block:
    """The model as one such block shows it. `stack` takes what has to be undone at its end."""

    def __init__(
        self,
        table: ParameterTable,
        keys: StateKeys,
        edits: WeightEdits,
        buffers: SharedBuffers,
        stack: contextlib.ExitStack,
    ) -> None:
        self._table, self._edits, self._buffers = table, edits, buffers
        self._world = keys.mesh.world
        self._places = [
            (layer, key, name, layer._parameters[key])
            for layer, names in keys.places.items()
            for key, name in names.items()
            if name is not None
        ]
        self._shown: dict[str, Any] = {name: shown for _, _, name, shown in self._places}
        #: The own, rounded memory of the parameters that show their masters in its place.
        self._narrow: dict[str, Tensor] = {}
        #: On rank 0, what a 16-bit model's memory held, which an earlier `.data` may write to.
        self._before: dict[str, Tensor] = {}
        partial = [name for name, e in table.items() if e.shard.size < e.shape.numel()]
        sharded = set().union(*keys.mesh.model.gather_objects(partial))
        for name, entry in table.items():
            shown, exact = self._shown[name], entry.shard.master.dtype
            if shown.dtype != exact or (edits.shows_rounded and exact.itemsize > 2):
                self._narrow[name] = shown.data
                if name in sharded:
                    masters = table.gather_everywhere(entry, keys.mesh.model)
                else:
                    masters = entry.shard.master.detach().to(keys.mesh.device, copy=True)
                masters = masters.reshape(entry.shape).detach()
                stack.enter_context(_showing(shown, masters, is_lasting=keys.is_whole))
                if keys.is_whole and self._world.rank == 0:
                    self._before[name] = self._narrow[name].clone()
        self._memory = {name: shown.data for name, shown in self._shown.items()}
        self._layers = list(keys.places)
        #: On rank 0, the non-persistent buffers as they were, by the layer's number and their name.
        self._caches = {
            (number, key): buffer.clone()
            for number, layer in enumerate(self._layers if self._world.rank == 0 else ())
            for key, buffer in layer.named_buffers(recurse=False)
            if key in layer._non_persistent_buffers_set and is_flat(buffer)
        }

    @torch.no_grad()
    def share(self) -> None:
        """Give all homes on all ranks rank 0's values. All ranks call it together."""
        with self._world.call("the end of unsharded(write=True)"):
            refused = self._world.gather_objects(self._take_assignments())
            self._take_edits_of_held_tensors()
            self._world.copy_from_main([self._memory[name] for name in self._table])
            for name, whole in self._memory.items():
                if name in self._narrow:
                    self._narrow[name].copy_(whole)
                if name in self._before:
                    self._before[name].copy_(whole)
                self._edits.overwrite(self._table[name], whole)
            self._buffers.share()
            self._share_other_state()
        if names := [name for of_rank in refused for name in of_rank]:
            raise StokeError(
                f"Parameter {names[0]!r} was removed, tied, or given another shape, type or device "
                f"inside unsharded(write=True), which the optimizer would not follow. That was "
                f"undone, and the other edits hold. Do it before Stoke(...)."
            )

    def _take_assignments(self) -> list[str]:
        """Copy home what was assigned to a parameter or its `.data`. Returns the misfits' names."""
        refused, own = [], set(map(id, self._shown.values()))
        for name, shown in self._shown.items():
            if (watch := watch_of(shown)) is not None:
                watch.take()
            memory = self._memory[name]
            if form_of(shown) != form_of(memory):
                refused.append(name)
            elif not shown.data.is_set_to(memory):
                memory.copy_(shown.data.clone())
            shown.data = memory
        for layer, key, name, shown in self._places:
            now = dict(layer._parameters.items()).get(key)
            if now is not shown:
                layer._parameters[key] = shown
                if now is None or id(now) in own or now.shape != self._memory[name].shape:
                    refused.append(name)
                else:
                    self._memory[name].copy_(now)
        return refused

    def _take_edits_of_held_tensors(self) -> None:
        """Copy home what was written to a `.data` or the like from before the block."""
        for name, values in self._edits.take_edited_loans().items():
            self._memory[name].copy_(values)
        for name, before in self._before.items():
            narrow, whole = self._narrow[name], self._memory[name]
            whole.copy_(torch.where(narrow == before, whole, narrow))

    def _share_other_state(self) -> None:
        """Share the layers' extra state, and the non-persistent buffers that rank 0 has edited."""
        layers = [m for m in self._layers if _has_extra_state(m)]
        message: Any = None
        if self._world.rank == 0 and self._world.size > 1:
            edited = {
                (number, key): now
                for (number, key), before in self._caches.items()
                if (now := getattr(self._layers[number], key, None)) is not None
                and form_of(now) == form_of(before)
                and not torch.equal(now, before)
            }
            message = edited, [layer.get_extra_state() for layer in layers]
        message = self._world.broadcast(message)
        if self._world.rank != 0:
            for (number, key), values in message[0].items():
                own = getattr(self._layers[number], key, None)
                # A cache may have grown with this rank's own inputs.
                if own is not None and own.shape == values.shape:
                    own.data.copy_(values)
            for layer, state in zip(layers, message[1], strict=True):
                layer.set_extra_state(state)


@contextlib.contextmanager
def _showing(parameter: Tensor, values: Tensor, *, is_lasting: bool) -> Iterator[None]:
    """A context in which a parameter has other memory, of any type.

    Giving `.data` another type would cut off the hooks that DDP has put on a lasting parameter.
    """
    if is_lasting:
        values.requires_grad_(parameter.requires_grad)
        swap_contents(parameter, values)
    else:
        own, parameter.data = parameter.data, values
    try:
        yield
    finally:
        if is_lasting:
            swap_contents(parameter, values)
        else:
            parameter.data = own
        if (watch := watch_of(parameter)) is not None:
            watch.take()


def _has_extra_state(layer: nn.Module) -> bool:
    return type(layer).set_extra_state is not nn.Module.set_extra_state
