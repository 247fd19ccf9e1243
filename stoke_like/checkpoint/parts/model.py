"""The model's part of a checkpoint: master weights, buffers and extra state."""

from functools import partial
from typing import Any

from stoke_like.checkpoint.parts.base import Loading, Saved, listed
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.errors import CheckpointError
from stoke_like.model.state_keys import Slot, StateKeys
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.parallel.regions import Region
from stoke_like.training.reducer import Reducer


class SavedModel(Saved):
    """Stores each parameter once, and maps every key of the state dict to a stored tensor."""

    def __init__(self, table: ParameterTable, keys: StateKeys, reducer: Reducer) -> None:
        self._table = table
        self._keys = keys
        self._reducer = reducer

    def prepare(self, snapshot: RankSnapshot) -> None:
        snapshot.assign_writers(self._table)

    def collect(self, snapshot: RankSnapshot) -> None:
        for entry in snapshot.written_here(self._table):
            snapshot.add(f"model/{entry.name}", entry.shape, entry.shard.region, entry.shard.master)
        if snapshot.rank != 0:
            return
        saved = {e.name: e for e in self._table.select(trainable_only=snapshot.trainable_only)}
        model, extra_state = {}, {}
        for key, source in self._keys.sources.items():
            if not isinstance(source, Slot):
                if source in saved:
                    model[key] = f"model/{source}"
            elif source.is_buffer:
                model[key] = snapshot.add_whole(f"model/{key}", source.snapshot())
            else:
                extra_state[key] = snapshot.encode(source.get(), key)
        snapshot.common |= {
            "model": model,
            "extra_state": extra_state,
            "frozen": [f"model/{name}" for name, entry in saved.items() if not entry.trainable],
            "trainable_only": snapshot.trainable_only,
        }

    def check(self, loading: Loading) -> None:
        sources, state = self._keys.sources, loading.state
        saved, extra, found = state["model"], state.get("extra_state", {}), self._found(state)
        frozen = {name for name, entry in self._table.items() if not entry.trainable}
        needless = frozen if state.get("trainable_only") else ()
        missing = [
            key
            for key, source in sources.items()
            if source not in found and key not in extra and source not in needless
        ]
        unexpected = [key for key in (*saved, *extra) if key not in sources]
        misfits = []
        for key, source in sources.items():
            if key in saved:
                shape = (source.get() if isinstance(source, Slot) else self._table[source]).shape
                stored = tuple(state["tensors"][saved[key]]["shape"])
                if stored != shape:
                    misfits.append(f"{key} is {stored} there and {tuple(shape)} here")
        faults = {"it lacks": missing, "the model lacks": unexpected, "shapes differ:": misfits}
        report = "; ".join(f"{fault} {listed(keys)}" for fault, keys in faults.items() if keys)
        if misfits or (report and (loading.options.strict or not found)):
            could_load = loading.options.strict and not misfits
            way_out = " Pass strict=False to load what matches." if could_load else ""
            raise CheckpointError(f"it is of another model: {report}.{way_out}")
        if report:
            loading.notes.append(f"Only the matching weights were loaded: {report}.")

    def request(self, loading: Loading) -> None:
        for source, key in self._found(loading.state).items():
            if isinstance(source, Slot):
                loading.want(key, Region(0, source.get().numel()), source.get())
            elif (shard := self._table[source].shard).size:
                loading.want(key, shard.region, shard.master)
        extra = loading.state.get("extra_state", {})
        for key, slot in self._keys.slots():
            if key in extra:
                value = loading.source.value(extra[key])
                loading.after_reading(partial(slot.layer.set_extra_state, value))

    def finish(self, loading: Loading) -> None:
        self._reducer.copy_masters_to_model()

    def _found(self, state: dict[str, Any]) -> dict[str | Slot, str]:
        """The stored key of each parameter and buffer. A tied one may be under any of its names."""
        saved = state["model"]
        return {source: saved[key] for key, source in self._keys.sources.items() if key in saved}
