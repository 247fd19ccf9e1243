"""The memory estimate over the measured peak, for four backends. Run alone and on several ranks."""

import argparse
import json

import torch
from common import Row
from estimate_cases import OPTIMIZERS, cnn, encoder, estimator_of, gpt, llama, measure
from torch import nn

from stoke_like import Stoke
from stoke_like.memory.candidate import Candidate

# In some the activations weigh most, and in others the weights.
CASES = {
    "GPT, 2,048 tokens": (gpt(128, 4, 256), "adamw", {"batch_size": 8}),
    "GPT, 32 tokens, SGD": (gpt(256, 6, 32), "sgd", {"batch_size": 1, "grad_accum": 2}),
    "Llama, bf16": (llama(128, 4, 256), "fused", {"batch_size": 4, "precision": "bf16"}),
    "Llama, checkpointed": (llama(256, 4, 64), "adamw", {"batch_size": 2, "checkpointing": True}),
    "Encoder with dropout": (encoder(128, 4, 128), "adamw", {"batch_size": 8, "grad_accum": 2}),
    "CNN": (cnn(64, 6, 32), "sgd", {"batch_size": 16}),
}
ALONE = {"single": {"backend": "single"}}
TOGETHER = {
    "ddp": {"backend": "ddp"},
    "fsdp2": {"backend": "fsdp2"},
    'fsdp2, keep="weights"': {"backend": "fsdp2", "keep": "weights"},
    'fsdp2, keep="gradients"': {"backend": "fsdp2", "keep": "gradients"},
    "deepspeed-zero2": {"backend": "deepspeed-zero2"},
}


def rows(s: Stoke) -> list[Row]:
    """A row for each backend, with the ratio of each case."""
    ratios: dict[str, dict[str, float]] = {}
    for case, (workload, optimizer, settings) in CASES.items():
        estimator = estimator_of(workload, optimizer, s.device)
        for label, backend in (TOGETHER if s.world_size > 1 else ALONE).items():
            candidate = Candidate(ranks=s.world_size, **settings, **backend)
            estimate = estimator.estimate(candidate)
            if not estimate.is_traced:
                raise SystemExit(f"{case} was not traced, because {estimate.untraced}.")
            peak = measure(workload, optimizer, candidate, s.device)
            ratios.setdefault(label, {})[case] = estimate.peak / peak
    return [_row(label, own) for label, own in ratios.items()]


def _row(label: str, ratios: dict[str, float]) -> Row:
    row: Row = {"label": label, "cells": {case: f"{ratio:.2f}" for case, ratio in ratios.items()}}
    is_close = all(0.9 <= ratio <= 1.1 for ratio in ratios.values())
    return row if is_close else row | {"text": "not within 10%"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    gpu = parser.parse_args().gpu
    torch.set_num_threads(1)
    # It keeps one process group alive for all cases.
    with Stoke(nn.Linear(1, 1), OPTIMIZERS["sgd"], None, 1, gpu=gpu, verbose=False) as outer:
        found = rows(outer)
        if outer.rank == 0:
            print(*map(json.dumps, found), sep="\n", flush=True)
