"""A thread that publishes this rank's call state in the store, and keeps a copy of the others'.

Everything else reads the copy, because the store's calls block for ever once its host hangs or is
cut off.
"""

import contextlib
import threading
import time

import torch.distributed as dist

from stoke_like.liveness.pauses import across_a_pause
from stoke_like.liveness.positions import CallState, describe
from stoke_like.liveness.surveys import Surveys, publish_position
from stoke_like.runtime.stores import StoreProbe, own_connection

_STORE_WAIT_SECONDS = 2.0


def read_verdict(store: dist.Store) -> str | None:
    """Return the first reason that any rank gave why the run cannot go on, if there is one."""
    return across_a_pause(store.get, "verdict").decode() if store.check(["verdict"]) else None


class Heartbeat:
    """Exchanges call states and the verdict with the other ranks, every `interval` seconds.

    The thread starts at once, and has its own connection to the store. The interval grows beyond 64
    ranks, to limit the store's load. `on_main` says that rank 0's process serves the store, which
    then ends with it.
    """

    def __init__(
        self, store: dist.Store, rank: int, world_size: int, state: CallState, *, on_main: bool
    ) -> None:
        self.rank = rank
        self.state = state
        self.interval = 0.25 * max(1, world_size / 64)
        #: The last state that was read of each other rank.
        self.others = dict.fromkeys((r for r in range(world_size) if r != rank), CallState())
        #: The first reason that any rank gave why the run cannot go on.
        self.verdict: str | None = None
        #: Whether a process is ending over it. Until then it is an exception that may be caught.
        self.fatal = False
        #: The number of the last call that stayed open for longer than the time-out.
        self.overdue = -1
        self.serves_store = on_main and rank == 0
        self._on_main = on_main
        self._last_heard = dict.fromkeys(self.others, time.monotonic())
        self._beats = dict.fromkeys(self.others, 0)
        self._surveys = Surveys(rank, world_size, self.interval / 5)
        self._verdict_unsent = False
        self._wake = threading.Event()
        # Each says whether it needs the states as they are now, and is set once it is served.
        self._requests: list[tuple[bool, threading.Event]] = []
        self._probe = StoreProbe(store)
        self._thread = threading.Thread(
            target=self._beat_until_detached, args=(store,), name="stoke-heartbeat", daemon=True
        )
        self._thread.start()

    @property
    def connected(self) -> bool:
        """Whether this rank still uses the store, and the store's server is still there."""
        with contextlib.suppress(ValueError):  # closed by the thread just now
            return not self.state.detached and self._probe.holds()
        return False

    def refresh(self) -> None:
        """Exchange states with all ranks at once, and wait a short while for that to finish."""
        self._beat_now(current=True)

    def report_failure(self, verdict: str, *, fatal: bool = False) -> None:
        """Publish why the run cannot go on, for the ranks that wait for this one.

        An earlier verdict stands. `fatal` says that this process is about to end over it.
        """
        self.verdict = self.verdict or verdict
        self.fatal = self.fatal or fatal
        self._verdict_unsent = True
        self._beat_now(current=False)

    def stop(self) -> None:
        """Publish that this rank has ended, and stop the thread.

        A rank that serves the store first gives the others a moment to read that and detach.
        """
        self.state.ended = True
        self._beat_now(current=self.serves_store)
        deadline = time.monotonic() + _STORE_WAIT_SECONDS + self.interval
        while self.serves_store and self._others_use_store() and time.monotonic() < deadline:
            time.sleep(self.interval / 25)
            self.refresh()
        self.state.detached = True
        self._wake.set()
        self._thread.join(_STORE_WAIT_SECONDS)

    def silence(self, rank: int) -> float:
        """Return the seconds since a new heartbeat of `rank` was last read."""
        return time.monotonic() - self._last_heard[rank]

    def is_silent(self, rank: int) -> bool:
        """Whether the heartbeats of `rank` have stopped arriving.

        That is no proof of death: a rank that holds the GIL for long is silent too.
        """
        return self.silence(rank) > 4 * self.interval or not self.connected

    def behind(self) -> list[CallState]:
        """Return the states of the ranks not known to have made this rank's latest call."""
        main = self.others.get(0)
        # Once rank 0 has taken the store with it, what we have of the rest is out of date.
        known = [main] if self._on_main and main and main.ended else self.others.values()
        return [other for other in known if other.count < self.state.count]

    def describe_ranks(self) -> dict[int, str]:
        """Say for each rank what it is doing, in the form that `describe` joins into a line."""
        own = self.state
        activities = {self.rank: own.doing()}
        for rank, other in self.others.items():
            activities[rank] = other.doing(silent=self.is_silent(rank))
            if activities[rank] == activities[self.rank] and other.count != own.count:
                activities[rank] += (
                    ", an earlier one" if other.count < own.count else ", a later one"
                )
        return activities

    def timed_out(self) -> str:
        """Return the message for a time-out, which says where each rank is."""
        return (
            f"Timed out after {self.state.timeout:g} s: {describe(self.describe_ranks())}. "
            f"If a rank is only slow there, pass a larger timeout to Stoke."
        )

    def _beat_now(self, *, current: bool) -> None:
        done = threading.Event()
        self._requests.append((current, done))
        self._wake.set()
        if self.connected:
            done.wait(_STORE_WAIT_SECONDS + self.interval / 2)

    def _others_use_store(self) -> bool:
        return any(
            other.beat and not (other.detached or self.is_silent(rank))
            for rank, other in self.others.items()
        )

    def _beat_until_detached(self, shared: dist.Store) -> None:
        state = self.state
        with contextlib.closing(self._probe), contextlib.suppress(RuntimeError):
            store = own_connection(shared) if self._probe.holds() else shared
            while self._probe.holds():
                self._wake.clear()
                requests = self._requests[:]
                self._publish(store)
                if state.detached:
                    break
                self._read(store, current=any(current for current, _ in requests))
                del self._requests[: len(requests)]
                for _, done in requests:
                    done.set()
                main = self.others.get(0)
                if self._on_main and main and main.ended and not state.waiting:
                    state.detached = True
                    self._publish(store)
                    break
                self._wake.wait(self.interval)
        state.detached = True
        for _, done in self._requests:
            done.set()

    def _publish(self, store: dist.Store) -> None:
        unsent, self._verdict_unsent = self._verdict_unsent, False
        self.state.beat += 1
        publish_position(store, self.rank, self.state)
        if unsent and self.verdict:
            if self.fatal:
                store.set("fatal", "yes")
            self.verdict = store.compare_set("verdict", "", self.verdict).decode()

    def _read(self, store: dist.Store, *, current: bool) -> None:
        self._read_states(store, current=current)
        # The verdict is read between two reads of the states, because of two races. A rank gives
        # its verdict before it ends, so had we read the verdict first, we could see that the rank
        # has ended and miss why. A rank publishes that it has raised before it gives its verdict,
        # so without the second read, we could have the verdict and miss which rank raised.
        if not self.verdict and (verdict := read_verdict(store)):
            self._read_states(store, current=True)
            self.verdict = verdict
        if self.verdict and store.check(["fatal"]):
            self.fatal = True

    def _read_states(self, store: dist.Store, *, current: bool) -> None:
        positions, now = self._surveys.read(store, current=current), time.monotonic()
        for rank, beat, state in positions:
            # A slow survey may have been published after a later one.
            if rank != self.rank and beat > self._beats[rank]:
                self.others[rank], self._beats[rank], self._last_heard[rank] = state, beat, now
