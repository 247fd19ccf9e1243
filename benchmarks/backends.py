"""Each backend beside its library driven by hand, on a GPT-style model. Run on several ranks.

`--memory` measures peak memory in place of time. It needs a run of its own, with an allocator
that gives freed memory back at once.
"""

import gc
import json
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from by_hand import ADAMW, DRIVERS, Driver
from common import GPT, Row, long_race, peak_memory, require_same, tokens

from stoke_like import ClipGradNormConfig, Stoke, count_parameters
from stoke_like.backends.deepspeed.settings import engine_settings

BATCH, LENGTH = 4, 32


def stoke(model: torch.nn.Module, backend: str) -> Stoke:
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    clip = ClipGradNormConfig(1.0, 2.0)
    return Stoke(model, optimizer, F.cross_entropy, BATCH, 1, clip, backend=backend, verbose=False)


def ours(build: Callable[[], GPT], backend: str) -> Driver:
    s = stoke(build(), backend)

    def update(x: torch.Tensor, y: torch.Tensor) -> None:
        s.backward(s.loss(s.model(x), y))
        s.step()

    return update, s.full_state_dict


def measure(backend: str) -> Row:
    # A small one first: it pays for imports, and holds the process group.
    small = stoke(GPT(64, 2), backend)
    device, build = small.device, partial(GPT, 384, 6)
    batch = tokens(BATCH, LENGTH, device, seed=small.rank)
    small.backward(small.loss(small.model(batch[0]), batch[1]))
    small.step()
    settings = small.is_deepspeed and engine_settings(
        small.status, parameter_count=count_parameters(build())
    )
    makers = {
        "by hand": lambda: DRIVERS[backend](build().to(device), settings),
        "stoke_like": lambda: ours(build, backend),
    }
    drivers: dict[str, Driver] = {}

    def start(name: str) -> None:
        drivers[name] = makers[name]()
        for _ in range(3):
            drivers[name][0](*batch)

    gc.collect()
    peaks = [small.all_reduce(peak_memory(partial(start, name), device), "max") for name in makers]
    weights = {name: read() for name, (_, read) in drivers.items()}
    if small.is_main:
        require_same(weights, 1e-5)
    if "--memory" in sys.argv:
        row = {"bytes": peaks[0], "ratios": {"stoke_like": [peaks[1] / peaks[0]] * 3}}
        return row | {"label": backend, "target": 1.05}
    updates = {name: partial(update, *batch) for name, (update, _) in drivers.items()}
    row = long_race(updates, device, small.barrier, small.broadcast)
    return row | {"label": backend, "target": 1.02}


if __name__ == "__main__":
    result = measure(sys.argv[1])
    if torch.distributed.get_rank() == 0:
        print(json.dumps(result), flush=True)
