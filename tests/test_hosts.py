"""Runs on two hosts, which are network namespaces."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from launching import TESTS, run
from namespaces import ADDRESSES, hosts

PROGRAMS = TESTS / "programs"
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
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    results = on_both_hosts(
        lambda node: ["-n", 2, *static(node), PROGRAMS / "two_hosts.py", folder],
        env={"TORCH_EXTENSIONS_DIR": str(folder / "extensions")},
        timeout=400,
    )
    return folder, results


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "hybrid", "hybrid-clipped", "zero3", "horovod"])
def test_two_hosts_with_two_ranks_each_match_plain_torch(trained, name):
    folder, results = trained
    errors = "\n".join(result.stderr[-4000:] for result in results)
    assert len(list(folder.glob(f"{name}.*"))) == 4, errors
    assert [result.returncode for result in results] == [0, 0], errors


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
