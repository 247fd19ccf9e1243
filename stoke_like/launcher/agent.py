"""Worker processes under torch's elastic agent, with a clean end and a true exit status.

Left alone, the agent stops every rank at the first failure and reports them all, and it signals
only ranks that are still alive, so a dead rank's DataLoader workers stay. `_Agent` therefore does
the watching and stopping itself. It reads the protected `_pcontext` for the workers' `Popen`
objects and overrides protected steps (torch 2.11 to 2.14); test_launch.py and
test_hosts.py in tests/system cover that with real processes.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeAlias, cast

from torch.distributed import DistError, PrefixStore, Store, TCPStore
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SubprocessContext
from torch.distributed.elastic.rendezvous import RendezvousError

from stoke_like.errors import StokeError
from stoke_like.launcher.errors import Stopped, signal_name
from stoke_like.launcher.guard import Guard
from stoke_like.launcher.hosts import Ending, Hosts, Peers, rendezvous
from stoke_like.launcher.signals import Signals, recorded_signals
from stoke_like.liveness.heartbeat import read_verdict
from stoke_like.liveness.positions import CallState, describe
from stoke_like.liveness.surveys import read_positions
from stoke_like.parallel.rendezvous import PREFIX_KEY
from stoke_like.runtime import network
from stoke_like.runtime.environment import variables
from stoke_like.runtime.launcher_files import FOLDER_VARIABLE, SAVES
from stoke_like.runtime.stores import ask

POLL_SECONDS = 0.05
SETTLE_SECONDS = 2.0  # for the rank that caused a failure to finish exiting
STOP_SECONDS = 30.0  # for a rank to act on a signal, as under torchrun
SAVE_SECONDS = 600.0  # in its place, for ranks that save when the launcher is told to end
SWEEP_SECONDS = 1.0  # for the processes that a rank left behind

# How a rank ends when a collective finds its peer gone: an exception, or an abort in the library.
_MAYBE_A_CONSEQUENCE = (1, -signal.SIGABRT)

# torch's WorkerGroup, whose fields are typed as None.
_Group: TypeAlias = Any


def run_workers(
    count: int,
    python_arguments: Sequence[str],
    environment: Mapping[str, str],
    hosts: Hosts,
    *,
    max_restarts: int = 0,
    meanwhile: Callable[[], None] = lambda: None,
) -> Ending:
    """Run `python <python_arguments>` as `count` ranks with these variables added, and wait for
    them.

    `meanwhile` is called again and again during the wait. A signal to this process ends the ranks,
    and then raises `Stopped`.
    """
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    # Unbuffered, so that a rank that is stopped loses none of its output.
    arguments = ["-u", *python_arguments]
    finished: Future[Ending] = Future()
    # Held while there are ranks. Without any, the agent may be left to wait for other hosts.
    has_ranks = threading.Lock()

    def supervise() -> None:
        try:
            with rendezvous(hosts, count) as handler:
                spec = WorkerSpec(
                    role="default",
                    local_world_size=count,
                    entrypoint=sys.executable,
                    # The agent treats each argument as a `string.Template`.
                    args=tuple(word.replace("$", "$$") for word in arguments),
                    rdzv_handler=handler,
                    max_restarts=max_restarts,
                    monitor_interval=POLL_SECONDS,
                )
                agent = _Agent(spec, log_dir, environment, signals, has_ranks, guard)
                agent.run()
            finished.set_result(agent.ending)
        except (StokeError, RendezvousError, DistError) as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            finished.set_result(Ending(1, f"the rendezvous failed: {reason}"))
        except BaseException as error:
            finished.set_exception(error)

    with (
        tempfile.TemporaryDirectory(prefix="stoke-like-") as log_dir,
        contextlib.closing(Guard(log_dir)) as guard,
        recorded_signals() as signals,
    ):
        # Off the main thread the agent installs no signal handlers. Its own raise wherever it
        # happens to be, which loses the ranks that it is just starting.
        threading.Thread(target=supervise, name="stoke-agent", daemon=True).start()
        # Python runs handlers on the main thread, which a signal to another thread does not wake.
        while not finished.done():
            if signals.stops and not has_ranks.locked():
                _wait(finished.done, SWEEP_SECONDS)
                if has_ranks.acquire(blocking=False):
                    break
            time.sleep(POLL_SECONDS)
            meanwhile()
    if signals.stops:
        raise Stopped(signals.stops[0])
    return finished.result()


class _Agent(LocalElasticAgent):
    """torch's agent, changed to find the rank that caused a failure and to leave no process."""

    def __init__(
        self,
        spec: WorkerSpec,
        log_dir: str,
        environment: Mapping[str, str],
        signals: Signals,
        has_ranks: threading.Lock,
        guard: Guard,
    ) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=log_dir))
        self.ending = Ending(1, "the run was complete without this host")
        self._environment = {**environment, FOLDER_VARIABLE: log_dir}
        self._saves_file = os.path.join(log_dir, SAVES)
        self._signals = signals.stops
        self._notices = signals.notices
        self._passed_on = 0
        self._guard = guard
        self._has_ranks = has_ranks
        self._running = False
        self._peers: Peers | None = None
        self._codes: dict[int, int] = {}  # by local rank, in the order of exit
        self._empty_groups: set[int] = set()

    @property
    def _context(self) -> SubprocessContext:
        return cast(SubprocessContext, self._pcontext)

    def _rendezvous(self, worker_group: _Group) -> None:
        # c10d announces the ranks' store in its first round only, so a host that joins later
        # would wait for it in vain.
        vars(worker_group.spec.rdzv_handler)["_bootstrap_store_info"] = None
        super()._rendezvous(worker_group)

    def _start_workers(self, worker_group: _Group) -> dict[int, Any]:
        self._has_ranks.acquire()
        self._running = True
        self._codes, self._empty_groups = {}, set()
        if worker_group.group_world_size > 1:
            first = worker_group.group_rank == 0
            self._peers = Peers(worker_group.store, worker_group.group_world_size, first=first)
        with variables(**self._environment):
            pids: dict[int, Any] = super()._start_workers(worker_group)
        self._guard.watch(pids.values())
        return pids

    def _monitor_workers(self, worker_group: _Group) -> RunResult:
        """Look at the ranks once. If this attempt is over, end them and agree on why with the other
        hosts.
        """
        finished, peers = self._all_exited(), self._peers
        for notice in self._notices[self._passed_on :]:
            self._signal_ranks(notice)
            self._passed_on += 1
        if self._signals:
            signum = self._signals[0]
            host = f"the launcher of node {worker_group.group_rank}"
            self.ending = Ending(128 + signum, f"{host} was {Stopped(signum)}")
            saves = signum in (signal.SIGTERM, signal.SIGHUP) and os.path.exists(self._saves_file)
            self._stop(signum, SAVE_SECONDS if saves else STOP_SECONDS)
        elif any(self._codes.values()):
            self.ending = self._find_cause(worker_group)
        elif peers and peers.failure:
            self.ending = peers.failure
            _wait(self._all_exited, SETTLE_SECONDS)
        elif finished:
            self.ending = Ending()
        else:
            self._signal_groups(0)
            return RunResult(state=WorkerState.HEALTHY)
        if peers:
            peers.report(self.ending)
        if self.ending.status:
            self._stop(signal.SIGTERM)
        if peers:
            _wait(lambda: peers.settled or bool(self._signals), math.inf)
            _wait(lambda: peers.settled, SWEEP_SECONDS)
            # A failure elsewhere, unless ours looks more like the cause.
            if peers.failure and self.ending.status in (0, 1, 128 + signal.SIGABRT):
                self.ending = peers.failure
        return self._result(worker_group)

    def _result(self, worker_group: _Group) -> RunResult:
        """Tell torch how the attempt ended, and announce the restart if there will be one."""
        if self._signals or (self._notices and self.ending.status == 128 + signal.SIGTERM):
            self._remaining_restarts = 0
        if not self.ending.status:
            ranks = [worker.global_rank for worker in worker_group.workers]
            return RunResult(state=WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        if self._remaining_restarts:
            most = worker_group.spec.max_restarts
            restart = f"restart {most - self._remaining_restarts + 1} of {most}"
            print(f"stoke-like: {self.ending.message}\nstoke-like: {restart}", file=sys.stderr)
        return RunResult(state=WorkerState.FAILED)

    def _exit_barrier(self) -> None:
        """Do nothing: `Peers` has waited for the other hosts, without torch's limit of five
        minutes.
        """

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        """Clean up after an attempt, also one that the agent ends because a host has joined."""
        if not self._running:
            return
        self._running = False
        try:
            if self._pcontext is not None and not self._all_exited():
                self._stop(signal.SIGTERM)
            if self._peers is not None:
                self._peers.close()
                self._peers = None
            super()._shutdown(*args, **kwargs)
        finally:
            self._guard.watch([])
            self._has_ranks.release()

    def _all_exited(self) -> bool:
        """Note the exit codes of the ranks that have ended, and say whether all have."""
        handlers = self._context.subprocess_handlers
        for rank, handler in handlers.items():
            if (code := handler.proc.poll()) is not None:
                self._codes.setdefault(rank, code)
        return len(self._codes) == len(handlers)

    def _find_cause(self, group: _Group) -> Ending:
        """Name the rank that caused the failure.

        That is the first to fail, unless it may only have lost a peer that is slower to exit.
        """

        def likeliest(raised: Container[int] = ()) -> tuple[int, int]:
            failures = [(group.workers[i].global_rank, c) for i, c in self._codes.items() if c]
            return min(failures, key=lambda f: (f[1] in _MAYBE_A_CONSEQUENCE, f[0] not in raised))

        _wait(
            lambda: self._all_exited() or likeliest()[1] not in _MAYBE_A_CONSEQUENCE,
            SETTLE_SECONDS,
        )
        positions, verdict = self._read_heartbeats(group)
        raised = {rank: position for rank, position in positions.items() if position.raised}
        rank, code = likeliest(raised)
        how = f"exited with code {code}" if code > 0 else f"was ended by {signal_name(-code)}"
        message = f"rank {rank} {how}"
        if raised and rank not in raised and code in _MAYBE_A_CONSEQUENCE:
            message += f", after rank {min(raised)} {raised[min(raised)].doing()}"
        elif positions and not raised and not verdict:
            # Nobody has explained it: the ranks are about to be stopped, perhaps before they can.
            activities = {r: position.doing(silent=True) for r, position in positions.items()}
            message += f": {describe(activities)}"
        return Ending(code if code > 0 else 128 - code, message)

    def _read_heartbeats(self, group: _Group) -> tuple[dict[int, CallState], str | None]:
        """Read each rank's last position, and their verdict on a failure, if the script has a
        Stoke.
        """

        def read(_: Store) -> tuple[dict[int, CallState], str | None]:
            if not network.wait_for_listener(group.master_addr, group.master_port, 0):
                return {}, None
            server = TCPStore(group.master_addr, group.master_port, timeout=timedelta(seconds=2))
            if not server.check([PREFIX_KEY]):
                return {}, None
            store = PrefixStore(server.get(PREFIX_KEY).decode(), server)
            if group.group_world_size == 1:
                server.delete_key(PREFIX_KEY)  # the next attempt may fail before it sets its own
            return read_positions(store, range(group.workers[0].world_size)), read_verdict(store)

        return ask(group.store, read) or ({}, None)

    def _stop(self, signum: int, seconds: float = STOP_SECONDS) -> None:
        """Ask every rank to end, and insist after a while or at the user's next signal."""
        seen = len(self._signals)
        if signum == signal.SIGTERM:
            self._signal_ranks(signum)
        else:
            self._signal_groups(signum)
        _wait(lambda: self._all_exited() or len(self._signals) > seen, seconds)
        self._signal_groups(signal.SIGTERM)
        _wait(lambda: self._all_exited() and not self._signal_groups(0), SWEEP_SECONDS)
        self._signal_groups(signal.SIGKILL)
        _wait(self._all_exited, STOP_SECONDS)

    def _signal_ranks(self, signum: int) -> None:
        """Signal the ranks alone: one that saves before it ends still needs its children."""
        for handler in self._context.subprocess_handlers.values():
            handler.proc.send_signal(signum)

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


def _wait(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
