"""Reports on checkpoints as tables: styled on a terminal, and one plain line a row in a pipe."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

_COLUMNS = {
    "tag": "tag",
    "condition": "condition",
    "optimizer_steps": "updates",
    "backend": "backend",
    "world_size": "ranks",
    "bytes": "size",
    "created": "created",
}
_STYLES = {"whole": "green", "unfinished": "yellow", "damaged": "red", "newer": "red"}


def show_checkpoints(rows: list[dict[str, Any]]) -> None:
    cells = [[_cell(key, row.get(key)) for key in _COLUMNS] for row in rows]
    _show(list(_COLUMNS.values()), cells)
    for row in rows:
        for problem in row["problems"]:
            print(problem)


def show_details(report: dict[str, Any]) -> None:
    hidden = ("tensors", "problems", "condition")
    _show(["field", "value"], [[k, _cell(k, v)] for k, v in report.items() if k not in hidden])
    if "tensors" in report:
        print()
        rows = [[key, t["dtype"], str(t["shape"])] for key, t in report["tensors"].items()]
        _show(["weight", "type", "shape"], rows)


def _cell(key: str, value: Any) -> str:
    if value is None:
        return "-"
    if key == "bytes":
        return decimal(value)
    return value if isinstance(value, str) else json.dumps(value)


def _show(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if sys.stdout.isatty():
        table = Table(*(Column(head, overflow="fold") for head in heads), box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
        Console().print(table)
        return
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    for row in (heads, *rows):
        print("  ".join(map(str.ljust, row, widths)).rstrip())
