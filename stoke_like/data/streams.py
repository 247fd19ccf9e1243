"""Batches from an iterable dataset."""

import time
from collections.abc import Generator, Iterator
from itertools import chain, islice
from typing import Any

import attrs
import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    IterDataPipe,
    get_worker_info,
    graph_settings,
)

from stoke_like.data.collating import Collator
from stoke_like.data.fillers import fillers_for_empty, gather_ints, read_first, with_fillers
from stoke_like.data.fingerprint import fingerprint, plain_attributes
from stoke_like.data.order import Split
from stoke_like.data.passes import Ordering, Pass, Position
from stoke_like.data.placement import Placement
from stoke_like.data.seeding import PrivateRandom, mix, seed_host
from stoke_like.data.workers import Workers, set_worker_info
from stoke_like.errors import StokeError
from stoke_like.runtime.warning import warn_the_script

# The slots of a reader's `control`: the pass's seed and epoch, how many ranks share the stream,
# which worker's batch is next, and from _SKIP on, how many samples each worker skips.
_SEED, _EPOCH, _RANKS, _TURN, _SKIP = range(5)


class _Reader(IterableDataset[Any]):
    """The inner loader's dataset, which reads the stream and collates this rank's share.

    It yields each batch with its real samples, the worker, that worker's position, and a checksum
    by which the ranks see that they still read the same stream.

    Its settings for a pass are in `control`, which lies in shared memory where running workers can
    see it. While the number of ranks that share the stream is still 0 there, it yields the
    fingerprint of its first batch and waits, so that comparing the ranks uses up no sample.
    """

    def __init__(
        self, loader: DataLoader[Any], split: Split, rank: int, ranks: int, compare: bool
    ) -> None:
        self.dataset: Any = loader.dataset
        #: For a stream that the ranks share, and for one per rank.
        self.collators = Collator(loader, ranks, False), Collator(loader, ranks, True)
        self.batched = loader.batch_size is not None
        self.split, self.rank, self.ranks, self.compare = split, rank, ranks, compare
        self.in_worker = loader.num_workers > 0
        slots = _SKIP + max(1, loader.num_workers)
        self.control = torch.zeros(slots, dtype=torch.int64, device="cpu")
        if self.in_worker:
            self.control.share_memory_()

    def __iter__(self) -> Iterator[Any]:
        seed, epoch = int(self.control[_SEED]), int(self.control[_EPOCH])
        worker = self._prepare(seed, epoch)
        random = PrivateRandom(seed + worker)
        samples: Iterator[Any] = chain(self.dataset)  # Not started before `random` is in force.
        if not self.control[_RANKS]:
            with random:
                first = list(islice(samples, self.split.size))
            yield fingerprint(first) if first else 0
            while not self.control[_RANKS]:
                time.sleep(0.001)
            samples = chain(first, samples)
        split = attrs.evolve(self.split, ranks=int(self.control[_RANKS]))
        position = int(self.control[_SKIP + worker])
        if worker < self.control[_TURN]:
            yield None  # torch always asks worker 0 first, so pass until it is our turn.
        collator = self.collators[split.ranks == 1]
        if position and split.ranks < self.ranks:
            # A resumed stream per rank starts with the epoch's first batch: see `read_first`.
            with random:
                head = list(islice(samples, split.window))
            samples = chain(head, samples)
            for items in islice(split.steps(head), 1):
                yield collator(items if self.batched else items[0], len(items), [])
        steps = split.steps(samples, position)
        while True:
            with random:
                group = next(steps, None)
            if group is None:
                return
            checksum = fingerprint(group[-1]) if self.compare and split.ranks > 1 else 0
            items, real = split.share(group, self.rank % split.ranks)
            # Collating draws on other random streams: the ranks collate different samples, and
            # their copies of the stream would drift apart.
            if self.in_worker:
                seed_host(mix(seed, worker, position, self.rank))
            position += len(group)
            shares = split.real_shares(group, self.rank % split.ranks) if split.ranks > 1 else []
            data, held = collator(items if self.batched else items[0], len(items), shares)
            yield data, held if real else 0, worker, position, checksum + position

    def _prepare(self, seed: int, epoch: int) -> int:
        """Bring this process's copy of the dataset to the pass, and return the worker's number."""
        info = get_worker_info() if self.in_worker else None
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if info:
            # A persistent worker's copy of the dataset has not heard of this epoch.
            set_worker_info(seed=seed + worker)
            if callable(getattr(self.dataset, "set_epoch", None)):
                self.dataset.set_epoch(epoch)
        if isinstance(self.dataset, IterDataPipe):
            graph_settings.apply_sharding(self.dataset, workers, worker)
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))
        return worker


class StreamSource:
    """Makes this rank's batches from an iterable dataset.

    It cuts one stream among the ranks, or with `per_rank` follows each rank's own. If the user has
    not said which, `per_rank` is None until the first pass has compared the ranks.
    """

    def __init__(self, loader: DataLoader[Any], placement: Placement, shard: bool | None) -> None:
        self._communicator = placement.communicator
        self._dataset: Any = loader.dataset
        self._shard = shard
        self._readers = max(1, loader.num_workers)
        self._workers = Workers()
        self._own = Split(loader.batch_size or 1, 1, placement.grad_accum, loader.drop_last)
        self._may_empty_a_rank = Collator(loader, self._communicator.size, True).may_empty_a_rank
        unknown = shard is None and self._communicator.size > 1
        self.per_rank = None if unknown else shard is False

    @property
    def split(self) -> Split:
        """How the stream is cut into micro-steps and ranks' shares."""
        return attrs.evolve(self._own, ranks=1 if self.per_rank else self._communicator.size)

    def __len__(self) -> int:
        length = len(self._dataset)
        if self.per_rank is None:
            raise TypeError(
                "Until it has read a batch, this loader does not know whether the ranks share one "
                "stream, and so has no length. Pass shard=True if they do, else shard=False."
            )
        return self.split.count(length)

    def ordering(self, expected: Ordering | None = None) -> Ordering:
        """Describe what a position in this stream depends on.

        Until the ranks have been compared, a saved ordering, `expected`, is trusted on whether each
        rank has its own stream.
        """
        per_rank = "world_size" in (expected or ()) if self.per_rank is None else self.per_rank
        ordering: Ordering = {"order": "a stream", "workers": self._readers}
        if per_rank:
            ordering |= {"order": "a stream per rank", "world_size": self._communicator.size}
            if self._readers > 1:
                ordering["batch_size"] = self._own.size
        return ordering

    def batches(
        self, loader: DataLoader[Any], seed: int, this_pass: Pass
    ) -> Generator[tuple[Any, int, Position], None, None]:
        """Yield the rest of `this_pass`: each batch, its real samples and the next position."""
        rank, epoch = self._communicator.rank, this_pass.first_epoch + this_pass.epoch
        seed = mix(seed, epoch, rank if self._shard is False else 0, "stream")

        def make_reader() -> _Reader:
            return _Reader(
                loader, self._own, rank, self._communicator.size, compare=self._shard is None
            )

        with self._workers.inner_loader(loader, make_reader, seed) as inner:
            reader: Any = inner.dataset
            control = reader.control
            control[_SEED], control[_EPOCH] = seed, this_pass.epoch
            items = None
            if self.per_rank is None:
                attributes = fingerprint(plain_attributes(self._dataset))
                items = iter(inner)
                self._compare_ranks(attributes, list(islice(items, self._readers)))
            start = this_pass.begin(self.ordering())
            control[_TURN:] = torch.tensor(self._turn_and_skips(start))
            control[_RANKS] = self.split.ranks
            read = filter(None, inner if items is None else items)
            if self.per_rank:
                yield from self._own_batches(read, start, mix(seed, rank, "first"))
            else:
                yield from self._shared_batches(read, start)

    def _compare_ranks(self, attributes: int, firsts: list[int]) -> None:
        """Settle `per_rank`, from fingerprints of the attributes and each worker's first batch."""
        reports = self._communicator.gather_objects((attributes, firsts))
        self.per_rank = any(report != reports[0] for report in reports)
        if self.per_rank and any(firsts) and all(theirs == firsts for _, theirs in reports):
            warn_the_script(
                "The ranks' streams start with the same batch but differ in their attributes, so "
                "each rank reads all of its own. Pass shard=False if that is right, or shard=True "
                "if they are one stream."
            )

    def _turn_and_skips(self, start: Position) -> list[int]:
        """Return the worker whose batch is next at `start`, then the samples that each skips."""
        if self.per_rank and self._readers == 1:
            return [0, *(start or [0])]
        if self.per_rank or not start:
            return [0] * (1 + self._readers)
        return [start[-1] if self._readers > 1 else 0, *start[: self._readers]]

    def _own_batches(
        self, read: Iterator[Any], start: Position, seed: int
    ) -> Iterator[tuple[Any, int, Position]]:
        """Yield the batches of a stream per rank, then fillers until all ranks have run out."""
        (position,) = start or (0,)
        own: Iterator[tuple[Any, int]] = (item[:2] for item in read)
        first, done = None, position // self._own.size
        if self._communicator.size > 1:
            first, own = read_first(own, seed, resumed=position > 0)
            done = max(0, done - 1)
        if self._readers > 1:
            # What each worker had read differs by rank and is not saved, so read it again.
            own = islice(own, done, None)
        if self._may_empty_a_rank:
            own = fillers_for_empty(own, first)
        for data, samples in with_fillers(own, self._communicator, first=first):
            position += self._own.size
            yield data, samples, (position,)

    def _shared_batches(
        self, read: Iterator[Any], start: Position
    ) -> Iterator[tuple[Any, int, Position]]:
        """Yield the batches of a stream that the ranks share, checking that they agree on it.

        The position is what each worker has read and, among several, whose turn it is.
        """
        counts = self._turn_and_skips(start)[1:]
        for data, samples, worker, count, checksum in read:
            self._check_same_stream(checksum)
            counts[worker] = count
            turn = [(worker + 1) % self._readers] if self._readers > 1 else []
            yield data, samples, (*counts, *turn)
        self._check_same_stream(0)

    def _check_same_stream(self, checksum: int) -> None:
        if self._communicator.size > 1 and len(set(gather_ints(self._communicator, checksum))) > 1:
            raise StokeError(
                "The ranks' streams were sharded as one, but they differ or end at different "
                "times, so samples would be lost. Pass shard=False if each rank has a stream of "
                "its own, or shard=True if they are one and differ only by augmentation."
            )
