"""A script's own calls of the optimizer's `state_dict` and `load_state_dict`, under a tensor cut.

Each rank's state is that of its pieces, and has the same shapes as the other ranks'. So a script
that saves rank 0's and loads it everywhere would go on silently with the wrong state.
"""

import zlib
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stoke_like.errors import StokeError
from stoke_like.parallel.parameters import ParameterEntry
from stoke_like.training.optimizer_binding import BoundOptimizer
from stoke_like.training.optimizer_parts import MEMBERS
from stoke_like.training.optimizer_state import HELD


def marked_state_dict(
    bound: BoundOptimizer, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
    """The optimizer's state dict, with a mark of the elements that this rank holds."""
    state = type(optimizer).state_dict(optimizer, *args, **kwargs)
    return state | {HELD: _mark(bound, optimizer)} if isinstance(state, dict) else state


def for_this_rank(bound: BoundOptimizer, optimizer: Optimizer, state: Any) -> Any:
    """What to load of a state dict: this rank's own as it is, and an uncut optimizer's in part."""
    if not isinstance(state, dict):
        return state
    if HELD in state:
        if state[HELD] != _mark(bound, optimizer):
            raise StokeError(
                "This state dict is of another rank's optimizer, or of another mesh's. Under "
                "tensor_parallel it has only that rank's pieces. s.save() and s.load() carry the "
                "whole state."
            )
        return {key: value for key, value in state.items() if key != HELD}
    groups, entries = state.get("param_groups", []), _entries(bound, optimizer)
    is_whole = [len(group.get("params", ())) for group in groups] == list(map(len, entries))
    if not (is_whole and isinstance(state.get("state"), dict)):
        return state
    own_groups, own_state = [], dict(state["state"])
    for group, members in zip(groups, entries, strict=True):
        held = [index for index, entry in enumerate(members) if entry.shard.size]
        lists = {key: [group[key][index] for index in held] for key in MEMBERS if key in group}
        own_groups.append(group | lists)
        for key, entry in zip(group["params"], members, strict=True):
            if key in own_state and entry.shard.size:
                own_state[key] = _part_of(own_state[key], entry)
            else:
                own_state.pop(key, None)
    return state | {"state": own_state, "param_groups": own_groups}


def _part_of(value: Any, entry: ParameterEntry) -> Any:
    if isinstance(value, dict):
        return {key: _part_of(item, entry) for key, item in value.items()}
    is_per_element = isinstance(value, Tensor) and value.ndim and value.shape == entry.shape
    return entry.shard.part_of(value).clone() if is_per_element else value


def _entries(bound: BoundOptimizer, optimizer: Optimizer) -> list[list[ParameterEntry]]:
    """The parameters of each of its groups, including those of which this rank holds nothing."""
    own = set(map(id, optimizer.param_groups))
    pairs = zip(bound.optimizer.param_groups, bound.groups, strict=True)
    return [[bound.table[name] for name in names] for group, names in pairs if id(group) in own]


def _mark(bound: BoundOptimizer, optimizer: Optimizer) -> int:
    regions = [[entry.shard.region for entry in group] for group in _entries(bound, optimizer)]
    return zlib.crc32(repr(regions).encode())
