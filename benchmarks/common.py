"""Models, and timing that a noisy machine cannot bias."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

VOCABULARY = 512
Row = dict[str, Any]
_SERIES, _FEWEST_TURNS, _MOST_TURNS = 7, 70, 700


def mlp() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        # No bias on the keys: its true gradient is zero, and Adam would amplify the rounding.
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        torch.manual_seed(0)
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)).flatten(0, 1)


def tokens(batch: int, length: int, device: torch.device, seed: int = 0) -> tuple[Tensor, Tensor]:
    text = torch.randint(VOCABULARY, (batch, length + 1), generator=torch.manual_seed(seed))
    return text[:, :-1].to(device), text[:, 1:].flatten().to(device)


def race(
    runners: Mapping[str, Callable[[], object]],
    rounds: int,
    device: torch.device,
    line_up: Callable[[], object] = lambda: None,
) -> Row:
    """Each runner's time over the first one's, taken in turns that change direction.

    Gives the median of the rounds' ratios, with their quartiles.
    """
    return summary(take_turns(runners, rounds, device, line_up), series=rounds)


def long_race(
    runners: Mapping[str, Callable[[], object]],
    device: torch.device,
    line_up: Callable[[], object],
    from_main: Callable[[Row], Row],
) -> Row:
    """A race that goes on until its quartiles are within 3% of each other, or up to a limit.

    Single turns of several ranks differ by a tenth, however many there are. So the turns are cut
    into consecutive series, and the quartiles are those of the series' medians. `from_main` gives
    all ranks rank 0's row, so that they stop together.
    """
    times = take_turns(runners, _FEWEST_TURNS, device, line_up)
    while True:
        turns = len(next(iter(times.values())))
        row = from_main(summary(times, _SERIES))
        spread = max(high / low for low, _, high in row["ratios"].values())
        if spread <= 1.03 or turns >= _MOST_TURNS:
            return row | {"cells": {"Turns": turns}}
        for name, more in take_turns(runners, 4 * _SERIES, device, line_up).items():
            times[name] += more


def take_turns(
    runners: Mapping[str, Callable[[], object]],
    rounds: int,
    device: torch.device,
    line_up: Callable[[], object],
) -> dict[str, list[float]]:
    """Each runner's seconds in each round. `line_up` makes the ranks start together."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for number in range(rounds):
        for name in list(runners)[:: 1 if number % 2 else -1]:
            line_up()
            start = time.perf_counter()
            runners[name]()
            if device.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return times


def summary(times: Mapping[str, list[float]], series: int) -> Row:
    """The others' times over the first one's: the quartiles of the medians of so many series."""
    (_, base), *others = times.items()
    length, ratios = len(base) // series, {}
    for name, own in others:
        turns = [t / b for t, b in zip(own, base, strict=True)]
        medians = [statistics.median(turns[at : at + length]) for at in range(0, len(base), length)]
        ratios[name] = statistics.quantiles(medians, n=4)
    return {"seconds": statistics.median(base), "ratios": ratios}


class Collectives(TorchDispatchMode):
    """Counts the collectives that are launched inside it."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        self.count += "c10d" in func.namespace and not func.__name__.startswith(("wait", "_wrap"))
        return func(*args, **(kwargs or {}))


def require_same(weights: Mapping[str, Mapping[str, Tensor]], tolerance: float) -> None:
    """A contender that does less work, or other work, must not get a time."""
    first, *_ = weights.values()
    for name, own in weights.items():
        worst = max(float((own[key].cpu() - first[key].cpu()).abs().max()) for key in first)
        if not worst <= tolerance:
            raise SystemExit(f"{name} is {worst:.1e} away from the first contender's weights.")


def resident(field: str = "VmRSS") -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def peak_memory(work: Callable[[], object], device: torch.device) -> int:
    """How far `work` raises this process's memory, at the most."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    work()
    return max(0, resident("VmHWM") - before)
