"""The benchmarks' rows as Markdown.

A row has a `label`, and `ratios` to a hand-written loop's cost, or `cells` by column, or a `text`.
"""

from common import Row


def table(rows: list[Row]) -> str:
    """One table, with a list of the texts and of the missed targets below it."""
    cells = {row["label"]: _cells(row) for row in rows if "ratios" in row or "cells" in row}
    columns = list(dict.fromkeys(name for own in cells.values() for name in own))
    lines = [["Case", *columns], ["---"] * (len(columns) + 1)]
    lines += [[label, *(own.get(name, "") for name in columns)] for label, own in cells.items()]
    notes = [f"- {row['label']}: {row['text']}" for row in rows if "text" in row]
    notes += [
        f"- {row['label']}: {median:.3f} is above its limit of {row['target']:.2f}"
        for row in rows
        if row.get("target") and (median := row["ratios"]["stoke_like"][1]) > row["target"]
    ]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes])


def _cells(row: Row) -> dict[str, str]:
    cells = {}
    if "ratios" in row:
        cells[row.get("base", "By hand")] = _amount(row)
        cells |= {name: _ratio(quartiles) for name, quartiles in row["ratios"].items()}
    for name, value in row.get("cells", {}).items():
        cells[name] = f"{value:,}" if isinstance(value, int | float) else value or ""
    return cells


def _ratio(quartiles: list[float]) -> str:
    low, median, high = quartiles
    return f"{median:.2f}" + (f" ({low:.2f}-{high:.2f})" if high > low else "")


def _amount(row: Row) -> str:
    if "bytes" in row:
        return f"{row['bytes'] / 1e6:.0f} MB"
    milliseconds = 1e3 * row["seconds"] / row.get("per", 1)
    return f"{milliseconds:.{2 if milliseconds < 10 else 0}f} ms"
