"""Running one case on one rank."""

import contextlib
import gc
import warnings

import simulated_cuda
import torch

from contract.job import Job, sgd
from contract.registry import MESHES, load_cases
from stoke_like import Stoke, StokeWarning
from stoke_like.backends import parameter_sharded  # noqa: F401 (its filters must outlast a case)

CASES = load_cases()
# A Stoke that keeps the process group up between cases, which would each spend longer on starting
# one than on their work.
_keepers = []


def run_case(backend, name, folder, mesh=None):
    """On simulated CUDA, returns the collectives in the order in which this rank launched them."""
    case, job = CASES[name], Job(backend, folder, MESHES.get(mesh))
    if case.starts_group:
        _drop_group()
    elif job.info.distributed and not _keepers:
        options = {"backend": "ddp", "verbose": False, "timeout": 60}
        _keepers.append(Stoke(torch.nn.Linear(1, 1), sgd, None, 1, **options))
    with warnings.catch_warnings(), _watching_the_device(job) as collectives, job:
        warnings.simplefilter("error", StokeWarning)
        # After the package's own filters, which must cover the libraries' use of torch's old names.
        warnings.filterwarnings("error", r".*torch\.distributed", FutureWarning, append=True)
        case.run(job)
    # The ranks may be out of step, and a library may have collectives in flight.
    if job.expects_an_error:
        _drop_group()
        return None
    return [description for size, description in collectives if size == job.world]


def _drop_group():
    while _keepers:
        _keepers.pop().close()


@contextlib.contextmanager
def _watching_the_device(job):
    if not simulated_cuda.is_active():
        yield []
        return
    from simulated_cuda.recording import record, used_devices

    with record() as recording:
        yield recording.collectives
        # So that memory which the case has left in use is reused here, and not in the next case.
        gc.collect()
        torch.zeros(1, device=job.device)
    assert not recording.hazards, recording.hazards[0]
    assert used_devices() <= {job.device.index}, "This rank has used another one's GPU."
