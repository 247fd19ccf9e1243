"""A Llama's step under `tensor_parallel`, beside `parallelize_module`. Run on several ranks."""

import json
import os

import torch
import torch.distributed as dist
from common import VOCABULARY, Collectives, Row, race, require_same, tokens
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim import Optimizer
from transformers import LlamaConfig, LlamaForCausalLM

from stoke_like import Stoke

BATCH, LENGTH, WIDTH, DEPTH, HEADS = 4, 32, 256, 6, 8
STYLES = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
}


def llama() -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=DEPTH,
        num_attention_heads=HEADS,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def sgd(model: nn.Module) -> Optimizer:
    # The foreach kernels refuse a mixture of DTensors and plain tensors.
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, foreach=False)


def measure() -> list[Row]:
    ranks = int(os.environ["WORLD_SIZE"])
    s = Stoke(llama(), sgd, None, BATCH, tensor_parallel=ranks, verbose=False)
    x, _ = tokens(BATCH, LENGTH, s.device)
    model = llama().to(s.device)
    plan = {pattern: STYLES[style]() for pattern, style in model.tp_plan.items()}
    parallelize_module(model, dist.init_device_mesh(s.device.type, (ranks,)), plan)
    optimizer = sgd(model)

    def by_hand() -> None:
        model(x, labels=x).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def with_stoke() -> None:
        s.backward(s.model(x, labels=x).loss)
        s.step()

    runners, counts = {"by hand": by_hand, "stoke_like": with_stoke}, {}
    for name, update in runners.items():
        update()
        with Collectives() as collectives:
            update()
        counts[name] = collectives.count
    theirs = {
        key: value.full_tensor() if isinstance(value, DTensor) else value
        for key, value in model.state_dict().items()
    }
    require_same({"by hand": theirs, "stoke_like": s.broadcast(s.full_state_dict())}, 1e-5)
    text = f"{counts['stoke_like']} collectives in an update, against {counts['by hand']} by hand"
    if counts["stoke_like"] > counts["by hand"]:
        raise SystemExit(f"Too many messages: {text}.")
    times = race(runners, 20, s.device, s.barrier)
    return [times | {"label": f"Llama on {ranks} ranks", "target": 0.9, "text": text}]


if __name__ == "__main__":
    rows = measure()
    if dist.get_rank() == 0:
        print(*map(json.dumps, rows), sep="\n", flush=True)
