"""The memory estimate against the peak that torch's allocator measures."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
from harness.ranks import forked
from torch import nn

from stoke_like import Stoke
from stoke_like.catalog import BACKENDS
from stoke_like.memory.candidate import Candidate

# The benchmark and these tests must mean the same by a measured peak.
sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from estimate_cases import OPTIMIZERS, cnn, encoder, estimator_of, gpt, llama, measure

CPU = torch.device("cpu")
#: Each with its batch size. In a "wide" one the weights outweigh the activations.
WORKLOADS = {
    "gpt": (gpt(64, 3, 64), 8),
    "wide gpt": (gpt(128, 4, 8), 1),
    "llama": (llama(64, 2, 64, 512), 4),
    "wide llama": (llama(128, 3, 8, 512, tie_word_embeddings=True), 1),
    "encoder": (encoder(32, 2, 64), 4),
    "cnn": (cnn(16, 3, 16), 8),
}
ZERO2, THRICE, BF16 = "deepspeed-zero2", {"grad_accum": 3}, {"precision": "bf16"}
ALONE = [
    ("gpt", "adamw", {}),
    ("gpt", "sgd", {"checkpointing": "selective"} | BF16),
    ("wide gpt", "foreach", {}),
    ("wide gpt", "fused", THRICE | BF16),
    ("llama", "adamw", {"checkpointing": True}),
    ("llama", "fused", {"chunked_loss": True}),
    ("encoder", "sgd", THRICE),
    ("cnn", "sgd", {}),
]
TOGETHER = [
    ("wide gpt", "sgd", {"backend": "ddp"}),
    ("gpt", "fused", {"backend": "fsdp2", "checkpointing": True} | BF16),
    ("wide gpt", "fused", {"backend": "fsdp2"} | THRICE),
    ("wide gpt", "fused", {"backend": "fsdp2", "keep": "weights"} | THRICE),
    ("wide gpt", "fused", {"backend": "fsdp2", "keep": "gradients"} | THRICE),
    ("wide gpt", "fused", {"backend": ZERO2}),
    ("wide gpt", "sgd", {"backend": ZERO2} | THRICE),
]


def ratios(cases, ranks):
    """Each case's estimate over its measured peak, on the first rank."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    found, estimators = {}, {}
    # Keeps one process group alive for all cases.
    with Stoke(nn.Linear(1, 1), OPTIMIZERS["sgd"], None, 1, verbose=False) as s:
        for name, optimizer, settings in cases:
            workload, size = WORKLOADS[name]
            candidate = Candidate(ranks=ranks, batch_size=size, **{"backend": "single"} | settings)
            peak = measure(workload, optimizer, candidate, CPU)
            if s.rank == 0:
                if (name, optimizer) not in estimators:
                    estimators[name, optimizer] = estimator_of(workload, optimizer, CPU)
                estimate = estimators[name, optimizer].estimate(candidate)
                assert estimate.is_traced, estimate.untraced
                assert estimate.is_loose or peak <= 1.03 * estimate.peak, (name, settings)
                found[f"{name}, {optimizer}, {settings}"] = estimate.peak / peak
    return found


def outside(cases, ranks, low=0.9, high=1.1):
    imports = ["torch._dynamo", "torch._inductor.config", "deepspeed"]
    imports += ["transformers.models.llama.modeling_llama"]
    with forked(ranks, imports=imports, at_import={"DS_ACCELERATOR": "cpu"}) as processes:
        found, *_ = processes.call(ratios, cases, ranks)
    assert len(found) == len(cases)
    return {case: ratio for case, ratio in found.items() if not low <= ratio <= high}


def test_one_process_is_within_three_percent():
    assert not outside(ALONE, 1, 0.97, 1.03)


def test_two_ranks_are_within_a_tenth():
    assert not outside(TOGETHER, 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("ranks", [2, 3])
def test_each_model_is_within_a_tenth(name, ranks):
    backends = [{"backend": "ddp"}, {"backend": ZERO2}]
    backends += [{"backend": "fsdp2", "keep": k} for k in ("nothing", "weights", "gradients")]
    variants = [("sgd", THRICE), ("adamw", {"checkpointing": True} | BF16)]
    assert not outside([(name, o, b | v) for b in backends for o, v in variants], ranks)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", sorted(BACKENDS.keys() - {"single", "ddp", "fsdp2", ZERO2}))
def test_the_other_backends_err_high(backend):
    if backend == "horovod":
        pytest.importorskip("horovod")
    own = {"backend": backend}
    cases = [("wide gpt", "sgd", own), ("gpt", "adamw", own | THRICE), ("gpt", "fused", own | BF16)]
    # Horovod makes its buffer once in a process, so only the first run there is charged for it.
    for together in [[case] for case in cases] if backend == "horovod" else [cases]:
        assert not outside(together, 2, 0.97, 1.3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("cut", ["tensor", "context"])
def test_a_cut_is_within_a_tenth(cut):
    own = {"backend": "ddp", cut: 2}
    cases = [("llama", "adamw", own), ("llama", "sgd", own | {"checkpointing": True})]
    assert not outside(cases, 2)
