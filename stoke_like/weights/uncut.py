"""Whole parameters in place of cut ones, for the length of `unsharded()`."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.weights.edits import Uncut, WeightEdits, union
from stoke_like.weights.masters import widened
from stoke_like.weights.replicas import ReplicaCheck
from stoke_like.weights.watch import CopyWatch


class Place(NamedTuple):
    """Where a layer has the parameter that the table calls `name`."""

    layer: nn.Module
    key: str
    name: str


class UncutParameters(Uncut):
    """Gives the layers whole copies of their cut parameters, and carries edits back to the pieces.

    The copies are other objects than the pieces, so no backend has to know of them. With `widen`,
    a 16-bit copy becomes fp32 when its `.data` is used, as a sharded parameter's does.
    """

    def __init__(
        self,
        uncut: ParameterTable,
        places: list[Place],
        mesh: Mesh,
        edits: WeightEdits,
        *,
        widen: bool,
    ) -> None:
        self._table, self._places, self._mesh, self._edits = uncut, places, mesh, edits
        self._widens = widen
        self._check = ReplicaCheck(mesh.world, rounded=edits.shows_rounded)
        self._watches: dict[str, CopyWatch] = {}
        #: What the layers had before they were given the copies.
        self._pieces: list[tuple[nn.Module, str, nn.Parameter]] = []
        #: The 16-bit memory of the copies that were widened.
        self._narrow: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def shown(self) -> Iterator[dict[str, Tensor]]:
        """A context that yields the copies by name. All ranks enter and leave it together."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._forget)
            with self._mesh.world.call("unsharded()"):
                self._edits.settle_together()
                for layer, key, name in self._places:
                    piece = layer._parameters.get(key)
                    if piece is not None:
                        self._pieces.append((layer, key, piece))
                        layer._parameters[key] = self._copy_of(name, piece)
            self._edits.uncut = self
            try:
                yield {name: watch.tensor for name, watch in self._watches.items()}
            except Exception:
                # The other ranks may not be here. The next comparison sees if their edits differ.
                self._write(self._take_edited())
                raise
            with self._mesh.world.call("the end of unsharded()"):
                self.settle_together()
            self._refuse_replaced()

    def settle_together(self) -> None:
        own, world = self._take_edited(), self._mesh.world
        if not (names := union(world, self._watches, own)):
            return
        # Where only some ranks have edited, they must have undone it, as with a merged adapter.
        by_some = union(world, self._watches, set(names).difference(own))
        self._check.compare({name: self._without_widening(name) for name in by_some}, exactly=True)
        by_all = [name for name in names if name not in by_some]
        self._check.compare({name: self._watches[name].tensor for name in by_all})
        self._write(by_all)

    def renew(self) -> None:
        with self._mesh.world.call("the renewal of the uncut parameters"):
            for name, watch in self._watches.items():
                watch.take()
                watch.tensor.data.copy_(values := self._gather(name))
                if name in self._narrow:
                    self._narrow[name].copy_(values)

    def excuse(self, name: str) -> None:
        self._watches[name].take()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer, key, piece in self._pieces:
                stack.callback(layer._parameters.__setitem__, key, layer._parameters.get(key))
                layer._parameters[key] = piece
            yield

    @torch.inference_mode(False)
    def _copy_of(self, name: str, piece: Tensor) -> nn.Parameter:
        if name not in self._watches:
            whole = nn.Parameter(self._gather(name).to(piece.dtype), piece.requires_grad)
            if whole.requires_grad:
                whole.register_hook(partial(_refuse_gradient, name))
            watch = self._watches[name] = CopyWatch(name, whole)
            watch.before_access = partial(self._widen, watch) if self._widens else None
        copy = self._watches[name].tensor
        assert isinstance(copy, nn.Parameter)
        return copy

    def _gather(self, name: str) -> Tensor:
        return self._table.gather_everywhere(self._table[name], self._mesh.model)

    def _widen(self, watch: CopyWatch) -> None:
        entry, narrow, watch.before_access = self._table[watch.name], watch.tensor.data, None
        if watch.take():
            watch.count_as_written()
        elif narrow.dtype != entry.shard.master.dtype:
            watch.swap_memory(widened(entry, narrow))
            self._narrow[entry.name] = narrow

    def _without_widening(self, name: str) -> Tensor:
        """A copy as edited, less what only this rank knows of its exact values."""
        copy, narrow = self._watches[name].tensor.data, self._narrow.get(name)
        return copy if narrow is None else copy - widened(self._table[name], narrow) + narrow

    def _take_edited(self) -> list[str]:
        return [name for name, watch in self._watches.items() if watch.take()]

    def _write(self, names: list[str]) -> None:
        for name in names:
            self._edits.take_uncut_edit(name, self._watches[name].tensor.data)

    def _refuse_replaced(self) -> None:
        for layer, key, name in self._places:
            if (
                name in self._watches
                and layer._parameters.get(key) is not self._watches[name].tensor
            ):
                raise StokeError(
                    f"Parameter {name!r} was replaced or removed inside unsharded(), and that was "
                    f"undone, since it is cut. Write to it, as with `parameter.copy_(values)`."
                )

    def _forget(self) -> None:
        self._edits.uncut = None
        for layer, key, piece in self._pieces:
            layer._parameters[key] = piece
        for watch in self._watches.values():
            watch.before_access = None
            watch.close()
        self._watches, self._narrow, self._pieces = {}, {}, []


def _refuse_gradient(name: str, _: Tensor) -> NoReturn:
    raise StokeError(
        f"A gradient reached the copy of {name!r} that unsharded() has made, where no update "
        f"would find it. Run the forward outside that block."
    )
