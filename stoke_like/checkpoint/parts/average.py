"""The weight averages' part of a checkpoint."""

from functools import partial
from typing import Any

from stoke_like.checkpoint.parts.base import Loading, Saved, listed
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.errors import CheckpointError
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.weights.average import AveragedShards, Averages, missing_average
from stoke_like.weights.swap import WeightSwap


class SavedAverages(Saved):
    """Stores the averages in the order in which they were added, which is how a load pairs them.

    A script may add its averages after the load. So all that are stored are read, and those that
    have no owner yet wait in `Averages.unclaimed`.
    """

    def __init__(self, averages: Averages, swap: WeightSwap, table: ParameterTable) -> None:
        self._averages = averages
        self._swap = swap
        #: The uncut table says where a tensor is stored, and the backend's is its key in `values`.
        self._table, self._held = table, averages.table

    def prepare(self, snapshot: RankSnapshot) -> None:
        self._swap.refuse("A checkpoint, which holds the averages too,")
        snapshot.assign_writers(self._table)

    def collect(self, snapshot: RankSnapshot) -> None:
        described = []
        for index, shards in enumerate([*self._averages.added, *self._averages.unclaimed]):
            keys = {
                entry.name: f"average/{index}/{entry.name}"
                for entry in self._held.select(trainable_only=snapshot.trainable_only)
                if entry in shards.values
            }
            for entry in snapshot.written_here(self._table):
                if entry.name in keys:
                    values = shards.values[self._held[entry.name]]
                    snapshot.add(keys[entry.name], entry.shape, entry.shard.region, values)
            described.append({"updates": shards.updates, "parameters": keys})
        if described and snapshot.rank == 0:
            snapshot.require_format(2)
            snapshot.common["averages"] = described

    def check(self, loading: Loading) -> None:
        self._swap.refuse("A load")

    def clear(self) -> None:
        self._averages.unclaimed = []

    def request(self, loading: Loading) -> None:
        stored, added = loading.state.get("averages", []), self._averages.added
        resumed = "counters" in loading.state
        for index, shards in enumerate(added[len(stored) :], len(stored)):
            # Weights alone are the start of a run, as for fine-tuning, unless it has begun.
            if resumed or shards.updates:
                loading.notes.append(missing_average(index))
            shards.start_from(self._held.trainable)
            loading.after_reading(partial(shards.copy_masters, self._held.trainable))
        unclaimed = [AveragedShards(()) for _ in stored[len(added) :]]
        for index, (shards, saved) in enumerate(zip([*added, *unclaimed], stored, strict=False)):
            keys = self._keys(saved, loading)
            shards.start_from(e for e in self._held.values() if e.trainable or e in keys)
            shards.updates = saved["updates"]
            for entry, key in keys.items():
                if entry.shard.size:
                    loading.want(key, self._table[entry.name].shard.region, shards.values[entry])
            if new := [entry for entry in self._held.trainable if entry not in keys]:
                loading.after_reading(partial(shards.copy_masters, new))
                loading.notes.append(
                    f"Weight average {index} starts anew for {listed([e.name for e in new])}."
                )
        self._averages.loaded(unclaimed, resumed=resumed)

    def _keys(self, saved: dict[str, Any], loading: Loading) -> dict[ParameterEntry, str]:
        """The stored key of each parameter that was averaged, even if it is frozen now."""
        keys = {
            e: saved["parameters"].get(loading.stored_name(e.name)) for e in self._held.values()
        }
        return {entry: key for entry, key in keys.items() if key}


def averaged_keys(state: dict[str, Any], index: int) -> dict[str, str]:
    """For an export: the tensor key of each averaged parameter, with that of average `index`."""
    averages = state.get("averages", [])
    if not 0 <= index < len(averages):
        raise CheckpointError(
            f"The checkpoint has {len(averages)} weight average(s), numbered from 0, so there is "
            f"no average {index}. `s.add_average(...)` keeps one."
        )
    keys = {f"model/{name}": key for name, key in averages[index]["parameters"].items()}
    if lost := sorted(keys.keys() - set(state["model"].values())):
        raise CheckpointError(
            f"The model's state dict does not hold {listed(lost)} as it is. Resume the run, and "
            f"call s.full_state_dict() inside `with average.applied():`."
        )
    return keys
