"""The checkpoints of a large run, in which each rank has its own part of the index."""

import json
from pathlib import Path

from contract.cases_cut_state import Planned, cut
from contract.job import adamw_in_groups, distance, mse
from contract.registry import case
from stoke_like.checkpoint.index import Census
from stoke_like.cli import main
from stoke_like.runtime.patching import replace


def resumes_and_exports(job, make):
    """It is saved in the background in mid-window, so that it has gradients too."""
    replace(Census, "needs_divided_index", True, job)
    s, (first, second) = make(0), job.windows([2, 2])
    job.train(s, [first])
    s.backward(mse(s.model, *second[0][s.data_rank], 0))
    s.step()
    saved, place = job.weights(s), s.save(job.folder, blocking=False)
    resumed = make(1)
    s.wait_for_save()
    assert json.loads(Path(*place, "manifest.json").read_text())["format_version"] == 3
    resumed.load(*place)
    for each in (s, resumed):
        each.backward(mse(each.model, *second[1][s.data_rank], 0))
        assert each.step()
    assert distance(job.weights(resumed), job.weights(s)) < 1e-6
    if s.is_main:
        assert main(["checkpoint", "export", str(Path(*place)), f"{job.folder}-out"]) == 0
    s.barrier()
    resumed.load(f"{job.folder}-out")
    assert distance(job.weights(resumed), saved) == 0


@case(on_three=True)
def a_divided_index_resumes_and_exports(job):
    def make(seed):
        return job.stoke(job.model(seed=seed), adamw_in_groups, grad_accum_steps=2)

    resumes_and_exports(job, make)


@case(meshes=("tensor2",), applies=lambda backend: backend.cuts_tensors, quickly_on=("fsdp2",))
def a_divided_index_of_a_cut_model_resumes_and_exports(job):
    def make(seed):
        return cut(job, job.model(Planned, seed), adamw_in_groups, grad_accum_steps=2)

    resumes_and_exports(job, make)
