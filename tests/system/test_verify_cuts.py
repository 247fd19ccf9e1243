"""`stoke-like verify` under tensor and context parallelism, on real runs of a language model."""

import json

import pytest
from harness.commands import PROGRAMS

from stoke_like.cli import main

SCRIPT = str(PROGRAMS / "verified_cut.py")


@pytest.fixture
def verify(capsys):
    def command(options, arguments=""):
        words = ["verify", "--timeout", "400", "--steps", "2", "--json", *options.split(), SCRIPT]
        status = main([*words, *arguments.split()])
        return status, json.loads(capsys.readouterr().out)

    return command


def assert_passes(status, report, ranks):
    reference, *rows = report["backends"].values()
    assert (status, report["reference"], reference["ranks"]) == (0, "single", 1), report
    assert {(row["status"], row["ranks"]) for row in rows} == {("agrees", ranks)}, report
    # No other note: the evaluations were compared, and with one process's.
    (note,) = report["notes"]
    assert "uncut model" in note


def test_the_flag_replaces_the_scripts_size(verify):
    assert_passes(*verify("--backends ddp --tensor-parallel 2", "--plain --tensor 4"), ranks=2)


@pytest.mark.exhaustive
def test_one_process_plays_the_data_ranks_and_a_fault_is_found(verify):
    options = "--backends deepspeed-zero2,fsdp2,ddp -n 4 --tensor-parallel 2"
    status, report = verify(options, "--wrong-on ddp")
    results = [row["status"] for row in report["backends"].values()]
    assert (status, results) == (1, ["reference", "agrees", "agrees", "differs"]), report
    assert report["backends"]["ddp"]["first_difference"]["update"] == 2
    assert "windows of 2 data ranks as more micro-batches" in report["notes"][0]


@pytest.mark.exhaustive
def test_the_scripts_arguments_and_file_choose_the_ranks(verify, tmp_path):
    (file := tmp_path / "job.yaml").write_text("context_parallel: 2")
    assert_passes(*verify("--backends fsdp2", f"--tensor 2 --config {file}"), ranks=4)


@pytest.mark.exhaustive
def test_ranks_that_the_scripts_cut_does_not_divide_are_bad_usage(verify, capsys):
    with pytest.raises(SystemExit, match="2"):
        verify("-n 3", "--plain --tensor 2")
    assert "groups of 2 ranks" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_context_parallelism_on_a_backend_that_cuts_no_tensors(verify):
    assert_passes(*verify("--backends fairscale-oss -n 4 --context-parallel 2"), ranks=4)


@pytest.mark.exhaustive
def test_data_by_the_global_rank_is_no_excuse_within_a_group(verify):
    status, report = verify("--backends ddp --tensor-parallel 2", "--plain --data-by-rank")
    assert status == 1, report
    assert "data_rank" in report["backends"]["ddp"]["detail"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-n 3 --tensor-parallel 2", "Pass -n 4"),
        ("--backends fairscale-oss --tensor-parallel 2", "not supported with"),
    ],
)
def test_bad_sizes_start_nothing(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["verify", *options.split(), SCRIPT])
    assert message in capsys.readouterr().err
