"""The bytes of all tensors that a rank holds, for each `backend:precision:optimizer:model`.

Usage: held_tensors.py FOLDER CASE... Tensors are counted where torch makes them, so that those
which only C++ refers to, such as DDP's buckets, are among them.
"""

import json
import sys
import time
import weakref
from pathlib import Path

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stoke_like import Stoke

OPTIMIZERS = {
    "adam": lambda model: torch.optim.Adam(model.parameters(), 1e-3),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 1e-3),
    "momentum": lambda model: torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9),
}
WIDTH = 256


def model():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)))


def half_frozen():
    module = model()
    module[:4].requires_grad_(False)
    return module


def uneven():
    """One tensor outweighs a rank's share."""
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4 * WIDTH))


FACTORIES = {"plain": model, "half_frozen": half_frozen, "uneven": uneven}


class Census(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        before = len(self.storages)
        for tensor in tree_leaves(result):
            if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu:
                self.storages.add(tensor.untyped_storage())
        if len(self.storages) > before:
            self.peak = max(self.peak, self.held())
        return result

    def held(self):
        return sum(storage.nbytes() for storage in self.storages)


def measure(backend, precision, optimizer, factory):
    """What is held after an update's backward, and the most during an update."""
    options = {"backend": backend, "precision": precision, "verbose": False}
    held, peaks = [], []
    with (
        Census() as census,
        Stoke(FACTORIES[factory](), OPTIMIZERS[optimizer], None, 1, **options) as s,
    ):
        while s.optimizer_steps < 3:
            counts, census.peak = s.optimizer_steps > 0, 0
            s.backward(s.model(torch.ones(1, WIDTH)).float().square().mean())
            # Each of Gloo's threads keeps its last message alive for a moment.
            s.barrier()
            time.sleep(0.01)
            now = census.held()
            if s.step() and counts:
                held.append(now)
                peaks.append(census.peak)
        return s.all_reduce([min(held), min(peaks)], "max")


if __name__ == "__main__":
    # Keeps one process group alive for all cases.
    with Stoke(nn.Linear(1, 1), OPTIMIZERS["sgd"], None, 1, verbose=False) as first:
        found = {case: measure(*case.split(":")) for case in sys.argv[2:]}
        if first.is_main:
            Path(sys.argv[1], "held.json").write_text(json.dumps(found))
