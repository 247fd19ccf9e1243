"""Pointing an optimizer that was built on the plain model at other tensors, such as the masters."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.optim import Optimizer

from stoke_like.errors import StokeError
from stoke_like.model.widening import SIXTEEN_BITS
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.runtime.nests import map_tensors
from stoke_like.training.combined_optimizer import name_of
from stoke_like.training.optimizer_parts import Group, distinct, groups_in, optimizers_in


@attrs.frozen
class BoundOptimizer:
    """The user's optimizer, once it holds the shards of `table` in place of the parameters."""

    optimizer: Optimizer
    #: The run's table, or a copy in which each whole matrix is with the rank that steps it.
    table: ParameterTable
    #: The names in each of its groups, including those of which this rank holds nothing.
    groups: list[list[str]]
    #: Whether it may hold less than all parameters, or hold them flattened.
    is_divided: bool


@attrs.frozen
class Divider:
    """The settings that divide an optimizer among the ranks, as an error names them."""

    backend: str
    tensor_parallel: int = 1

    def __str__(self) -> str:
        is_cut = self.tensor_parallel > 1
        return f"tensor_parallel={self.tensor_parallel}" if is_cut else self.backend

    @property
    def way_out(self) -> str:
        """The settings under which every rank has the whole optimizer."""
        return 'backend="ddp"' + (" without tensor_parallel" if self.tensor_parallel > 1 else "")


@attrs.frozen
class Place:
    """What an optimizer is to hold in place of a parameter of `shape`."""

    shape: torch.Size
    #: None for nothing.
    tensor: Tensor | None
    #: Takes the matching part of something that has the parameter's shape.
    cut: Callable[[Tensor], Tensor]


def names_in_groups(optimizer: Optimizer, table: ParameterTable) -> list[list[str]]:
    """The names of the parameters in each group of an optimizer that is not yet bound."""
    names = {id(entry.original): name for name, entry in table.items()}
    return [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]


def bind(optimizer: Optimizer, table: ParameterTable, *, is_divided: bool) -> BoundOptimizer:
    """Swap each parameter for this rank's shard, keeping groups, state and any scheduler."""
    groups = names_in_groups(optimizer, table)
    places = {
        id(e.original): Place(e.shape, e.shard.master if e.shard.size else None, e.shard.part_of)
        for e in table.values()
    }
    move(optimizer, places)
    return BoundOptimizer(optimizer, table, groups, is_divided)


def refuse_stray_tensors(optimizer: Optimizer, strays: list[str], divider: Divider) -> None:
    """Refuse to divide an optimizer that has the `strays` which `move` has reported."""
    if strays:
        raise StokeError(
            f"{name_of(optimizer)} keeps a tensor like a parameter in `{strays[0]}`, where we "
            f"cannot tell which parameter it belongs to, so {divider} cannot divide it among the "
            f"ranks. Keep it in `state[parameter]`, or pass {divider.way_out}."
        )


def move(optimizer: Optimizer, places: Mapping[int, Place]) -> list[str]:
    """Give `optimizer` the `places` of its parameters, which are keyed by `id`.

    What it keeps for each parameter follows: in `state`, in the optimizers inside it, and in
    attributes that are keyed by parameter or list one tensor for each. Returns the attributes with
    tensors that look like a parameter's, but could not be matched to one.
    """
    mover = _Mover(optimizer, places)
    for group in groups_in(optimizer):
        parameters = group["params"]
        if not all(id(parameter) in places for parameter in parameters):
            mover.strays.append("param_groups")
            continue
        held = [i for i, p in enumerate(parameters) if places[id(p)].tensor is not None]
        group["params"] = [places[id(parameters[i])].tensor for i in held]
        if "param_names" in group:
            group["param_names"] = [group["param_names"][i] for i in held]
    optimizers = optimizers_in(optimizer)
    for state in distinct(each.state for each in optimizers if isinstance(each.state, dict)):
        mover.follow(state, "state")
    for attributes in map(vars, optimizers):
        for name in attributes.keys() - {"state", "param_groups", "defaults"}:
            attributes[name] = mover.follow(attributes[name], name)
    return mover.strays


class _Mover:
    """Finds what belongs to a parameter in an optimizer's attributes, and cuts it to its place."""

    def __init__(self, optimizer: Optimizer, places: Mapping[int, Place]) -> None:
        self._places = places
        groups = [g for g in groups_in(optimizer) if all(id(p) in places for p in g["params"])]
        self._groups = {id(p): group for group in groups for p in group["params"]}
        #: The orders in which a list may have one tensor for each parameter.
        self._orders = [list(self._groups), *([id(p) for p in g["params"]] for g in groups)]
        self._shapes = {places[key].shape for key in self._groups if places[key].shape.numel() > 1}
        #: Each container's result, so that one which two attributes share is cut once.
        self._done: dict[int, tuple[Any, Any]] = {}
        self.strays: list[str] = []

    def follow(self, value: Any, attribute: str) -> Any:
        """`value` with its tensors in their new places. Dicts and lists are changed in place."""
        if isinstance(value, Tensor):
            if id(value) in self._groups or value.shape in self._shapes:
                self.strays.append(attribute)
            return value
        if not (isinstance(value, (dict, list)) or type(value) in (tuple, set)):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value
            follow = self._follow_dict if isinstance(value, dict) else self._follow_sequence
            self._done[id(value)] = value, follow(value, attribute)
        return self._done[id(value)][1]

    def _follow_dict(self, value: Any, attribute: str) -> Any:
        for key in list(value):
            known = id(key) if isinstance(key, Tensor) else key if type(key) is int else None
            if known not in self._groups:
                value[key] = self.follow(value[key], attribute)
                continue
            item, tensor = value.pop(key), self._places[known].tensor
            if tensor is not None:
                value[id(tensor) if key is known else tensor] = self._moved(known, "", item)
        return value

    def _follow_sequence(self, value: Any, attribute: str) -> Any:
        if (order := self._order_of(list(value))) is None:
            items = [self.follow(item, attribute) for item in value]
        else:
            pairs = zip(order, value, strict=True)
            items = [self._moved(k, "", x) for k, x in pairs if self._places[k].tensor is not None]
        if not isinstance(value, list):
            return type(value)(items)
        value[:] = items
        return value

    def _order_of(self, items: list[Any]) -> list[int] | None:
        """The parameter that each item belongs to, if they are parameters or are shaped alike."""
        if not items or not all(isinstance(item, Tensor) for item in items):
            return None
        if all(id(item) in self._groups for item in items):
            return [id(item) for item in items]
        shapes = [item.shape for item in items]
        fits = {tuple(o) for o in self._orders if [self._places[k].shape for k in o] == shapes}
        return list(fits.pop()) if len(fits) == 1 else None

    def _moved(self, parameter: int, key: Any, value: Any) -> Any:
        """One parameter's state, or the entry `key` of it, for the parameter's place."""
        place, group = self._places[parameter], self._groups[parameter]
        assert place.tensor is not None
        if id(value) == parameter:
            return place.tensor
        if type(value) is dict:
            return {name: self._moved(parameter, name, item) for name, item in value.items()}
        if not isinstance(value, Tensor):
            return map_tensors(lambda tensor: self._moved(parameter, key, tensor), value)
        # Adagrad makes its state at once, even for a model that has no values yet or is in 16 bits.
        start = group.get("initial_accumulator_value", 0) if key == "sum" else 0
        if value.is_meta or _is_rounded(value, start):
            dtype = torch.float32 if value.dtype in SIXTEEN_BITS else value.dtype
            value = torch.full((), start, dtype=dtype).expand(value.shape)
        if key == "step" or value.shape != place.shape:
            return place_state(group, key, value.detach().clone(), place.tensor)
        dtype = place.tensor.dtype if value.is_floating_point() else value.dtype
        return place.cut(value.detach()).to(place.tensor.device, dtype, copy=True)


def _is_rounded(state: Tensor, start: float) -> bool:
    """Whether `state` holds nothing but `start`, rounded to 16 bits."""
    return bool(start and state.dtype in SIXTEEN_BITS and (state == state.new_tensor(start)).all())


def place_state(group: Group, key: Any, value: Any, master: Tensor) -> Any:
    """Move state that is not per element to where torch's optimizers expect it."""
    on_host = key == "step" and not (group.get("fused") or group.get("capturable"))

    def placed(tensor: Tensor) -> Tensor:
        dtype = master.dtype if tensor.dtype in SIXTEEN_BITS else tensor.dtype
        return tensor.to("cpu" if on_host else master.device, dtype)

    return map_tensors(placed, value)
