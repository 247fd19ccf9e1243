"""Classify scikit-learn's handwritten digits. Nothing in this file depends on the backend.

python examples/digits.py
stoke-like launch -n 2 --backend deepspeed-zero2 --precision bf16 examples/digits.py
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from stoke_like import Stoke, StokeOptimizer, seed_everything


def load_data() -> tuple[TensorDataset, TensorDataset]:
    """1437 training and 360 test images, each 64 pixels from -1 to 1."""
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 8 - 1, torch.tensor(digits)
    held_out = torch.arange(len(x)) % 5 == 0
    return TensorDataset(x[~held_out], y[~held_out]), TensorDataset(x[held_out], y[held_out])


def classifier(width: int) -> nn.Module:
    # Tanh, not ReLU: at ReLU's kink a rounding error switches a unit, and two runs drift apart.
    return nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 10))


def accuracy(s: Stoke, data: TensorDataset) -> float:
    """The share of correct answers over all of `data`, on every rank."""
    s.model_access.eval()
    with torch.no_grad():
        correct = [s.gather(s.model(x).argmax(dim=1) == y) for x, y in s.DataLoader(data)]
    s.model_access.train()
    return torch.cat(correct).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify handwritten digits.")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--batch-size",
        type=int,
        default=16,
        help="per device; times the number of ranks it must divide 192 (default: 16)",
    )
    parser.add_argument("--out", type=Path, help="file for the weights and the test accuracy")
    args = parser.parse_args()

    train, test = load_data()
    seed_everything(0)
    with Stoke(
        classifier(width=64),
        StokeOptimizer(optimizer=torch.optim.SGD, optimizer_kwargs={"lr": 0.3, "momentum": 0.9}),
        loss=nn.CrossEntropyLoss(),
        batch_size_per_device=args.batch_size,
        global_batch_size=192,  # fewer ranks accumulate more, so every run takes the same steps
        seed=0,
        verbose=False,
    ) as s:
        loader = s.DataLoader(train, shuffle=True)
        for epoch in range(args.epochs):
            for x, y in loader:
                s.backward(s.loss(s.model(x), y))
                s.step()
            s.flush()
            s.print(f"epoch {epoch + 1}: loss {s.all_reduce(s.ema_loss):.3f}")

        score = accuracy(s, test)
        s.print(f"test accuracy: {score:.4f} ({s.backend}, world size {s.world_size})")
        if args.out:
            weights = s.full_state_dict()  # on all ranks: each may hold only a shard
            if s.is_main:
                torch.save({"weights": weights, "accuracy": score}, args.out)


if __name__ == "__main__":
    main()
