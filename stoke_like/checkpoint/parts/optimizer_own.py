"""Storing an optimizer whose `state_dict()` is not torch's plain one. This needs format 2."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stoke_like.checkpoint.parts.base import Loading
from stoke_like.checkpoint.parts.optimizer_entries import describe_state, request_state
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.checkpoint.tensor_files import memory_of
from stoke_like.errors import CheckpointError
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.training.optimizer_binding import BoundOptimizer
from stoke_like.training.optimizer_state import Entry, Path, SplitState

# The key under which an entry that is no dict is stored as one.
_ITSELF = ""


def describe_rest(snapshot: RankSnapshot, state: SplitState) -> dict[str, Any]:
    """What belongs to no one parameter, for `state.json`."""
    return {
        "rest": snapshot.encode(state.rest, "the optimizer's state_dict()"),
        "group_lists": snapshot.encode(state.group_lists, "the optimizer's state_dict()"),
    }


def describe_entries(
    snapshot: RankSnapshot, parameter: ParameterEntry, entries: list[Entry], scalars: set[str]
) -> list[dict[str, Any]]:
    """Add all that the state dict has for one parameter, and return that for `state.json`."""
    name, shape, shard = parameter.name, parameter.shape, parameter.shard
    described = []
    for entry in entries:
        is_dict = isinstance(entry.value, dict)
        state = entry.value if is_dict else {_ITSELF: entry.value}
        prefix = "/".join(map(str, ("optimizer", *entry.path)))
        described.append(
            describe_state(snapshot, name, shape, shard, state, scalars, prefix)
            | {"path": snapshot.encode(entry.path, prefix), "keyed_by": entry.keyed_by}
            | {"is_dict": is_dict}
        )
    return described


def request(loading: Loading, table: ParameterTable) -> SplitState:
    """The stored state dict, with the entries that this rank holds once `loading` has read them."""
    state, saved = _stored_rest(loading), loading.state["optimizer"]["state"]
    for parameter in (entry for entry in table.values() if entry.shard.size):

        def room(_: str, dtype: torch.dtype, like: Tensor = parameter.shard.master) -> Tensor:
            return torch.empty_like(like.detach(), dtype=dtype)

        for stored in saved.get(loading.stored_name(parameter.name), []):
            values = request_state(loading, stored, parameter, room)
            value = values if stored["is_dict"] else values[_ITSELF]
            entry = Entry(loading.source.value(stored["path"]), stored["keyed_by"], value)
            state.entries.setdefault(parameter.name, []).append(entry)
    return state


def _stored_rest(loading: Loading) -> SplitState:
    own, value = loading.state["optimizer"]["state_dict"], loading.source.value
    return SplitState(value(own["rest"]), value(own["group_lists"]), {})


def refuse_differing_ranks(state: SplitState, ranks: Communicator) -> None:
    """Refuse a state dict that has parameters' state where `split` has not found it.

    That shows as a rest which differs between `ranks`, of which only one could be stored.
    """
    own = {path: _outline(part) for path, part in _parts(state, state.rest)}
    main = ranks.broadcast(own)
    paths = sorted(own.keys() | main.keys(), key=len)
    differing = [path for path in paths if own.get(path) != main.get(path)]
    if differing := ranks.merge_objects(differing[:1], lambda first, later: first or later):
        raise _undividable(differing[0])


def refuse_to_divide(loading: Loading, bound: BoundOptimizer) -> None:
    """Refuse a stored rest that seems to have state for all parameters, which a rank lacks."""
    state = _stored_rest(loading)
    counts = [bound.table[name].shape.numel() for names in bound.groups for name in names]
    sizes = {*counts, sum(counts)} - {0, 1}
    for path, part in _parts(state, state.rest):
        if isinstance(part, Tensor):
            is_suspect = part.numel() in sizes and part.is_floating_point()
        else:
            is_numbered = not isinstance(part, dict) or all(type(key) is int for key in part)
            # A list of the optimizers inside holds groups.
            has_groups = any(place[: len(path)] == path for place in state.group_lists)
            is_suspect = is_numbered and len(part) == len(counts) > 2 and not has_groups
        if is_suspect:
            raise _undividable(path)


def _undividable(path: Path) -> CheckpointError:
    place = "".join(f"[{key!r}]" for key in path)
    return CheckpointError(
        f"The optimizer's state_dict(){place} has state that we cannot assign to parameters, and "
        f"this run divides those among the ranks. Keep such state in `state[parameter]`, or "
        f'pass backend="ddp", and no tensor_parallel.'
    )


def _parts(state: SplitState, value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The containers and the tensors of several elements, apart from the groups."""
    if isinstance(value, Tensor) and value.numel() > 1:
        yield path, value
    elif isinstance(value, (dict, list, tuple)) and path not in state.group_lists:
        yield path, value
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(state, item, (*path, key))


def _outline(part: Any) -> Any:
    if isinstance(part, Tensor):
        return hashlib.sha256(memory_of(part.detach().to_dense().reshape(-1))).digest()
    return sorted(map(repr, part)) if isinstance(part, dict) else len(part)
