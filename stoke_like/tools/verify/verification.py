"""Which runs to make, and which of them the others are held to.

One process is the best reference, since it shares no code for communication with any backend. It
cuts nothing, and first stands in for N data ranks with N times as many micro-batches in a window.
If no backend agrees with that, as when a scheduler is stepped for each batch, it takes
micro-batches N times as large.

One process is not always a fair reference: ranks draw their own random numbers, and may choose
their own data. Then the backends are held to one of themselves, under which those things are the
same. That is the one with which most others agree, and `ddp` among equals. A lone backend is held
to `ddp`, and `ddp` by itself to `fsdp2`.

The weights alone choose the reference. `peers` then judges the buffers and evaluation outputs.
"""

import functools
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
from stoke_like.tools.verify.outputs import Findings, compare_outputs
from stoke_like.tools.verify.peers import judge_outputs
from stoke_like.tools.verify.records import Record, SingleProcessMode, Task

_MODES: dict[SingleProcessMode, str] = {
    "accumulate": "more micro-batches",
    "widen": "larger micro-batches",
}
# Where only one backend has finished and one process disagrees with it, one of these is run too,
# though not asked for. They need no other library.
_SECOND_OPINIONS = ("ddp", "fsdp2")


@attrs.define
class Row:
    """One backend's run and the verdict on it: a row of the report."""

    backend: str
    ranks: int
    record: Record
    #: reference, agrees, expected, differs, crashed or refused.
    status: str
    detail: str = ""
    comparison: Comparison | None = None

    @property
    def seconds(self) -> float | None:
        """The median time of an update, for the first Stoke that trained.

        The first update includes the warm-up, and counts only if there is no other.
        """
        for history in self.record.histories:
            if times := [snapshot.seconds for snapshot in history.snapshots[1:]]:
                return statistics.median(times[1:] or times)
        return None


@attrs.frozen
class Report:
    """All that `verify` has found. It has no reference if no run finished."""

    rows: list[Row]
    reference: Row | None
    #: What the reference is and why, and then whatever else the reader should know.
    notes: list[str]


class Verification:
    """The runs of one `verify` command, and the choice of their reference.

    `run_task` makes a run. Each is made when it is first needed, and only once.
    """

    def __init__(
        self, task: Task, run_task: Callable[[Task], Record], tolerance: float | None
    ) -> None:
        self._task = task
        self._run_task = run_task
        self._tolerance = tolerance
        self._records: dict[tuple[str, SingleProcessMode], Record] = {}
        self._mode: SingleProcessMode = "accumulate"
        #: Why one process is no fair reference.
        self._why_not_single: list[str] = []

    @property
    def group_size(self) -> int:
        """What the number of ranks must be a multiple of, which takes a run to find out."""
        return self._record("single").group_size

    def run(self, backends: Sequence[str]) -> Report:
        """Run the script on these backends and on what they need as a reference, and judge them."""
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
        if reference is None:
            return Report(rows, None, [])
        of_outputs = self._judge_outputs(rows, reference.backend)
        return Report(rows, reference, self._notes(reference, finished) + of_outputs)

    def _judge_outputs(self, rows: list[Row], reference: str) -> list[str]:
        """Correct the rows whose buffers or evaluation outputs differ, and return notes on that."""

        @functools.cache
        def outputs(ours: str, theirs: str) -> Findings:
            across = ours == "single" and self._task.ranks > 1
            records = self._record(ours), self._record(theirs)
            return compare_outputs(*records, self._tolerance, across_ranks=across)

        def second_opinion() -> str | None:
            shown = [row.backend for row in rows]
            name = next((name for name in _SECOND_OPINIONS if name not in shown), None)
            return name if name and self._row(name, reference).status == "agrees" else None

        agreeing = [row for row in rows if row.status in ("reference", "agrees")]
        names = [row.backend for row in agreeing if row.backend != "single"]
        verdicts = judge_outputs(reference, names, outputs, second_opinion)
        for row in agreeing:
            if row.comparison and (first := verdicts.faults.get(row.backend)):
                row.status, row.detail = "differs", f"{first.text}. The weights agree."
                row.comparison = attrs.evolve(row.comparison, first=first)
        if verdicts.added:
            rows.append(self._row(verdicts.added, reference))
        return verdicts.notes

    def _record(self, backend: str) -> Record:
        """Return a backend's record, and make its run first if that has not been made."""
        key = (backend, self._mode if backend == "single" else "accumulate")
        if key not in self._records:
            self._records[key] = self._run_task(
                attrs.evolve(self._task, backend=backend, mode=key[1])
            )
        return self._records[key]

    def _compare(self, reference: str, other: str) -> Comparison:
        return compare(self._record(reference), self._record(other), self._tolerance)

    def _agreeing(self, reference: str, others: Sequence[str]) -> list[str]:
        return [name for name in others if self._compare(reference, name).first is None]

    def _choose_reference(self, finished: list[str]) -> str | None:
        """Name the backend that the others are held to. `finished` has the distributed ones."""
        alone = not self._record("single").error
        if alone and (not finished or self._task.ranks == 1 or self._matches_one_process(finished)):
            return "single"
        if not finished:
            return None
        asked = len(finished)
        if asked == 1:
            second = next(name for name in _SECOND_OPINIONS if name not in finished)
            finished = finished if self._record(second).error else [second, *finished]
        # The most widely shared result, so that a fault under ddp is not blamed on the others.
        best = max(finished, key=lambda n: (len(self._agreeing(n, finished)), n == "ddp"))
        if alone:
            self._why_not_single = self._excuses_for_single(
                best, len(self._agreeing(best, finished)) > 1
            )
        if alone and not self._why_not_single:
            return "single"
        return finished[0] if asked == 1 else best

    def _matches_one_process(self, finished: list[str]) -> bool:
        """Look for a mode in which one process agrees with some backend, and keep that mode."""
        for self._mode in _MODES:
            single = self._record("single")
            if not single.error and self._agreeing("single", finished):
                return True
            if any(history.traits & {"dropout", "random"} for history in single.histories):
                break
        self._mode = "accumulate"
        return False

    def _excuses_for_single(self, backend: str, confirmed: bool) -> list[str]:
        """Return the reasons why one process cannot be expected to match `backend`.

        There are none if it should have matched in either mode, and that mode is then kept.
        `confirmed` says that another backend agrees with `backend`.
        """
        reasons: list[str] = []
        for mode in _MODES:
            single, other = self._records.get(("single", mode)), self._record(backend)
            if single is None or single.error:
                continue
            first = compare(single, other, self._tolerance).first
            causes = causes_across_ranks(single, other, first, mode) if first else []
            # A rate that only one backend has is that backend's fault.
            causes = [cause for cause in causes if confirmed or cause != "rate"]
            if not causes:
                self._mode = mode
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
        causes = self._why_not_single if backend == "single" else causes
        # No cause explains weights that are not finite, which differ even from themselves.
        if causes and self._compare(backend, backend).first is None:
            row.status, row.detail = "expected", f"{'; '.join(causes)}."
        else:
            row.status, row.detail = "differs", f"{first.text}."
        return row

    def _notes(self, reference: Row, finished: list[str]) -> list[str]:
        """Say what the reference is and why, and what was not compared."""
        task, histories = self._task, reference.record.histories
        ranks = counted(task.ranks, "rank")
        if reference.backend != "single":
            why = (
                "; ".join(self._why_not_single) or f"it failed with {self._record('single').error}"
            )
            notes = [f"Reference: {reference.backend} on {ranks}. One process is not, since {why}."]
        elif task.ranks == self.group_size > 1:
            notes = ["Reference: one process with the uncut model."]
        elif self.group_size > 1:
            groups = counted(task.ranks // self.group_size, "data rank")
            how = f"which plays the windows of {groups} as {_MODES[self._mode]}"
            notes = [f"Reference: one process with the uncut model, {how}."]
        elif task.ranks > 1:
            how = _MODES[self._mode]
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
        if any(history.updates < task.steps for history in histories):
            counts = " and ".join(str(history.updates) for history in histories)
            why = "The script ended early" if reference.record.ended else "Not every Stoke kept up"
            notes.append(f"{why}: {counts} of {counted(task.steps, 'update')} were compared.")
        if any("unrounded" in history.traits for history in histories):
            notes.append(
                "The optimizer iterates in bfloat16, which magnifies rounding. It ran in fp32 "
                "here, so that a small fault cannot hide in that noise."
            )
        if withheld := sorted(set().union(*(r.withheld for r in self._records.values()))):
            notes.append(f"Kept from your files: {', '.join(withheld)}.")
        return notes
