"""The model's part of a checkpoint: its master weights, and whatever its state dict holds."""

from functools import partial
from typing import Any

from torch import Tensor

from stoke_like.checkpoint.collective_steps import run_everywhere
from stoke_like.checkpoint.model_loading import ModelLoad
from stoke_like.checkpoint.model_state import Computed, ModelState, OfBuffer, OfParameter
from stoke_like.checkpoint.parts.base import Loading, Saved
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.checkpoint.special_tensors import has_special, is_special, packed, take_apart
from stoke_like.model.state_keys import StateKeys
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.training.reducer import Reducer


class SavedModel(Saved):
    """Stores each parameter and buffer once, and the state dict's other entries beside them."""

    def __init__(self, table: ParameterTable, keys: StateKeys, reducer: Reducer) -> None:
        self._table = table
        self._keys = keys
        self._reducer = reducer
        # On their way from one step of a save or a load to the next.
        self._states: list[ModelState] = []
        self._loads: list[ModelLoad] = []

    def prepare(self, snapshot: RankSnapshot) -> None:
        snapshot.assign_writers(self._table)
        doing, only = "The model's state_dict()", snapshot.trainable_only
        self._states = [
            ModelState(self._table, self._keys, doing, trainable_only=only, spread=True)
        ]

    def collect(self, snapshot: RankSnapshot) -> None:
        state = self._states.pop()
        for entry in snapshot.written_here(self._table):
            snapshot.add(f"model/{entry.name}", entry.shape, entry.shard.region, entry.shard.master)
        for key, tensor in state.computed.items():
            snapshot.add_whole(f"entry/{key}", tensor)
        if snapshot.rank == 0:
            snapshot.common |= self._describe(state, snapshot)

    def _describe(self, state: ModelState, snapshot: RankSnapshot) -> dict[str, Any]:
        """Add the tensors that rank 0 writes, and return the model's keys of `state.json`."""
        saved = {e.name: e for e in self._table.select(trainable_only=snapshot.trainable_only)}
        frozen = {name for name, entry in saved.items() if not entry.trainable}
        of_frozen = [f"model/{name}" for name in saved if name in frozen]
        special: dict[str, Any] = {}

        def store(key: str, tensor: Tensor, name: str) -> str:
            if is_special(tensor):
                special[key] = snapshot.encode(take_apart(tensor, name), name)
                return key
            return snapshot.add_whole(key, tensor.as_subclass(Tensor))

        buffers, by_id = {}, dict[int, str]()
        for path, buffer in state.buffers.items():
            if id(buffer) not in by_id:
                values = buffer if is_special(buffer) else state.buffer(path)
                by_id[id(buffer)] = store(f"model/{path}", values, path)
            buffers[path] = by_id[id(buffer)]
        model, others = {}, {}
        for key, entry in state.entries.items():
            if isinstance(entry, OfParameter):
                model[key] = f"model/{entry.name}"
            elif isinstance(entry, OfBuffer):
                model[key] = buffers[entry.path]
            elif isinstance(entry, Computed):
                model[key] = f"entry/{key}"
                of_frozen += [model[key]] if entry.origins and entry.origins <= frozen else []
            elif isinstance(entry, Tensor) and (is_special(entry) or not _is_extra_state(key)):
                model[key] = store(f"entry/{key}", entry, key)
            else:
                others[key] = snapshot.encode(packed(entry, key), key)
                if has_special(entry):
                    snapshot.require_format(2)
        listed = set(model.values())
        own = {name: f"model/{name}" for name in saved} | buffers
        unlisted = {name: key for name, key in own.items() if key not in listed}
        changed = {p: buffers[p] for p, b in state.buffers.items() if self._keys.has_changed(p, b)}
        is_plain = listed <= set(own.values()) and all(map(_is_extra_state, others))
        if special or unlisted or changed or not is_plain:
            snapshot.require_format(2)
        return {
            "model": model,
            "extra_state": others,
            "frozen": of_frozen,
            "trainable_only": snapshot.trainable_only,
            "metadata": snapshot.encode(state.metadata, "the state dict's _metadata"),
            "on_device": state.on_device,
            "computed_from": state.computed_from,
            "unlisted": unlisted,
            "changed_buffers": changed,
            "special_tensors": special,
        }

    def attempt(self, loading: Loading, doing: str) -> None:
        load = ModelLoad(self._table, self._keys, loading)
        try:
            run_everywhere(self._keys.mesh.world, doing, partial(load.code.serving, load.run))
        except BaseException:
            load.undo()
            raise
        self._loads = [load]

    def request(self, loading: Loading) -> None:
        load = self._loads.pop()
        for name, key in load.stored.items():
            if (shard := self._table[name].shard).size:
                loading.want(key, shard.region, shard.master)
        for name, part in load.computed.items():
            loading.after_reading(partial(self._table[name].shard.master.data.copy_, part))

    def finish(self, loading: Loading) -> None:
        self._reducer.copy_masters_to_model()


def _is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"
