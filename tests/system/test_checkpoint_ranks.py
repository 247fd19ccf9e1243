"""One run that passes through every backend and world size, and what else takes several ranks."""

import gc
import os
import random
import re
import shutil
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from harness.ranks import forked, launched
from samples.saved_runs import (
    EPOCHS,
    SAMPLES,
    model,
    plain_torch,
    relay_stoke,
    run_leg,
    same,
    stoke,
    train,
)
from torch import nn

from stoke_like import CheckpointError, StokeWarning
from stoke_like.checkpoint import writing
from stoke_like.parallel import links
from stoke_like.status import BACKENDS

DISTRIBUTED = [name for name in BACKENDS if name != "single"]
SHARDED = [name for name in DISTRIBUTED if BACKENDS[name].stage]


def relay(folder):
    """Each leg starts from other weights and another seed, so only the checkpoint can help."""
    warnings.filterwarnings("ignore", ".*The world size was", StokeWarning)
    legs = []
    for seed, backend in enumerate(DISTRIBUTED, 1):
        with relay_stoke(backend, seed) as s:
            seen = s.resume(folder / "relay")["seen"]
            legs.append([backend, len(seen), s._grad_accum_counter])
            run_leg(s, folder / "relay", seen, samples=12)
        gc.freeze()
    return legs


def streams(folder):
    draws = []
    for seed in (1, 2):
        with stoke(seed=seed) as s, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StokeWarning)
            s.resume(folder / "streams")
            draws.append([random.random(), np.random.rand(), torch.rand(()).item()])
    return {"draws": draws, "warnings": [str(warning.message) for warning in caught]}


def unshared(folder):
    """Each rank has its own working directory, so one relative path names different folders."""
    rank, writing._SECONDS_TO_APPEAR = os.environ["RANK"], 0.3
    (folder / f"host{rank}").mkdir()
    os.chdir(folder / f"host{rank}")

    def error(call, *args):
        try:
            call(*args)
        except CheckpointError as failure:
            return str(failure)

    with stoke() as s:
        errors = {"save": error(s.save, "runs"), "paths": error(s.save, f"runs{rank}")}
        errors["left"] = [str(path) for path in Path().glob("*/*")]
        for other in range(s.world_size):
            s.save(folder / f"shared{other}", "same")
        if s.is_main:
            shutil.copytree(folder / "shared0", "only_here")
        shutil.copytree(folder / f"shared{rank}", "look_alike")
        return errors | {name: error(s.resume, name) for name in ("only_here", "look_alike")}


def late_in_the_background(folder):
    """Rank 1 writes for longer than the save's thread waits, which is made a short time here."""
    timeout_of, write_own = links.timeout_of, writing._write_own

    def short_for_the_save(gloo):
        is_save = threading.current_thread().name == "stoke-save"
        return timedelta(seconds=0.2) if is_save else timeout_of(gloo)

    with stoke(backend="ddp") as s:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(links, "timeout_of", short_for_the_save)
            patch.setattr(writing, "_write_own", lambda *a: time.sleep(s.rank) or write_own(*a))
            s.save(folder, blocking=False)
            with pytest.raises(RuntimeError, match="lost touch.*larger timeout"):
                s.wait_for_save()
        train(s).save(folder)
        return s.optimizer_steps


def _kilobytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _extra_megabytes(call, *args):
    Path("/proc/self/clear_refs").write_text("5")
    before = _kilobytes("VmRSS")
    call(*args)
    return round((_kilobytes("VmHWM") - before) * 1024 / 1e6, 1)


def memory(folder):
    """For each backend, rows of (state, peak added by a save, peak added by a load), in MB."""
    rows = {}
    for backend in SHARDED:
        for layers in map(int, os.environ.get("MEMORY_LAYERS", "2,12").split(",")):
            module = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))
            state = 12 * sum(parameter.numel() for parameter in module.parameters()) / 1e6
            with stoke(module, backend=backend) as s:
                s.backward(s.model(torch.ones(1, 1024)).mean())
                s.step()
                peaks = [_extra_megabytes(call, folder / "memory") for call in (s.save, s.load)]
                s.barrier()
            rows.setdefault(backend, []).append([round(state), *peaks])
            if s.is_main:
                shutil.rmtree(folder / "memory")
            del s, module
            gc.collect()
    return rows


@pytest.fixture(scope="module")
def two():
    # With a fixed threshold, large blocks go back to the system, and no peak hides in freed heap.
    with launched(2, variables={"MALLOC_MMAP_THRESHOLD_": "262144"}) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def unshared_errors(tmp_path_factory):
    with forked(2) as ranks:
        return ranks.call(unshared, tmp_path_factory.mktemp("unshared"))


def test_a_relay_through_every_backend_and_world_size_is_plain_torch(two, tmp_path):
    with relay_stoke() as s:
        run_leg(s, tmp_path / "relay", [], samples=12)
    with forked(3, imports=["deepspeed"], at_import={"DS_ACCELERATOR": "cpu"}) as three:
        on_three, *_ = three.call(relay, tmp_path)
    for legs in (on_three, two.call(relay, tmp_path)[0]):
        assert {backend for backend, _, _ in legs} == set(BACKENDS) - {"single"}
        assert {bool(seen % SAMPLES) for _, seen, _ in legs} == {True, False}
        assert {bool(in_window) for _, _, in_window in legs} == {True, False}
    with relay_stoke() as unbroken:
        order = run_leg(unbroken, None, [])
    with relay_stoke(seed=99) as s:
        with pytest.warns(StokeWarning, match="world size was 2 on cpu and is 1"):
            seen = s.resume(tmp_path / "relay")["seen"]
        assert 4 * SAMPLES < len(seen) < len(order)
        assert run_leg(s, None, seen) == order
        assert sorted(order) == sorted(EPOCHS * list(range(SAMPLES)))
        optimizer = plain_torch(plain := model(), order)
        same(s.full_state_dict(), plain.state_dict(), 1e-5)
        moments = [o.state_dict()["state"] for o in (s.optimizer, optimizer)]
        same(*moments, 1e-5)
        assert s.scheduler.get_last_lr() == [group["lr"] for group in optimizer.param_groups]


def test_new_ranks_get_distinct_repeatable_streams(tmp_path):
    with train(stoke(seed=5)) as s:
        s.save(tmp_path / "streams")
        following = [random.random(), np.random.rand(), torch.rand(()).item()]
    with forked(3) as three:
        ranks = three.call(streams, tmp_path)
    assert all(rank["draws"][0] == rank["draws"][1] for rank in ranks)
    assert len({value for rank in ranks for value in rank["draws"][0]}) == 9
    assert ranks[0]["draws"][0] == following
    assert [len(rank["warnings"]) for rank in ranks] == [1, 0, 0]
    assert "was 1 on cpu and is 3 on cpu" in ranks[0]["warnings"][0]


@pytest.mark.parametrize("call", ["save", "only_here", "look_alike"])
def test_a_path_that_the_ranks_do_not_share_raises_on_all(unshared_errors, call):
    for errors in unshared_errors:
        assert "rank 1" in errors[call] and "do not share this path" in errors[call]
        assert errors["left"] == []


def test_different_paths_raise_on_all(unshared_errors):
    for errors in unshared_errors:
        assert "different paths: runs0, runs1" in errors["paths"]


def test_a_background_save_that_times_out_leaves_the_training_connected(tmp_path):
    with forked(2) as ranks:
        assert ranks.call(late_in_the_background, tmp_path) == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_does_not_grow_with_the_state(two, tmp_path):
    for rank in two.call(memory, tmp_path):
        assert len(rank) == 7
        for backend, (small, large) in rank.items():
            state, save, load = (after - before for before, after in zip(small, large, strict=True))
            # A rank's shard is half of the state.
            assert max(save, load) < 0.1 * state, (backend, small, large)
            assert max(large[1:]) < large[0] / 4, (backend, large)
