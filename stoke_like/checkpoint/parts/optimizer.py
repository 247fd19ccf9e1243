"""The optimizer's part of a checkpoint: its groups, and whatever its `state_dict()` holds."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from stoke_like.checkpoint.parts import optimizer_own
from stoke_like.checkpoint.parts.base import Loading, Saved, listed
from stoke_like.checkpoint.parts.optimizer_entries import (
    describe_groups,
    describe_state,
    refuse_if_cut,
    request_state,
    scalar_keys,
)
from stoke_like.checkpoint.parts.schedule import SET_BY_SCHEDULERS
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.errors import CheckpointError
from stoke_like.parallel.communicator import Communicator
from stoke_like.training.combined_optimizer import members_of, name_of
from stoke_like.training.optimizer_binding import BoundOptimizer, place_state
from stoke_like.training.optimizer_parts import groups_in, has_own_checkpoint_code, optimizers_in
from stoke_like.training.optimizer_probe import is_known_elementwise
from stoke_like.training.optimizer_state import SplitState, join, options_of, split
from stoke_like.training.reducer import Reducer


class SavedOptimizer(Saved):
    """Stores the optimizer's `state_dict()` by parameter, so that any backend can load it.

    torch's plain state dict goes into format 1, and a load reads it straight into the live state.
    Any other needs format 2, and comes back through the optimizer's own `load_state_dict`.
    `using_copies` is a context in which what the optimizer holds has the masters' values.
    """

    def __init__(
        self,
        bound: BoundOptimizer,
        shard: Communicator,
        using_copies: Callable[[], AbstractContextManager[None]],
        reducer: Reducer,
    ) -> None:
        self._bound, self._shard = bound, shard
        self._optimizer, self._table, self._groups = bound.optimizer, bound.table, bound.groups
        self._using_copies, self._reducer = using_copies, reducer
        # On their way from one step of a save or a load to the next.
        self._state: SplitState | None = None
        self._is_plain = True
        #: The parameters that the stored optimizer lacks.
        self._new: set[str] = set()

    def prepare(self, snapshot: RankSnapshot) -> None:
        snapshot.assign_writers(self._table)
        is_known = all(map(is_known_elementwise, members_of(self._optimizer)))
        compares = self._shard.size > 1 and (
            not is_known or has_own_checkpoint_code(self._optimizer)
        )
        if compares:
            self._fill_empty_groups()
        try:
            self._state = split(self._optimizer, self._names())
        except Exception as error:
            raise CheckpointError(f"The optimizer's state_dict() failed: {error!r}") from error
        self._is_plain = self._is_torchs_own(self._state)
        if compares:
            optimizer_own.refuse_differing_ranks(self._state, self._shard)
            self._is_plain = self._shard.merge_objects(self._is_plain, min)

    def collect(self, snapshot: RankSnapshot) -> None:
        state, self._state = self._state, None
        assert state is not None
        snapshot.require_format(1 if self._is_plain else 2)
        if not members_of(self._optimizer):
            return
        scalars = scalar_keys(
            (self._table[name].shard.master, entry.value)
            for name, entries in state.entries.items()
            for entry in entries
        )
        for held in snapshot.written_here(self._table):
            entries = state.entries.get(held.name)
            if entries and not self._is_plain:
                described = optimizer_own.describe_entries(snapshot, held, entries, scalars)
                snapshot.optimizer_state[held.name] = described
            elif entries and entries[0].value:
                snapshot.optimizer_state[held.name] = describe_state(
                    snapshot, held.name, held.shape, held.shard, entries[0].value, scalars
                )
        if snapshot.rank == 0:
            snapshot.common["optimizer"] = {
                "class": name_of(self._optimizer),
                "groups": describe_groups(snapshot, self._optimizer.param_groups, self._groups),
            }
            if not self._is_plain:
                rest = optimizer_own.describe_rest(snapshot, state)
                snapshot.common["optimizer"]["state_dict"] = rest

    def _names(self) -> dict[int, str]:
        return {id(entry.shard.master): name for name, entry in self._table.items()}

    def _fill_empty_groups(self) -> None:
        """Give each group of which this rank holds nothing the numbers of a rank that holds some.

        An optimizer may count its steps in the groups, and pass over the empty ones.
        """
        groups = groups_in(self._optimizer)
        own = {
            number: {k: v for k, v in options_of(group).items() if isinstance(v, (int, float))}
            for number, group in enumerate(groups)
            if group["params"]
        }
        numbers = self._shard.merge_objects(dict(own), lambda first, later: later | first)
        for number in numbers.keys() - own.keys():
            groups[number].update(numbers[number])

    def _is_torchs_own(self, state: SplitState) -> bool:
        """Whether the state dict is nothing but the live `state` and groups."""
        optimizer, rest = self._optimizer, state.rest
        if state.group_lists.keys() != {("param_groups",)} or len(optimizers_in(optimizer)) > 1:
            return False
        groups = zip(rest["param_groups"], optimizer.param_groups, strict=False)
        return (
            rest.keys() == {"state", "param_groups"}
            and rest["state"] == {}
            and all(
                packed.keys() - {"params"} == options_of(live).keys()
                and all(packed[key] is value for key, value in options_of(live).items())
                for packed, live in groups
            )
            and all(
                (entry.path, entry.keyed_by, type(entry.value)) == (("state",), "index", dict)
                and entry.value is optimizer.state.get(self._table[name].shard.master)
                for name, entries in state.entries.items()
                for entry in entries
            )
        )

    def check(self, loading: Loading) -> None:
        if not members_of(self._optimizer):
            return
        if "optimizer" not in loading.state:
            if "set_up" in loading.state:
                loading.notes.append(
                    "It was saved without an optimizer, so this one starts afresh."
                )
            return
        groups = loading.state["optimizer"]["groups"]
        there = {name: i for i, group in enumerate(groups) for name in group["parameters"]}
        here = {name: i for i, names in enumerate(self._groups) for name in names}
        there = {name: there[key] for name in here if (key := loading.stored_name(name)) in there}
        if (fault := self._fault(loading, here, there)) is None:
            loading.optimizer_fits, self._new = True, here.keys() - there.keys()
            self._check_state(loading)
            if new := [name for name in here if self._table[name].trainable and name not in there]:
                loading.notes.append(f"The optimizer's state starts afresh for {listed(new)}.")
        elif loading.options.strict:
            raise CheckpointError(f"{fault}. Pass strict=False to load all but the optimizer.")
        else:
            loading.notes.append(f"The optimizer and its scheduler start afresh, because {fault}.")

    def _fault(self, loading: Loading, here: dict[str, int], there: dict[str, int]) -> str | None:
        """Why the stored optimizer is not this one, given each parameter's group in both."""
        saved, name = loading.state["optimizer"], name_of(self._optimizer)
        if saved.get("class", name) != name:
            return f"it has the state of {saved['class']}, not of {name}"
        if "class" not in saved:
            # The options are all that tells one optimizer from another in such a file.
            options = loading.source.value(saved["groups"][0]["options"])
            known = self._optimizer.param_groups[0].keys() | SET_BY_SCHEDULERS
            if unknown := sorted(options.keys() - known):
                return f"its optimizer is no {name}: it has the options {listed(unknown)}"
        moved = [name for name, group in there.items() if here[name] != group]
        if moved or len(saved["groups"]) != len(self._groups):
            return f"its optimizer has other groups ({listed(moved) or len(saved['groups'])})"
        return None

    def _check_state(self, loading: Loading) -> None:
        saved = loading.state["optimizer"]
        if "state_dict" not in saved and len(optimizers_in(self._optimizer)) > 1:
            loading.notes.append("It lacks the state of the optimizer inside, which starts afresh.")
        if not self._bound.is_divided or is_known_elementwise(self._optimizer):
            return
        if "state_dict" in saved:
            optimizer_own.refuse_to_divide(loading, self._bound)
        for name, entry in self._table.items():
            stored = saved["state"].get(loading.stored_name(name), [])
            if 0 < entry.shard.size < entry.shape.numel():
                for part in stored if isinstance(stored, list) else [stored]:
                    other = loading.source.value(part["other"])
                    refuse_if_cut(name, entry.shape, entry.shard, other)

    def request(self, loading: Loading) -> None:
        self._state = None
        if loading.optimizer_fits and "state_dict" in loading.state["optimizer"]:
            self._state = optimizer_own.request(loading, self._table)
            # Its constructor may have made state for them, which its step cannot do without.
            present = split(self._optimizer, self._names()).entries if self._new else {}
            self._state.entries.update({n: present[n] for n in self._new & present.keys()})
        elif loading.optimizer_fits:
            self._request_into_live_state(loading)

    def _request_into_live_state(self, loading: Loading) -> None:
        optimizer, saved = self._optimizer, loading.state["optimizer"]
        for group, names, stored in zip(
            optimizer.param_groups, self._groups, saved["groups"], strict=True
        ):
            group.update(options_of(loading.source.value(stored["options"])))
            for entry in (self._table[name] for name in names):
                master, name = entry.shard.master, loading.stored_name(entry.name)
                old = optimizer.state.pop(master, {})
                if entry.shard.size and name in saved["state"]:
                    room = functools.partial(_room, old, master)
                    state = request_state(loading, saved["state"][name], entry, room)
                    for key in state.keys() - saved["state"][name]["per_element"].keys():
                        state[key] = place_state(group, key, state[key], master)
                    optimizer.state[master] = state
                elif old and (
                    isinstance(optimizer, torch.optim.Adagrad)
                    or (entry.name in self._new and not is_known_elementwise(optimizer))
                ):
                    # It may not do without the state that it made at the start.
                    optimizer.state[master] = old

    def finish(self, loading: Loading) -> None:
        state, self._state, optimizer = self._state, None, self._optimizer
        runs_own_code = state is not None or has_own_checkpoint_code(optimizer)
        if not (loading.optimizer_fits and runs_own_code):
            return
        with self._using_copies():
            try:
                state_dict = (
                    optimizer.state_dict()
                    if state is None
                    else join(state, optimizer, self._names())
                )
                optimizer.load_state_dict(state_dict)
            except Exception as error:
                raise CheckpointError(
                    f"The weights are loaded, but the optimizer's load_state_dict() failed: "
                    f"{error!r}"
                ) from error
        # Its own code may have moved the weights.
        self._reducer.copy_masters_to_model()


def _room(old: dict[str, Any], master: Tensor, key: str, stored: torch.dtype) -> Tensor:
    """A tensor for state of the master's shape. The present one is reused, to save memory."""
    dtype, tensor = master.dtype if stored.is_floating_point else stored, old.get(key, ())
    fits = isinstance(tensor, Tensor) and (tensor.shape, tensor.dtype) == (master.shape, dtype)
    return tensor if fits and not tensor.is_sparse else torch.empty_like(master.data, dtype=dtype)
