"""`backend="auto"` beside the fastest fixed set-up whose measured peak fits. Run on several ranks.

Each fixed set-up of a model is measured once. For each limit, the fastest few that fit are then
raced against `auto`. `--grid` also prints each of them, to fit the model of time to.
"""

import gc
import itertools
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from by_hand import DRIVERS
from common import GPT, Row, race, require_same, tokens
from peak import measured_peak
from torch import Tensor, nn

from stoke_like import ClipGradNormConfig, FSDP2Config, Stoke

FINALISTS, ROUNDS = 3, 20
# Horovod's buffer of 128 MiB is above every limit, and only the first of its runs would count it.
BACKENDS = [
    name for name in dict.fromkeys(["ddp", "fairscale-sddp", *DRIVERS]) if name != "horovod"
]
CHECKPOINTINGS = (False, "selective", True)
# A large epsilon, so that Adam does not amplify the rounding of gradients that are nearly zero.
OPTIMIZER = {"optimizer": torch.optim.AdamW, "optimizer_kwargs": {"lr": 1e-3, "eps": 1e-4}}


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.gelu(self.first(self.norm(x))))


def cnn() -> nn.Module:
    torch.manual_seed(0)
    blocks = [Residual(32) for _ in range(4)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *blocks, *head)


def images(batch: int, device: torch.device, seed: int) -> tuple[Tensor, Tensor]:
    generator = torch.manual_seed(seed)
    x, y = torch.randn(batch, 3, 32, 32, generator=generator), torch.arange(batch) % 10
    return x.to(device), y.to(device)


def text(length: int, batch: int, device: torch.device, seed: int) -> tuple[Tensor, Tensor]:
    x, y = tokens(batch, length, device, seed)
    return x, y.view(batch, length)


@attrs.frozen
class Task:
    label: str
    build: Callable[[], nn.Module]
    data: Callable[..., tuple[Tensor, Tensor]]
    #: A rank's samples in an update, and the micro-batches that may make them up.
    samples: int
    batch_sizes: tuple[int, ...]
    #: As shares of the measured peak of DDP on the largest micro-batch.
    limits: tuple[float, ...]


TASKS = [
    Task("Wide GPT", partial(GPT, 192, 3), partial(text, 64), 4, (4,), (1.25, 0.95, 0.7)),
    Task("Long GPT", partial(GPT, 64, 4), partial(text, 128), 4, (4,), (1.25, 0.8, 0.52)),
    Task("CNN", cnn, images, 4, (4, 2, 1), (1.25, 0.75, 0.45)),
]


class Training:
    """A new model under these arguments of `Stoke`. A call makes one update."""

    def __init__(self, task: Task, world: Stoke, keep: str | None = None, **arguments: Any) -> None:
        self.x, self.y = task.data(task.samples, world.device, seed=world.rank)
        self.s = Stoke(
            task.build(),
            OPTIMIZER,
            lambda logits, y: F.cross_entropy(logits, y.flatten()),
            grad_clip=ClipGradNormConfig(1.0),
            global_batch_size=task.samples * world.world_size,
            configs=[FSDP2Config(keep=keep)] if keep else [],
            example_batch=(self.x,),
            verbose=False,
            **arguments,
        )

    def __call__(self) -> None:
        s = self.s
        for x, y in zip(self.x.split(s.batch_size), self.y.split(s.batch_size), strict=True):
            # The estimate is for the usual loop, whose variable keeps the output alive.
            logits = s.model(x)
            s.backward(s.loss(logits, y))
            del logits
            s.step()

    def __str__(self) -> str:
        status = self.s.status
        keep = f" keep={status.fsdp2_config.keep}" * (status.backend == "fsdp2")
        recomputes = {False: "", True: ", checkpointing", "selective": ", selective"}
        batch = f"{status.grad_accum} x {status.batch_size}"
        return f"{status.backend}{keep}{recomputes[status.activation_checkpointing]}, {batch}"


def started(task: Task, world: Stoke, arguments: dict[str, Any]) -> tuple[Training, int]:
    """A training after two updates, and the peak of its fullest rank."""
    made: list[Training] = []

    def prepare() -> Training:
        made.append(Training(task, world, **arguments))
        return made[0]

    # Each measurement collects garbage, and would otherwise go through all that was imported.
    gc.collect()
    gc.freeze()
    peak = measured_peak(prepare, world.device)
    return made[0], world.all_reduce(peak, "max")


def measured(task: Task, world: Stoke, arguments: dict[str, Any]) -> Row:
    training, peak = started(task, world, arguments)
    times = []
    with training.s:
        for _ in range(2):
            world.barrier()
            wall, cpu = time.perf_counter(), time.process_time()
            training()
            world.all_reduce(torch.zeros(1, device=world.device)).item()
            times.append([time.perf_counter() - wall, time.process_time() - cpu])
    seconds, cpu = world.all_reduce(torch.tensor(times), "mean").amin(0).tolist()
    row = {"arguments": arguments, "peak": peak, "seconds": seconds, "cpu": cpu}
    if "--grid" in sys.argv and world.is_main:
        print(task.label, json.dumps(row), file=sys.stderr, flush=True)
    return row


def grid(task: Task, world: Stoke) -> list[Row]:
    """Every backend, `keep`, checkpointing and micro-batch that could win, first plain DDP.

    Recomputing and splitting never save time. So more of them is tried only while some limit has
    neither the set-up itself nor a clearly faster one that fits.
    """
    rows: list[Row] = []

    def is_enough(row: Row) -> bool:
        fitting = [r for r in rows if r["peak"] <= min(task.limits) * rows[0]["peak"]]
        return any(r is row or 1.15 * r["seconds"] < row["seconds"] for r in fitting)

    for backend in BACKENDS:
        for keep in ("gradients", "weights", "nothing") if backend == "fsdp2" else [None]:
            own: list[tuple[object, Row]] = []
            for size, checkpointing in itertools.product(task.batch_sizes, CHECKPOINTINGS):
                if any(how in (False, checkpointing) and is_enough(row) for how, row in own):
                    continue
                arguments = {"backend": backend, "keep": keep, "batch_size_per_device": size}
                arguments["activation_checkpointing"] = checkpointing
                rows.append(measured(task, world, arguments))
                own.append((checkpointing, rows[-1]))
    return rows


def against_fixed(task: Task, world: Stoke, limit: int, fixed: list[Row]) -> Row:
    size = "auto" if len(task.batch_sizes) > 1 else task.batch_sizes[0]
    arguments = {"backend": "auto", "memory": limit, "batch_size_per_device": size}
    auto, peak = started(task, world, arguments)
    fitting = sorted((row for row in fixed if row["peak"] <= limit), key=lambda r: r["seconds"])
    finalists = [started(task, world, row["arguments"])[0] for row in fitting[:FINALISTS]]
    runners = {"auto": auto} | {str(training): training for training in finalists}
    weights = {name: training.s.full_state_dict() for name, training in runners.items()}
    if world.is_main:
        require_same(weights, 1e-5)
    times = race(runners, ROUNDS, world.device, world.barrier)
    chosen = str(auto)
    for training in runners.values():
        training.s.close()
    gc.unfreeze()
    fastest, quartiles = min(times["ratios"].items(), key=lambda item: item[1][1])
    row = {
        "label": f"{task.label} in {limit / 1e6:.1f} MB",
        "base": "Fastest fixed",
        "seconds": times["seconds"] * quartiles[1],
        "ratios": {"stoke_like": [1 / ratio for ratio in reversed(quartiles)]},
        "target": 1.1,
        "cells": {"Peak over limit": f"{peak / limit:.2f}", "Chosen": chosen, "Fastest": fastest},
    }
    return row | {"text": "the peak is above the limit"} if peak > limit else row


def main() -> None:
    # It holds the process group, and compares the ranks' figures.
    with Stoke(nn.Linear(1, 1), None, None, 1, backend="ddp", verbose=False) as world:
        for task in TASKS:
            fixed = grid(task, world)
            for share in task.limits:
                row = against_fixed(task, world, int(share * fixed[0]["peak"]), fixed)
                if world.is_main:
                    print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
