"""`stoke-like plan` against the bytes that ranks really hold.

Tensors are counted where torch makes them, so that those which only C++ refers to, such as DDP's
buckets, are among them.
"""

import time
import warnings
import weakref

import pytest
import torch
from contract.language_models import language_model
from harness.ranks import forked
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stoke_like import Stoke
from stoke_like.catalog import BACKENDS
from stoke_like.memory.costs import COSTS
from stoke_like.memory.job import Job
from stoke_like.memory.sizes import sizes_of
from stoke_like.tools.plan import choice

DISTRIBUTED = [name for name in COSTS if name != "single"]
# Only these hold something else in bf16 than in fp32.
GATHERING = [name for name in DISTRIBUTED if BACKENDS[name].stage == 3]
# By number of ranks, each as backend:precision:optimizer:model, and then any tensor size.
REAL_RUNS = {
    2: [
        *(f"{name}:fp32:adam:plain" for name in DISTRIBUTED),
        *(f"{name}:fp32:momentum:half_frozen" for name in ("ddp", "fsdp2", "deepspeed-zero3")),
        *(f"fairscale-{name}:fp32:adam:uneven" for name in ("oss", "sddp")),
        *(f"deepspeed-zero{stage}:deepspeed_fp16:adam:plain" for stage in range(4)),
        *(f"{name}:fp32:muon:plain" for name in ("fsdp2", "fairscale-oss", "deepspeed-zero2")),
        "deepspeed-zero3:fp32:adafactor:uneven",
        "ddp:apex_O2:sgd:plain",
        "ddp:fp32:sgd:mostly_frozen_bf16",
        "fsdp2:fp32:sgd:bf16_base",
    ],
    4: [
        *(f"{name}:bf16:adam:plain" for name in GATHERING),
        *(f"{name}:fp32:adam:pairs:2" for name in ("ddp", "deepspeed-zero2", "deepspeed-zero3")),
        *(f"{name}:fp32:muon:pairs:2" for name in ("ddp", "fsdp2")),
        "single:fp32:adam:pairs:4",
    ],
}
OPTIMIZERS = {
    "adam": lambda model: torch.optim.Adam(model.parameters(), 1e-3),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 1e-3),
    "momentum": lambda model: torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9),
    "muon": lambda model: torch.optim.Muon(model.parameters(), ns_steps=1),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
}
WIDTH = 256


def model():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)))


def half_frozen():
    module = model()
    module[:4].requires_grad_(False)
    return module


def mostly_frozen_bf16():
    module = model().bfloat16()
    module[:7].requires_grad_(False)
    return module


def bf16_base():
    module = mostly_frozen_bf16()
    module[0].register_forward_pre_hook(lambda _, args: args[0].bfloat16())
    module[7].float().register_forward_pre_hook(lambda _, args: args[0].float())
    return module


def uneven():
    """One tensor outweighs a rank's share."""
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4 * WIDTH))


def pairs():
    """Nine of its twelve pairs of layers have a plan."""
    module = nn.Sequential(*(model()[:2] for _ in range(12)))
    module.tp_plan = {f"{i}.{j}": ("colwise", "rowwise")[j] for i in range(9) for j in range(2)}
    return module


FACTORIES = {"plain": model, "half_frozen": half_frozen, "uneven": uneven, "pairs": pairs}
FACTORIES |= {"mostly_frozen_bf16": mostly_frozen_bf16, "bf16_base": bf16_base}


class Census(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        before = len(self.storages)
        for tensor in tree_leaves(result):
            if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu:
                self.storages.add(tensor.untyped_storage())
        if len(self.storages) > before:
            self.peak = max(self.peak, self.held())
        return result

    def held(self):
        return sum(storage.nbytes() for storage in self.storages)


def measure(backend, precision, optimizer, factory, tensor=1):
    """What is held after an update's backward, and the most during an update."""
    options = {"backend": backend, "precision": precision, "verbose": False}
    options["tensor_parallel"] = int(tensor)
    held, peaks = [], []
    with (
        Census() as census,
        Stoke(FACTORIES[factory](), OPTIMIZERS[optimizer], None, 1, **options) as s,
    ):
        while s.optimizer_steps < 3:
            counts, census.peak = s.optimizer_steps > 0, 0
            s.backward(s.model(torch.ones(1, WIDTH)).float().square().mean())
            # Each of Gloo's threads keeps its last message alive for a moment.
            s.barrier()
            time.sleep(0.01)
            now = census.held()
            if s.step() and counts:
                held.append(now)
                peaks.append(census.peak)
        return s.all_reduce([min(held), min(peaks)], "max")


def measure_all(cases):
    warnings.filterwarnings("ignore", "The model has trainable parameters in bfloat16")
    # Keeps one process group alive for all cases.
    with Stoke(nn.Linear(1, 1), OPTIMIZERS["sgd"], None, 1, verbose=False):
        return {case: measure(*case.split(":")) for case in cases}


@pytest.mark.parametrize("ranks", REAL_RUNS)
def test_bytes_are_what_a_rank_holds(ranks):
    check_bytes(REAL_RUNS[ranks], ranks)


@pytest.mark.exhaustive
def test_the_backends_with_whole_weights_in_bf16_on_four_ranks():
    check_bytes([f"{name}:bf16:adam:plain" for name in DISTRIBUTED if name not in GATHERING], 4)


def check_bytes(cases, ranks):
    with forked(ranks, imports=["deepspeed"], at_import={"DS_ACCELERATOR": "cpu"}) as processes:
        measured, *_ = processes.call(measure_all, cases)
    planned = {}
    for case in cases:
        backend, precision, optimizer, factory, *cut = case.split(":")
        tensor = int(*cut or "1")
        with torch.device("meta"):
            model = sizes_of(FACTORIES[factory](), tensor)
        job = Job(model, ranks // tensor, precision, optimizer, tensor=tensor)
        planned[case] = choice.plan(job, None)[backend]
    held = {case: figures[0] for case, figures in measured.items()}
    assert {case: row["bytes"] for case, row in planned.items()} == pytest.approx(held, rel=0.1)
    # The measured peak has the optimizer's temporaries too, which are large for a large tensor.
    peaks = {case: figures[1] for case, figures in measured.items() if "uneven" not in case}
    assert {case: planned[case]["peak_bytes"] for case in peaks} == pytest.approx(peaks, rel=0.3)


class Traffic(TorchDispatchMode):
    """Counts the bytes that a rank of a pair sends, in sums and in exchanges."""

    sent = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.c10d.allreduce_.default:
            self.sent += sum(tensor.nbytes for tensor in args[0])
        elif func is torch.ops.c10d.alltoall_base_.default:
            self.sent += args[1].nbytes // 2
        return func(*args, **(kwargs or {}))


def sent_by_blocks(cut):
    """The bytes that two blocks send for a token, as the difference between two models."""
    sent = {}
    for blocks in (1, 3):
        torch.manual_seed(0)
        module = language_model(num_hidden_layers=blocks)
        with Stoke(module, OPTIMIZERS["sgd"], None, 1, 9, verbose=False, **{cut: 2}) as s:
            for _ in range(4):  # The first forwards check the cut.
                ids = torch.arange(32)[None]
                with Traffic() as traffic:
                    s.backward(s.model(input_ids=ids, labels=ids, use_cache=False).loss)
            sent[blocks] = traffic.sent
    return (sent[3] - sent[1]) / 32


@pytest.mark.exhaustive
def test_the_cuts_send_what_is_planned_for_a_token():
    with torch.device("meta"):
        module = language_model()
    with forked(2) as processes:
        for cut, sizes in {"tensor_parallel": (2, 1), "context_parallel": (1, 2)}.items():
            measured, _ = processes.call(sent_by_blocks, cut)
            assert 4 * sizes_of(module, *sizes).sent_per_token == pytest.approx(measured, rel=0.05)
