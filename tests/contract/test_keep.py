"""The contract's cases of `fsdp2` once more, with each value of `FSDP2Config.keep`."""

import attrs
import pytest
import simulated_cuda

from contract.job import Job
from contract.running import CASES, run_case
from contract.test_contract import folder, ranks_for, sizes  # noqa: F401 (fixtures)
from stoke_like import FSDP2Config
from stoke_like.runtime.patching import replaced
from stoke_like.status import BACKENDS

FSDP2 = BACKENDS["fsdp2"]
#: It reads `.grad` in the middle of a window, which is refused where that is not yet reduced.
NEEDS_REDUCED_GRADIENTS = "a_read_of_an_unfinished_gradient_warns_once-mid_window"
pytestmark = pytest.mark.exhaustive


def run_keeping(keep, name, folder, mesh):  # noqa: F811
    make = Job.stoke

    def stoke(job, *args, configs=(), **options):
        if options.get("backend", job.backend) == "fsdp2":
            others = [config for config in configs or () if not isinstance(config, FSDP2Config)]
            own = next((c for c in configs or () if isinstance(c, FSDP2Config)), FSDP2Config())
            configs = [*others, attrs.evolve(own, keep=keep)]
        return make(job, *args, configs=configs, **options)

    with replaced(Job, "stoke", stoke):
        return run_case("fsdp2", name, folder, mesh)


def runs():
    cases = {name: case for name, case in CASES.items() if not name.startswith("keeping_")}
    for device, count in (("cpu", 2), ("cpu", 3), ("simulated", 2)):
        for name, case in cases.items():
            if count in sizes(device, FSDP2, case) and (device == "cpu" or case.core or case.cuda):
                yield pytest.param(device, count, name, None, id=f"{device}-{count}-{name}")
    for name, case in cases.items():
        for mesh in case.meshes if case.applies(FSDP2) and "cpu" in case.devices else ():
            yield pytest.param("cpu", 4, name, mesh, id=f"{mesh}-{name}")


@pytest.mark.parametrize("keep", ["weights", "gradients"])
@pytest.mark.parametrize(("device", "count", "name", "mesh"), list(runs()))
def test_keeping(device, count, name, mesh, keep, ranks_for, folder):  # noqa: F811
    if device == "simulated" and (reason := simulated_cuda.why_unavailable()):
        pytest.skip(reason)
    if (keep, name) == ("gradients", NEEDS_REDUCED_GRADIENTS):
        name = "keeping_gradients_hides_them_until_the_window_is_full"
    ranks_for(device, "fsdp2", count).call(run_keeping, keep, name, folder, mesh)
