"""The loop's parts of a checkpoint: where its loaders are, its random state, and its losses."""

import math
from typing import Any

from stoke_like.checkpoint.parts.base import Loading, Saved
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.checkpoint.values import encode
from stoke_like.data.registry import LoaderRegistry
from stoke_like.parallel.mesh import Mesh
from stoke_like.runtime.randomness import random_state, rank_seed, set_random_state
from stoke_like.training.losses import LossTracker
from stoke_like.utils import seed_everything

_CUTS = ("tensor_parallel", "context_parallel")


class SavedLoaders(Saved):
    """The position of each loader, which is the same on all ranks."""

    def __init__(self, loaders: LoaderRegistry) -> None:
        self._loaders = loaders

    def collect(self, snapshot: RankSnapshot) -> None:
        if snapshot.rank == 0:
            snapshot.common["data"] = self._loaders.state_dict()

    def finish(self, loading: Loading) -> None:
        if "data" in loading.state:
            loading.notes += self._loaders.load_state_dict(loading.state["data"])


class SavedRankState(Saved):
    """What each rank has of its own: its random streams and its tracked losses.

    They belong to a data rank. So the ranks that share a batch all take the state of the first
    rank that had this data rank's batches at the save, whatever the mesh was then.
    """

    def __init__(self, mesh: Mesh, losses: LossTracker) -> None:
        self._mesh = mesh
        self._losses = losses
        self._own: dict[str, Any] | None = None

    def collect(self, snapshot: RankSnapshot) -> None:
        own = {"random": random_state(self._mesh.device), "losses": self._losses.state_dict()}
        snapshot.own = encode(own, "the random state")

    def check(self, loading: Loading) -> None:
        set_up = loading.state.get("set_up", {})
        sharing = math.prod(set_up.get(kind, 1) for kind in _CUTS)
        self._own = loading.source.rank_state(self._mesh.data.rank * sharing)

    def finish(self, loading: Loading) -> None:
        state, mesh = loading.state, self._mesh
        if "set_up" not in state:
            if "counters" in state:
                self._losses.reset()
            return
        # Whatever the checkpoint lacks for this rank or device is then still repeatable.
        steps = state["counters"]["backward_steps"]
        seed_everything(rank_seed(state["data"]["seed"], mesh.data.rank, steps))
        if self._own is not None:
            set_random_state(self._own["random"], mesh.device)
        own = self._own or loading.source.rank_state(0)
        assert own is not None
        self._losses.load_state_dict(own["losses"])
        set_up = state["set_up"]
        there = _layout(set_up["world_size"], set_up["device"], *(set_up.get(k, 1) for k in _CUTS))
        here = _layout(mesh.world.size, mesh.device.type, mesh.tensor.size, mesh.context.size)
        if there != here:
            loading.notes.append(
                f"The world size was {there} and is {here}, so random streams such as dropout's "
                f"differ from the saved run's. New ranks get their own, from the seed."
            )


def _layout(world_size: int, device: str, *sizes: int) -> str:
    cuts = [f"{kind}={size}" for kind, size in zip(_CUTS, sizes, strict=True) if size > 1]
    return f"{world_size} on {device}" + (f" with {' and '.join(cuts)}" if cuts else "")
