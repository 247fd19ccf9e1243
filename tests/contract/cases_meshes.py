"""What every backend must do on a mesh with tensor or context parallelism."""

from contract.language_models import compare_on_text
from contract.registry import MIXED_MESHES, case
from stoke_like.status import BACKENDS


@case(meshes=MIXED_MESHES, quickly_on=tuple(BACKENDS), cuda=True)
def a_cut_language_model(job):
    s = compare_on_text(job)
    assert (s.data_rank, s.data_world_size) == (job.data_rank, job.data_world)


@case(meshes=("tensor2",))
def unclipped(job):
    compare_on_text(job, grad_clip=None)
