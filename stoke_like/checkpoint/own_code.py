"""Running a module's own `state_dict` and `load_state_dict`, whatever the backend.

While that code runs, the layers have none of the backend's hooks, and deferred tensors in place of
their parameters. So it sees whole master weights, and nothing is gathered unless it computes with
them.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from operator import or_
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from stoke_like.errors import CheckpointError
from stoke_like.model.state_keys import StateKeys
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.weights.deferral import Deferral
from stoke_like.weights.deferred import Deferred, Memory, Value

T = TypeVar("T")
_OF_TORCH = frozenset(vars(nn.Module()))


class OwnCode:
    """One run of the module's own code. Its writes to parameters wait in `memories`."""

    def __init__(self, table: ParameterTable, keys: StateKeys) -> None:
        self._table, self._keys = table, keys
        self._gathers = _Gathers(table, keys)
        self.deferral = Deferral()
        self._masters: dict[str, Value] = {}

    @cached_property
    def memories(self) -> dict[str, Memory]:
        """Each parameter's memory, by name. A model without code of its own needs none."""
        memories = {}
        for name, entry in self._table.items():
            self._masters[name] = Value(partial(self._gathers.whole, name), frozenset({name}))
            is_whole = self._keys.is_whole and not entry.shard.region.is_cut
            real = entry.parameter.detach() if is_whole else None
            memories[name] = Memory(self._masters[name], name, real=real)
        return memories

    @property
    def read(self) -> set[str]:
        """The names of the parameters whose values the code has computed with so far."""
        return self._gathers.read

    def serving(self, work: Callable[[], T]) -> T:
        """Do `work`, which may compute values. All ranks call it together, each with any work."""
        try:
            with torch.inference_mode(False), torch.no_grad():
                return work()
        finally:
            self._gathers.serve()

    def written(self) -> dict[str, Value]:
        """The new values of the parameters that were written to."""
        now = {name: self.memories[name].value for name in self._masters}
        return {name: value for name, value in now.items() if value is not self._masters[name]}

    def own_part(self, name: str, value: Value) -> Tensor:
        """Compute a parameter's value, and keep on the host only what this rank's master takes."""
        return self._table[name].shard.part_of(value.compute()).to("cpu", copy=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The context for the module's own code."""
        shown = {name: self._deferred(name) for name in self._table}
        with contextlib.ExitStack() as stack:
            for suspended in self._keys.cuts:
                stack.enter_context(suspended())
            stack.enter_context(self._keys.without_added_hooks())
            for layer, names in self._keys.places.items():
                if names:
                    own = {key: shown[name] if name else None for key, name in names.items()}
                    stack.enter_context(_with_parameters(layer, own))
            stack.enter_context(self.deferral)
            yield
            self._take_replaced(shown)
        self._restore_references(shown)

    def _deferred(self, name: str) -> Deferred:
        entry = self._table[name]
        like = torch.empty(entry.shape, dtype=entry.shard.master.dtype, device="meta")
        tensor = self.deferral.tensor(self.memories[name], like, self._keys.mesh.device)
        tensor.requires_grad_(entry.parameter.requires_grad)
        vars(tensor).update(vars(entry.original) | vars(tensor), _is_param=True)
        # A hook may have a reference of its own to the parameter.
        self.deferral.substitutes |= {id(entry.original): tensor, id(entry.parameter): tensor}
        return tensor

    def _take_replaced(self, shown: dict[str, Deferred]) -> None:
        """Take the values of each new parameter that the code has put in place of an old one."""
        others = set(map(id, shown.values()))
        for layer, names in self._keys.places.items():
            present: dict[str, Any] = layer._parameters if names else {}
            for key, now in present.items():
                old = shown[name] if (name := names.get(key)) else None
                if now is old:
                    continue
                if now is None or old is None or now.shape != old.shape or id(now) in others:
                    raise CheckpointError(
                        f"the model's own code adds, removes, ties or resizes the parameter "
                        f"{name or key!r}, which the optimizer and the other ranks would not "
                        f"follow. Give the model its final parameters before Stoke(...)."
                    )
                old.copy_(now)

    def _restore_references(self, shown: dict[str, Deferred]) -> None:
        """Put the parameters back where a layer has listed their stand-ins, as an RNN does."""
        own = {id(tensor): self._table[name].original for name, tensor in shown.items()}
        for layer in self._keys.places:
            attributes = vars(layer)
            for key in attributes.keys() - _OF_TORCH:
                value = attributes[key]
                if type(value) is tuple and not own.keys().isdisjoint(map(id, value)):
                    attributes[key] = tuple(own.get(id(item), item) for item in value)
                elif type(value) in (list, dict):
                    for place, item in value.items() if type(value) is dict else enumerate(value):
                        if id(item) in own:
                            value[place] = own[id(item)]


@contextlib.contextmanager
def _with_parameters(layer: nn.Module, parameters: dict[str, Deferred | None]) -> Iterator[None]:
    attributes = vars(layer)
    # A backend may hide a parameter behind an attribute of the same name.
    before = {key: attributes.pop(key) for key in ("_parameters", *parameters) if key in attributes}
    attributes["_parameters"] = parameters
    try:
        yield
    finally:
        attributes.update(before)


class _Gathers:
    """Gathers a parameter for whichever rank asks, since the user's code may differ by rank.

    Each round tells all ranks what any of them wants. A rank that is done, or has failed, goes on
    with the rounds until all are.
    """

    def __init__(self, table: ParameterTable, keys: StateKeys) -> None:
        self._table, self._ranks = table, keys.mesh.model
        # All copies of the model make the same rounds, since all ranks' calls are compared.
        self._asking = keys.mesh.world if self._ranks.size > 1 else self._ranks
        self._last: dict[str, Tensor] = {}
        self.read: set[str] = set()

    def whole(self, name: str) -> Tensor:
        """A parameter's whole master weights, on the device."""
        entry = self._table[name]
        self.read.add(name)
        if entry.shard.size == entry.shape.numel():
            return (
                entry.shard.master.detach().reshape(entry.shape).to(self._ranks.device).contiguous()
            )
        if name not in self._last:
            self._round(name)
        return self._last[name]

    def serve(self) -> None:
        """Take part in the other ranks' gathers, until none wants more."""
        while self._round(None):
            pass

    def _round(self, wish: str | None) -> bool:
        self._last = {}
        wishes = self._asking.merge_objects(dict.fromkeys([] if wish is None else [wish]), or_)
        for name in wishes:
            with self._ranks.call(f"the gather of {name!r}"):
                whole = self._table.gather_everywhere(self._table[name], self._ranks)
            if name == wish:
                self._last[name] = whole
        return bool(wishes)
