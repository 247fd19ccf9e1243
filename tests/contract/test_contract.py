"""Every case on every backend that it applies to: on the CPU, on simulated CUDA and on GPUs."""

import pytest
import simulated_cuda
import torch
from harness.ranks import forked, launched, torchrun_variables

from contract.running import CASES, run_case
from stoke_like.status import BACKENDS

GPUS = torch.cuda.device_count()
DEVICES = {"test_on_the_cpu": "cpu", "test_on_simulated_cuda": "simulated", "test_on_cuda": "gpu"}
# For the language models and Inductor. A parent imports them once, in place of each rank.
SLOW_IMPORTS = [
    *(f"transformers.models.{family}.modeling_{family}" for family in ("gpt2", "llama")),
    *("peft", "torch._inductor.lowering"),
]


def sizes(device, backend, case):
    """The numbers of ranks that the case runs on."""
    if case.meshes or not case.applies(backend) or device not in case.devices:
        return []
    # Horovod's compiled code cannot use the simulated device.
    if device == "simulated" and backend.name == "horovod":
        return []
    if backend.distributed is None:
        return [1]
    if device == "gpu":
        return [max(GPUS, 1)]
    # Three ranks leave remainders, which whole replicas have only in their data.
    three = [3] if case.on_three and (backend.stage or case.core) else []
    # On a machine with one GPU, the libraries take other branches.
    return [1, 2, *three] if device == "simulated" and case.core else [2, *three]


def parameters_for(device, config):
    """Each run on this device with its marks. Runs on the same ranks follow each other."""
    runs = [
        (backend, count, name)
        for backend in BACKENDS.values()
        for count in sorted({1, 2, 3, GPUS})
        for name, case in CASES.items()
        if count in sizes(device, backend, case)
    ]
    for backend, count, name in runs:
        case = CASES[name]
        core = case.core and count < 3
        chosen = core and backend.name in config.getoption("backend")
        if config.getoption("quick") and not (
            device == "cpu" and (backend.name == "single" or chosen)
        ):
            continue
        marks = [pytest.mark.xdist_group(f"{device}-{backend.name}")]
        marks += [pytest.mark.core] if core else []
        if device == "simulated" and (count == 3 or not (core or case.cuda)):
            marks.append(pytest.mark.exhaustive)
        yield pytest.param(
            backend.name, count, name, id=f"{backend.name}-{count}-{name}", marks=marks
        )


def pytest_generate_tests(metafunc):
    device = DEVICES[metafunc.function.__name__]
    metafunc.parametrize(
        ("backend", "count", "name"), list(parameters_for(device, metafunc.config))
    )


def new_ranks(device, backend, count):
    variables = {"TORCH_EXTENSIONS_DIR": "{folder}/extensions"}
    if device == "gpu":
        return launched(count, "--gpu", variables=variables)
    library, at_import = BACKENDS[backend].library, {}
    # Backends of one library share a parent, which imports what their ranks would each import.
    modules = [
        b.implementation.partition(":")[0] for b in BACKENDS.values() if b.library == library
    ]
    imports = [*filter(None, [library]), *(f"stoke_like.backends.{name}" for name in modules)]
    if device == "simulated":
        at_import = simulated_cuda.environment()
        variables |= {"STOKE_GPU": "1", "SIMULATED_CUDA_DEVICES": str(count)}
    # DeepSpeed patches torch when it is imported, so its ranks have a parent of their own.
    if library == "deepspeed":
        at_import["DS_ACCELERATOR"] = "cpu" if device == "cpu" else "cuda"
    return forked(
        count,
        imports=["contract.running", *imports, *SLOW_IMPORTS],
        at_import=at_import,
        variables=[own | variables for own in torchrun_variables(count)],
    )


@pytest.fixture(scope="module")
def ranks_for():
    """Keeps ranks until a case needs others."""
    kept = {}

    def get(*kind):
        if kind not in kept:
            if kept:
                kept.popitem()[1].close()
            kept[kind] = new_ranks(*kind)
        return kept[kind]

    yield get
    for ranks in kept.values():
        ranks.close()


@pytest.fixture
def folder(tmp_path_factory, request):
    """A path that does not exist yet. `tmp_path` would list all earlier ones for each case."""
    return tmp_path_factory.getbasetemp() / request.node.name.partition("@")[0]


def test_on_the_cpu(backend, count, name, ranks_for, folder):
    if backend == "single":
        run_case(backend, name, folder)
    else:
        ranks_for("cpu", backend, count).call(run_case, backend, name, folder)


@pytest.mark.simulated_cuda
def test_on_simulated_cuda(backend, count, name, ranks_for, folder):
    if reason := simulated_cuda.why_unavailable():
        pytest.skip(reason)
    first, *others = ranks_for("simulated", backend, count).call(run_case, backend, name, folder)
    for collectives in others:
        assert collectives == first, "NCCL hangs unless all ranks launch these in one order."


@pytest.mark.gpu
@pytest.mark.skipif(not GPUS, reason="needs a CUDA device")
def test_on_cuda(backend, count, name, ranks_for, folder):
    ranks_for("gpu", backend, count).call(run_case, backend, name, folder)
