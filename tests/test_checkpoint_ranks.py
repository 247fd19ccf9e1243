"""One run that passes through every backend and world size, and what else takes several ranks."""

import json
import random
import sys

import numpy as np
import pytest
import torch
from launching import TESTS, run_ranks
from saved_runs import (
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

from stoke_like import StokeWarning
from stoke_like.status import BACKENDS

# With a fixed threshold, large blocks go back to the system, and a peak cannot hide in freed heap.
ENV = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "262144"}
ON_LINUX = sys.platform == "linux"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with relay_stoke() as s:
        run_leg(s, folder / "relay", [], samples=12)
    with train(stoke(seed=5)) as s:
        s.save(folder / "streams")
        (folder / "next.json").write_text(
            json.dumps([random.random(), np.random.rand(), torch.rand(()).item()])
        )
    program = TESTS / "programs" / "checkpoint_ranks.py"
    run_ranks(program, 3, folder, "relay", "streams", env=ENV, timeout=280)
    (folder / "relay.0.json").rename(folder / "relay_on_three.0.json")
    parts = ["relay", "unshared", *(["memory"] if ON_LINUX else [])]
    run_ranks(program, 2, folder, *parts, env=ENV, timeout=280)
    return folder


def results(folder, part, ranks):
    return [json.loads((folder / f"{part}.{rank}.json").read_text()) for rank in range(ranks)]


def test_a_relay_through_every_backend_and_world_size_is_plain_torch(folder):
    for part in ("relay_on_three", "relay"):
        (legs,) = results(folder, part, 1)
        assert {backend for backend, _, _ in legs} == set(BACKENDS) - {"single"}
        assert {bool(seen % SAMPLES) for _, seen, _ in legs} == {True, False}
        assert {bool(in_window) for _, _, in_window in legs} == {True, False}
    with relay_stoke() as unbroken:
        order = run_leg(unbroken, None, [])
    with relay_stoke(seed=99) as s:
        with pytest.warns(StokeWarning, match="world size was 2 on cpu and is 1"):
            seen = s.resume(folder / "relay")["seen"]
        assert 4 * SAMPLES < len(seen) < len(order)
        assert run_leg(s, None, seen) == order
        assert sorted(order) == sorted(EPOCHS * list(range(SAMPLES)))
        optimizer = plain_torch(plain := model(), order)
        same(s.full_state_dict(), plain.state_dict(), 1e-5)
        moments = [o.state_dict()["state"] for o in (s.optimizer, optimizer)]
        same(*moments, 1e-5)
        assert s.scheduler.get_last_lr() == [group["lr"] for group in optimizer.param_groups]


def test_new_ranks_get_distinct_repeatable_streams(folder):
    ranks = results(folder, "streams", 3)
    assert all(rank["draws"][0] == rank["draws"][1] for rank in ranks)
    assert len({value for rank in ranks for value in rank["draws"][0]}) == 9
    assert ranks[0]["draws"][0] == json.loads((folder / "next.json").read_text())
    assert [len(rank["warnings"]) for rank in ranks] == [1, 0, 0]
    assert "was 1 on cpu and is 3 on cpu" in ranks[0]["warnings"][0]


@pytest.mark.parametrize("call", ["save", "only_here", "look_alike"])
def test_a_path_that_the_ranks_do_not_share_raises_on_all(folder, call):
    for errors in results(folder, "unshared", 2):
        assert "rank 1" in errors[call] and "do not share this path" in errors[call]
        assert errors["left"] == []


def test_different_paths_raise_on_all(folder):
    for errors in results(folder, "unshared", 2):
        assert "different paths: runs0, runs1" in errors["paths"]


@pytest.mark.skipif(not ON_LINUX, reason="reads the peak from /proc")
def test_peak_memory_does_not_grow_with_the_state(folder):
    for rank in results(folder, "memory", 2):
        assert len(rank) == 7
        for backend, (small, large) in rank.items():
            state, save, load = (after - before for before, after in zip(small, large, strict=True))
            # A rank's shard is half of the state.
            assert max(save, load) < 0.1 * state, (backend, small, large)
            assert max(large[1:]) < large[0] / 4, (backend, large)
