"""The cases by name, and where each of them runs."""

import importlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import attrs

CASES = {}


def only(*names):
    return lambda backend: backend.name in names


#: For a case of code that no backend touches: one process, whole replicas and shards.
ANY_BACKEND = only("single", "ddp", "fsdp2")
#: The options of a case that reads what the simulated device reports.
SIMULATED = {"devices": ("simulated",), "cuda": True}

#: Ways to arrange four ranks, as arguments of `Stoke`. What they leave is data parallelism.
MESHES = {
    "tensor2": {"tensor_parallel": 2},
    "context2": {"context_parallel": 2},
    "tensor2_context2": {"tensor_parallel": 2, "context_parallel": 2},
    "tensor4": {"tensor_parallel": 4},
    "context4": {"context_parallel": 4},
}
#: The three in which two kinds of parallelism meet.
MIXED_MESHES = ("tensor2", "context2", "tensor2_context2")


@attrs.frozen
class Case:
    """A function of a `Job`. In `case`, a flag may be a list: the variants that it holds for."""

    run: Callable
    #: Which backends it is for.
    applies: Callable = lambda backend: True
    #: One of the few that between them touch most of a backend. They run for `make check`.
    core: bool = False
    #: About offload, overlap, precision or the device. CI runs it on simulated CUDA, like the core.
    cuda: bool = False
    #: Also on three ranks, where sizes do not divide. Without sharding, only if it is core too.
    on_three: bool = False
    #: It must start the process group itself. Other cases share one.
    starts_group: bool = False
    #: Where it can run. The simulated device has no sparse tensors.
    devices: tuple[str, ...] = ("cpu", "simulated", "gpu")
    #: Names from `MESHES`. The case then runs on each of them, on four ranks, and nowhere else.
    meshes: tuple[str, ...] = ()
    #: Where a case with `meshes` runs in `make test`. On the other backends it is `exhaustive`.
    quickly_on: tuple[str, ...] = ("ddp", "fsdp2")


def case(function=None, /, **options):
    """Register `function(job)`.

    An option is a field of `Case`, or else the label of a variant with its keyword arguments.
    """
    if function is None:
        return partial(case, **options)
    fields = {name: options.pop(name) for name in attrs.fields_dict(Case) if name in options}
    for label, arguments in (options or {"": {}}).items():
        name = "-".join(filter(None, [function.__name__, label]))
        assert name not in CASES, name
        own = {key: label in v if isinstance(v, list) else v for key, v in fields.items()}
        CASES[name] = Case(partial(function, **arguments), **own)
    return function


def load_cases():
    for path in sorted(Path(__file__).parent.glob("cases_*.py")):
        importlib.import_module(f"contract.{path.stem}")
    return CASES
