"""Catching ranks that make different collective calls, before the calls are made.

Every rank numbers its calls and predicts each from the calls before it. A call that was predicted
goes ahead with no communication, so a steady loop costs no store operation. For any other call, the
rank posts the name in the store and waits until all ranks have posted theirs for comparison. Ranks
that have agreed so far predict alike, so in any disagreement at least one rank mispredicts, and it
raises before it sends anything.
"""

import os
import sys
import time
from collections.abc import Hashable
from types import TracebackType

import torch.distributed as dist

from stoke_like.errors import StokeError
from stoke_like.liveness.failures import FollowOnError, diagnose, disagreement, explain
from stoke_like.liveness.heartbeat import Heartbeat
from stoke_like.liveness.pauses import across_a_pause
from stoke_like.liveness.positions import CallState, describe
from stoke_like.liveness.watchdog import Watchdog
from stoke_like.runtime.stores import poll_pause

# This many calls after an update each get a prediction of their own. Later ones share the last.
_PREDICTED_CALLS = 256
_AGREED, _ABANDONED = "agreed", "abandoned"


class Lockstep:
    """Checks that this process makes the same collective calls as the other ranks.

    Put `with lockstep.call(name, timeout):` around each call, from one thread at a time. It starts
    the process's heartbeat and watchdog, whose classes explain `store_on_main` and `asynchronous`.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        world_size: int,
        timeout: float,
        *,
        store_on_main: bool = False,
        asynchronous: bool = False,
    ) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._pid = os.getpid()
        self._state = CallState(timeout=timeout)
        self.heartbeat = Heartbeat(store, rank, world_size, self._state, on_main=store_on_main)
        self._watchdog = Watchdog(self.heartbeat, asynchronous=asynchronous)
        # For each context: the name that is expected, and one that came once in its place.
        self._predicted: dict[Hashable, str] = {}
        self._mispredicted: dict[Hashable, str] = {}
        self._last_update = self._outer = self._advice = ""
        self._since_update = self._inner = self._last_compared = 0

    def call(self, name: str, timeout: float, *, ends_update: bool = False) -> "Lockstep":
        """Check and open the call `name`, and return the context manager that closes it.

        A call is predicted from the last call that ended an update, the number of calls since, and
        the call before. One that is made inside another is checked as by `note`.
        """
        state = self._state
        state.timeout = timeout
        if state.depth:
            self.note(name)
        else:
            context = (self._last_update, self._since_update, self._outer)
            self._outer, self._inner, self._advice = name, 0, ""
            self._since_update = min(self._since_update + 1, _PREDICTED_CALLS)
            if ends_update:
                self._last_update, self._since_update = name, 0
            self._check(context, name)
        state.depth += 1
        return self

    @property
    def is_in_call(self) -> bool:
        """Whether a call is open."""
        return self._state.depth > 0

    def note(self, name: str, advice: str = "") -> None:
        """Check a collective within the open call, such as the gather of one block's parameters.

        `advice` replaces the usual advice in the error, if the ranks disagree within this call.
        """
        self._inner += 1
        self._advice = advice or self._advice
        self._check((self._outer, self._inner), name)

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        state = self._state
        better = None
        try:
            if error is not None and state.depth == 1:
                better = explain(error, self.heartbeat)
        finally:
            state.depth -= 1
        if better is not None:
            raise better from error

    def close(self) -> None:
        """Stop both threads, and tell the others that this rank has ended. A fork does nothing."""
        if os.getpid() != self._pid:
            return
        self._watchdog.stop()
        # `with Stoke(...)` cuts the connections before the exception is shown.
        error = sys.exception()
        own = isinstance(error, Exception) and not isinstance(error, FollowOnError)
        if own and not self.heartbeat.verdict:
            self._state.raised = type(error).__name__
        self.heartbeat.stop()

    def _reset_predictions(self) -> None:
        self._predicted, self._mispredicted = {}, {}
        self._last_update = self._outer = ""
        self._since_update = self._inner = 0

    def _check(self, context: Hashable, name: str) -> None:
        """Count the call, and compare it with the other ranks unless `context` predicts it."""
        state = self._state
        state.name = name
        if self._predicted.get(context) == name:
            state.count += 1
            if self._mispredicted:
                self._mispredicted.pop(context, None)
            return
        # In this order, so that no heartbeat shows the call as made without a comparison.
        state.last_compared, state.waiting = state.count + 1, True
        state.count += 1
        try:
            self._compare_names(name, self._predicted.get(context))
        finally:
            state.waiting = False
        # It takes two equal mispredictions in a row to replace a prediction. Otherwise an
        # occasional call would cost two comparisons: its own, and that of the usual call after it.
        if context in self._predicted and self._mispredicted.get(context) != name:
            self._mispredicted[context] = name
        else:
            self._predicted[context] = name
            self._mispredicted.pop(context, None)

    def _compare_names(self, name: str, predicted: str | None) -> None:
        """Post `name`, and raise unless all ranks post the same. The last to arrive compares."""
        store, key = self._store, f"comparison/{self._state.count}"
        try:
            self._require_store()
            store.set(f"{key}/{self._rank}", name)
            if store.add(f"{key}/arrived", 1) == self._world_size:
                keys = [f"{key}/{rank}" for rank in range(self._world_size)]
                posted = across_a_pause(store.multi_get, keys)
                calls = describe({r: f"is in {call.decode()}" for r, call in enumerate(posted)})
                outcome = disagreement(calls, self._advice) if len(set(posted)) > 1 else _AGREED
                store.compare_set(f"{key}/outcome", "", outcome)
            outcome = self._wait(f"{key}/outcome", predicted)
            if outcome == _AGREED:
                self._delete_last_comparison()
                return
        except dist.DistError as error:
            calls = describe(self.heartbeat.describe_ranks())
            raise FollowOnError(f"Another rank or its launcher is gone: {calls}.") from error
        # The ranks' histories differ now, and a script may catch the error and go on.
        self._reset_predictions()
        raise StokeError(outcome)

    def _require_store(self) -> None:
        if not self.heartbeat.connected:
            raise FollowOnError(diagnose(self.heartbeat))

    def _wait(self, key: str, predicted: str | None) -> str:
        """Wait for the comparison's outcome under `key`, and raise if it is abandoned."""
        store, heartbeat = self._store, self.heartbeat
        waited, last = 0.0, time.monotonic()
        next_check = min(heartbeat.interval, self._state.timeout)
        while not store.check([key]):
            time.sleep(pause := poll_pause(waited, self._world_size))
            # A long gap means that this process was suspended, perhaps with the whole job.
            waited, last = waited + min(time.monotonic() - last, 1 + pause), time.monotonic()
            self._require_store()
            if waited < next_check:
                continue
            next_check = min(waited + heartbeat.interval / 4, self._state.timeout)
            if self._why_never_complete(predicted, waited) is None:
                continue
            # The message is to say where the ranks are now.
            heartbeat.refresh()
            error = self._why_never_complete(predicted, waited)
            # The first outcome stands, also for a rank that arrives after it.
            if error and store.compare_set(key, "", _ABANDONED).decode() == _ABANDONED:
                heartbeat.report_failure(str(error))
                raise error
        outcome = across_a_pause(store.get, key).decode()
        if outcome == _ABANDONED:
            time.sleep(heartbeat.interval)  # for the verdict to follow
            heartbeat.refresh()
            raise FollowOnError(diagnose(heartbeat) or heartbeat.timed_out())
        return outcome

    def _why_never_complete(self, predicted: str | None, waited: float) -> StokeError | None:
        """Return the error to raise, once it is certain that the comparison cannot finish."""
        heartbeat, count = self.heartbeat, self._state.count
        passed = [rank for rank, other in heartbeat.others.items() if other.passed(count)]
        if passed and not heartbeat.verdict:
            calls = heartbeat.describe_ranks() | dict.fromkeys(passed, f"is in {predicted}")
            return StokeError(disagreement(describe(calls), self._advice))
        if cause := diagnose(heartbeat):
            shown_elsewhere = heartbeat.verdict or any(o.raised for o in heartbeat.others.values())
            return FollowOnError(cause) if shown_elsewhere else StokeError(cause)
        return StokeError(heartbeat.timed_out()) if waited >= self._state.timeout else None

    def _delete_last_comparison(self) -> None:
        """Delete the previous comparison's keys. All ranks are past it, so none reads them."""
        if self._last_compared:
            shared = ["arrived", "outcome"] if self._rank == 0 else []
            for part in [str(self._rank), *shared]:
                self._store.delete_key(f"comparison/{self._last_compared}/{part}")
        self._last_compared = self._state.count
