"""Sizes and counts as people write them, such as 80GB or 7.5B. It needs no torch."""

import math
from collections.abc import Mapping

COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in [("", 1000), ("b", 1000), ("ib", 1024)]
}


def quantity(text: str, units: Mapping[str, int]) -> int | None:
    """Read a number with one of these units. None if it is no such thing, or is less than 1."""
    text = text.strip().lower()
    digits = text.rstrip("kmgtib")
    try:
        value = float(digits) * units[text[len(digits) :]]
    except (ValueError, KeyError):
        value = math.nan
    return round(value) if 1 <= value < 1e21 else None


def size(count: float) -> str:
    """Write a number of bytes with its unit, in powers of 1000."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.95 or unit == "TB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
