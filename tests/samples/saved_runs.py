"""Small runs to save and load, for the checkpoint tests."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from contract.job import adamw_in_groups, decay
from contract.models import INPUTS, OUTPUTS, Net
from torch.utils.data import TensorDataset

from stoke_like import Stoke

#: An epoch is two whole windows and a short one.
SAMPLES, WINDOW, BATCH, EPOCHS = 59, 24, 2, 5


def model(build=Net, seed=0):
    torch.manual_seed(seed)
    return build()


def stoke(module=None, optimizer=adamw_in_groups, **options):
    options = {"batch_size_per_device": BATCH, "verbose": False, "timeout": 60} | options
    return Stoke(model() if module is None else module, optimizer, **options)


def dataset():
    """By a formula, which no change to torch's generators can alter."""
    values = torch.arange(SAMPLES * (INPUTS + OUTPUTS)).double().square().sin().float()
    return TensorDataset(
        torch.arange(SAMPLES), *values.view(SAMPLES, -1).split([INPUTS, OUTPUTS], dim=1)
    )


def train(s, steps=1):
    _, x, y = dataset()[:8]
    for _ in range(steps):
        s.backward(F.mse_loss(s.model(x).float(), y))
        s.step()
    return s


def same(first, second, tolerance=0):
    torch.testing.assert_close(dict(first), dict(second), atol=tolerance, rtol=0)


def state_of(checkpoint):
    (path,) = checkpoint.glob("*.state.json")
    return json.loads(path.read_text())


def flip(path, position=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1
    path.write_bytes(data)


def relay_stoke(backend="single", seed=0, **options):
    options |= {"scheduler": decay, "global_batch_size": WINDOW, "loss": F.mse_loss}
    return stoke(model(seed=seed), backend=backend, seed=seed, **options)


def run_leg(s, folder, seen, samples=None):
    """Train on `samples` more and save, or else to the end. Returns all ids so far."""
    loader, left = s.DataLoader(dataset(), shuffle=True), samples
    for _ in range(loader.epoch, EPOCHS):
        for ids, x, y in loader:
            seen = seen + s.gather(ids).tolist()
            s.backward(s.loss(s.model(x), y))
            s.step()
            if samples and not (left := left - BATCH * s.world_size):
                s.save(folder, extras={"seen": seen}, keep=1)
                return seen
        s.flush()
    return seen


def plain_torch(module, order):
    """The relay's run in plain torch, on the ids in this order."""
    optimizer = adamw_in_groups(module)
    scheduler = decay(optimizer)
    for epoch in torch.tensor(order).split(SAMPLES):
        for ids in epoch.split(WINDOW):
            _, x, y = dataset()[ids]
            optimizer.zero_grad()
            F.mse_loss(module(x), y).backward()
            optimizer.step()
            scheduler.step()
    return optimizer


def write_fixture(folder):
    """How tests/fixtures/format-1 was made on two ranks, and format-3 on three.

    For the latter, `Census.needs_divided_index` was set. Both stay as they are, whatever this would
    write now.
    """
    with relay_stoke("fsdp2") as s:
        initial, seen = s.full_state_dict(), []
        for ids, x, y in s.DataLoader(dataset(), shuffle=True):
            seen += s.gather(ids).tolist()
            s.backward(s.loss(s.model(x), y))
            s.step()
            if len(seen) == 36:
                extras = {"initial": dict(initial), "seen": seen, "best": (0.25, float("inf"))}
                extras |= {"large": torch.arange(2100), 7: np.eye(2), "raw": {b"\0"}}
                s.save(folder, "fixture", extras=extras)
                return
