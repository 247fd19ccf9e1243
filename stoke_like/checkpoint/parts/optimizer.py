"""The optimizer's part of a checkpoint: its groups, its state by parameter, and its scheduler."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from stoke_like.checkpoint.parts.base import Loading, Saved, listed
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.checkpoint.values import dtype_named
from stoke_like.errors import CheckpointError
from stoke_like.parallel.shards import Shard
from stoke_like.training.optimizer import BoundOptimizer, place_state

#: Options of a group that belong to a device or a backend, and not to the training.
_NOT_SAVED = frozenset(
    {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
)
_SET_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


class SavedOptimizer(Saved):
    """Stores state that is shaped like a master as that master is stored, and the rest as JSON."""

    def __init__(self, bound: BoundOptimizer, scheduler: LRScheduler | None) -> None:
        self._optimizer, self._table, self._groups = bound.optimizer, bound.table, bound.groups
        self._scheduler = scheduler
        #: Whether the load that is under way has a state for this optimizer.
        self._fits = False

    def prepare(self, snapshot: RankSnapshot) -> None:
        snapshot.assign_writers(self._table)

    def collect(self, snapshot: RankSnapshot) -> None:
        optimizer, scheduler = self._optimizer, self._scheduler
        scalars = _scalar_keys(optimizer.state)
        for entry in snapshot.written_here(self._table):
            if state := optimizer.state.get(entry.shard.master):
                snapshot.optimizer_state[entry.name] = describe_state(
                    snapshot, entry.name, entry.shape, entry.shard, state, scalars
                )
        if snapshot.rank == 0:
            snapshot.common["optimizer"] = {
                "class": type(optimizer).__name__,
                "groups": describe_groups(snapshot, optimizer.param_groups, self._groups),
            }
            snapshot.common["scheduler"] = scheduler and {
                "class": type(scheduler).__name__,
                "state": snapshot.encode(scheduler.state_dict(), "the scheduler's state"),
            }

    def check(self, loading: Loading) -> None:
        self._fits = False
        if "optimizer" not in loading.state:
            return
        groups = loading.state["optimizer"]["groups"]
        there = {name: i for i, group in enumerate(groups) for name in group["parameters"]}
        if (fault := self._fault(loading, there)) is None:
            self._fits = True
            trained = (name for g in self._groups for name in g if self._table[name].trainable)
            if new := [name for name in trained if name not in there]:
                loading.notes.append(f"The optimizer's state starts afresh for {listed(new)}.")
        elif loading.options.strict:
            raise CheckpointError(f"{fault}. Pass strict=False to load all but the optimizer.")
        else:
            loading.notes.append(f"The optimizer and its scheduler start afresh, because {fault}.")

    def _fault(self, loading: Loading, there: dict[str, int]) -> str | None:
        """Why the stored optimizer is not this one. `there` has each parameter's stored group."""
        saved, name = loading.state["optimizer"], type(self._optimizer).__name__
        if saved.get("class", name) != name:
            return f"it has the state of {saved['class']}, not of {name}"
        if "class" not in saved:
            # The options are all that tells one optimizer from another in such a file.
            options = loading.source.value(saved["groups"][0]["options"])
            known = self._optimizer.param_groups[0].keys() | _SET_BY_SCHEDULERS
            if unknown := sorted(options.keys() - known):
                return f"its optimizer is no {name}: it has the options {listed(unknown)}"
        moved = [n for i, names in enumerate(self._groups) for n in names if there.get(n, i) != i]
        if moved or len(saved["groups"]) != len(self._groups):
            return f"its optimizer has other groups ({listed(moved) or len(saved['groups'])})"
        return None

    def request(self, loading: Loading) -> None:
        if not self._fits:
            return
        optimizer, saved = self._optimizer, loading.state["optimizer"]
        for group, names, stored in zip(
            optimizer.param_groups, self._groups, saved["groups"], strict=True
        ):
            options = loading.source.value(stored["options"])
            group.update({key: value for key, value in options.items() if key not in _NOT_SAVED})
            for name in names:
                shard = self._table[name].shard
                old = optimizer.state.pop(shard.master, {})
                if not shard.size or name not in saved["state"]:
                    # Adagrad cannot do without the state that it made at the start.
                    if old and isinstance(optimizer, torch.optim.Adagrad):
                        optimizer.state[shard.master] = old
                    continue
                entry, state = saved["state"][name], optimizer.state[shard.master]
                for key, value in loading.source.value(entry["other"]).items():
                    state[key] = place_state(group, key, value, shard.master)
                for key, stored_key in entry["per_element"].items():
                    dtype = dtype_named(loading.state["tensors"][stored_key]["dtype"])
                    state[key] = _room(old.get(key), shard.master, dtype)
                    loading.want(stored_key, shard.region, state[key])

    def finish(self, loading: Loading) -> None:
        if not self._fits:
            return
        scheduler, saved = self._scheduler, loading.state.get("scheduler") or {}
        here, there = scheduler and type(scheduler).__name__, saved.get("class")
        if scheduler is not None and here == there:
            scheduler.load_state_dict(loading.source.value(saved["state"]))
        elif here != there:
            loading.notes.append(
                f"The scheduler's state was not loaded: the checkpoint has {there or 'none'}, and "
                f"this run {here or 'none'}."
            )
        elif loading.extras is None and "initial_lr" in self._optimizer.param_groups[0]:
            loading.notes.append(
                "The optimizer has a scheduler that Stoke was not given, and whose state is not "
                "saved. Pass scheduler=... to Stoke, or keep its state_dict() in extras."
            )


def describe_state(
    snapshot: RankSnapshot,
    name: str,
    shape: torch.Size,
    shard: Shard,
    state: dict[str, Any],
    scalars: set[str],
) -> dict[str, Any]:
    """Add one parameter's state to the snapshot, and return its entry for `state.json`."""
    per_element = {
        key: snapshot.add(f"optimizer/{key}/{name}", shape, shard.region, value.to_dense())
        for key, value in state.items()
        if isinstance(value, Tensor)
        and value.shape == shard.master.shape
        and (value.ndim or key not in scalars)
    }
    other = {key: value for key, value in state.items() if key not in per_element}
    return {"per_element": per_element, "other": snapshot.encode(other, f"the state of {name}")}


def describe_groups(
    snapshot: RankSnapshot, groups: list[dict[str, Any]], names: list[list[str]]
) -> list[dict[str, Any]]:
    """The optimizer's groups for `state.json`, with their parameters by name."""
    options = [{k: v for k, v in group.items() if k not in _NOT_SAVED} for group in groups]
    return [
        {"parameters": members, "options": snapshot.encode(values, "an optimizer group")}
        for members, values in zip(names, options, strict=True)
    ]


def _scalar_keys(states: Mapping[Any, dict[str, Any]]) -> set[str]:
    """The keys of state that is not per element, which a 0-d parameter's shapes cannot tell."""
    return {"step", "mu_product", "eta", "mu"} | {
        key
        for master, state in states.items()
        for key, value in state.items()
        if isinstance(value, Tensor) and value.ndim == 0 < master.ndim
    }


def _room(old: Any, master: Tensor, stored: torch.dtype) -> Tensor:
    """A tensor for state of the master's shape. The present one is reused, to save memory."""
    dtype = master.dtype if stored.is_floating_point else stored
    fits = isinstance(old, Tensor) and (old.shape, old.dtype) == (master.shape, dtype)
    return old if fits and not old.is_sparse else torch.empty_like(master.data, dtype=dtype)
