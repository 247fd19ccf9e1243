"""Real updates on every backend and precision that nothing is known to stand in the way of."""

from collections import defaultdict
from functools import partial

from stoke_like.catalog import BACKENDS, CUT_VARIABLES
from stoke_like.launcher.calls import call_on_ranks
from stoke_like.tools import display
from stoke_like.tools.doctor.survey import Finding, Findings
from stoke_like.tools.doctor.updates import Case, try_cases

_TIMEOUT_SECONDS = 300
_NETWORK = "If the ranks cannot reach each other, unset GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."


def prove(findings: Findings, ranks: int, gpu: bool) -> None:
    """Try each case whose finding is ok, and replace that finding with the result.

    Each library gets ranks of its own, so that none depends on another's having been imported.
    After a case that ends the ranks, new ones take the rest.
    """
    groups: dict[str, list[Case]] = defaultdict(list)
    for backend, precisions in findings.items():
        group = "single" if backend == "single" else BACKENDS[backend].library or "torch"
        groups[group] += [(backend, p) for p, found in precisions.items() if found.status == "ok"]
    for group, cases in groups.items():
        count = 1 if group == "single" else ranks
        while cases:
            with display.working(f"Trying {group} on {display.counted(count, 'rank')}"):
                results = _try_on_ranks(cases, count, gpu)
            for (backend, precision), finding in zip(cases, results, strict=False):
                findings[backend][precision] = finding
            cases = cases[len(results) :]


def _try_on_ranks(cases: list[Case], count: int, gpu: bool) -> list[Finding]:
    """Start ranks once, and return the findings up to the first case that ends them.

    If the ranks never meet, every case is broken.
    """
    flags = ["STOKE_BACKEND", "STOKE_PRECISION", "STOKE_GPU", "STOKE_CONFIG"]
    unset = dict.fromkeys([*flags, *CUT_VARIABLES.values()], "")
    # A Stoke gives up sooner than its rank is ended, so that it can say what it waited for.
    call = partial(try_cases, cases=cases, gpu=gpu, timeout=_TIMEOUT_SECONDS / 3)
    outcome = call_on_ranks(call, count, unset, timeout=_TIMEOUT_SECONDS)
    results = outcome.results()
    found = [_finding(*pair) for pair in zip(cases, results.get(0, []), strict=False)]
    if len(found) == len(cases):
        return found
    failure = outcome.failure
    if outcome.timed_out_output:
        failure = f"Not finished after {_TIMEOUT_SECONDS} s."
    elif outcome.error:
        failure = " ".join(outcome.error.summary.split())
    if not results:
        return [Finding("broken", f"The ranks did not start: {failure}", _NETWORK)] * len(cases)
    return [*found, _finding(cases[len(found)], failure or "The ranks ended early.")]


def _finding(case: Case, problem: str) -> Finding:
    if not problem:
        return Finding("works")
    info = BACKENDS[case[0]]
    hint = info.install_hint
    fix = (
        f"Install the library anew ({hint})" if hint else f"Install {info.library or 'torch'} anew"
    )
    return Finding("broken", problem, f"{fix}, or use another backend or precision.")
