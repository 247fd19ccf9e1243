"""A thread that tells the other ranks where this one is, and ends a wait that cannot finish.

A rank that is blocked in a collective cannot raise, and under NCCL it may be blocked anywhere
after the call. So the thread prints the diagnosis and ends the process.
"""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Mapping

import attrs
import torch.distributed as dist

_INTERVAL = 0.5
# How long the main thread gets to raise a proper error before the process is ended.
_GRACE = 3.0


@attrs.define
class Position:
    """How far a rank has come through the calls that all ranks make."""

    count: int = 0
    name: str = "Stoke()"
    depth: int = 0
    meeting: int | None = None
    timeout: float = 600.0
    ended: bool = False
    beat: int = 0

    def advance(self, name: str) -> None:
        self.name = name
        self.count += 1

    def passed(self, count: int) -> bool:
        """Whether the rank went ahead with call number `count`."""
        return self.count > count or (self.count == count and self.meeting != count)

    def __str__(self) -> str:
        if self.ended:
            return f"ended after {self.name}"
        return f"is in {self.name}" if self.depth or self.meeting else f"is past {self.name}"


def describe(doings: Mapping[int, object]) -> str:
    """One line for all ranks, with those that do the same thing named together."""
    ranks: dict[str, list[int]] = {}
    for rank, doing in sorted(doings.items()):
        ranks.setdefault(str(doing), []).append(rank)
    return "; ".join(
        f"rank {members[0]}"
        + (f" (and {_listed(members[1:])})" if len(members) > 1 else "")
        + f" {doing}"
        for doing, members in ranks.items()
    )


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return ", ".join(map(str, ranks[:8])) + more


class Heartbeat:
    interval = _INTERVAL

    def __init__(self, store: dist.Store, rank: int, world_size: int, position: Position) -> None:
        # A connection of its own: the main thread may hold the first in a blocking wait.
        self._store = store.clone()
        self._rank = rank
        self._world_size = world_size
        self._position = position
        self._last_beats: dict[int, tuple[int, float]] = {}
        self._stopping = threading.Event()
        self._pid = os.getpid()
        self._publish()
        self._thread = threading.Thread(target=self._run, name="stoke-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return
        self._stopping.set()
        self._thread.join()
        self._position.ended = True
        with contextlib.suppress(dist.DistError):
            self._publish()

    def reports(self) -> dict[int, Position]:
        """Each rank's last published position."""
        keys = {rank: f"position/{rank}" for rank in range(self._world_size)}
        if not self._store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        values = self._store.multi_get(list(keys.values()))
        reports = dict.fromkeys(range(self._world_size), Position(name="its start"))
        reports |= {rank: Position(*json.loads(v)) for rank, v in zip(keys, values, strict=True)}
        now = time.monotonic()
        for rank, report in reports.items():
            if self._last_beats.get(rank, (None,))[0] != report.beat:
                self._last_beats[rank] = (report.beat, now)
        return reports | {self._rank: self._position}

    def settled_reports(self) -> dict[int, str]:
        """What each rank does, after a wait that is long enough to tell the dead ones."""
        own = {self._rank: f"is in {self._position.name}"}
        try:
            self.reports()
            time.sleep(2.5 * _INTERVAL)
            return self._doings(self.reports()) | own
        except dist.DistError:
            return own

    def timed_out(self, reports: dict[int, Position]) -> str:
        return (
            f"Timed out after {self._position.timeout:g} s: {describe(self._doings(reports))}. "
            f"If a rank is only slow there, pass a larger timeout to Stoke."
        )

    def condemn(self, verdict: str) -> None:
        """Tell the ranks that are blocked in a collective why it will not finish."""
        self._store.set("verdict", verdict)

    def _doings(self, reports: dict[int, Position]) -> dict[int, str]:
        return {
            rank: f"was last seen in {report.name}"
            if self._silence(rank) > 2 * _INTERVAL and not report.ended
            else str(report)
            for rank, report in reports.items()
        }

    def _silence(self, rank: int) -> float:
        return 0.0 if rank == self._rank else time.monotonic() - self._last_beats[rank][1]

    def _publish(self) -> None:
        self._position.beat += 1
        self._store.set(f"position/{self._rank}", json.dumps(attrs.astuple(self._position)))

    def _run(self) -> None:
        position = self._position
        seen, since = None, time.monotonic()
        while not self._stopping.wait(_INTERVAL):
            if seen != (position.count, position.depth):
                seen, since = (position.count, position.depth), time.monotonic()
            try:
                self._publish()
                # In a meeting the main thread watches the clock itself, and can raise.
                verdict = None if position.meeting else self._judge(time.monotonic() - since)
            except dist.DistError:
                return
            if verdict is not None and seen == (position.count, position.depth):
                sys.stderr.write(f"stoke_like: rank {self._rank} stops. {verdict}\n")
                sys.stderr.flush()
                os._exit(1)

    def _judge(self, stalled: float) -> str | None:
        position = self._position
        if stalled > _GRACE and position.depth and self._store.check(["verdict"]):
            return self._store.get("verdict").decode()
        if stalled < position.timeout / 2:
            return None
        reports = self.reports()
        if stalled < position.timeout - _INTERVAL:
            return None
        waiting = any(
            report.count < position.count
            or (position.depth and not report.ended and self._silence(rank) > position.timeout / 3)
            for rank, report in reports.items()
        )
        if not waiting:
            return None
        verdict = self.timed_out(reports)
        self.condemn(verdict)
        return verdict
