"""A model's cut parameters, between the calls that compute with them."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from stoke_like.cutting.tensor.cut import TensorCut
from stoke_like.errors import StokeError
from stoke_like.model.precision import Precision
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.weights.edits import WeightEdits
from stoke_like.weights.piece_operations import (
    after_whole_gradients,
    guard,
    guard_for_good,
    on_whole_gradients,
    put_mark,
)
from stoke_like.weights.pieces import (
    OWN_CLASSES,
    Holders,
    Kind,
    Mark,
    closed_error,
    mark_of,
    unguard,
)
from stoke_like.weights.uncut import Place, UncutParameters

# Past the property with which `GradientReadGuard` listens.
_GRAD: Any = vars(torch._C.TensorBase)["grad"]


class CutParameters:
    """Guards the pieces and their gradients while the script or a forward has them.

    `places` has each layer's own parameters, by attribute, with their names in the table.
    """

    def __init__(
        self,
        table: ParameterTable,
        uncut: ParameterTable,
        places: Mapping[nn.Module, Mapping[str, str | None]],
        mesh: Mesh,
        edits: WeightEdits,
        precision: Precision,
        cut: TensorCut,
    ) -> None:
        self._holders = Holders(mesh.tensor, set(map(id, places)), cut)
        self._entries = [entry for entry in table.values() if entry.piece is not None]
        self._marks = {
            name: Mark(self._holders, name, entry.piece, Kind.PARAMETER)
            for name, entry in table.items()
            if entry.piece is not None
        }
        self._layers = list(places)
        self._places = [
            Place(layer, key, name)
            for layer, names in places.items()
            for key, name in names.items()
            if name in self._marks
        ]
        self._leaves = [
            (entry.parameter, self._marks[entry.name].of_kind(Kind.DERIVED))
            for entry in self._entries
            if entry.trainable
        ]
        self._uncut = UncutParameters(
            uncut, self._places, mesh, edits, widen=not precision.half_model
        )
        #: By `id`, the objects that the layers have had for them. FSDP2 has two for each.
        self._shown: dict[int, Any] = {}
        self._has_begun = self._is_in_use = False
        self._hooks = [
            layer.register_state_dict_pre_hook(partial(_refuse_state_dict, self._holders, key))
            for layer, key, _ in self._places
        ]

    def begin(self) -> None:
        """Start guarding. It ends the set-up, since a closed Stoke leaves the pieces guarded."""
        self._has_begun = True
        self._holders.cut.run_layers_in(_with_plain_pieces)
        for entry in self._entries:
            mark = self._marks[entry.name]
            hooks = entry.original._backward_hooks or {}
            hooks.update({number: on_whole_gradients(h, mark) for number, h in hooks.items()})
            late = entry.parameter._post_accumulate_grad_hooks or {}
            late.update({n: after_whole_gradients(h, mark) for n, h in late.items()})
            for parameter in (entry.original, entry.parameter):
                put_mark(parameter, mark)
        self._guard()

    def are_whole(self) -> bool:
        """Whether the layers have whole parameters at this moment."""
        return bool(self._holders.wholes)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A context in which the pieces are plain tensors, so that using them costs nothing."""
        if self._is_in_use:
            yield
            return
        gradients = self._unguard()
        self._is_in_use = True
        try:
            yield
        finally:
            self._is_in_use = self._holders.in_hook = False
            # The script may hold one that the parameter has let go of.
            guard(gradient for gradient in gradients if mark_of(gradient))
            self._guard()

    def hand_to_script(self) -> None:
        """Within `in_use`, guard the pieces again, because the script's own code runs next."""
        self._holders.in_hook = True
        self._guard()

    def take_back(self) -> None:
        """Reverse `hand_to_script`, if that was called."""
        if self._holders.in_hook:
            self._holders.in_hook = False
            self._unguard()

    @contextlib.contextmanager
    def made_whole(self) -> Iterator[None]:
        """A context in which the layers have whole parameters. All ranks enter it together."""
        # The backend may have gathered the pieces into plain tensors.
        self._guard()
        try:
            with self._uncut.shown() as self._holders.wholes:
                yield
        finally:
            self._holders.wholes = {}

    def close(self) -> None:
        """Leave a model that refuses to run, or if the set-up has failed, a plain one."""
        self._holders.ranks = None
        if not self._has_begun:
            for hook in self._hooks:
                hook.remove()
            return
        for entry in self._entries:
            guard_for_good(entry.parameter)
        names = {place.layer: place.name for place in self._places}
        for layer in self._layers:
            if name := next(filter(None, map(names.get, layer.modules())), None):
                layer.register_forward_pre_hook(partial(_refuse_forward, name), prepend=True)

    def _guard(self) -> None:
        # Not by index, at which ZeRO-3 would gather.
        shown = (layer._parameters.get(key) for layer, key, _ in self._places)
        self._shown |= {id(parameter): parameter for parameter in shown if mark_of(parameter)}
        guard(self._shown.values())
        for gradient, mark in self._gradients():
            put_mark(gradient, mark)

    def _unguard(self) -> list[Tensor]:
        """Make the pieces and their gradients plain, and return the gradients."""
        gradients = [gradient for gradient, _ in self._gradients()]
        unguard([*self._shown.values(), *gradients])
        return gradients

    def _gradients(self) -> list[tuple[Tensor, Mark]]:
        with torch._C.DisableTorchFunctionSubclass():
            pairs = [(_GRAD.__get__(leaf), mark) for leaf, mark in self._leaves]
        return [pair for pair in pairs if pair[0] is not None]


@contextlib.contextmanager
def _with_plain_pieces(layer: nn.Module) -> Iterator[None]:
    """A layer may compute with its own pieces, so their guard would only cost time."""
    guarded = [p for p in layer._parameters.values() if p is not None and type(p) in OWN_CLASSES]
    unguard(guarded)
    try:
        yield
    finally:
        guard(guarded)


def _refuse_state_dict(holders: Holders, key: str, _: nn.Module, prefix: str, __: bool) -> None:
    if holders.ranks is None:
        raise closed_error(prefix + key)
    if not holders.wholes:
        raise StokeError(
            f"state_dict() would give only this rank's piece of {prefix + key!r}, which "
            f"tensor_parallel has cut. Call s.full_state_dict() on all ranks, or use the module "
            f"inside `with s.unsharded():`."
        )


def _refuse_forward(name: str, *_: object) -> NoReturn:
    raise closed_error(name)
