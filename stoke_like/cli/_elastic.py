"""Worker processes under torch's elastic agent, with a clean end and a true exit status.

Left alone, the agent stops every rank at the first failure and reports them all, and it signals
only ranks that are still alive, so a dead rank's DataLoader workers stay. `_Agent` therefore does
the watching and stopping itself. It reads the protected `_pcontext` for the workers' `Popen`
objects (torch 2.11 to 2.13); tests/test_launch.py covers that with real processes.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from torch.distributed import TCPStore
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SubprocessContext
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

HOST = "127.0.0.1"
POLL_SECONDS = 0.05
SETTLE_SECONDS = 2.0  # for the rank that caused a failure to finish exiting
STOP_SECONDS = 30.0  # for a rank to act on a signal, as under torchrun
SWEEP_SECONDS = 1.0  # for the processes that a rank left behind

# How a rank ends when a collective finds its peer gone: an exception, or an abort in the library.
_MAYBE_A_CONSEQUENCE = (1, -signal.SIGABRT)


def run_workers(count: int, python_arguments: Sequence[str]) -> int:
    """Run `python <python_arguments>` as `count` ranks, and return the exit status."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with (
        _loopback_store() as port,
        tempfile.TemporaryDirectory(prefix="stoke-like-") as log_dir,
        _recorded_signals() as signals,
        # Off the main thread the agent installs no signal handlers. Its own raise wherever it
        # happens to be, which loses the ranks that it is just starting.
        ThreadPoolExecutor(max_workers=1) as thread,
    ):
        spec = WorkerSpec(
            role="default",
            local_world_size=count,
            entrypoint=sys.executable,
            # The agent treats each argument as a `string.Template`.
            args=tuple(word.replace("$", "$$") for word in python_arguments),
            rdzv_handler=StaticTCPRendezvous(
                HOST, port, rank=0, world_size=1, run_id=uuid.uuid4().hex, timeout=600
            ),
            max_restarts=0,
            monitor_interval=POLL_SECONDS,
        )
        agent = _Agent(spec, log_dir, signals)
        finished = thread.submit(agent.run)
        # Python runs handlers on the main thread, which a signal to another thread does not wake.
        while not finished.done():
            time.sleep(POLL_SECONDS)
        finished.result()
    if signals:
        print(f"stoke-like: stopped by {_signal_name(signals[0])}", file=sys.stderr)
        return 128 + signals[0]
    if agent.cause is None:
        return 0
    rank, code = agent.cause
    how = f"exited with code {code}" if code > 0 else f"was ended by {_signal_name(-code)}"
    print(f"stoke-like: rank {rank} {how}", file=sys.stderr)
    return code if code > 0 else 128 - code


class _Agent(LocalElasticAgent):
    """Finds the rank that caused a failure, and leaves no process behind."""

    def __init__(self, spec: WorkerSpec, log_dir: str, signals: list[int]) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=log_dir))
        self.cause: tuple[int, int] | None = None  # a rank and its return code
        self._signals = signals
        self._codes: dict[int, int] = {}  # by rank, in the order of exit
        self._empty_groups: set[int] = set()

    @property
    def _context(self) -> SubprocessContext:
        return cast(SubprocessContext, self._pcontext)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        finished = self._all_exited()
        if self._signals:
            self._stop(self._signals[0])
        elif any(self._codes.values()):
            self.cause = self._find_cause()
            self._stop(signal.SIGTERM)
        elif not finished:
            self._signal_groups(0)
            return RunResult(state=WorkerState.HEALTHY)
        result: RunResult = super()._monitor_workers(worker_group)
        return result

    def _all_exited(self) -> bool:
        handlers = self._context.subprocess_handlers
        for rank, handler in handlers.items():
            if (code := handler.proc.poll()) is not None:
                self._codes.setdefault(rank, code)
        return len(self._codes) == len(handlers)

    def _find_cause(self) -> tuple[int, int]:
        """The first failure, unless it looks like the echo of a rank that is slower to exit."""

        def likeliest() -> tuple[int, int]:
            failures = [(rank, code) for rank, code in self._codes.items() if code]
            return min(failures, key=lambda failure: failure[1] in _MAYBE_A_CONSEQUENCE)

        _wait(
            lambda: self._all_exited() or likeliest()[1] not in _MAYBE_A_CONSEQUENCE,
            SETTLE_SECONDS,
        )
        return likeliest()

    def _stop(self, signum: int) -> None:
        """Ask every rank to end, and insist after a while or at the user's next signal."""
        seen = len(self._signals)
        self._signal_groups(signum)
        _wait(lambda: self._all_exited() or len(self._signals) > seen, STOP_SECONDS)
        self._signal_groups(signal.SIGTERM)
        _wait(lambda: self._all_exited() and not self._signal_groups(0), SWEEP_SECONDS)
        self._signal_groups(signal.SIGKILL)
        _wait(self._all_exited, STOP_SECONDS)

    def _signal_groups(self, signum: int) -> bool:
        """Signal each rank with its descendants, and say whether anyone was there.

        A rank leads a process group. Once a group is empty its number may go to a stranger, so it
        is never signalled again; signal 0 only looks.
        """
        groups = set(self._context.pids().values())
        for group in groups - self._empty_groups:
            try:
                os.killpg(group, signum)
            except (ProcessLookupError, PermissionError):
                self._empty_groups.add(group)
        return bool(groups - self._empty_groups)


@contextlib.contextmanager
def _loopback_store() -> Iterator[int]:
    """Serve the ranks' store on a free loopback port, which is bound once and never let go.

    A `TCPStore` that binds by itself listens on every interface. This one is multi-tenant, so the
    static rendezvous joins it instead of starting its own.
    """
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        HOST,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    yield store.port


@contextlib.contextmanager
def _recorded_signals() -> Iterator[list[int]]:
    """Collect the signals that ask the run to end."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    previous = {n: signal.signal(n, lambda signum, _: received.append(signum)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _wait(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:  # real-time signals have no names
        return f"signal {signum}"
