"""Exchanging scattered regions between the ranks, so that each writes consecutive elements.

A rank's piece of a row-wise matrix has a span in every row. Stored as they are, those would be
millions of entries in the index of a large model. So each holder of a tensor writes one span of it,
about as large as what it holds, and the others send it their columns of that span.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoke_like.checkpoint.snapshot import Part, RankSnapshot, check_complete, in_files
from stoke_like.parallel.communicator import Communicator, as_bytes
from stoke_like.parallel.holders import Holders
from stoke_like.parallel.regions import Region, Span

# The holders of each stored tensor, by its key, shape and type.
_Tensors = dict[tuple[str, tuple[int, ...], torch.dtype], Holders]


class Holding(NamedTuple):
    """A scattered region that one rank has of the stored tensor `key`."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    region: Region


class Plan:
    """Which spans each rank writes into each of its files, given all ranks' `holdings`."""

    def __init__(self, holdings: Sequence[Sequence[Holding]]) -> None:
        #: By key, each holder's region.
        self.regions: dict[str, dict[int, Region]] = collections.defaultdict(dict)
        forms = {}
        for rank, of_rank in enumerate(holdings):
            for key, shape, dtype, region in of_rank:
                self.regions[key][rank], forms[key] = region, (shape, dtype)
        spans: list[Part] = [[] for _ in holdings]
        # Wide types first, so that each tensor is aligned within its message.
        for key, (shape, dtype) in sorted(forms.items(), key=lambda item: -item[1][1].itemsize):
            # In this order a writer's span lies mostly with its own tensor group.
            holders = sorted(self.regions[key].items(), key=lambda item: item[1].bounds())
            sizes = [region.size for _, region in holders]
            check_complete(key, sum(sizes), shape)
            ends = [0, *itertools.accumulate(sizes[:-1]), math.prod(shape)]
            for (rank, _), (start, end) in zip(holders, itertools.pairwise(ends), strict=True):
                like = torch.empty(end - start, dtype=dtype, device="meta")
                spans[rank].append((key, start, like))
        #: For each rank, the spans in each of its files, on the meta device.
        self.files = [list(in_files(of_rank, len(spans))) for of_rank in spans]


def holdings_of(snapshot: RankSnapshot) -> list[Holding]:
    """What the other ranks must know of a snapshot's scattered regions."""
    return [
        Holding(key, tuple(snapshot.tensors[key]["shape"]), values.dtype, region)
        for key, region, values in snapshot.scattered
        if region.size
    ]


def _all_holdings(ranks: Communicator, snapshot: RankSnapshot) -> list[list[Holding]]:
    """Each rank's holdings. They travel as `Holders`, whose size does not grow with the ranks."""

    def merge(first: _Tensors, later: _Tensors) -> _Tensors:
        for form, holders in later.items():
            first.setdefault(form, Holders()).merge(holders)
        return first

    own = {held[:3]: Holders.of(held.region, ranks.rank) for held in holdings_of(snapshot)}
    holdings: list[list[Holding]] = [[] for _ in range(ranks.size)]
    for form, holders in ranks.merge_objects(own, merge).items():
        for rank, region in holders:
            holdings[rank].append(Holding(*form, region))
    return holdings


@contextlib.contextmanager
def regroup(ranks: Communicator, snapshot: RankSnapshot) -> Iterator[Iterator[Part]]:
    """A context that gives the spans of this rank's files, one file at a time.

    All ranks enter it together. A rank whose block fails still sends what the others wait for.
    """
    holdings = _all_holdings(ranks, snapshot) if snapshot.is_cut else []
    plan, own = Plan(holdings), {key: values for key, _, values in snapshot.scattered}
    rounds = itertools.zip_longest(*plan.files, fillvalue=[])
    files = (file for wanted in rounds if (file := _exchange(ranks, plan, own, wanted)))
    try:
        yield files
    except Exception:
        collections.deque(files, maxlen=0)
        raise


def _exchange(
    ranks: Communicator, plan: Plan, own: dict[str, Tensor], wanted: Sequence[Part]
) -> Part:
    """Give each rank the spans that it has `wanted`, with at most one message for each pair."""
    sent: dict[int, Tensor] = {}
    for writer, spans in enumerate(wanted):
        parts = [
            own[key][plan.regions[key][ranks.rank].clip(Span(start, len(like)))[0]]
            for key, start, like in spans
            if ranks.rank in plan.regions[key]
        ]
        if parts := [as_bytes(part.cpu()) for part in parts if part.numel()]:
            sent[writer] = parts[0] if len(parts) == 1 else torch.cat(parts)
    file: Part = []
    expected: dict[int, list[tuple[Region, int, Tensor]]] = collections.defaultdict(list)
    for key, start, like in wanted[ranks.rank]:
        # Zeros, because a gradient may have gaps.
        values = torch.zeros(len(like), dtype=like.dtype, device="cpu")
        file.append((key, start, values))
        for holder, region in plan.regions[key].items():
            if (part := region.clip(Span(start, len(like)))[1]).size:
                expected[holder].append((part, start, values))
    local = sent.pop(ranks.rank, None)
    sending = [ranks.links.start_sending(message, to) for to, message in sent.items()]
    for holder, places in expected.items():
        sizes = [part.size * values.itemsize for part, _, values in places]
        if holder != ranks.rank or (message := local) is None:
            message = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
            ranks.receive(message, holder)
        for (part, start, values), data in zip(places, message.split(sizes), strict=True):
            part.write(values, data.view(values.dtype), start)
    for work in sending:
        ranks.links.finish(work)
    return file
