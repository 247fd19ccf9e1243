"""How large and how deep a checkpoint's JSON and values may be, so that a refusal is quick."""

import argparse
import collections
import json
from collections.abc import Collection
from typing import Any

import numpy as np

from stoke_like.checkpoint.storage import Folder
from stoke_like.errors import CheckpointError
from stoke_like.runtime.nests import parts_of

MANIFEST_BYTES = 2**25
STATE_BYTES = 2**31
RANK_BYTES = 2**26
INDEX_BYTES = 2**26
JSON_LEVELS = 500
VALUE_LEVELS = 100
VALUE_ITEMS = 50_000_000

_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_PIECE = 2**20
_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})


class LimitError(CheckpointError):
    """A file or a value is larger or deeper than a checkpoint may have it."""


def check_size(what: object, size: int, limit: int) -> None:
    """Raise `LimitError` if the file `what` has more than `limit` bytes."""
    if size > limit:
        raise LimitError(f"{what} has {size} bytes, and the limit is {limit >> 20} MiB.")


def read_limited(folder: Folder, name: str, limit: int) -> bytes:
    """Return the content of a file, or raise `LimitError` without reading it."""
    check_size(folder / name, folder.size(name), limit)
    return folder.read(name)


def parse_json(what: object, data: bytes) -> Any:
    """Return the value in the file `what`. Deep nesting is refused before the parser recurses."""
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_STRUCTURE)
    level, in_text = 0, False
    for start in range(0, len(structure), _PIECE):
        marks = np.frombuffer(structure[start : start + _PIECE], np.uint8)
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_text
        levels = level + np.cumsum(_STEPS[marks] * ~quoted)
        if levels.max() > JSON_LEVELS:
            raise LimitError(f"{what} is nested deeper than the limit of {JSON_LEVELS} levels.")
        level, in_text = levels[-1], quoted[-1]
    return json.loads(data)


def check_value(value: Any, where: str) -> None:
    """Raise `LimitError` if `value` holds itself, or has too many levels or items.

    A container that occurs twice is stored twice, but is measured only once.
    """
    # Each has its container, so that the id is not used again. None marks one that is open.
    known: dict[int, tuple[Any, tuple[int, int] | None]] = {}

    def measure(item: Any, level: int) -> tuple[int, int]:
        if id(item) in known:
            if (result := known[id(item)][1]) is None:
                raise LimitError(f"{where} has a {type(item).__name__} that holds itself.")
            return result
        parts = _parts(item)
        if not parts:
            return 0, 0
        known[id(item)] = item, None
        levels, items = 1, len(parts)
        if level < VALUE_LEVELS and items <= VALUE_ITEMS:
            for part in parts:
                if type(part) not in _ATOMS:
                    inner_levels, inner_items = measure(part, level + 1)
                    levels, items = max(levels, inner_levels + 1), items + inner_items
        if level + levels > VALUE_LEVELS:
            raise LimitError(f"{where} is nested deeper than the limit of {VALUE_LEVELS} levels.")
        if items > VALUE_ITEMS:
            raise LimitError(
                f"{where} has more items than the limit of {VALUE_ITEMS:,}. Put long lists of "
                f"numbers into a tensor, which counts as one."
            )
        known[id(item)] = item, (levels, items)
        return levels, items

    measure(value, 0)


def _parts(item: Any) -> Collection[Any]:
    if isinstance(item, (list, tuple, set, frozenset, collections.deque)):
        return item
    if isinstance(item, dict):
        return [*item.values(), *(key for key in item if type(key) not in _ATOMS)]
    parts = parts_of(item) or {}
    if parts or isinstance(item, argparse.Namespace):
        parts |= getattr(item, "__dict__", {})
    return parts.values()
