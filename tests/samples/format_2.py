"""A run that needs all that checkpoint format 2 adds, and that wrote tests/fixtures/format-2."""

import argparse
import collections
import dataclasses
import enum

import torch
import torch.nn.functional as F
from contract.models import OUTPUTS, WIDTH, Net
from torch import nn

from samples.optimizers import Around, PreciseMuon, adamw, matrices, vectors
from samples.saved_runs import dataset, model, stoke

UPDATES, DECAY = 3, 0.6


class Stage(enum.Enum):
    WARM_UP = 1


@dataclasses.dataclass
class Best:
    loss: float
    stage: Stage


class Tally(nn.Linear):
    """Adds two entries to its state dict, and has a sparse buffer and one that grows."""

    def __init__(self):
        super().__init__(WIDTH, OUTPUTS)
        self.calls = 0
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("mask", torch.zeros(2, 2).to_sparse())

    def forward(self, x):
        self.calls += 1
        self.seen = torch.arange(float(self.calls))
        self.mask = (self.calls * torch.eye(2)).to_sparse()
        return super().forward(x)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "calls"], state[prefix + "unit"] = torch.tensor(self.calls), "forwards"

    def _load_from_state_dict(self, state, prefix, *rest):
        self.calls = int(state.pop(prefix + "calls"))
        assert state.pop(prefix + "unit") == "forwards"
        super()._load_from_state_dict(state, prefix, *rest)


def build():
    net = Net()
    net.head = Tally()
    return net


def optimizers(module):
    return [Around(PreciseMuon(matrices(module))), adamw(vectors(module))]


def loss(forward):
    _, x, y = dataset()[:8]
    return F.mse_loss(forward(x), y)


def extras():
    return {
        "arguments": argparse.Namespace(lr=0.1),
        "best": Best(0.25, Stage.WARM_UP),
        "history": collections.defaultdict(list, loss=[1.0]),
        "recent": collections.deque([1, 2], maxlen=2),
    }


def write(folder):
    """How the fixture was made, on two ranks. It stays as it is, whatever this would write now."""
    module = model(build)
    initial = {name: p.detach().clone() for name, p in module.named_parameters()}
    with stoke(module, optimizers, backend="fsdp2") as s:
        s.add_average(DECAY)
        for _ in range(UPDATES):
            s.backward(loss(s.model))
            s.step()
        s.save(folder / "format-2", "fixture", extras=extras() | {"initial": initial})
