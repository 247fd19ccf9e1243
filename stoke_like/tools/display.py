"""Output that is styled on a terminal, and one plain line a row in a pipe."""

import contextlib
import sys
import textwrap
from collections.abc import Container, Iterator, Sequence
from typing import Literal

from stoke_like.units import size as size

_STYLES = {
    **dict.fromkeys(["agrees", "ok", "whole", "works", "yes"], "green"),
    **dict.fromkeys(["expected", "missing", "refused", "unfinished"], "yellow"),
    **dict.fromkeys(["broken", "crashed", "damaged", "differs", "newer", "no"], "red"),
    **dict.fromkeys(["-", "reference"], "dim"),
}
_WIDTH = 100


def table(heads: Sequence[str], rows: Sequence[Sequence[str]], right: Container[int] = ()) -> None:
    """Print a table. `right` has the numbers of the columns that hold figures."""
    if sys.stdout.isatty():
        _styled_table(heads, rows, right)
        return
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    for row in (heads, *rows):
        cells = [
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        print("  ".join(cells).rstrip())


def _styled_table(
    heads: Sequence[str], rows: Sequence[Sequence[str]], right: Container[int]
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    styled = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, head in enumerate(heads):
        justify: Literal["left", "right"] = "right" if index in right else "left"
        styled.add_column(head, justify=justify, overflow="fold", no_wrap=not index)
    for row in rows:
        styled.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
    Console().print(styled)


def paragraph(text: str) -> None:
    """Print text, wrapped on a terminal. In a pipe it stays one line, so that grep finds it."""
    if sys.stdout.isatty():
        text = textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
    print(text)


@contextlib.contextmanager
def working(text: str) -> Iterator[None]:
    """Show that work is under way, on the standard error so that results stay apart from it."""
    if not sys.stderr.isatty():
        print(f"{text}...", file=sys.stderr, flush=True)
        yield
        return
    from rich.console import Console

    with Console(stderr=True).status(text, refresh_per_second=4):
        yield


def counted(number: int, noun: str) -> str:
    """Write a number with its noun, as in "1 rank" or "2 ranks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
