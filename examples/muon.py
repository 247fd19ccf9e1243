"""Muon for the hidden matrices, AdamW for the rest, and a moving average of the weights.

stoke-like launch -n 2 --backend fsdp2 examples/muon.py
"""

import argparse

import torch
from digits import accuracy, load_data
from torch import nn

from stoke_like import Stoke, seed_everything


def optimizers(model: nn.Sequential) -> list[torch.optim.Optimizer]:
    hidden = [model[0].weight, model[2].weight]
    others = [model[0].bias, model[2].bias, *model[4].parameters()]
    return [torch.optim.Muon(hidden, lr=0.05), torch.optim.AdamW(others, lr=0.01)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify digits with Muon and a weight average.")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()

    train, test = load_data()
    seed_everything(0)
    layers = nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)
    with Stoke(nn.Sequential(*layers), optimizers, nn.CrossEntropyLoss(), 32, seed=0) as s:
        average = s.add_average(0.9)
        loader = s.DataLoader(train, shuffle=True)
        for _ in range(args.epochs):
            for x, y in loader:
                s.backward(s.loss(s.model(x), y))
                s.step()
        s.print(f"accuracy of the weights: {accuracy(s, test):.4f}")
        with average.applied():
            s.print(f"accuracy of their average: {accuracy(s, test):.4f}")


if __name__ == "__main__":
    main()
