"""Ranks that disagree, stall, die or raise, with no launcher to end the others."""

import re
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import simulated_cuda
from harness.ranks import forked, torchrun_variables

from stoke_like.liveness.positions import describe
from system.programs import failure_cases

TIMEOUT = 6
# Beyond a time-out, for the interpreter to exit on a busy machine.
MARGIN = 5
# The runs that must not wait for their time-out have one of 50 s.
PROMPT = 30
BOTH = ["ddp", "horovod"]
ALL_KINDS = [*BOTH, "fsdp2"]


def case(function, ranks=2, **arguments):
    return function, arguments, torchrun_variables(ranks)


SRUN = {
    "SLURM_JOB_ID": "{port}",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "2",
    "SLURM_STEP_TASKS_PER_NODE": "2",
    "SLURM_STEP_NODELIST": "localhost",
}
RUNS = {
    "srun": ("reports_its_place", {}, [SRUN | {"SLURM_PROCID": rank} for rank in "01"]),
    "frozen_store": case("one_rank", does="SIGSTOP", who=0, call="barrier", timeout=TIMEOUT),
    "slow": case("slow", timeout=TIMEOUT),
    "alone_after_exit": case("works_on_alone", timeout=TIMEOUT, abruptly=True),
    "alone_without_store": case("works_on_alone", timeout=TIMEOUT, who=1),
    "alone_horovod": case("works_on_alone", timeout=TIMEOUT, backend="horovod"),
    "alone_asynchronous": case("calls_do_not_block", timeout=TIMEOUT, stops=False),
    "asynchronous": case("calls_do_not_block", timeout=TIMEOUT, stops=True),
    "same_call": case("stuck_in_the_same_call", timeout=TIMEOUT, backend="horovod"),
    "caught": case("leaves_the_loop", catch=True, timeout=TIMEOUT),
    "killed_at_barrier": case("one_rank", does="SIGKILL", call="barrier", timeout=TIMEOUT),
    "never_0": case("never_starts", who=0, timeout=2),
    "never_1": case("never_starts", who=1, timeout=2),
    **{f"stalls_{b}": case("one_rank", does="sleep", timeout=TIMEOUT, backend=b) for b in BOTH},
    **{f"killed_{b}": case("one_rank", does="SIGKILL", backend=b) for b in BOTH},
    **{f"raises_{b}": case("one_rank", does="raise", backend=b) for b in BOTH},
    **{f"leaves_{b}": case("leaves_the_loop", backend=b) for b in BOTH},
    **{f"counts_{b}": case("counts_store_calls", backend=b) for b in ALL_KINDS},
    "saves": case("saves_alone", folder="checkpoints", backend="fsdp2"),
    "finishes": case("one_rank", does="finish"),
    "store_killed": case("one_rank", does="SIGKILL", who=0),
    "raises_in_with": case("one_rank", 3, does="raise", closing=True, backend="fsdp2"),
    # Only from four ranks on do they learn of each other through surveys.
    "raises_among_four": case("one_rank", 4, does="raise"),
    "killed_in_survey": case("killed_in_its_survey", 4),
    "raises_own_collective": case("one_rank", does="raise", call="own"),
    "raises_about_gloo": case("own_error_that_names_gloo"),
    "all_raise": case("all_raise", 3),
    "all_raise_in_with": case("all_raise", closing=True),
    "recovers": case("recovers"),
    "different_models": case("different_models"),
}


@attrs.frozen
class Rank:
    code: int
    #: From the moment that the script marked to the end of the process.
    seconds: float
    out: str
    err: str


def run_all(runs, **options):
    """For each run its ranks. They spend their time waiting, so many run at once."""

    def run(function, arguments, variables):
        variables = [own | {"GLOO_SOCKET_IFNAME": None} for own in variables]
        ranks = forked(len(variables), variables=variables, **options)
        return list(map(timed, ranks.finish(getattr(failure_cases, function), **arguments)))

    def timed(ending):
        mark = re.search(r"from (\S+)", ending.out)
        return Rank(
            ending.code, ending.time - float(mark[1] if mark else "nan"), ending.out, ending.err
        )

    with ThreadPoolExecutor(8) as pool:
        return dict(zip(runs, pool.map(lambda each: run(*each), runs.values()), strict=True))


@pytest.fixture(scope="module")
def runs():
    return run_all(
        RUNS, imports=[failure_cases.__name__, "horovod.torch", "torch.distributed.fsdp"]
    )


@pytest.fixture(scope="module")
def runs_on_cuda():
    if reason := simulated_cuda.why_unavailable():
        pytest.skip(reason)
    busy = {"does": "raise", "call": "late", "timeout": TIMEOUT, "gpu": True}
    runs = {
        "raises_in_with": case("one_rank", closing=True, **busy),
        "raises": case("one_rank", **busy),
        "exits": case("exits_in_with", gpu=True),
        "never_connects": case("stuck_in_torch_distributed", timeout=TIMEOUT, gpu=True),
    }
    return run_all(runs, imports=[failure_cases.__name__], at_import=simulated_cuda.environment())


def assert_fails(rank, text, within):
    assert rank.code == 1, rank.err
    assert text in rank.err
    assert rank.seconds < within


def assert_one_line(rank):
    lines = [line for line in rank.err.splitlines() if "Horovod background loop" not in line]
    assert len(lines) == 1, rank.err
    assert " stops at failure_cases.py:" in lines[0]


def tracebacks(ranks):
    return sum(rank.err.count("Traceback") for rank in ranks)


def test_one_saves_while_another_waits_at_a_barrier(runs):
    for rank in runs["saves"]:
        assert_fails(rank, "disagree: rank 0 is in save(); rank 1 is in barrier().", PROMPT)
    assert tracebacks(runs["saves"]) == 1


@pytest.mark.parametrize("run", ["leaves_ddp", "leaves_horovod", "caught"])
def test_a_rank_that_is_already_in_its_collective_learns_of_the_disagreement(runs, run):
    line = "The ranks disagree: rank 0 is in full_state_dict(); rank 1 is in backward()."
    for rank in runs[run]:
        assert_fails(rank, line, PROMPT)
    assert_one_line(runs[run][1])


def test_ranks_that_all_catch_a_disagreement_can_go_on(runs):
    assert [(r.code, r.out.split()[-2:]) for r in runs["recovers"]] == [(0, ["sum", "2"])] * 2


@pytest.mark.parametrize(
    ("run", "calls"),
    [
        ("stalls_ddp", "rank 0 is in backward(); rank 1 is past step()."),
        ("stalls_horovod", "rank 0 is in backward(); rank 1 is past step()."),
        ("same_call", "rank 0 (and 1) is in backward()."),
        ("asynchronous", "rank 0 is past step(); rank 1 is past step(), an earlier one."),
    ],
)
def test_a_stalled_rank_ends_all_within_the_timeout(runs, run, calls):
    for rank in runs[run]:
        assert_fails(rank, f"Timed out after {TIMEOUT} s: {calls}", TIMEOUT + MARGIN)
    assert runs[run][0].seconds > TIMEOUT - 1.5
    assert tracebacks(runs[run]) == 0


def test_a_rank_that_finishes_early_is_named(runs):
    first, second = runs["finishes"]
    assert_fails(first, "disagree: rank 0 is in backward(); rank 1 ended after step().", PROMPT)
    assert second.code == 0


@pytest.mark.parametrize(
    ("run", "survivor", "within"),
    [
        ("killed_ddp", 0, PROMPT),
        ("killed_horovod", 0, PROMPT),
        ("store_killed", 1, PROMPT),
        ("killed_at_barrier", 0, TIMEOUT + MARGIN),
        ("frozen_store", 1, TIMEOUT + 2 * MARGIN),
    ],
)
def test_a_dead_rank_is_named_with_its_last_call(runs, run, survivor, within):
    assert_fails(runs[run][survivor], f"rank {1 - survivor} was last seen past step()", within)
    assert f"rank {survivor} is in " in runs[run][survivor].err


def test_a_rank_that_dies_in_its_survey_is_named(runs):
    first, second, _, last = runs["killed_in_survey"]
    for rank in (first, second, last):
        assert_fails(rank, "rank 2 was last seen past step()", PROMPT)


@pytest.mark.parametrize("run", [name for name in RUNS if name.startswith("raises_")])
def test_the_traceback_is_that_of_the_rank_that_raised(runs, run):
    first, cause, *more = runs[run]
    own = "my gloo plug-in timed out" if "gloo" in run else "the script's own message"
    assert cause.err.rstrip().endswith(own)
    assert tracebacks(runs[run]) == 1
    for rank in [first, *more]:
        assert_fails(rank, "rank 1 raised", PROMPT)
        assert_one_line(rank)


@pytest.mark.parametrize(
    ("run", "text"),
    [
        ("all_raise", "ValueError: the script's own message"),
        ("all_raise_in_with", "ValueError: the script's own message"),
        ("different_models", "The ranks were started differently: parameter '0.weight'"),
    ],
)
def test_an_error_on_every_rank_has_one_traceback(runs, run, text):
    for rank in runs[run]:
        assert_fails(rank, text, PROMPT)
    assert tracebacks(runs[run]) == 1


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_makes_a_stoke_is_named(runs, absent):
    present = runs[f"never_{absent}"][1 - absent]
    assert_fails(present, f"rank {absent} has not reached Stoke()", 2 + MARGIN)


@pytest.mark.parametrize("run", ["slow", *(name for name in RUNS if name.startswith("alone_"))])
def test_slow_ranks_and_long_work_at_the_end_are_left_alone(runs, run):
    assert [(rank.code, rank.err) for rank in runs[run]] == [(0, "")] * 2
    assert max(rank.seconds for rank in runs[run]) > TIMEOUT


@pytest.mark.parametrize("backend", ALL_KINDS)
def test_a_steady_step_makes_no_store_call(runs, backend):
    for rank in runs[f"counts_{backend}"]:
        learning, steady = (int(line.split()[1]) for line in rank.out.splitlines()[-2:])
        assert learning > 0
        assert steady == 0


def test_ranks_meet_with_nothing_but_sruns_variables(runs):
    said = [(rank.out.splitlines()[-1:], rank.err) for rank in runs["srun"]]
    assert said == [([f"place {rank} 2 {rank} ddp True 127.0.0.1"], "") for rank in range(2)]


@pytest.mark.simulated_cuda
@pytest.mark.parametrize("run", ["raises", "raises_in_with"])
def test_a_rank_that_raises_under_nccl_does_not_wait_for_the_others(runs_on_cuda, run):
    """They are busy, so a launcher would end it before they let it show its traceback."""
    other, cause = runs_on_cuda[run]
    assert_fails(cause, "ValueError: the script's own message", TIMEOUT / 2)
    assert_fails(other, "rank 1 raised", PROMPT)


@pytest.mark.simulated_cuda
def test_an_orderly_exit_through_an_exception_still_ends_the_group(runs_on_cuda):
    assert [(r.code, r.out.split()[-1]) for r in runs_on_cuda["exits"]] == [(0, "destroyed")] * 2


@pytest.mark.simulated_cuda
def test_a_wait_that_nccls_timeout_does_not_cover_is_ended(runs_on_cuda):
    for rank in runs_on_cuda["never_connects"]:
        assert_fails(rank, f"Timed out after {TIMEOUT} s: rank 0 (and 1) is in backward()", PROMPT)


def test_the_line_stays_short_in_a_large_run():
    doings = dict.fromkeys(range(512), "is in step()") | {7: "is in save()"}
    assert describe(doings) == (
        "rank 0 (and 1, 2, 3, 4, 5, 6, 8, 9 and 502 more) is in step(); rank 7 is in save()"
    )
