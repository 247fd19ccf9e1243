"""Check that a script gives the same results on every backend.

Runs the unchanged script for a few updates on each backend, from the same weights and data, and
compares the parameters and buffers after each update, and what the model returns in evaluation.
The script's own choice of backend and device is set aside, and its checkpoints are neither read nor
written. Everything after the script's name goes to the script.

  stoke-like verify train.py
  stoke-like verify --backends ddp,deepspeed-zero3 --steps 10 -n 4 train.py --lr 0.1
  stoke-like verify --tensor-parallel 2 --context-parallel 2 train.py

Exit status: 0 if all agree or differ for an expected cause such as dropout, 1 if one differs or
crashes, 2 for bad usage.
"""

from __future__ import annotations

import argparse
import json
import math
import textwrap
from typing import TYPE_CHECKING, Any

import attrs

from stoke_like.catalog import BACKENDS, PRECISIONS
from stoke_like.cli._options import (
    add_cut_options,
    name_among,
    names_among,
    positive_number,
    whole_number,
)
from stoke_like.launcher.script import checked_command
from stoke_like.launcher.sizes import sizes_problem
from stoke_like.tools import display

if TYPE_CHECKING:
    from stoke_like.tools.verify.records import Record, Task
    from stoke_like.tools.verify.verification import Report, Row

_OUTPUT_LINES = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.usage = "%(prog)s [options] (script.py | -m module) [args ...]"
    add = parser.add_argument
    add(
        "--backends",
        type=names_among(BACKENDS),
        metavar="A,B,...",
        help=f"among {', '.join(BACKENDS)} (default: all that are installed)",
    )
    add(
        "--steps", type=whole_number(1), default=5, metavar="K", help="updates to make (default: 5)"
    )
    add(
        "-n",
        type=whole_number(1),
        metavar="N",
        help="ranks (default: one group of a cut, or else 2, or 1 with a single GPU)",
    )
    add(
        "--precision",
        type=name_among(PRECISIONS),
        metavar="P",
        help=f"{', '.join(PRECISIONS)} (default: the script's choice; fp32 is the sharpest check)",
    )
    add_cut_options(parser, "the script's choice")
    add("--gpu", action="store_true", help="run on CUDA, one device per rank (default: the CPU)")
    add(
        "--tolerance",
        type=positive_number,
        metavar="T",
        help="the difference allowed in a parameter, as a share of the distance that it has moved "
        "(default: 0.005 in fp32, 0.25 in 16 bits)",
    )
    add(
        "--timeout",
        type=positive_number,
        default=600,
        metavar="SECONDS",
        help="for each run (default: 600)",
    )
    add("--json", action="store_true", help="print the results as JSON")
    add("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    add("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(args: argparse.Namespace) -> int:
    """Make the runs, report on them, and return the exit status."""
    if args.script in ([], ["--"]):
        raise argparse.ArgumentError(None, "name the script, as in: stoke-like verify train.py")

    from stoke_like.tools.verify.records import Task
    from stoke_like.tools.verify.verification import Verification

    tensor, context = args.tensor_parallel, args.context_parallel
    if args.n and (problem := sizes_problem(args.n, tensor, context)):
        raise argparse.ArgumentError(None, problem)
    group = (tensor or 1) * (context or 1)
    task = Task(
        command=checked_command(args.script, module=args.module),
        module=args.module,
        steps=args.steps,
        ranks=_ranks(args.n or (group if group > 1 else None), args.gpu),
        precision=args.precision,
        gpu=args.gpu,
        timeout=min(args.timeout, 1e8),
        tensor_parallel=tensor,
        context_parallel=context,
    )
    backends = _backends(args.backends, args.precision, tensor or 1)
    verification = Verification(task, _announced_run, args.tolerance)
    if task.ranks % (group := verification.group_size):
        if args.n:
            problem = f"the script's cuts need groups of {group} ranks. Pass -n {group}."
            raise argparse.ArgumentError(None, problem)
        task = attrs.evolve(task, ranks=_ranks(group, args.gpu))
        verification = Verification(task, _announced_run, args.tolerance)
    report = verification.run(backends)
    # Settings that a backend cannot take are a failure only if that backend was asked for.
    bad = {"differs", "crashed", *(["refused"] if args.backends or not report.reference else [])}
    failed = [row.backend for row in report.rows if row.status in bad]
    if args.json:
        print(json.dumps(_as_json(report, task, failed), indent=2))
    else:
        _show(report, failed)
    return 1 if failed else 0


def _ranks(asked: int | None, gpu: bool) -> int:
    """Choose the number of ranks, which on CUDA need a device each."""
    if not gpu:
        return asked or 2
    import torch

    devices = torch.cuda.device_count()
    if devices < (asked or 1):
        seen = display.counted(devices, "GPU")
        raise argparse.ArgumentError(
            None, f"--gpu needs a device for each rank; torch sees {seen}."
        )
    return asked or min(2, devices)


def _backends(asked: list[str] | None, precision: str | None, tensor: int) -> list[str]:
    """Return the backends that can run, and refuse one that was asked for and cannot."""
    from stoke_like.validation.machine import is_installed

    usable = []
    for name in asked or BACKENDS:
        info, problem = BACKENDS[name], None
        if info.library and not is_installed(info.library):
            install = info.install_hint or f"pip install {info.library}"
            problem = f"{name} needs {info.library}. Run: {install}"
        elif precision and not PRECISIONS[precision].runs_on(BACKENDS[name]):
            problem = f"{precision} cannot run on {name}."
        elif tensor > 1 and not info.cuts_tensors:
            problem = f"--tensor-parallel {tensor} is not supported with {name}."
        else:
            usable.append(name)
        if problem and asked:
            raise argparse.ArgumentError(None, problem)
    if not usable:
        raise argparse.ArgumentError(None, f"no installed backend can run {precision}.")
    return usable


def _announced_run(task: Task) -> Record:
    from stoke_like.tools.verify.runs import run_task

    with display.working(f"Running {task.backend} on {display.counted(task.processes, 'rank')}"):
        return run_task(task)


def _show(report: Report, failed: list[str]) -> None:
    heads = ["backend", "ranks", "result", "difference", "time per update", "peak memory"]
    display.table(heads, [_cells(row) for row in report.rows], right={1, 3, 4, 5})
    if report.notes:
        print()
    for note in report.notes:
        display.paragraph(note)
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in report.rows:
        if row.detail:
            groups.setdefault((row.status, row.detail), []).append(row)
    for (status, detail), rows in groups.items():
        verb = "differs as expected" if status == "expected" else status
        print()
        display.paragraph(f"{', '.join(row.backend for row in rows)} {verb}: {detail}")
        if status == "crashed" and (lines := rows[0].record.output.splitlines()):
            print(textwrap.indent("\n".join(lines[-_OUTPUT_LINES:]), "    "))
    compared = any(row.status == "agrees" for row in report.rows)
    passed = "Passed." if compared else "Passed, but no two runs could be held to each other."
    print(f"\nFailed: {', '.join(failed)}." if failed else f"\n{passed}")


def _cells(row: Row) -> list[str]:
    compared = row.comparison if row.status != "reference" else None
    seconds, peak = row.seconds, row.record.peak_bytes
    return [
        row.backend,
        str(row.ranks),
        row.status,
        "-" if compared is None else f"{compared.largest:.1e}" if compared.largest else "0",
        "-" if seconds is None else f"{seconds * 1000:,.1f} ms",
        display.size(peak) if peak else "-",
    ]


def _as_json(report: Report, task: Task, failed: list[str]) -> dict[str, Any]:
    return {
        "ok": not failed,
        "steps": task.steps,
        "reference": report.reference and report.reference.backend,
        "notes": report.notes,
        "backends": {row.backend: _row_as_json(row) for row in report.rows},
    }


def _row_as_json(row: Row) -> dict[str, Any]:
    largest = row.comparison.largest if row.comparison else math.inf
    first = row.comparison and row.comparison.first
    place = first and {
        "stoke": first.stoke + 1,
        "update": first.update,
        "parameter": first.parameter,
    }
    return {
        "status": row.status,
        "detail": row.detail,
        "ranks": row.ranks,
        "updates": [history.updates for history in row.record.histories],
        "difference": largest if math.isfinite(largest) else None,
        "first_difference": place,
        "seconds_per_update": row.seconds,
        "peak_bytes": row.record.peak_bytes or None,
        "output": row.record.output if row.status == "crashed" else None,
    }
