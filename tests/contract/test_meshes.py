"""The cases of tensor and context parallelism, on four ranks."""

import pytest
import simulated_cuda

from contract.registry import MESHES
from contract.running import CASES, run_case
from contract.test_contract import GPUS, folder, ranks_for  # noqa: F401 (fixtures)
from stoke_like.status import BACKENDS

RANKS = 4
DEVICE_MARKS = {
    "cpu": [],
    "simulated": [pytest.mark.simulated_cuda],
    "gpu": [pytest.mark.gpu, pytest.mark.skipif(GPUS < RANKS, reason="needs four CUDA devices")],
}


def can_run(device, backend, mesh):
    if backend.distributed is None or (device == "simulated" and backend.name == "horovod"):
        return False
    return "tensor_parallel" not in MESHES[mesh] or backend.cuts_tensors


def runs():
    """Each run with its marks. Runs on the same ranks follow each other."""
    for device, marks in DEVICE_MARKS.items():
        for backend in BACKENDS.values():
            group = pytest.mark.xdist_group(f"{device}-{backend.name}-meshes")
            for name, case in CASES.items():
                if not case.applies(backend) or device not in case.devices:
                    continue
                is_quick = backend.name in case.quickly_on and (device != "simulated" or case.cuda)
                slow = [] if is_quick or device == "gpu" else [pytest.mark.exhaustive]
                for mesh in case.meshes:
                    if can_run(device, backend, mesh):
                        values = device, backend.name, mesh, name
                        yield pytest.param(
                            *values, id="-".join(values), marks=[*marks, group, *slow]
                        )


def pytest_generate_tests(metafunc):
    chosen = [] if metafunc.config.getoption("quick") else list(runs())
    metafunc.parametrize(("device", "backend", "mesh", "name"), chosen)


def test_on_a_mesh(device, backend, mesh, name, ranks_for, folder):  # noqa: F811
    if device == "simulated" and (reason := simulated_cuda.why_unavailable()):
        pytest.skip(reason)
    first, *others = ranks_for(device, backend, RANKS).call(run_case, backend, name, folder, mesh)
    for collectives in others:
        assert collectives == first, "NCCL hangs unless all ranks launch these in one order."
