"""Noticing that the ranks hold different splits or shuffles of what should be one dataset.

No sample is read through the dataset's `__getitem__`, which may augment at random, use up a random
stream, or open a file that workers must open for themselves. What is compared is the tables that
it reads from: each list, array or tensor inside the dataset that has an entry for each sample.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn

from stoke_like.data.fingerprint import fingerprint
from stoke_like.data.samplers import length_of
from stoke_like.parallel.communicator import Communicator
from stoke_like.runtime.nests import parts_of
from stoke_like.runtime.warning import warn_the_script

# How many entries of a table are compared, how many parts of anything else, and how deep.
_ENTRIES, _PARTS, _DEPTH, _TABLES = 24, 32, 6, 64
_TABLE_TYPES = (list, tuple, range, np.ndarray, Tensor)

Tables = dict[str, list[int | None]]


def warn_if_ranks_differ(dataset: Any, communicator: Communicator, *, indices_only: bool) -> None:
    """Compare the ranks' datasets, of which they take their shares by index. All ranks call it.

    With `indices_only`, the user has said that they are the same, and only subsets are compared.
    """
    length = length_of(dataset)
    tables = dict(islice(_tables(dataset, "dataset", length, _DEPTH, set()), _TABLES))
    reports: list[tuple[int | None, Tables]] = communicator.gather_objects((length, tables))
    if any(theirs != length for theirs, _ in reports):
        return
    for path in reports[0][1]:
        entries = zip(*(theirs[path] for _, theirs in reports if path in theirs), strict=False)
        # None is a place in a cache that a rank has not filled.
        differs = any(len(set(entry) - {None}) > 1 for entry in entries)
        if differs and (path.endswith(".indices") or not indices_only):
            warn_the_script(
                f"The ranks hold different datasets: `{path}` differs. Each takes its share by "
                f"index, so samples are repeated and lost, and a test split is trained on. Split "
                f"and shuffle with one seed on all ranks, as in random_split(..., generator="
                f"torch.Generator().manual_seed(0)). Pass shard=False if each rank has data of its "
                f"own, or shard=True if they differ only by augmentation."
            )
            return


def _tables(
    item: Any, path: str, length: int | None, depth: int, met: set[int]
) -> Iterator[tuple[str, list[int | None]]]:
    """Yield each table of `length` entries in `item`, with the digests of some of its entries."""
    if not depth or id(item) in met or isinstance(item, (str, bytes, type, nn.Module)):
        return
    met.add(id(item))
    size = _size(item)
    if size and size == length and (read := _reader(item)):
        places = sorted({(size - 1) * i // (_ENTRIES - 1) for i in range(_ENTRIES)})
        try:
            entries = [read(place) for place in places]
            yield path, [None if e is None else fingerprint(_sketch(e, 4)) for e in entries]
        except Exception:  # A table that cannot be read like this says nothing.
            return
        if not isinstance(item, (list, tuple)) or size > _PARTS:
            return
    if isinstance(item, (list, tuple, dict)):
        pairs = item.items() if isinstance(item, dict) else enumerate(item)
        parts = [(f"{path}[{key!r}]", part) for key, part in islice(pairs, _PARTS)]
    elif isinstance(item, _TABLE_TYPES) or callable(item):
        return
    else:
        parts = [(f"{path}.{name}", part) for name, part in getattr(item, "__dict__", {}).items()]
    for name, part in parts:
        # A dataset inside this one, as in a Subset, has tables of its own length.
        is_dataset = name.endswith(".dataset") or (
            hasattr(type(part), "__getitem__") and not isinstance(part, (*_TABLE_TYPES, Mapping))
        )
        yield from _tables(part, name, _size(part) if is_dataset else length, depth - 1, met)


def _size(item: Any) -> int | None:
    try:
        return length_of(item)
    except Exception:  # Such as a file that is closed.
        return None


def _reader(table: Any) -> Callable[[int], Any] | None:
    """Return what reads an entry of `table` without running the user's code, if anything does."""
    kind = type(table)
    if isinstance(table, list):
        return partial(list.__getitem__, table)
    if isinstance(table, _TABLE_TYPES):
        return lambda place: table[place]
    if hasattr(kind, "iloc"):
        return lambda place: table.iloc[place : place + 1].to_numpy().tolist()
    if hasattr(kind, "with_format") and hasattr(kind, "column_names"):
        # Hugging Face's Dataset, without the transform that it may have been given.
        raw = table.with_format(None)
        return lambda place: raw[place]
    return None


def _sketch(entry: Any, depth: int) -> Any:
    """Return a little of `entry`, without what may differ between hosts that hold the same data."""
    if isinstance(entry, (Tensor, np.ndarray, np.generic)):
        flat = entry.reshape(-1)
        entry = flat[:: max(1, len(flat) // _PARTS) | 1][:_PARTS].tolist()
    if isinstance(entry, os.PathLike) or (isinstance(entry, str) and entry.startswith(os.sep)):
        return os.path.basename(entry)
    if isinstance(entry, float):
        return f"{entry:.3g}"
    if isinstance(entry, (str, bytes, int)):
        return entry
    if not depth:
        return None
    if isinstance(entry, (list, tuple)):
        return [_sketch(part, depth - 1) for part in entry[:_PARTS]]
    parts = parts_of(entry) or getattr(entry, "__dict__", {})
    return [_sketch(parts[key], depth - 1) for key in sorted(parts, key=str)[:_PARTS]]
