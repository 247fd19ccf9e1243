"""A user's own sampler: drawing from it, telling it the epoch, and seeing how ranks share it."""

import copy
import math
import operator
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, pairwise
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from stoke_like.data.fingerprint import fingerprint
from stoke_like.data.order import chunks
from stoke_like.data.seeding import PrivateRandom, mix


def length_of(thing: Any) -> int | None:
    try:
        return len(thing) if isinstance(thing, Sized) else None
    except (TypeError, NotImplementedError, OverflowError):
        return None


def layers_of(sampler: Any) -> list[Any]:
    """A sampler and those inside it, as a BatchSampler holds one."""
    layers: list[Any] = []
    while sampler is not None and not any(sampler is layer for layer in layers):
        layers.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return layers


class _Told(int):
    """An epoch that the loader set, as opposed to the same number set by the user."""

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class EpochListeners:
    """The samplers, or the stream, that have a `set_epoch`."""

    def __init__(self, candidates: Iterable[Any]) -> None:
        self._listeners = [c for c in candidates if callable(getattr(c, "set_epoch", None))]
        self._seen: list[Any] = [0] * len(self._listeners)

    def set_by_user(self) -> int | None:
        """The epoch that someone else has set since the last look."""
        before, self._seen = self._seen, [getattr(x, "epoch", None) for x in self._listeners]
        for old, new in zip(before, self._seen, strict=True):
            if hasattr(new, "__index__") and (type(new) is not type(old) or new != old):
                return int(new)
        return None

    def tell(self, epoch: int) -> None:
        for listener in self._listeners:
            listener.set_epoch(_Told(epoch))
        self.set_by_user()


class UserSampler:
    """A sampler, or with `batched` a batch sampler, whose draws depend on seed and epoch."""

    def __init__(self, sampler: Iterable[Any], batched: bool) -> None:
        self.sampler = sampler
        self.batched = batched
        self.layers = layers_of(sampler)
        self.distributed = next(
            (s for s in self.layers if hasattr(s, "num_replicas") and hasattr(s, "rank")), None
        )
        generators = [getattr(layer, "generator", None) for layer in self.layers]
        self._generators = {
            g: g.initial_seed() for g in generators if isinstance(g, torch.Generator)
        }

    def deals_in_turn(self, rank: int, world_size: int) -> bool:
        """Whether this is torch's own deal, in which item i of one order goes to rank i % size."""
        sampler = self.sampler
        return (
            isinstance(sampler, DistributedSampler)
            and type(sampler).__iter__ is DistributedSampler.__iter__
            and (sampler.rank, sampler.num_replicas) == (rank, world_size)
        )

    def draw(self, seed: int, epoch: int, salt: int = 0) -> Iterator[Any]:
        return self._draw(self.sampler, seed, epoch, salt)

    def preview(self, seed: int, dataset_length: int) -> list[Any]:
        """The first indices, in a form that can be sent and compared. None is used up."""
        # Enough that two unrelated shuffles of the dataset are all but sure to share an index.
        enough = max(1024, 8 * math.isqrt(dataset_length))
        once = isinstance(self.sampler, Iterator) and not isinstance(self.sampler, Sized)
        items = self._draw(self.sampler if once else self._stand_in(), seed, 0, 0)
        drawn: list[Any] = []
        indices: list[Any] = []
        for item in items:
            drawn.append(item)
            indices.extend(item if self.batched else [item])
            if len(indices) >= enough:
                break
        if once:
            self.sampler = _Resumed(chain(drawn, items), self.sampler)
        return [_comparable(index) for index in indices]

    def _stand_in(self) -> Any:
        """A shallow copy, so that a sampler which counts its passes does not count this one."""
        copies = [copy.copy(layer) for layer in self.layers]
        for outer, inner in pairwise(copies):
            if "sampler" in getattr(outer, "__dict__", ()):
                vars(outer)["sampler"] = inner
        return copies[0]

    def _draw(self, sampler: Any, seed: int, epoch: int, salt: int) -> Iterator[Any]:
        own = {
            generator: mix(first, epoch, salt) if epoch or salt else first
            for generator, first in self._generators.items()
        }
        random = PrivateRandom(mix(seed, epoch, salt, "sampler"), own)
        # Batches are copied, since some batch samplers refill one list.
        runs = chunks(map(list, chain(sampler)), 64) if self.batched else chunks(sampler, 1024)

        def next_run() -> list[Any]:
            with random:
                return next(runs, [])

        return chain.from_iterable(iter(next_run, []))


class _Resumed:
    """An iterator whose previewed items come first, once."""

    def __init__(self, first: Iterator[Any], sampler: Iterable[Any]) -> None:
        self._first: Iterator[Any] | None = first
        self._sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        first, self._first = self._first, None
        return iter(self._sampler) if first is None else first


def _comparable(index: Any) -> int:
    try:
        return operator.index(index)
    except TypeError:
        return fingerprint(index)
