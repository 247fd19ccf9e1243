"""Types of options, for commands that start without torch."""

import argparse
import difflib
import math
from collections.abc import Callable, Collection


def whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return number


def name_among(known: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text in known:
            return text
        meant = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(text, known, 1))
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(known)}.{meant}")

    return parse


def names_among(known: Collection[str]) -> Callable[[str], list[str]]:
    """Separated by commas."""
    return lambda text: [*dict.fromkeys(name_among(known)(x.strip()) for x in text.split(","))]
