"""One parameter's optimizer state in `state.json`, and the groups.

State that is shaped like the tensor that the optimizer holds is stored as that parameter is, so
any backend can cut it anew. The rest is stored as it is.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stoke_like.checkpoint.parts.base import Loading
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.checkpoint.values import dtype_named
from stoke_like.errors import CheckpointError
from stoke_like.parallel.parameters import ParameterEntry
from stoke_like.parallel.shards import Shard
from stoke_like.runtime.nests import tensors_in
from stoke_like.training.optimizer_parts import Group
from stoke_like.training.optimizer_state import options_of


def describe_groups(
    snapshot: RankSnapshot, groups: list[Group], names: list[list[str]]
) -> list[dict[str, Any]]:
    """The optimizer's groups for `state.json`, with their parameters by name."""
    return [
        {"parameters": members, "options": snapshot.encode(options_of(group), "an optimizer group")}
        for members, group in zip(names, groups, strict=True)
    ]


def describe_state(
    snapshot: RankSnapshot,
    name: str,
    shape: torch.Size,
    shard: Shard,
    state: Mapping[Any, Any],
    scalars: set[str],
    prefix: str = "optimizer",
) -> dict[str, Any]:
    """Add one parameter's state to the snapshot, and return its entry for `state.json`."""
    per_element = {
        key: snapshot.add(f"{prefix}/{key}/{name}", shape, shard.region, value.to_dense())
        for key, value in state.items()
        if isinstance(key, str)
        and isinstance(value, Tensor)
        and value.shape == shard.master.shape
        and (value.ndim or key not in scalars)
    }
    other = {key: value for key, value in state.items() if key not in per_element}
    refuse_if_cut(name, shape, shard, other)
    return {"per_element": per_element, "other": snapshot.encode(other, f"the state of {name}")}


def request_state(
    loading: Loading,
    stored: dict[str, Any],
    entry: ParameterEntry,
    room: Callable[[str, torch.dtype], Tensor],
) -> dict[Any, Any]:
    """The state that `describe_state` has stored, once `loading` has read it.

    `room` gives the tensor that receives a key's values, which have the given type.
    """
    state: dict[Any, Any] = loading.source.value(stored["other"])
    for key, tensor_key in stored["per_element"].items():
        state[key] = room(key, dtype_named(loading.state["tensors"][tensor_key]["dtype"]))
        loading.want(tensor_key, entry.shard.region, state[key])
    return state


def refuse_if_cut(name: str, shape: torch.Size, shard: Shard, other: Mapping[Any, Any]) -> None:
    """Refuse state with a shape of its own for a parameter of which the optimizer has a part."""
    for key, value in other.items() if 0 < shard.size < shape.numel() else ():
        if any(tensor.numel() > 1 for tensor in tensors_in(value)):
            raise CheckpointError(
                f"the optimizer's {key!r} of {name!r} is not shaped like the parameter, of which "
                f"this rank has only a part. If a state-dict hook makes it so, register that "
                f'before Stoke(...). Otherwise pass backend="ddp", and no tensor_parallel.'
            )


def scalar_keys(states: Iterable[tuple[Tensor, Any]]) -> set[str]:
    """The keys of state that is not per element, which a 0-d parameter's shapes cannot tell."""
    return {"step", "mu_product", "eta", "mu"} | {
        key
        for held, state in states
        if isinstance(state, dict)
        for key, value in state.items()
        if isinstance(value, Tensor) and value.ndim == 0 < held.ndim
    }
