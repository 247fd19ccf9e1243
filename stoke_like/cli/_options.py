"""Parsers for the values of options. None needs torch, so that `--help` answers at once."""

import argparse
import difflib
import math
from collections.abc import Callable, Collection, Mapping

from stoke_like.units import BYTES, COUNTS, quantity


def whole_number(low: int, high: float = math.inf) -> Callable[[str], int]:
    """Return a parser of whole numbers from `low` to `high`, both included."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"expected a whole number {span}, got {text!r}")
        return int(text)

    return parse


def add_cut_options(parser: argparse.ArgumentParser, default: str) -> None:
    """Declare the sizes of tensor and context parallelism. `default` is for the help."""
    for kind, shared in [("tensor", "each block's matrices"), ("context", "each sequence")]:
        parser.add_argument(
            f"--{kind}-parallel",
            type=whole_number(1),
            metavar="N",
            help=f"how many ranks share {shared} (default: {default})",
        )


def positive_number(text: str) -> float:
    """Parse a finite number above 0."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return number


def large_count(text: str) -> int:
    """Parse a count such as 7.5e9, 7.5B or 350M."""
    return _quantity(text, COUNTS, "7.5e9 or 7.5B")


def byte_size(text: str) -> int:
    """Parse a size such as 80GB or 24GiB into bytes."""
    return _quantity(text, BYTES, "80GB or 24GiB")


def _quantity(text: str, units: Mapping[str, int], example: str) -> int:
    if (value := quantity(text, units)) is None:
        raise argparse.ArgumentTypeError(f"expected a size such as {example}, got {text!r}")
    return value


def name_among(known: Collection[str]) -> Callable[[str], str]:
    """Return a parser of one of the `known` names, which suggests the nearest for a misspelling.

    Its message has the words of `configs.checks.one_of`, which needs torch.
    """

    def parse(text: str) -> str:
        if text in known:
            return text
        folded = {name.lower(): name for name in known}
        nearest = difflib.get_close_matches(text.strip().lower(), folded, n=1)
        meant = f'; did you mean "{folded[nearest[0]]}"?' if nearest else ""
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(known)}, not {text!r}{meant}")

    return parse


def names_among(known: Collection[str]) -> Callable[[str], list[str]]:
    """Return a parser of `known` names between commas, which drops those that are repeated."""
    return lambda text: [*dict.fromkeys(name_among(known)(x.strip()) for x in text.split(","))]
