"""Keeping a loader's workers alive through the signals that their rank handles.

Schedulers signal every process of a job, and a rank that handles the signal needs batches until it
has saved. So a worker ignores these signals, and ends when its rank does. But SIGTERM is also how a
rank ends a worker that is stuck, so that one is ignored only while the rank handles it. A worker
may be older than the handler, and looks that up in shared memory when the signal comes.

This uses private parts of torch's `DataLoader` (2.11 to 2.14) and of Python's fork server (3.11 to
3.13). tests/system/test_sigterm.py covers them with real processes.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing import connection, forkserver, resource_tracker, util
from typing import Any

from torch.utils.data import DataLoader

from stoke_like.runtime.patching import do_nothing, replace

#: The signals by which schedulers announce the end of a job.
SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)

# By process id, since a fork inherits it: whether the process handles SIGTERM.
_handled: dict[int, Any] = {}


def follow_the_rank() -> None:
    """Tell this process's workers, if it has had any, whether it handles SIGTERM now."""
    if (handled := _handled.get(os.getpid())) is not None:
        handled.value = signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL


def start_protected(start: Callable[[Any], Any], loader: DataLoader[Any]) -> Any:
    """Return `start(loader)`, whose new workers outlive the signals that this process handles."""
    init = loader.worker_init_fn
    if not loader.num_workers or getattr(init, "func", None) is _protect:
        return start(loader)
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    with contextlib.ExitStack() as undo:
        replace(loader, "worker_init_fn", functools.partial(_protect, _flag(), init), undo)
        # Workers inherit the mask, which covers the seconds that a spawned one takes to start.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        if method != "fork":
            resource_tracker.ensure_running()  # Its first start unblocks SIGTERM.
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        if method == "forkserver":
            connect = _fork_server(os.getpid()).connect_to_new_process
            replace(forkserver, "connect_to_new_process", connect, undo)
        return start(loader)


def protect_torch_loaders(undo: contextlib.ExitStack) -> None:
    """Start the workers of the script's own torch loaders in that way too, until `undo` closes."""
    start = DataLoader._get_iterator
    replace(DataLoader, "_get_iterator", lambda loader: start_protected(start, loader), undo)


def _flag() -> Any:
    if os.getpid() not in _handled:
        flag = _handled[os.getpid()] = multiprocessing.RawValue("b")
        # At its exit the process ends its workers with SIGTERM, and waits for them.
        util.Finalize(None, setattr, (flag, "value", False), exitpriority=0)
    follow_the_rank()
    return _handled[os.getpid()]


@functools.cache
def _fork_server(pid: int) -> forkserver.ForkServer:
    """Return this process's fork server for workers, which do not outlive it.

    It keeps the signals blocked. The script's own server must not, as its children would too.
    """
    server = forkserver.ForkServer()
    server.set_forkserver_preload(vars(forkserver)["_forkserver"]._preload_modules)
    return server


def _protect(handled: Any, init: Callable[[int], None] | None, worker: int) -> None:
    """Take over the signals in a new worker, and then call the loader's `worker_init_fn`."""
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in SIGNALS:
        signal.signal(number, do_nothing)
    threading.Thread(target=_end_with_the_rank, args=(handled, arrivals), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    if init is not None:
        init(worker)


def _end_with_the_rank(handled: Any, arrivals: int) -> None:
    """Exit when the rank is gone, or at a SIGTERM that it does not handle.

    This is a thread, because Python's handlers wait for a main thread that may be stuck.
    """
    rank = multiprocessing.parent_process()
    assert rank is not None
    while rank.sentinel not in connection.wait([rank.sentinel, arrivals]):
        (number,) = os.read(arrivals, 1)
        if (
            number == signal.SIGTERM
            and signal.getsignal(number) is do_nothing
            and not handled.value
        ):
            break
    os._exit(0)
