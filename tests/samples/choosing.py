"""A small model whose memory depends on its batch, and a run of it that plain torch can check."""

import re

import torch
import torch.nn.functional as F
from torch import nn

from stoke_like import Stoke

WIDTH = 32
ADAM = {"optimizer": torch.optim.AdamW, "optimizer_kwargs": {"lr": 1e-3, "eps": 1e-4}}


class Block(nn.Module):
    def __init__(self, hidden, norm):
        super().__init__()
        self.norm = norm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        normed = self.norm(x.flatten(0, 1)).view_as(x)
        return x + self.down(F.gelu(self.up(normed)).tanh())


def network(hidden=128, norm=nn.LayerNorm):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(hidden, norm) for _ in range(4)))


def samples(count, length=64):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(count, length, WIDTH, generator=generator) for _ in range(2)]


def stoke(model=None, optimizer=ADAM, length=64, **arguments):
    """With `backend="auto"`, 8 samples in an update, and an example of 3."""
    defaults = {"backend": "auto", "batch_size_per_device": "auto", "global_batch_size": 8}
    defaults |= {"example_batch": (samples(3, length)[0],), "verbose": False}
    return Stoke(
        network() if model is None else model, optimizer, F.mse_loss, **defaults | arguments
    )


def choice(s):
    return s.backend, s.status.activation_checkpointing, s.batch_size


def estimated(s):
    """The bytes that the printed status gives."""
    number, unit = re.search(r"MEMORY: about ([\d.]+) (\w+)", str(s.status)).groups()
    return float(number) * {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}[unit]


def peak_of(**arguments):
    with stoke(**{"memory": "1TB"} | arguments) as s:
        return estimated(s)


def loader(s, length=64):
    return s.DataLoader(torch.utils.data.TensorDataset(*samples(24, length)))


def train(s, batches, updates=3):
    for x, y in batches:
        s.backward(s.loss(s.model(x), y))
        if s.step() and s.optimizer_steps == updates:
            break


def assert_like_plain_torch(s, model, length=64):
    """After three updates."""
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM["optimizer_kwargs"])
    for x, y in zip(*(part.split(8) for part in samples(24, length)), strict=True):
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = s.broadcast(s.full_state_dict())
    torch.testing.assert_close(weights, dict(model.state_dict()), atol=1e-5, rtol=0)
