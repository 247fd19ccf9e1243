"""A preemption of real processes."""

import os
import runpy
import signal
import sys
import time

import psutil
import pytest
import torch
from harness.commands import PROGRAMS, run_ranks
from harness.ranks import forked
from samples.saved_runs import stoke, train

PREEMPTED = str(PROGRAMS / "preempted.py")


def checkpoints(folder):
    return len(list(folder.glob("*/manifest.json")))


def run_as_main(*words):
    sys.argv = [PREEMPTED, *map(str, words)]
    runpy.run_path(PREEMPTED, run_name="__main__")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("name", "method", "kind"),
    [
        ("SIGTERM", "fork", "stoke"),
        ("SIGTERM", "fork", "early"),
        ("SIGUSR1", "fork", "torch"),
        ("SIGTERM", "spawn", "stoke"),
        ("SIGTERM", "forkserver", "stoke"),
        slow("SIGUSR1", "spawn", "early"),
        slow("SIGHUP", "forkserver", "torch"),
    ],
)
def test_a_signal_to_all_processes_saves_although_there_are_workers(tmp_path, name, method, kind):
    # A fork leads a process group of its own.
    (ending,) = forked(1).finish(run_as_main, tmp_path, name, "all", method, kind)
    assert (ending.code, checkpoints(tmp_path)) == (143, 1), ending.err


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_the_launcher_passes_the_signal_on_and_does_not_restart(tmp_path, name):
    words = [tmp_path, name, "launcher", "fork", "stoke"]
    done = run_ranks(PREEMPTED, 2, *words, flags=["--max-restarts=1"], check=False, timeout=200)
    assert (done.returncode, checkpoints(tmp_path)) == (143, 1), done.stderr


def test_workers_end_with_a_rank_that_does_not_handle_the_signal():
    def script():
        batches = iter(stoke().DataLoader(torch.ones(99, 1), num_workers=1))
        next(batches)
        print(psutil.Process().children()[0].pid, flush=True)
        os.kill(os.getpid(), signal.SIGUSR1)

    (ending,) = forked(1).finish(script)
    assert ending.code == -signal.SIGUSR1
    deadline = time.monotonic() + 10
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if psutil.Process(int(ending.out)).status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(0)
            time.sleep(0.02)


@pytest.mark.parametrize(("closes", "code"), [(True, 143), (False, 0)])
def test_a_signal_to_one_rank_after_the_last_update_saves_on_all(tmp_path, closes, code):
    def script():
        s = stoke()
        s.save_on_sigterm(tmp_path)
        train(s)
        if s.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        s.barrier()
        if closes:
            s.close()

    endings = forked(2).finish(script)
    assert [ending.code for ending in endings] == [code, code], endings
    assert checkpoints(tmp_path) == 1
