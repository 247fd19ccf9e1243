"""The control plane grows gently with the ranks, which are threads here that run our own code."""

import contextlib
import math
import operator
import runpy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from harness.commands import ROOT
from hypothesis import given
from hypothesis import strategies as st

from stoke_like import CheckpointError, StokeError
from stoke_like.checkpoint.collective_steps import run_everywhere
from stoke_like.checkpoint.index import Index
from stoke_like.checkpoint.snapshot import in_files
from stoke_like.liveness.failures import diagnose
from stoke_like.liveness.positions import describe
from stoke_like.parallel.holders import Progression, joined
from stoke_like.parallel.regions import Span

counting = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "counting.py")))


@pytest.mark.parametrize("size", [2, 3, 4, 7, 8, 100, 128])
def test_the_updates_message_takes_few_hops(size):
    assert math.log2(size) <= counting.hops(counting.simulate_update(size)) <= math.log2(size) + 2


def test_so_does_the_message_of_a_model_with_very_many_tensors():
    message = torch.zeros(50_000, dtype=torch.float64)
    _, logs = counting.on_threads(64, lambda world: world.sum_on_host(message.clone()), 30)
    assert counting.hops(logs) == 6


@pytest.mark.parametrize("size", [2, 3, 5, 6, 8, 13])
def test_collectives_give_every_rank_the_same_bits(size):
    values = torch.randn(size, 50, generator=torch.manual_seed(0)) * torch.logspace(-9, 9, 50)

    def work(world):
        own, rank = values[world.rank], world.rank
        return (
            [world.all_reduce(own, op) for op in ("sum", "min", "max")],
            world.gather_objects("x" * rank),
            [world.broadcast(rank, source) for source in range(size)],
            world.merge_objects([rank], operator.add, len),
        )

    results, _ = counting.on_threads(size, work, 30)
    total, everyone = results[0][0][0], list(range(size))
    assert ((total - values.double().sum(0)).abs() <= 1e-6 * values.abs().sum(0)).all()
    for rank, (reduced, gathered, broadcast, merged) in enumerate(results):
        assert all(map(torch.equal, reduced, (total, values.amin(0), values.amax(0))))
        assert (gathered, broadcast) == (["x" * other for other in everyone], everyone)
        assert merged == (size if rank else everyone)


def test_all_ranks_get_the_error_of_the_lowest_that_fails():
    def work(world):
        with pytest.raises(CheckpointError, match="Saving failed on rank 5: ZeroDivisionError"):
            run_everywhere(world, "Saving", lambda: 1 / (world.rank not in (5, 6, 10)), max)

    counting.on_threads(11, work, 30)


def test_the_index_of_a_rank_does_not_grow_with_the_ranks(tmp_path):
    few, many = (counting.simulate_checkpoint(n, 48, tmp_path / str(n)) for n in (8, 64))
    # Eight times the ranks make a tree twice as deep, and a longer list of files.
    assert many["save: bytes received"] < 2.5 * few["save: bytes received"]
    assert many["save: bytes sent"] < 1.5 * few["save: bytes sent"]
    assert many["load: bytes of JSON read"] < 1.5 * few["load: bytes of JSON read"]


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 2), st.integers(0, 3))), st.data())
def test_progressions_keep_every_span(steps, data):
    spans, end = [], 0
    for gap, size, rank in steps:
        spans.append((rank, Span(end + gap, size)))
        end += gap + size
    singles = data.draw(st.permutations([Progression.of(span, rank) for rank, span in spans]))
    half = len(singles) // 2
    progressions = joined([*joined(singles[:half]), *joined(singles[half:])])
    wanted = Span(data.draw(st.integers(0, end)), data.draw(st.integers(1, end + 1)))
    assert [found for p in progressions for found in p.within(wanted)] == [
        (rank, span)
        for rank, span in spans
        if span.start < sum(wanted) and wanted.start < sum(span)
    ]


def test_an_overlap_does_not_make_up_for_a_gap():
    writers = [Progression.of(Span(0, 2), rank) for rank in range(2)]
    with pytest.raises(CheckpointError, match="same elements of model/w"):
        Index(3, {}, {"model/w": {"shape": [4], "writers": writers}}, {}).check()


def test_many_ranks_write_few_files_each():
    share = [("model/w", 0, torch.empty(2**26, dtype=torch.uint8, device="meta"))]
    assert [len(list(in_files(share, size))) for size in (1, 16, 1024)] == [32, 32, 2]


@pytest.mark.parametrize("size", [4, 8, 128])
def test_a_wait_costs_each_rank_a_few_requests(size):
    waits = counting.simulate_waits(size, beats=2)
    # While a rank is missing, a survey has to ask for each position whether it is there.
    for load, requests, keys in ((waits["slow call"], 5, 7), (waits["missing rank"], 6, 8)):
        assert load["requests"] <= requests * load["beats"] and load["keys"] <= keys * load["beats"]


def test_many_ranks_that_wait_for_one_do_not_flood_the_store():
    assert 1023 * counting.polls_in_a_meeting(1024, seconds=1) < 15_000


@contextlib.contextmanager
def watched(size):
    ranks = counting.watched_ranks(dist.HashStore(), range(size), size)
    with ThreadPoolExecutor(size) as pool:
        try:
            yield ranks, pool
        finally:
            list(pool.map(lambda lockstep: lockstep.close(), ranks))


def make_call(lockstep, name="step()"):
    with lockstep.call(name, 30, ends_update=True):
        pass


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_surveys_name_a_rank_that_strays():
    with watched(6) as (ranks, pool):
        for _ in range(3):
            list(pool.map(make_call, ranks))
        for lockstep in ranks[:5]:
            make_call(lockstep)
        line = r"disagree: rank 0 \(and 1, 2, 3, 4\) is in step\(\); rank 5 is in save\(\)"
        with pytest.raises(StokeError, match=line):
            make_call(ranks[5], "save()")


def test_a_rank_that_has_the_verdict_knows_who_raised():
    with watched(6) as (ranks, pool):
        list(pool.map(make_call, ranks))
        *others, cause = (lockstep.heartbeat for lockstep in ranks)
        cause.state.raised = "ValueError"
        cause.report_failure("Rank 5 raised ValueError", fatal=True)
        for heartbeat in others:
            eventually(lambda: heartbeat.verdict)  # noqa: B023
            assert "rank 5 raised ValueError past step()" in diagnose(heartbeat)


def test_another_rank_takes_over_from_one_that_hangs_in_its_survey(monkeypatch):
    hung, go_on = [], threading.Event()

    def hang(rank):
        hung.append(rank)
        if rank == hung[0]:
            go_on.wait(60)

    with watched(5) as (ranks, pool), contextlib.ExitStack() as stack:
        stack.callback(go_on.set)
        list(pool.map(make_call, ranks))
        for rank, lockstep in enumerate(ranks):
            surveys = lockstep.heartbeat._surveys
            take = surveys._take
            monkeypatch.setattr(surveys, "_take", lambda s, r=rank, t=take: hang(r) or t(s))
        eventually(lambda: hung)
        witness = ranks[hung[0] - 1].heartbeat
        expected = dict.fromkeys(range(5), "is past step()") | {
            hung[0]: "was last seen past step()"
        }
        eventually(lambda: describe(witness.describe_ranks()) == describe(expected))
