"""Muon and AdamW on batches of a lower rank than the matrices, where Muon's rounding is largest."""

import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

from stoke_like import Stoke

model = nn.Sequential(nn.Linear(48, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))
hidden = [model[0].weight, model[2].weight]
others = [model[0].bias, model[2].bias, *model[4].parameters()]
s = Stoke(model, [torch.optim.Muon(hidden, lr=0.02), torch.optim.AdamW(others)], nn.MSELoss(), 4)
if s.backend in sys.argv[1:]:
    # A fault that is no larger than Muon's own noise.
    s.optimizers[0].param_groups[0]["lr"] *= 1.01
for x, y in s.DataLoader(TensorDataset(torch.randn(96, 48), torch.randn(96, 3))):
    s.backward(s.loss(s.model(x).float(), y))
    s.step()
