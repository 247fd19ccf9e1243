"""Muon under FSDP2: on owner ranks, beside Muon on FSDP2's own DTensors. Run on several ranks."""

import json
import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from by_hand import ADAMW
from common import GPT, Collectives, Row, race, tokens
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

from stoke_like import Stoke

BATCH, LENGTH, WIDTH, DEPTH = 4, 32, 256, 6


def optimizers(model: GPT) -> list[Optimizer]:
    hidden = [p for p in model.blocks.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not q for q in hidden)]
    return [torch.optim.Muon(hidden), torch.optim.AdamW(others, **ADAMW)]


def measure() -> list[Row]:
    s = Stoke(GPT(WIDTH, DEPTH), optimizers, None, BATCH, backend="fsdp2", verbose=False)
    x, y = tokens(BATCH, LENGTH, s.device, seed=s.rank)
    model = GPT(WIDTH, DEPTH).to(s.device)
    start = {key: value.cpu().clone() for key, value in model.state_dict().items()}
    mesh = dist.init_device_mesh(s.device.type, (s.world_size,))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh)
    own = optimizers(model)

    def step_by_hand() -> None:
        for optimizer in own:
            optimizer.step()
            optimizer.zero_grad()

    halves: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "by hand": (lambda: F.cross_entropy(model(x), y).backward(), step_by_hand),
        "stoke_like": (lambda: s.backward(F.cross_entropy(s.model(x), y)), s.step),
    }
    counts = {}
    for name, (backward, step) in halves.items():
        backward()
        with Collectives() as collectives:
            step()
        counts[name] = collectives.count
    theirs = {key: value.full_tensor().cpu() for key, value in model.state_dict().items()}
    ours = s.broadcast(s.full_state_dict())
    gap, moved = (
        math.hypot(*(float((a[key] - theirs[key]).norm()) for key in theirs)) for a in (ours, start)
    )
    # DTensor adds up partial products in bf16, so it cannot make the very same step.
    if not gap < 0.1 * moved:
        raise SystemExit(f"The two contenders differ by {gap / moved:.0%} of their step.")

    def update(name: str) -> None:
        for half in halves[name]:
            half()

    times = race({name: partial(update, name) for name in halves}, 12, s.device, s.barrier)
    text = f"{counts['stoke_like']} collectives in the step, against {counts['by hand']} by hand"
    return [times | {"label": "fsdp2", "target": 0.8, "text": text}]


if __name__ == "__main__":
    rows = measure()
    if dist.get_rank() == 0:
        print(*map(json.dumps, rows), sep="\n", flush=True)
