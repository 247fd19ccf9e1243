import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import time

import psutil
import pytest
import torch
from harness.commands import LAUNCH, PROGRAMS, environment, run

import stoke_like
from stoke_like.cli import main
from stoke_like.cli.launch import add_arguments, topology_flags
from stoke_like.launcher.errors import LaunchError
from stoke_like.launcher.topology import resolve_topology
from stoke_like.runtime.host import usable_cores

REPORT = PROGRAMS / "launch_report.py"
ENDINGS = PROGRAMS / "launch_endings.py"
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


@pytest.fixture
def launch(tmp_path, monkeypatch, capfd):
    """The command in this process, which spares an `import torch`. Gives its status and errors."""
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)

    def launch(*words, **variables):
        for name, value in {"REPORT_DIR": tmp_path, **variables}.items():
            monkeypatch.setenv(name, str(value))
        before = dict(os.environ)
        status = main(["launch", *map(str, words)])
        assert dict(os.environ) == before
        return status, capfd.readouterr().err

    return launch


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    """Two ranks with every flag given, and none of the variables that have a default."""
    folder = tmp_path_factory.mktemp("flagged")
    unset = ["env", "-u", "OMP_NUM_THREADS", "-u", "GLOO_SOCKET_IFNAME"]
    flags = ["-n", 2, "--backend", "fsdp2", "--precision=bf16", "--gpu"]
    flags += ["--tensor-parallel", 2, "--context-parallel=1"]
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
            "STOKE_TENSOR_PARALLEL": "2",
            "STOKE_CONTEXT_PARALLEL": "1",
            "OMP_NUM_THREADS": str(max(1, usable_cores() // 2)),
        }
        assert {name: report["env"][name] for name in expected} == expected


@pytest.mark.exhaustive
def test_one_tensor_group_trains_without_a_backend():
    flags = ["-n", 2, "--backend", "single", "--tensor-parallel", 2]
    result = run([*LAUNCH, *flags, PROGRAMS / "verified_cut.py", "--plain"])
    assert result.stdout.count("MESH: data 1 x context 1 x tensor 2") == 1


def test_scripts_arguments_pass_untouched(flagged):
    assert [report["argv"] for report in flagged] == [AWKWARD, AWKWARD]


def test_only_loopback_is_used(flagged):
    env = flagged[0]["env"]
    assert env["MASTER_ADDR"] == "127.0.0.1"
    assert flagged[0]["listening"] == [["127.0.0.1", int(env["MASTER_PORT"])]]
    assert env["GLOO_SOCKET_IFNAME"] in ("lo", "lo0")


def test_module_runs_and_the_users_variables_stay(tmp_path, launch, monkeypatch):
    monkeypatch.chdir(REPORT.parent)
    own = {"OMP_NUM_THREADS": "7", "GLOO_SOCKET_IFNAME": "mine"}
    assert launch("-m", REPORT.stem, "-m", "x", **own) == (0, "")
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
def test_status_is_the_failing_ranks_own(tmp_path, launch, endings, status, line):
    assert launch("-n", 2, ENDINGS, tmp_path, *endings) == (status, f"stoke-like: {line}\n")
    assert_no_process_left(tmp_path, 4)


def test_exception_shows_one_traceback_and_one_line(tmp_path, launch):
    status, errors = launch("-n", 2, ENDINGS, tmp_path, "wait", "raise")
    assert status == 1
    assert errors.startswith("Traceback")
    assert errors.count("Traceback") == 1
    assert errors.splitlines()[-2:] == [
        "ValueError: the script's own message",
        "stoke-like: rank 1 exited with code 1",
    ]


def test_restarts_run_out(tmp_path, launch):
    script = tmp_path / "fails.py"
    script.write_text("import os; exit(10 + int(os.environ['TORCHELASTIC_RESTART_COUNT']))")
    status, errors = launch("--max-restarts", 2, script)
    assert status == 12
    assert errors.replace("stoke-like: ", "").splitlines() == [
        "rank 0 exited with code 10",
        "restart 1 of 2",
        "rank 0 exited with code 11",
        "restart 2 of 2",
        "rank 0 exited with code 12",
    ]


def test_a_killed_rank_restarts_and_ends_with_the_same_weights(tmp_path, launch):
    script = PROGRAMS / "restarted.py"
    status, errors = launch("-n", 2, "--max-restarts", 1, "--backend", "fsdp2", script, tmp_path)
    assert status == 0, errors
    assert [line for line in errors.splitlines() if line.startswith("stoke")] == [
        "stoke-like: rank 1 was ended by SIGKILL: rank 0 (and 1) was last seen past step()",
        "stoke-like: restart 1 of 1",
    ]
    unbroken, broken = (torch.load(tmp_path / f"{name}.pt") for name in ("unbroken", "broken"))
    assert (unbroken[:2], broken[:2]) == ((0, 12), (6, 12))
    torch.testing.assert_close(broken[2], unbroken[2], atol=0, rtol=0)


def test_a_port_in_use_is_named(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, errors = launch("--master-port", port, REPORT)
    assert status == 1
    assert f"cannot listen at 127.0.0.1:{port}" in errors


def test_a_first_host_that_never_comes_is_named(launch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{deaf.getsockname()[1]}"
        flags = ["--nnodes=2", "--node-rank=1", "--rdzv-conf=timeout=1"]
        status, errors = launch(*flags, "--rdzv-endpoint", endpoint, REPORT)
    assert status == 1
    assert errors == f"stoke-like: the rendezvous failed: nobody answered at {endpoint} in 1 s\n"


@pytest.mark.parametrize(
    ("flags", "variable", "ranks"),
    [
        (["--config", "job.yaml"], None, 3),
        (["--config", "job.yaml", "-n", 2], "ACCELERATE_CONFIG_FILE", 2),
        ([], "ACCELERATE_CONFIG_FILE", 3),
        ([], "ACCELERATE_CONFIG", 3),
    ],
)
def test_config_file_travels_and_gives_the_count(
    tmp_path, launch, monkeypatch, flags, variable, ranks
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text("distributed_type: MULTI_CPU\nnum_processes: 3\n")
    variables = {variable: "absent.yaml" if flags else "job.yaml"} if variable else {}
    said = "" if flags else f"stoke-like: using the config file job.yaml, from {variable}\n"
    assert launch(*flags, REPORT, **variables) == (0, said)
    paths = [report["env"]["STOKE_CONFIG"] for report in reports(tmp_path)]
    assert paths == [str(tmp_path / "job.yaml")] * ranks


def test_hosts_come_from_the_file_unless_flags_give_them(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(
        "distributed_type: MULTI_CPU\nnum_processes: 8\nnum_machines: 2\nmachine_rank: 1\n"
        "main_process_ip: 127.0.0.2\nmain_process_port: 1234\n"
    )
    parser = argparse.ArgumentParser()
    add_arguments(parser)

    def resolved(*flags):
        count, hosts = resolve_topology(topology_flags(parser.parse_args(flags)), str(path))
        return count, hosts.most, hosts.rank, hosts.address, hosts.port

    assert resolved() == (4, 2, 1, "127.0.0.2", 1234)
    assert resolved("--nnodes=4", "--node-rank=0", "--master-port=9") == (2, 4, 0, "127.0.0.2", 9)
    assert resolved("--nnodes=1") == (8, 1, 0, "127.0.0.1", 0)
    with pytest.raises(LaunchError, match="3 hosts cannot share equally"):
        resolved("--nnodes=3")


@pytest.mark.parametrize(
    ("signum", "status", "first", "processes"),
    [(signal.SIGINT, 130, "load", 5), (signal.SIGTERM, 143, "wait", 4)],
)
def test_signal_leaves_no_process(tmp_path, signum, status, first, processes):
    with running(tmp_path, first, "wait") as process:
        process.send_signal(signum)
        _, errors = process.communicate(timeout=25)
    assert process.returncode == status
    assert errors.endswith(f"stoke-like: stopped by {signum.name}\n")
    assert_no_process_left(tmp_path, processes)


def test_ranks_pause_with_their_launcher_and_end_when_it_is_killed(tmp_path):
    def stopped():
        return [psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in pids_in(tmp_path)]

    with running(tmp_path, "stubborn", "wait") as process:
        try:
            process.send_signal(signal.SIGSTOP)
            assert wait_for(lambda: all(stopped()), seconds=10)
            process.send_signal(signal.SIGCONT)
            assert wait_for(lambda: not any(stopped()), seconds=10)
            process.send_signal(signal.SIGSTOP)
            assert wait_for(lambda: all(stopped()), seconds=10)
        finally:
            process.kill()
    assert wait_for(lambda: not any(map(alive, pids_in(tmp_path))), seconds=10)
    assert_no_process_left(tmp_path, 4)


@pytest.mark.parametrize(
    ("backend", "seconds"),
    [
        ("ddp", 6),
        # Longer than the libraries' own time-outs, which are 10 s more than ours.
        *(
            pytest.param(backend, 20, marks=pytest.mark.exhaustive)
            for backend in ("ddp", "fsdp2", "deepspeed-zero3", "horovod")
        ),
    ],
)
def test_a_run_survives_a_pause_longer_than_its_timeout(tmp_path, backend, seconds):
    command = [*LAUNCH, "-n", "2", "--backend", backend, PROGRAMS / "paused.py", tmp_path]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert wait_for(lambda: len(pids_in(tmp_path)) == 2, seconds=200)
            process.send_signal(signal.SIGSTOP)
            time.sleep(seconds)
            states = {psutil.Process(pid).status() for pid in pids_in(tmp_path)}
            (tmp_path / "finish").touch()
            process.send_signal(signal.SIGCONT)
            _, errors = process.communicate(timeout=100)
        finally:
            process.kill()
    assert (process.returncode, states) == (0, {psutil.STATUS_STOPPED}), errors
    assert len(list(tmp_path.glob("*/manifest.json"))) == 1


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
        ([PROGRAMS], "no such script"),
        (["-m", "absent_module"], "no module named 'absent_module'"),
        (["--backend", "deepspeed_zero2", REPORT], 'did you mean "deepspeed-zero2"?'),
        (["--backend", "FSDP", REPORT], 'did you mean "fsdp2"?'),
        (["--precision", "apex_o1", REPORT], 'did you mean "apex_O1"?'),
        (["--precision", "?", REPORT], "must be one of fp32"),
        (["-n", "2", "--backend", "single", REPORT], "--backend ddp"),
        (["-n", "4", "--backend", "single", "--tensor-parallel", "2", REPORT], "2 separate models"),
        (["--tensor-parallel", "0", REPORT], "1 or more"),
        (["-n", "3", "--tensor-parallel", "2", REPORT], "Pass -n 4"),
        (["-n", "2", "--tensor-parallel", "2", "--context-parallel", "2", REPORT], "groups of 4"),
        (["-n", "2", "--backend", "horovod", "--tensor-parallel", "2", REPORT], "not supported"),
        (
            [
                "--nnodes=2",
                "--node-rank=0",
                "--master-addr=localhost",
                "--tensor-parallel",
                "2",
                REPORT,
            ],
            "--tensor-parallel 2 would put a group on several hosts",
        ),
        (["--config", "absent.yaml", REPORT], "absent.yaml"),
        (["--max-restarts", "-1", REPORT], "0 or more"),
        (["--nnodes", "3:2", REPORT], "3 or more"),
        (["--nnodes", "1:2", REPORT], "needs --rdzv-backend c10d"),
        (["--nnodes", "2", "--master-addr", "localhost", REPORT], "--node-rank each"),
        (["--nnodes", "2", "--node_rank", "1", REPORT], "need --master-addr"),
        (["--nnodes", "2", "--node-rank", "2", REPORT], "is not below --nnodes 2"),
        (["--nnodes", "2", "--node-rank", "0", "--rdzv-endpoint=localhost:0", REPORT], "port 0"),
        (["--master-port", "65536", REPORT], "from 0 to 65535"),
        (["--rdzv-endpoint", "localhost:port", REPORT], "port number"),
        (["--rdzv-backend", "c11d", REPORT], "must be one of c10d"),
        (["--rdzv-conf", "timeout", REPORT], "KEY=VALUE"),
        (["--rdzv-conf", "timeout=soon", REPORT], "whole number"),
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
