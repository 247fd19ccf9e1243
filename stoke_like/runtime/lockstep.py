"""Catching ranks that make different collective calls, before the calls are made.

Every rank numbers its calls and predicts each from the calls before it. A call that was
predicted goes ahead with no communication. A rank whose call is a surprise first waits, in the
store, until all ranks have posted the same surprise. Ranks that have agreed so far predict
alike, so in any disagreement at least one rank is surprised, and it raises.
"""

import time
from collections.abc import Hashable
from types import TracebackType

import torch.distributed as dist

from stoke_like.errors import StokeError
from stoke_like.runtime.heartbeat import Heartbeat, Position, describe

# Calls since the last update that get a prediction of their own. Later ones share the last.
_HORIZON = 256
_TRANSPORT_FAILURES = ("gloo", "nccl", "connection reset", "connection closed", "timed out")
_WAY_OUT = (
    "Every rank must make these calls in the same order: move the call out of any branch on the "
    "rank, and draw batches from s.DataLoader, which gives all ranks the same number."
)


class Lockstep:
    """The calls of one process. `call(name)` opens one, and `with` closes it."""

    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._position = Position()
        self._heartbeat = Heartbeat(store, rank, world_size, self._position)
        self._predicted: dict[Hashable, str] = {}
        self._doubted: dict[Hashable, str] = {}
        self._last_update = self._outer = self._advice = ""
        self._since_update = self._inner = 0
        self._last_meeting: int | None = None

    def call(self, name: str, timeout: float, *, ends_update: bool = False) -> "Lockstep":
        position = self._position
        position.timeout = timeout
        if position.depth:
            self.note(name)
        else:
            context = (self._last_update, self._since_update, self._outer)
            self._outer, self._inner = name, 0
            self._since_update = min(self._since_update + 1, _HORIZON)
            if ends_update:
                self._last_update, self._since_update = name, 0
            self._agree(context, name)
        position.depth += 1
        return self

    def note(self, name: str, advice: str = "") -> None:
        """A collective within the open call, such as the gather of one block's parameters."""
        self._inner += 1
        self._advice = advice or self._advice
        self._agree((self._outer, self._inner), name)

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._position.depth -= 1
        if error is not None and not self._position.depth and _is_transport_failure(error):
            reports = self._heartbeat.settled_reports()
            raise StokeError(f"Another rank is gone: {describe(reports)}.") from error

    def close(self) -> None:
        self._heartbeat.stop()

    def _agree(self, context: Hashable, name: str) -> None:
        position = self._position
        if self._predicted.get(context) == name:
            position.advance(name)
            if self._doubted:
                self._doubted.pop(context, None)
            return
        position.meeting = position.count + 1
        position.advance(name)
        try:
            self._meet(position.count, name, self._predicted.get(context))
        finally:
            position.meeting = None
        # One surprise does not replace a prediction, or an occasional call would cost two meetings.
        if context in self._predicted and self._doubted.get(context) != name:
            self._doubted[context] = name
        else:
            self._predicted[context] = name
            self._doubted.pop(context, None)

    def _meet(self, count: int, name: str, predicted: str | None) -> None:
        store, key = self._store, f"meeting/{count}"
        try:
            store.set(f"{key}/{self._rank}", name)
            if store.add(f"{key}/arrived", 1) == self._world_size:
                posted = store.multi_get([f"{key}/{rank}" for rank in range(self._world_size)])
                calls = {rank: f"is in {call.decode()}" for rank, call in enumerate(posted)}
                store.set(f"{key}/outcome", describe(calls) if len(set(posted)) > 1 else "agreed")
            self._wait(f"{key}/outcome", count, predicted)
            outcome = store.get(f"{key}/outcome").decode()
            self._forget_last_meeting()
        except dist.DistError as error:
            raise StokeError(
                f"Rank {self._rank} is in {name}, and the process that held the store is gone."
            ) from error
        self._last_meeting = count
        if outcome != "agreed":
            raise StokeError(self._disagreement(outcome))

    def _wait(self, key: str, count: int, predicted: str | None) -> None:
        start = time.monotonic()
        look_at = start + self._heartbeat.interval
        while not self._store.check([key]):
            now = time.monotonic()
            time.sleep(min(0.02, 1e-4 + (now - start) / 10))
            if now < look_at:
                continue
            look_at = now + self._heartbeat.interval
            verdict = self._verdict(count, predicted, now - start)
            if verdict is not None and not self._store.check([key]):
                self._heartbeat.condemn(verdict)
                raise StokeError(verdict)

    def _verdict(self, count: int, predicted: str | None, waited: float) -> str | None:
        """Why the meeting at call number `count` will never be complete, once that is certain."""
        reports = self._heartbeat.reports()
        calls = {rank: str(report) for rank, report in reports.items()}
        passed = [r for r, report in reports.items() if report.passed(count)]
        if passed:
            return self._disagreement(describe(calls | dict.fromkeys(passed, f"is in {predicted}")))
        if any(report.ended for report in reports.values()):
            return self._disagreement(describe(calls))
        if waited > self._position.timeout:
            return self._heartbeat.timed_out(reports)
        return None

    def _disagreement(self, calls: str) -> str:
        advice = self._advice if self._inner and self._advice else _WAY_OUT
        return f"The ranks disagree: {calls}. {advice}"

    def _forget_last_meeting(self) -> None:
        """All ranks have come to a later meeting, so none reads the last one's keys again."""
        if self._last_meeting is not None:
            shared = ["arrived", "outcome"] if self._rank == 0 else []
            for part in [str(self._rank), *shared]:
                self._store.delete_key(f"meeting/{self._last_meeting}/{part}")


def _is_transport_failure(error: BaseException) -> bool:
    if isinstance(error, StokeError) or not isinstance(error, RuntimeError):
        return False
    return any(sign in str(error).lower() for sign in _TRANSPORT_FAILURES)
