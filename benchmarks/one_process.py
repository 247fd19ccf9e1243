"""The cost of the facade itself, beside a hand-written loop, Accelerate and Fabric."""

import compileall
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from common import GPT, Row, mlp, race, require_same, resident, tokens
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stoke_like
from stoke_like import ClipGradNormConfig, Stoke, StokeOptimizer

DEVICE = torch.device("cuda" if "--gpu" in sys.argv else "cpu")
ON_GPU = DEVICE.type == "cuda"
Contender = tuple[nn.Module, Callable[[], None]]


@dataclass(frozen=True)
class Task:
    build: Callable[[], nn.Module]
    batches: list[Any]
    optimizer: type[torch.optim.SGD | torch.optim.AdamW] = torch.optim.SGD
    accumulation: int = 1
    clip: bool = True
    through_loader: bool = False
    compiled: bool = False

    def dataset(self) -> TensorDataset:
        return TensorDataset(
            *(torch.cat(column).cpu() for column in zip(*self.batches, strict=True))
        )

    def parts(self) -> tuple[nn.Module, torch.optim.Optimizer, Any]:
        model = self.build().to(DEVICE)
        data = DataLoader(self.dataset(), 32) if self.through_loader else self.batches
        return model, self.optimizer(model.parameters(), lr=1e-3), data


def by_hand(task: Task) -> Contender:
    model, optimizer, data = task.parts()
    forward, steps = torch.compile(model) if task.compiled else model, task.accumulation

    def epoch() -> None:
        for number, (x, y) in enumerate(data, 1):
            if ON_GPU and task.through_loader:
                x, y = x.to(DEVICE), y.to(DEVICE)
            loss = F.cross_entropy(forward(x), y)
            (loss / steps if steps > 1 else loss).backward()
            if number % steps == 0:
                if task.clip:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    return model, epoch


def ours(task: Task) -> Contender:
    model, optimizer, data = task.parts()
    from_class = StokeOptimizer(optimizer=task.optimizer, optimizer_kwargs={"lr": 1e-3})
    s = Stoke(
        model,
        from_class if task.optimizer is torch.optim.AdamW else optimizer,
        F.cross_entropy,
        32,
        task.accumulation,
        ClipGradNormConfig(1.0, 2.0) if task.clip else None,
        gpu=ON_GPU,
        verbose=False,
        compile=task.compiled,
    )
    data = s.DataLoader(task.dataset()) if task.through_loader else data

    def epoch() -> None:
        for x, y in data:
            s.backward(s.loss(s.model(x), y))
            s.step()

    return model, epoch


def with_accelerate(task: Task) -> Contender:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=not ON_GPU, gradient_accumulation_steps=task.accumulation)
    plain, optimizer, data = task.parts()
    model, optimizer, data = accelerator.prepare(plain, optimizer, data)

    def epoch() -> None:
        # Its accumulation count is shared by all its objects.
        accelerator.gradient_accumulation_steps = task.accumulation
        for x, y in data:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                if task.clip and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    return plain, epoch


def with_fabric(task: Task) -> Contender:
    from lightning_fabric import Fabric

    fabric, steps = Fabric(accelerator=DEVICE.type, devices=1), task.accumulation
    plain, optimizer, data = task.parts()
    model, optimizer = fabric.setup(plain, optimizer)
    data = fabric.setup_dataloaders(data) if task.through_loader else data

    def epoch() -> None:
        for number, (x, y) in enumerate(data, 1):
            loss = F.cross_entropy(model(x), y)
            fabric.backward(loss / steps if steps > 1 else loss)
            if number % steps == 0:
                if task.clip:
                    fabric.clip_gradients(model, optimizer, max_norm=1.0)
                optimizer.step()
                optimizer.zero_grad()

    return plain, epoch


def measure(label: str, target: float | None, task: Task, rounds: int) -> Row:
    makers = {"by hand": by_hand, "stoke_like": ours}
    if not task.compiled:
        makers |= {"Accelerate": with_accelerate, "Fabric": with_fabric}
    contenders = {name: make(task) for name, make in makers.items()}
    for _, epoch in contenders.values():
        epoch()
    require_same({name: model.state_dict() for name, (model, _) in contenders.items()}, 1e-4)
    row = race({name: epoch for name, (_, epoch) in contenders.items()}, rounds, DEVICE)
    return row | {"label": label, "target": target, "per": len(task.batches)}


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    batches = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(40)]
    small = Task(mlp, [(x.to(DEVICE), y.to(DEVICE)) for x, y in batches])
    for through_loader in (False, True):
        for clip in (True, False):
            for accumulation in (1, 4):
                task = replace(
                    small, clip=clip, accumulation=accumulation, through_loader=through_loader
                )
                label = f"MLP, SGD, accumulation {accumulation}"
                label += ", clipping" * clip + ", loader" * through_loader
                yield measure(label, 0.9 if clip else 1.0, task, 60)
    yield measure("MLP, AdamW, clipping", 0.75, replace(small, optimizer=torch.optim.AdamW), 60)
    gpt = Task(lambda: GPT(256, 5), [tokens(4, 32, DEVICE)], torch.optim.AdamW)
    yield measure("Transformer (4M), AdamW, clipping", 0.90, gpt, 40)
    yield measure("The same, both compiled", None, replace(gpt, compiled=True), 40)

    _, epoch = ours(small)
    sizes = []
    for _ in range(10):
        for _ in range(10_000 // len(small.batches)):
            epoch()
        sizes.append(resident())
    growth = (sizes[-1] - sizes[0]) / 2**20
    yield {"label": "Memory growth from step 10,000 to 100,000", "text": f"{growth:.1f} MB"}

    for statement in ("import stoke_like", "from stoke_like import Stoke"):
        yield {"label": f"`{statement}` after torch", "text": f"{import_time(statement):.3f} s"}


def import_time(statement: str) -> float:
    # With bytecode, as in an installed package.
    compileall.compile_dir(Path(stoke_like.__file__).parent, quiet=1)
    program = f"import time, torch; t = time.perf_counter(); {statement};"
    program += "print(time.perf_counter() - t)"
    seconds = sorted(
        float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)
    )
    return seconds[2]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for result in rows():
        print(json.dumps(result), flush=True)
