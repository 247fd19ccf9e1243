"""One rank of a large FSDP2 run, on torch's fake process group and with meta tensors."""

import json
import time
from contextlib import ExitStack
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from stoke_like import StokeStatus
from stoke_like.backends import backend_class
from stoke_like.backends.base import Setup
from stoke_like.backends.fsdp2 import internals
from stoke_like.model.layout import Layout
from stoke_like.runtime.communicator import Communicator
from stoke_like.runtime.precision import Precision
from stoke_like.training.optimizer import bind

CPU = torch.device("cpu")


class Block(nn.Sequential):
    def __init__(self):
        attention = (nn.Linear(4096, 4096, bias=False) for _ in range(4))
        shapes = [(4096, 11264), (4096, 11264), (11264, 4096)]
        super().__init__(nn.RMSNorm(4096), *attention, *(nn.Linear(*s, bias=False) for s in shapes))


def simulate(world_size, depth):
    """Everything of a Stoke's set-up that needs neither values nor an answer from another rank."""
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=world_size)
    status = StokeStatus(1, 1, None, False, None, None, False, False, False, None, backend="fsdp2")
    with ExitStack() as undo:
        with torch.device("meta"):
            blocks = nn.ModuleList(Block() for _ in range(depth))
            model = nn.Sequential(nn.Embedding(32768, 4096), blocks, nn.Linear(4096, 32768))
        optimizer, start = torch.optim.AdamW(model.parameters()), time.process_time()
        communicator, layout = Communicator(CPU, dist.group.WORLD, dist.group.WORLD), Layout(model)
        weights = SimpleNamespace(place=lambda parameters: None)
        setup = Setup(model, layout, status, communicator, Precision("cpu", None), weights, undo)
        backend = backend_class("fsdp2")(setup)
        bind(optimizer, layout, backend.shards)
        seconds, masters = time.process_time() - start, optimizer.param_groups[0]["params"]
        for master in masters:
            master.grad = torch.zeros_like(master)
        optimizer.step()
    moments = [value for state in optimizer.state.values() for value in state.values()]
    dist.destroy_process_group()
    return {
        "parameters": sum(shape.numel() for shape in layout.shapes.values()),
        "bytes": sum(tensor.nbytes for tensor in (*masters, *moments)),
        "seconds": seconds,
    }


# This step insists on real values.
internals.initialize_now = lambda root: None
simulate(4, 1)
print(json.dumps({size: simulate(size, 33) for size in (64, 1024)}))
