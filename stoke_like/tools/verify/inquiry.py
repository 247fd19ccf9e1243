"""Which runs to make, and which of them the others are held to.

One process is the best reference, since it shares no code for communication with any backend. It
is not always a fair one: ranks draw their own random numbers, and may choose their own data. Then
the backends are held to one of themselves, under which those things are the same.
"""

import statistics
from collections.abc import Callable, Sequence

import attrs

from stoke_like.tools.display import counted
from stoke_like.tools.verify.comparison import (
    CAUSES,
    Comparison,
    causes_across_ranks,
    compare,
    own_causes,
)
from stoke_like.tools.verify.records import Play, Record, Task

_PLAYS: dict[Play, str] = {"accumulate": "more micro-batches", "widen": "larger micro-batches"}
# They need no other library. One is run, though not asked for, where a second opinion is missing.
_WITNESSES = ("ddp", "fsdp2")


@attrs.define
class Row:
    backend: str
    ranks: int
    record: Record
    #: reference, agrees, expected, differs, crashed or refused.
    status: str
    detail: str = ""
    comparison: Comparison | None = None

    @property
    def seconds(self) -> float | None:
        """Of the first Stoke that trained. The first update includes the warm-up."""
        for history in self.record.histories:
            if times := [snapshot.seconds for snapshot in history.snapshots[1:]]:
                return statistics.median(times[1:] or times)
        return None


@attrs.frozen
class Findings:
    rows: list[Row]
    reference: Row | None
    #: What the reference is and why, and then whatever else the reader should know.
    notes: list[str]


class Inquiry:
    def __init__(self, task: Task, run: Callable[[Task], Record], tolerance: float | None) -> None:
        self._task = task
        self._start = run
        self._tolerance = tolerance
        self._records: dict[tuple[str, Play], Record] = {}
        self._play: Play = "accumulate"
        #: Why one process is no fair reference.
        self._unfair: list[str] = []

    def conduct(self, backends: Sequence[str]) -> Findings:
        self._record("single")
        several = [name for name in backends if name != "single"]
        if backends == ["single"] and self._task.ranks > 1:
            several = ["ddp"]
        finished = [name for name in several if not self._record(name).error]
        name = self._choose_reference(finished)
        shown = [*([name] if name and name not in backends else []), *backends]
        shown += [other for other in several if other not in shown]
        rows = [self._row(backend, name) for backend in shown]
        reference = next((row for row in rows if row.backend == name), None)
        return Findings(rows, reference, self._notes(reference, finished) if reference else [])

    def _record(self, backend: str) -> Record:
        key = (backend, self._play if backend == "single" else "accumulate")
        if key not in self._records:
            self._records[key] = self._start(attrs.evolve(self._task, backend=backend, play=key[1]))
        return self._records[key]

    def _compare(self, reference: str, other: str) -> Comparison:
        return compare(self._record(reference), self._record(other), self._tolerance)

    def _agreeing(self, reference: str, others: Sequence[str]) -> list[str]:
        return [name for name in others if self._compare(reference, name).first is None]

    def _choose_reference(self, finished: list[str]) -> str | None:
        alone = not self._record("single").error
        if alone and (not finished or self._task.ranks == 1 or self._matches_one_process(finished)):
            return "single"
        if not finished:
            return None
        asked = len(finished)
        if asked == 1:
            witness = next(name for name in _WITNESSES if name not in finished)
            finished = finished if self._record(witness).error else [witness, *finished]
        # The most widely shared result, so that a fault under ddp is not blamed on the others.
        best = max(finished, key=lambda n: (len(self._agreeing(n, finished)), n == "ddp"))
        if alone:
            self._unfair = self._why_unfair(best, len(self._agreeing(best, finished)) > 1)
        if alone and not self._unfair:
            return "single"
        return finished[0] if asked == 1 else best

    def _matches_one_process(self, finished: list[str]) -> bool:
        for self._play in _PLAYS:
            single = self._record("single")
            if not single.error and self._agreeing("single", finished):
                return True
            if any(history.traits & {"dropout", "random"} for history in single.histories):
                break
        self._play = "accumulate"
        return False

    def _why_unfair(self, backend: str, confirmed: bool) -> list[str]:
        """Nothing if either way of playing the windows should have matched, and it is then kept."""
        reasons: list[str] = []
        for play in _PLAYS:
            single, other = self._records.get(("single", play)), self._record(backend)
            if single is None or single.error:
                continue
            first = compare(single, other, self._tolerance).first
            causes = causes_across_ranks(single, other, first, play) if first else []
            # A rate that only one backend has is that backend's fault.
            causes = [cause for cause in causes if confirmed or cause != "rate"]
            if not causes:
                self._play = play
                return []
            reasons += causes
        return [CAUSES[cause] for cause in dict.fromkeys(reasons)]

    def _row(self, backend: str, reference: str | None) -> Row:
        record = self._record(backend)
        row = Row(backend, 1 if backend == "single" else self._task.ranks, record, "agrees")
        if record.error or reference is None:
            row.status, row.detail = "refused" if record.refused else "crashed", record.error
            return row
        row.comparison = self._compare(reference, backend)
        first = row.comparison.first
        if first is None:
            row.status = "reference" if backend == reference else "agrees"
            return row
        causes = [CAUSES[cause] for cause in own_causes(self._record(reference), record, first)]
        causes = self._unfair if backend == "single" else causes
        # No cause explains weights that are not finite, which differ even from themselves.
        if causes and self._compare(backend, backend).first is None:
            row.status, row.detail = "expected", f"{'; '.join(causes)}."
        else:
            row.status, row.detail = "differs", f"{first.text}."
        return row

    def _notes(self, reference: Row, finished: list[str]) -> list[str]:
        task, histories = self._task, reference.record.histories
        ranks = counted(task.ranks, "rank")
        if reference.backend != "single":
            why = "; ".join(self._unfair) or f"it failed with {self._record('single').error}"
            notes = [f"Reference: {reference.backend} on {ranks}. One process is not, since {why}."]
        elif task.ranks > 1:
            how = _PLAYS[self._play]
            notes = [f"Reference: one process, which plays the windows of {ranks} as {how}."]
        else:
            notes = ["Reference: one process with no backend."]
        if reference.backend == "single" and len(finished) > 1:
            united = self._agreeing(finished[0], finished) == finished
            if united and not self._agreeing("single", finished):
                notes.append(
                    "The backends agree with one another, so look for something in the script "
                    "that depends on the number of ranks."
                )
        if any("batch norm" in history.traits for history in histories):
            notes.append(
                "The running statistics of batch norm depend on the number of ranks, and are not "
                "compared."
            )
        if any(history.updates < task.steps for history in histories):
            counts = " and ".join(str(history.updates) for history in histories)
            why = "The script ended early" if reference.record.ended else "Not every Stoke kept up"
            notes.append(f"{why}: {counts} of {counted(task.steps, 'update')} were compared.")
        if withheld := sorted(set().union(*(r.withheld for r in self._records.values()))):
            notes.append(f"Kept from your files: {', '.join(withheld)}.")
        return notes
