"""Runs on two hosts, which are network namespaces."""

import ctypes
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from contract.job import Job
from contract.language_models import compare_on_text
from contract.sequence_models import Decoder
from harness.commands import PROGRAMS, run
from harness.namespaces import ADDRESSES, hosts
from harness.ranks import launched, on_ranks

from stoke_like import ClipGradNormConfig, FSDP2Config, TensorParallelConfig
from stoke_like.status import StatusError

LAUNCH = [sys.executable, "-m", "stoke_like", "launch", "--nnodes", 2]


def on_both_hosts(words, **options):
    """`words(node)` follows `stoke-like launch --nnodes 2`."""
    with hosts(2) as entries, ThreadPoolExecutor(2) as pool:
        commands = [[*entry, *LAUNCH, *words(node)] for node, entry in enumerate(entries)]
        return list(pool.map(lambda command: run(command, check=False, **options), commands))


def static(node):
    return ["--node-rank", node, "--master-addr", ADDRESSES[0], "--master-port", 29511]


def c10d(_):
    return ["--rdzv-backend", "c10d", "--rdzv-endpoint", ADDRESSES[0], "--rdzv-id", "a job"]


@pytest.fixture(scope="module")
def ranks():
    with hosts(2) as entries:
        launchers = [[*entry, *LAUNCH, "-n", 2, *static(n)] for n, entry in enumerate(entries)]
        with launched(4, launchers=launchers) as ranks:
            yield ranks


def rename_host(name):
    """For this process alone, in a new UTS namespace."""
    if ctypes.CDLL(None).unshare(0x04000000):
        raise OSError("unshare(CLONE_NEWUTS) failed")
    socket.sethostname(name)


HYBRID = {"configs": [FSDP2Config(shard_size=2)]}
RUNS = {
    "ddp": ("ddp", {}),
    "fsdp2": ("fsdp2", {}),
    "hybrid": ("fsdp2", HYBRID),
    "hybrid-clipped": ("fsdp2", HYBRID | {"grad_clip": ClipGradNormConfig(0.1)}),
    "zero3": ("deepspeed-zero3", {}),
    "horovod": ("horovod", {}),
}


@on_ranks
@pytest.mark.parametrize(("backend", "options"), RUNS.values(), ids=RUNS)
def test_two_hosts_with_two_ranks_each_match_plain_torch(backend, options, tmp_path):
    with Job(backend, tmp_path) as job:
        if backend == "horovod":
            with job.refused("'localhost' does not", "/etc/hosts"):
                job.stoke()
            rename_host(ADDRESSES[job.rank // 2])
        s = job.compare(grad_accum_steps=2, **options)
        assert (s.world_size, s.local_rank) == (4, s.rank % 2)


@on_ranks
def test_a_tensor_group_stays_on_its_host_and_a_context_group_spans_both(tmp_path):
    with pytest.raises(StatusError, match="would put a group on several hosts"):
        Job("ddp", tmp_path, {"tensor_parallel": 4}).stoke(Decoder())
    plan = TensorParallelConfig({"blocks.*.mlp.0": "colwise", "blocks.*.mlp.2": "rowwise"})
    with Job("fsdp2", tmp_path, {"tensor_parallel": 2, "context_parallel": 2}) as job:
        mesh = compare_on_text(job, Decoder, configs=[plan])._run.mesh
        host = job.rank // 2
        assert (mesh.tensor.gather_objects(host), mesh.context.rank) == ([host, host], host)


@pytest.mark.parametrize(("rendezvous", "last_code"), [(static, 0), (c10d, 9)])
def test_hosts_restart_together_and_end_with_one_status(rendezvous, last_code):
    script = [PROGRAMS / "fails_on_one_host.py", last_code]
    results = on_both_hosts(lambda node: [*rendezvous(node), "--max-restarts", 1, *script])
    expected = ["rank 1 exited with code 7", "restart 1 of 1"]
    expected += [f"rank 1 exited with code {last_code}"] if last_code else []
    for result in results:
        said = [line for line in result.stderr.splitlines() if line.startswith("stoke-like: ")]
        assert said == [f"stoke-like: {line}" for line in expected], result.stderr
        assert result.returncode == last_code
    assert sorted(result.stdout for result in results) == [
        "rank 0 of 2 after 1 restart\n",
        "rank 1 of 2 after 1 restart\n",
    ]
