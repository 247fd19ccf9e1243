import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from launching import TESTS, environment, run, run_ranks

import stoke_like
from stoke_like.cli import main
from stoke_like.cli.launch import usable_cores

REPORT = TESTS / "programs" / "launch_report.py"
ENDINGS = TESTS / "programs" / "launch_endings.py"
LAUNCH = [sys.executable, "-m", "stoke_like", "launch"]
AWKWARD = ["-n", "5", "--backend", "x", "--", "", "a b", "$$", "${local_rank}", "-h", "--version"]


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def pids_in(folder):
    return [int(pid) for path in folder.glob("*.pids") for pid in path.read_text().split()]


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def assert_no_process_left(folder, expected):
    pids = pids_in(folder)
    assert len(pids) == expected
    assert wait_for(lambda: not any(map(alive, pids)), seconds=2)


@contextlib.contextmanager
def running(folder, *endings):
    command = [*LAUNCH, "-n", "2", ENDINGS, folder, *endings]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert wait_for(lambda: len(list(folder.glob("*.pids"))) == 2)
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    """Two ranks with every flag given, and none of the variables that have a default."""
    folder = tmp_path_factory.mktemp("flagged")
    unset = ["env", "-u", "OMP_NUM_THREADS", "-u", "GLOO_SOCKET_IFNAME"]
    flags = ["-n", 2, "--backend", "fsdp2", "--precision=bf16", "--gpu"]
    result = run([*unset, *LAUNCH, *flags, REPORT, *AWKWARD], env={"REPORT_DIR": str(folder)})
    assert (result.stdout, result.stderr) == ("", "")
    return reports(folder)


def test_ranks_get_their_place_and_the_flags(flagged):
    assert len(flagged) == 2
    for rank, report in enumerate(flagged):
        expected = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": "2",
            "STOKE_BACKEND": "fsdp2",
            "STOKE_PRECISION": "bf16",
            "STOKE_GPU": "1",
            "OMP_NUM_THREADS": str(max(1, usable_cores() // 2)),
        }
        assert {name: report["env"][name] for name in expected} == expected


def test_scripts_arguments_pass_untouched(flagged):
    assert [report["argv"] for report in flagged] == [AWKWARD, AWKWARD]


def test_only_loopback_is_used(flagged):
    env = flagged[0]["env"]
    assert env["MASTER_ADDR"] == "127.0.0.1"
    assert flagged[0]["listening"] == [["127.0.0.1", int(env["MASTER_PORT"])]]
    assert env["GLOO_SOCKET_IFNAME"] in ("lo", "lo0")


def test_module_runs_and_the_users_variables_stay(tmp_path):
    env = {"REPORT_DIR": str(tmp_path), "OMP_NUM_THREADS": "7", "GLOO_SOCKET_IFNAME": "mine"}
    run([*LAUNCH, "-m", REPORT.stem, "-m", "x"], env=env, cwd=REPORT.parent)
    (report,) = reports(tmp_path)
    assert report["argv"] == ["-m", "x"]
    assert report["env"]["OMP_NUM_THREADS"] == "7"
    assert report["env"]["GLOO_SOCKET_IFNAME"] == "mine"
    assert not [name for name in report["env"] if name.startswith("STOKE_")]


@pytest.mark.parametrize(
    ("endings", "status", "line"),
    [
        (["wait", "3"], 3, "rank 1 exited with code 3"),
        (["wait", "kill"], 137, "rank 1 was ended by SIGKILL"),
        # A rank that loses its peer in a collective can be gone before that peer is.
        (["1", "late"], 5, "rank 1 exited with code 5"),
    ],
)
def test_status_is_the_failing_ranks_own(tmp_path, endings, status, line):
    result = run_ranks(ENDINGS, 2, tmp_path, *endings, check=False)
    assert (result.returncode, result.stderr) == (status, f"stoke-like: {line}\n")
    assert_no_process_left(tmp_path, 4)


def test_exception_shows_one_traceback_and_one_line(tmp_path):
    result = run_ranks(ENDINGS, 2, tmp_path, "wait", "raise", check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("Traceback")
    assert result.stderr.count("Traceback") == 1
    assert result.stderr.splitlines()[-2:] == [
        "ValueError: the script's own message",
        "stoke-like: rank 1 exited with code 1",
    ]


@pytest.mark.parametrize(("signum", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_leaves_no_process(tmp_path, signum, status):
    with running(tmp_path, "load", "wait") as process:
        process.send_signal(signum)
        _, errors = process.communicate(timeout=25)
    assert process.returncode == status
    assert errors.endswith(f"stoke-like: stopped by {signum.name}\n")
    assert_no_process_left(tmp_path, 5)


def test_second_interrupt_ends_ranks_that_ignore_the_first(tmp_path):
    with running(tmp_path, "stubborn", "wait") as process:
        process.send_signal(signal.SIGINT)
        assert wait_for((tmp_path / "0.interrupted").exists)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=15)
    assert process.returncode == 130
    assert_no_process_left(tmp_path, 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", "0", REPORT], "1 or more"),
        (["-n", "-1", REPORT], "1 or more"),
        (["-n", "two", REPORT], "1 or more"),
        (["-n", "2"], "name the script"),
        (["absent.py"], "no such script: absent.py"),
        ([TESTS / "programs"], "no such script"),
        (["-m", "absent_module"], "no module named 'absent_module'"),
        (["--backend", "deepspeed_zero2", REPORT], 'did you mean "deepspeed-zero2"?'),
        (["--backend", "FSDP", REPORT], 'did you mean "fsdp2"?'),
        (["--precision", "apex_o1", REPORT], 'did you mean "apex_O1"?'),
        (["--precision", "?", REPORT], "must be one of fp32"),
        (["-n", "2", "--backend", "single", REPORT], "--backend ddp"),
    ],
)
def test_bad_request_exits_2_before_anything_starts(words, message, capsys):
    before = dict(os.environ)
    with pytest.raises(SystemExit) as exit_info:
        main(["launch", *map(str, words)])
    assert exit_info.value.code == 2
    assert message in capsys.readouterr().err
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("flag", "text"),
    [("--version", f"stoke-like {stoke_like.__version__}"), ("--help", "install-horovod")],
)
def test_version_and_help(flag, text, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main([flag])
    assert exit_info.value.code == 0
    assert text in capsys.readouterr().out


def test_container_quota_limits_the_cores(tmp_path):
    quota = tmp_path / "cpu.max"
    unlimited = usable_cores(quota)
    quota.write_text("max 100000\n")
    assert usable_cores(quota) == unlimited
    quota.write_text("50000 100000\n")
    assert usable_cores(quota) == 1
