"""`FSDP2Config.keep` beside FSDP2 by hand and Fabric's FSDP2, with accumulation. Run on ranks."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from by_hand import ADAMW, Weights
from common import GPT, Row, require_same, summary, take_turns, tokens
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stoke_like import FSDP2Config, Stoke

BATCH, LENGTH, WIDTH, DEPTH, ACCUMULATION, ROUNDS = 4, 32, 384, 6, 4, 40
Window = list[tuple[Tensor, Tensor]]
Contender = tuple[Callable[[Window], None], Weights]
#: Ours with keep="gradients", under the name that the tables have for it, and with the other value.
OURS, WEIGHTS = "stoke_like", 'keep="weights"'
DEFAULTS, FABRIC, NO_SYNC = "FSDP2 by hand", "Fabric's FSDP2", "FSDP2 by hand, sync off"
#: FSDP2's own switches for what keep="gradients" does, without our checks.
SWITCHES = "All switches by hand"
RACED = (OURS, WEIGHTS, SWITCHES)


class BytesSent(TorchDispatchMode):
    """Adds up what this rank has to send for the collectives that are launched inside it."""

    total = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        name, ranks = func.__name__.replace("_", ""), dist.get_world_size()
        if "c10d" in func.namespace and not name.startswith(("wait", "wrap")):
            whole = max((t.nbytes for t in tree_leaves(args) if isinstance(t, Tensor)), default=0)
            if "gather" in name or "reduce" in name:
                self.total += whole * (ranks - 1) / ranks * (2 if "allreduce" in name else 1)
            elif not name.startswith("recv"):
                self.total += whole
        return func(*args, **(kwargs or {}))


def ours(keep: str) -> tuple[Stoke, Contender]:
    model = GPT(WIDTH, DEPTH)
    options = {"backend": "fsdp2", "configs": [FSDP2Config(keep=keep)], "verbose": False}
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    s = Stoke(model, optimizer, F.cross_entropy, BATCH, ACCUMULATION, **options)

    def update(window: Window) -> None:
        for x, y in window:
            s.backward(s.loss(s.model(x), y))
            s.step()

    return s, (update, s.full_state_dict)


def shard(model: Any, mesh: Any) -> Any:
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh)
    return model


def weights_of(model: nn.Module) -> Weights:
    return lambda: {key: value.full_tensor() for key, value in model.state_dict().items()}


def by_hand(device: torch.device, *, syncs: bool, reshards: bool = True) -> Contender:
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    model = shard(GPT(WIDTH, DEPTH).to(device), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    if not reshards:
        model.set_reshard_after_forward(False)

    def update(window: Window) -> None:
        for number, (x, y) in enumerate(window, 1):
            if not reshards:
                model.set_reshard_after_backward(number == len(window))
            if not syncs:
                model.set_requires_gradient_sync(number == len(window))
            (F.cross_entropy(model(x), y) / len(window)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return update, weights_of(model)


def with_fabric(device: torch.device) -> Contender:
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import ModelParallelStrategy

    ranks = dist.get_world_size()
    strategy = ModelParallelStrategy(
        lambda model, mesh: shard(model, mesh["data_parallel"]), ranks, tensor_parallel_size=1
    )
    fabric = Fabric(accelerator=device.type, devices=ranks, strategy=strategy)
    fabric.launch()
    model = fabric.setup_module(GPT(WIDTH, DEPTH).to(device))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), **ADAMW))

    def update(window: Window) -> None:
        for x, y in window:
            fabric.backward(F.cross_entropy(model(x), y) / len(window))
        optimizer.step()
        optimizer.zero_grad()

    return update, weights_of(model)


def measure() -> list[Row]:
    s, first = ours("gradients")
    window = [
        tokens(BATCH, LENGTH, s.device, seed=ACCUMULATION * s.rank + i) for i in range(ACCUMULATION)
    ]
    contenders = {
        DEFAULTS: by_hand(s.device, syncs=True),
        FABRIC: with_fabric(s.device),
        NO_SYNC: by_hand(s.device, syncs=False),
        SWITCHES: by_hand(s.device, syncs=False, reshards=False),
        OURS: first,
        WEIGHTS: ours("weights")[1],
    }
    updates = {name: partial(update, window) for name, (update, _) in contenders.items()}
    sent = {}
    for name, update in updates.items():
        update()
        with BytesSent() as counter:
            update()
        sent[name] = counter.total
    weights = {name: read() for name, (_, read) in contenders.items()}
    if s.is_main:
        require_same(weights, 1e-5)
    del weights

    times = take_turns(updates, ROUNDS, s.device, s.barrier)
    rows: list[Row] = []
    for base, time_limit, bytes_limit in (
        (DEFAULTS, 0.6, 0.21),
        (FABRIC, 0.6, 0.21),
        (NO_SYNC, 0.75, None),
    ):
        row = summary({name: times[name] for name in (base, *RACED)}, series=ROUNDS)
        rows.append(row | {"label": f"{base}: time", "target": time_limit})
        ratios = {name: [sent[name] / sent[base]] * 3 for name in RACED}
        row = {"bytes": sent[base], "ratios": ratios, "target": bytes_limit}
        rows.append(row | {"label": f"{base}: sent"})
    return rows


if __name__ == "__main__":
    result = measure()
    if dist.get_rank() == 0:
        print(*map(json.dumps, result), sep="\n", flush=True)
