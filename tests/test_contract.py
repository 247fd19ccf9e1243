"""Every case of tests/contract on every backend."""

import pytest
import torch
from contract.registry import load_cases

from stoke_like.status import BACKENDS

GPUS = torch.cuda.device_count()
# The first test of a launch waits for all of its cases.
pytestmark = pytest.mark.timeout(2400)


def combinations(gpu):
    for backend, info in BACKENDS.items():
        for name, case in load_cases().items():
            if not case.applies(info):
                continue
            if info.distributed is None:
                sizes = [1]
            else:
                sizes = [max(GPUS, 1)] if gpu else [2, 3] if case.on_three else [2]
            for ranks in sizes:
                yield pytest.param((backend, name, ranks, gpu), id=f"{backend}-{ranks}-{name}")


@pytest.mark.parametrize("contract", list(combinations(gpu=False)))
def test_on_the_cpu(contract, outcomes):
    if error := outcomes.error(contract):
        pytest.fail(error, pytrace=False)


@pytest.mark.gpu
@pytest.mark.skipif(not GPUS, reason="needs a CUDA device")
@pytest.mark.parametrize("contract", list(combinations(gpu=True)))
def test_on_cuda(contract, outcomes):
    if error := outcomes.error(contract):
        pytest.fail(error, pytrace=False)
