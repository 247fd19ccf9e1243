"""Which tests run, in which order, and in which process. docs/testing.md explains the layout."""

import contextlib
import gc
import inspect
import os

import pytest
import torch
from harness.commands import environment
from harness.ranks import close_parents

from stoke_like.status import BACKENDS


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="of the contract, only what runs in this process"
    )
    parser.addoption(
        "--backend",
        action="append",
        default=[],
        choices=BACKENDS,
        help="with --quick, also this backend's core cases",
    )


def pytest_configure():
    # A test must not take the launcher or the config of whoever runs it for its own.
    for name in os.environ.keys() - environment().keys():
        del os.environ[name]
    torch.set_num_threads(1)
    # Gloo's thread spins on a lock whose holder it has just preempted. With more ranks than cores
    # that takes a fifth of the time. Under this policy, which children inherit, it never preempts.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_unconfigure():
    close_parents()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share processes go to one worker, and those that are short come last."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: not item.nodeid.startswith("tests/system"))


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Going through all that has been imported would take the garbage collector half a second."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("on_ranks"):
        return None
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    fixtures["ranks"].call(test, *map(fixtures.get, inspect.signature(test).parameters))
    return True
