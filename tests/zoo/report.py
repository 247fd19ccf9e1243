"""A pytest plugin that prints the seed of the zoo's share, and counts the outcomes of its cells.

pyproject.toml loads it. As a conftest it would not reach the process that reports for xdist.
"""

import datetime
import os


def share_seed():
    """The number that chooses the cells of `make test`: ZOO_SEED, or else the ISO week."""
    return int(os.environ.get("ZOO_SEED") or datetime.date.today().isocalendar().week)


def pytest_report_header():
    return f"zoo: ZOO_SEED={share_seed()}"


def pytest_terminal_summary(terminalreporter):
    _count(terminalreporter, "zoo", "test_zoo.py::test_cell[")
    for kind in ("tensor", "context"):
        _count(terminalreporter, f"zoo, {kind}_parallel", f"test_cuts.py::test_cell[{kind}-")


def _count(terminalreporter, label, prefix):
    def cells(*outcomes):
        reports = [r for outcome in outcomes for r in terminalreporter.stats.get(outcome, [])]
        return {r.nodeid: r for r in reports if prefix in r.nodeid}

    failing = cells("failed", "error")
    passed = [report for key, report in cells("passed").items() if key not in failing]
    refused = sum(("outcome", "refused") in report.user_properties for report in passed)
    if passed or failing:
        line = f"{label}: {len(passed) - refused} exact, {refused} refused, {len(failing)} failing"
        # After pytest's own summary of the failures, which may be long.
        terminalreporter.config.add_cleanup(lambda: terminalreporter.write_line(line))
