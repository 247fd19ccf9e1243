"""Fillers, which keep the ranks in step when each has data of its own.

A filler is a copy of a real batch that counts as 0 samples. A rank that has run out gets fillers,
so that it still joins the collectives of the others.
"""

import copy
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any

import torch

from stoke_like.data.seeding import PrivateRandom
from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.runtime.nests import map_tensors

# What a rank has at a step of its pass.
_NOTHING, _TEMPLATE, _BATCH = range(3)


def gather_ints(communicator: Communicator, value: int) -> list[int]:
    """Return every rank's `value`, in rank order, at the cost of one small message on the host."""
    message = torch.zeros(communicator.size, dtype=torch.int64, device="cpu")
    message[communicator.rank] = value
    with communicator.call("a DataLoader's next batch"):
        communicator.sum_on_host(message)
    return message.tolist()


def with_fillers(
    batches: Iterable[tuple[Any, int]],
    communicator: Communicator,
    guaranteed: int = 0,
    first: tuple[Any, int] | None = None,
) -> Iterator[tuple[Any, int]]:
    """Yield `batches` of (data, samples), then fillers for as long as any rank has more.

    Every rank is known to have `guaranteed` batches, and those cost no message. A filler copies the
    rank's first batch of the epoch, or another rank's if this one has none. A resumed pass gives
    that batch as `first`: with another, dropout would draw another amount from its random stream.
    """
    if communicator.size == 1:
        yield from batches
        return
    template = None
    for step, batch in enumerate(chain(batches, repeat(None))):
        if step == 0 and (copied := first or batch):
            template, copied = _duplicate(copied[0]), None
        if step >= guaranteed:
            have = gather_ints(communicator, _BATCH if batch else _TEMPLATE if first else _NOTHING)
            if _BATCH not in have:
                return
            if step == 0 and _NOTHING in have:
                giver = next(rank for rank, what in enumerate(have) if what != _NOTHING)
                received = communicator.broadcast(template, giver)
                template = template if first or batch else received
        yield (_duplicate(template), 0) if batch is None else batch


def read_first(
    batches: Iterator[tuple[Any, int]], seed: int, *, resumed: bool
) -> tuple[tuple[Any, int] | None, Iterator[tuple[Any, int]]]:
    """Read the epoch's first batch, and return `first` for `with_fillers` and the pass's batches.

    A resumed pass reads that batch again, only to make fillers of it. It has random streams of its
    own, so that it gets the same augmentation then, and leaves the training's streams alone.
    """
    with PrivateRandom(seed):
        head = list(islice(batches, 1))
    if not resumed:
        return None, chain(iter(head), batches)
    return head[0] if head and head[0][1] else None, batches


def fillers_for_empty(
    batches: Iterable[tuple[Any, int]], first: tuple[Any, int] | None = None
) -> Iterator[tuple[Any, int]]:
    """Yield `batches` of (data, samples), with a filler for each that was collated to nothing.

    The loop would skip such a batch on this rank alone, or fail on it. `first` is as in
    `with_fillers`.
    """
    template, owed = first and first[0], 0
    for data, samples in batches:
        if samples and template is None:
            template = _duplicate(data)
        owed += not samples
        while owed and template is not None:
            owed -= 1
            yield _duplicate(template), 0
        if samples:
            yield data, samples
    if owed:
        raise StokeError(
            "collate_fn has left nothing of any of this rank's batches, so it cannot keep in step "
            "with the others. Take the bad samples out of the dataset."
        )


def _duplicate(data: Any) -> Any:
    """Copy a batch, since loops change theirs in place and a batch is recognised by its tensors."""
    return map_tensors(torch.clone, data, lambda o: copy.copy(o) if hasattr(o, "to") else o)
