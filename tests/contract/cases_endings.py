"""A run that is stopped, resumed or closed loses nothing and keeps nothing."""

import gc
import os
import signal

import psutil
import pytest
import torch
from torch.utils.data import IterableDataset

from contract.cases_checkpoints import Noisy
from contract.cases_costs import one_steady_update
from contract.job import distance, mse
from contract.models import INPUTS
from contract.registry import ANY_BACKEND, case, only


@case
def a_preemption_lets_the_loops_body_finish(job):
    def run(signal_at=None):
        s = job.stoke(job.model(Noisy), grad_accum_steps=2, seed=0)
        done = (s.resume(job.folder) or {}).get("done", 0)
        s.save_on_sigterm(job.folder, lambda: {"done": done})
        while done < 3:
            for micro in range(2):
                if done == signal_at and job.rank == job.world - 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                s.backward(mse(s.model, *job.samples(4, 10 * done + micro + job.rank), 0))
                s.step()
            done += 1
            s.optimizer.param_groups[0]["lr"] /= 2
        return s

    with run() as s:
        unbroken = job.weights(s)
    with pytest.raises(SystemExit, match="143"):
        run(signal_at=1)
    job.close()
    assert distance(job.weights(run()), unbroken) == 0


@case(applies=only("ddp"))
def waiting_for_a_signal_costs_one_small_message(job):
    s = job.stoke(loss=torch.nn.functional.mse_loss)
    without = one_steady_update(job, s).sent
    s.save_on_sigterm(job.folder, lambda: s.optimizer_steps)
    assert len(one_steady_update(job, s).sent) == len(without) + 1


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(self.rows[info.id :: info.num_workers] if info else self.rows)


def augment(rows):
    return torch.stack(rows) + torch.rand(INPUTS)


@case(
    applies=lambda backend: backend.distributed and ANY_BACKEND(backend),
    on_three=["indexed", "stream"],
    indexed=dict(wrap=Rows),
    stream=dict(wrap=Stream),
    indexed_with_a_worker=dict(wrap=Rows, shuffle=True, num_workers=1),
    stream_with_workers=dict(wrap=Stream, num_workers=2),
)
def a_resume_after_a_rank_has_run_out_is_exact(job, wrap, **options):
    """Fillers move dropout's random stream, and the batch norm's statistics."""
    rows = job.samples((6, 14, 0)[job.rank], seed=job.rank)[0].cpu()

    def run(resume_at=None):
        s = job.stoke(job.model(Noisy), seed=0)
        loader = s.DataLoader(wrap(rows), shard=False, collate_fn=augment, **options)
        if resume_at:
            s.load(job.folder / str(resume_at))
        for x in loader:
            s.backward(s.model(x).square().mean())
            s.step()
            if not resume_at and s.optimizer_steps in (1, 3):
                s.save(job.folder / str(s.optimizer_steps))
        return job.weights(s), torch.rand(1).item()

    weights, draw = run()
    for resume_at in (1, 3):
        resumed, next_draw = run(resume_at)
        assert (distance(resumed, weights), next_draw) == (0, draw)


@case(
    applies=lambda backend: backend.distributed,
    starts_group=["alone"],
    alone=dict(),
    beside_another=dict(),
)
def close_gives_back_threads_and_sockets(job):
    """The job keeps each closed Stoke, as a sweep may."""
    process, counts = psutil.Process(), []
    for _ in range(3):
        with job.stoke() as s:
            job.train(s, job.windows([1]))
            s.save_on_sigterm(job.folder)
            s.save(job.folder, blocking=False)
        gc.collect()
        counts.append((process.num_threads(), process.num_fds()))
    # A thread that has been told to end may take a moment.
    assert all(last <= first + 1 for first, last in zip(counts[0], counts[2], strict=True)), counts


@case(applies=only("fsdp2"), starts_group=True)
def a_sharded_model_says_that_its_group_has_ended(job):
    with job.stoke(model := job.model()) as s:
        job.train(s, job.windows([1]))
    with job.refused("close", "full_state_dict"):
        model(job.samples(1)[0])
