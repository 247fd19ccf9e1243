"""Real updates on every backend and precision that nothing is known to stand in the way of."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

from stoke_like.status import BACKENDS
from stoke_like.tools import display
from stoke_like.tools.doctor.survey import Finding, Findings
from stoke_like.tools.ranks import output_of, run_ranks, timed_out

_TIMEOUT_SECONDS = 300
_NETWORK = "If the ranks cannot reach each other, unset GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."

Case = tuple[str, str]


def prove(findings: Findings, ranks: int, gpu: bool) -> None:
    """One start for each library, so that none depends on another's having been imported."""
    groups: dict[str, list[Case]] = defaultdict(list)
    for backend, precisions in findings.items():
        group = "single" if backend == "single" else BACKENDS[backend].library or "torch"
        groups[group] += [(backend, p) for p, found in precisions.items() if found.status == "ok"]
    for group, cases in groups.items():
        count = 1 if group == "single" else ranks
        while cases:
            with display.working(f"Trying {group} on {display.counted(count, 'rank')}"):
                results = _start(cases, count, gpu)
            for (backend, precision), finding in zip(cases, results, strict=False):
                findings[backend][precision] = finding
            cases = cases[len(results) :]


def _start(cases: list[Case], count: int, gpu: bool) -> list[Finding]:
    """The findings up to the first case that ends the ranks, or all if they never started."""
    with tempfile.TemporaryDirectory(prefix="stoke-like-doctor-") as name:
        folder = Path(name)
        task = {"cases": cases, "gpu": gpu, "timeout": _TIMEOUT_SECONDS}
        (folder / "task").write_text(json.dumps(task))
        unset = dict.fromkeys(["STOKE_BACKEND", "STOKE_PRECISION", "STOKE_GPU", "STOKE_CONFIG"], "")
        failure = run_ranks(f"{__package__}.rank", count, folder, unset)
        results = folder / "results"
        lines = results.read_text().splitlines() if results.exists() else []
        found = [_finding(case, json.loads(x)) for case, x in zip(cases, lines, strict=False)]
        if len(found) == len(cases):
            return found
        errors = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        if any(timed_out(output_of(folder, rank)) for rank in range(count)):
            failure = f"Not finished after {_TIMEOUT_SECONDS} s."
        elif errors:
            failure = errors[0].read_text()
        if not results.exists():
            return [Finding("broken", f"The ranks did not start: {failure}", _NETWORK)] * len(cases)
    return [*found, _finding(cases[len(found)], failure or "The ranks ended early.")]


def _finding(case: Case, problem: str) -> Finding:
    if not problem:
        return Finding("works")
    hint = BACKENDS[case[0]].install_hint
    fix = f"Install the library anew ({hint})" if hint else "Install torch anew"
    return Finding("broken", problem, f"{fix}, or use another backend or precision.")
