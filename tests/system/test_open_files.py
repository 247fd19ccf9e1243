"""A run whose sockets exceed the limit on open files, which is made small here."""

import os
import resource

import pytest
from harness.ranks import forked
from samples.saved_runs import stoke, train

from stoke_like import StokeError
from stoke_like.launcher.hosts import Hosts, rendezvous


def limit_to(more, hard=None):
    soft = len(os.listdir("/dev/fd")) + more
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard or soft))
    return soft


def train_with_few_files():
    stoke(backend="ddp").close()  # It pays for the imports, which open files.
    soft = limit_to(4, hard=4096)
    with stoke(backend="ddp") as s:
        return train(s).optimizer_steps, resource.getrlimit(resource.RLIMIT_NOFILE)[0] > soft


def refusal():
    soft = limit_to(12)
    with pytest.raises(StokeError, match=f"at least \\d+ open files.* only {soft}. .*ulimit -Hn"):
        stoke(backend="ddp")


def serve_1024_ranks():
    hosts = Hosts(least=128, most=128)
    limit_to(100, hard=4096)
    with rendezvous(hosts, 8):
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 3 * 1024
    limit_to(1000)
    with pytest.raises(StokeError, match=r"at least 3\d\d\d open files"), rendezvous(hosts, 8):
        pass


def test_the_soft_limit_is_raised_and_a_low_hard_limit_is_named():
    with forked(2, imports=[__name__]) as ranks:
        assert ranks.call(train_with_few_files) == [(1, True)] * 2
        ranks.call(refusal)


def test_the_launcher_makes_room_for_the_stores_sockets():
    with forked(1, imports=[__name__]) as process:
        process.call(serve_1024_ranks)
