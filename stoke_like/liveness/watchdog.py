"""A thread that ends a wait which cannot finish.

A rank that is blocked in a collective cannot raise, and under NCCL it may be blocked anywhere
after the call. So the thread prints the diagnosis and ends the process.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from types import CodeType

from torch.distributed import distributed_c10d

from stoke_like.liveness.failures import diagnose, print_line
from stoke_like.liveness.heartbeat import Heartbeat
from stoke_like.liveness.pauses import Pauses
from stoke_like.liveness.positions import describe

# How long the main thread gets to raise a proper error before the process is ended.
_GRACE_SECONDS = 3.0
_TICK_SECONDS = 0.2

#: Libraries' functions that wait for other ranks with no time-out of their own.
ENDLESS_WAITS: set[CodeType] = set()


class Watchdog:
    """Watches the thread that makes it, and ends the process if that waits in vain.

    `asynchronous` says that collectives return before they finish, as NCCL's do. A rank then counts
    as waiting whenever another has not yet made its latest call.
    """

    def __init__(self, heartbeat: Heartbeat, *, asynchronous: bool) -> None:
        self._heartbeat = heartbeat
        self._asynchronous = asynchronous
        self._stopping = threading.Event()
        self._main_thread = threading.get_ident()
        # Seconds at the same call: in all, since another rank is known to have failed or left,
        # and within a wait that has no time-out.
        self._stalled = self._since_failure = self._in_library = 0.0
        self._pauses = Pauses(heartbeat.state)
        self._thread = threading.Thread(target=self._watch, name="stoke-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Tell the thread to end, and wait a moment for it."""
        self._stopping.set()
        self._thread.join(_TICK_SECONDS)
        self._pauses.close()

    def _watch(self) -> None:
        seen, last = self._snapshot(), time.monotonic()
        while not self._stopping.wait(_TICK_SECONDS):
            # A long gap means that this process was suspended, perhaps with the whole job.
            elapsed, last = min(time.monotonic() - last, 5 * _TICK_SECONDS), time.monotonic()
            if self._pauses.follow():
                continue
            if seen != self._snapshot():
                seen = self._snapshot()
                self._stalled = self._since_failure = self._in_library = 0.0
            self._stalled += elapsed
            verdict = self._why_end(elapsed)
            if verdict and seen == self._snapshot() and not self._stopping.is_set():
                self._end_process(verdict)

    def _snapshot(self) -> tuple[int, int, bool]:
        """Return the parts of the call state that change whenever the rank makes progress."""
        state = self._heartbeat.state
        return state.count, state.depth, state.waiting

    def _in_endless_wait(self) -> bool:
        """Whether a thread is in a library's wait that has no time-out of its own."""
        # Keep code objects only. The frames include this one, and that cycle would keep the other
        # threads' tensors alive.
        running = {thread: frame.f_code for thread, frame in sys._current_frames().items()}
        if running.get(self._main_thread) in ENDLESS_WAITS:
            return True
        # NCCL connects within a group's first collective, which its time-out does not cover. That
        # may be on any thread, since a backward on CUDA has one of its own.
        files = (code.co_filename for code in running.values())
        return self._asynchronous and distributed_c10d.__file__ in files

    def _why_end(self, elapsed: float) -> str | None:
        """Advance the timers by `elapsed`, and return the reason to end the process, if any."""
        heartbeat, state = self._heartbeat, self._heartbeat.state
        late = self._stalled > state.timeout - _TICK_SECONDS
        inside = state.depth > 0 or state.waiting
        if state.waiting:
            # While it compares a call, the main thread raises by itself, unless the store hangs.
            return heartbeat.timed_out() if self._stalled > state.timeout + 1.5 else None
        behind = heartbeat.behind()
        if not inside and not (self._asynchronous and behind):
            # The script's own work may take any time, as long as the run is alive.
            return diagnose(heartbeat) if heartbeat.fatal and late else None
        if heartbeat.verdict or any(other.ended for other in behind):
            self._since_failure += elapsed
            if late or self._since_failure > _GRACE_SECONDS:
                return diagnose(heartbeat)
        self._in_library = self._in_library + elapsed if self._in_endless_wait() else 0.0
        if self._in_library > state.timeout - _TICK_SECONDS:
            return heartbeat.timed_out()
        if not late:
            return None
        if behind or any(
            not other.ended and heartbeat.silence(rank) > max(state.timeout / 3, 2)
            for rank, other in heartbeat.others.items()
        ):
            return heartbeat.timed_out()
        if heartbeat.overdue != state.count:
            # They may all be working, as in a long compilation. If one of them waits, the
            # library's own time-out ends it, and NCCL's leaves no chance to print_line this.
            heartbeat.overdue = state.count
            print_line(
                f"rank {heartbeat.rank} has made no progress for {state.timeout:g} s: "
                f"{describe(heartbeat.describe_ranks())}."
            )
        return None

    def _end_process(self, verdict: str) -> None:
        heartbeat = self._heartbeat
        try:
            # In case the store hangs, or the main thread holds the lock of an output stream.
            threading.Timer(_GRACE_SECONDS, os._exit, [1]).start()
            frame = sys._current_frames().get(self._main_thread)
            frames = traceback.extract_stack(frame) if frame else []
            print_line(f"rank {heartbeat.rank} stops", verdict, frames)
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            heartbeat.report_failure(verdict, fatal=True)
            heartbeat.stop()
        finally:
            os._exit(1)
