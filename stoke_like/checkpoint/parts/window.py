"""The window's part of a checkpoint: counters, loss scales, and the gradients so far."""

from typing import Any

import torch
from torch import Tensor

from stoke_like.checkpoint.parts.base import Loading, Saved
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.training.loss_scale import LossScaling
from stoke_like.training.window import Window


class SavedWindow(Saved):
    """Lets a run be saved between any two micro-batches, and go on from there."""

    def __init__(self, window: Window, scaling: LossScaling, table: ParameterTable) -> None:
        self._window = window
        self._scaling = scaling
        self._table = table
        # On their way from one step of a save or a load to the next.
        self._state: dict[str, Any] = {}
        self._gradients: dict[int, Tensor] = {}

    def prepare(self, snapshot: RankSnapshot) -> None:
        snapshot.assign_writers(self._table)
        self._state, self._gradients = self._window.state_dict()

    def collect(self, snapshot: RankSnapshot) -> None:
        gradients, self._gradients = self._gradients, {}
        ours = set(snapshot.written_here(self._table))
        for index, gradient in gradients.items():
            if (entry := self._table.trainable[index]) in ours:
                snapshot.add(f"gradient/{entry.name}", entry.shape, entry.shard.region, gradient)
        if snapshot.rank == 0:
            snapshot.common |= {
                "counters": {
                    "backward_steps": self._window.backward_steps,
                    "optimizer_steps": self._window.optimizer_steps,
                },
                "loss_scales": self._scaling.states(),
                "window": self._state,
            }

    def clear(self) -> None:
        self._window.discard()
        self._window.start_anew()

    def request(self, loading: Loading) -> None:
        self._gradients = {}
        for index, entry in enumerate(self._table.trainable):
            if (key := f"gradient/{loading.stored_name(entry.name)}") in loading.state["tensors"]:
                self._gradients[index] = torch.zeros_like(entry.shard.master.data)
                loading.want(key, entry.shard.region, self._gradients[index])

    def finish(self, loading: Loading) -> None:
        state, gradients, self._gradients = loading.state, self._gradients, {}
        if counters := state.get("counters"):
            self._window.set_counters(counters["backward_steps"], counters["optimizer_steps"])
            loading.notes += self._scaling.load_states(state["loss_scales"])
        if "window" in state:
            loading.notes += self._window.load_state_dict(state["window"], gradients)
