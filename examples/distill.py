"""Distillation: a small student learns the digits from a frozen teacher, without labels.

stoke-like launch -n 2 --backend deepspeed-zero3 examples/distill.py
"""

import argparse

import torch
from digits import accuracy, classifier, load_data
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stoke_like import Stoke, StokeOptimizer, seed_everything
from stoke_like.utils import format_count

TEMPERATURE = 2.0
TEACHER_WIDTH = 256
ADAM = StokeOptimizer(optimizer=torch.optim.Adam, optimizer_kwargs={"lr": 0.01})


def soft_loss(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    student = F.log_softmax(student_logits.float() / TEMPERATURE, dim=1)
    teacher = F.softmax(teacher_logits.float() / TEMPERATURE, dim=1)
    return F.kl_div(student, teacher, reduction="batchmean") * TEMPERATURE**2


def report(name: str, s: Stoke, test: TensorDataset) -> None:
    size = format_count(s.num_model_parameters)
    s.print(f"{name} accuracy: {accuracy(s, test):.4f} ({size} parameters)")


def pretrained_teacher(train: TensorDataset, test: TensorDataset, epochs: int) -> nn.Module:
    """Stands in for loading a large model: train one, and return a plain copy on every rank."""
    model = classifier(TEACHER_WIDTH)
    with Stoke(model, ADAM, nn.CrossEntropyLoss(), 32, seed=0, verbose=False) as s:
        loader = s.DataLoader(train, shuffle=True)
        for _ in range(epochs):
            for x, y in loader:
                s.backward(s.loss(s.model(x), y))
                s.step()
        report("teacher", s, test)
        weights = s.broadcast(s.full_state_dict())
    teacher = classifier(TEACHER_WIDTH)
    teacher.load_state_dict(weights)
    return teacher


def main() -> None:
    parser = argparse.ArgumentParser(description="Distil a digit classifier into a smaller one.")
    parser.add_argument("--epochs", type=int, default=8, help="for each of the two models")
    args = parser.parse_args()

    train, test = load_data()
    seed_everything(0)
    student = classifier(width=24)
    pretrained = pretrained_teacher(train, test, args.epochs)
    with Stoke(student, ADAM, soft_loss, 32, seed=0, verbose=False) as s:
        teacher = s.add_frozen(pretrained)
        report("untrained student", s, test)
        loader = s.DataLoader(train, shuffle=True)
        for _ in range(args.epochs):
            for x, _label in loader:
                s.backward(s.loss(s.model(x), teacher(x)))
                s.step()
        report("distilled student", s, test)


if __name__ == "__main__":
    main()
