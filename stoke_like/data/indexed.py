"""Batches from a map-style dataset."""

from collections.abc import Generator, Iterable, Iterator
from enum import Enum, auto
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, DistributedSampler

from stoke_like.data.bucketed import BucketedDistributedSampler
from stoke_like.data.collating import Collator
from stoke_like.data.contents import warn_if_ranks_differ
from stoke_like.data.fillers import fillers_for_empty, gather_ints, read_first, with_fillers
from stoke_like.data.order import Split, chunks, epoch_order
from stoke_like.data.passes import Ordering, Pass, Position
from stoke_like.data.placement import Placement
from stoke_like.data.same_batch import ranks_per_batch
from stoke_like.data.samplers import UserSampler, length_of
from stoke_like.data.seeding import mix, seed_host
from stoke_like.data.workers import Workers
from stoke_like.errors import StokeError
from stoke_like.runtime.warning import warn_the_script

# How many indices are drawn ahead where the ranks must exchange or count them, so that most epochs
# need one message. A sampler without a length gets fewer, since it may be endless, or slow.
_AHEAD_SIZED, _AHEAD_UNSIZED = 2**20, 2**12

# The indices of a batch, its real samples, the position after it, the parts of its seed, and the
# indices of each rank's share of the micro-step, where a collate function may leave this one empty.
BatchSpec = tuple[Any, int, int, tuple[int, ...], list[Any]]


class OrderSource(Enum):
    """Who draws an epoch's order of indices, and so how the ranks divide the data."""

    #: Every rank draws the same order, and takes its slice of each micro-step.
    SHARED = auto()
    #: The ranks would draw different orders, so rank 0 sends its own. Each takes its slice.
    MAIN_RANK = auto()
    #: Each rank draws an order of its own, and takes all of it.
    PER_RANK = auto()
    #: As PER_RANK, but from torch's DistributedSampler, which gives item i of one order to rank
    #: i % size. A position counts in that one order, so it carries over to another world size.
    DISTRIBUTED_SAMPLER = auto()


class _SpecSampler:
    """The inner loader's sampler, which yields the `BatchSpec`s of the pass under way.

    A loader with persistent workers keeps its sampler from pass to pass, so each pass replaces
    `of_pass`. It pickles as empty, since workers have no use for it.
    """

    def __init__(self) -> None:
        self.of_pass: Iterator[BatchSpec] = iter(())

    def __iter__(self) -> Iterator[BatchSpec]:
        return self.of_pass

    def __reduce__(self) -> tuple[Any, ...]:
        return _SpecSampler, ()


class _Reader(Dataset[Any]):
    """The inner loader's dataset, which turns a `BatchSpec` into (data, samples, position)."""

    def __init__(self, loader: DataLoader[Any], collator: Collator) -> None:
        self.dataset: Any = loader.dataset
        self.collator = collator
        self.batched = loader.batch_sampler is not None
        self.in_worker = loader.num_workers > 0
        self.sampler = _SpecSampler()

    def __getitem__(self, spec: BatchSpec) -> tuple[Any, int, int]:
        indices, samples, position, seed_parts, shares = spec
        if self.in_worker:
            # Per batch, so that augmentation does not depend on what this worker read before.
            seed_host(mix(*seed_parts))
        others = map(self._read, shares) if shares else ()
        data, held = self.collator(self._read(indices), len(indices), others)
        return data, held if samples else 0, position

    def _read(self, indices: Any) -> Any:
        if not self.batched:
            return self.dataset[indices[0]]
        if read_many := getattr(self.dataset, "__getitems__", None):
            return read_many(indices)
        return [self.dataset[index] for index in indices]


class _Report(NamedTuple):
    """What a rank tells the others when the loader is made."""

    dataset_length: int | None
    length: int | None
    preview: list[int]


class IndexedSource:
    """Makes this rank's batches from a map-style dataset.

    It cuts one order among the ranks, or follows each rank's own: see `OrderSource`. All ranks make
    it together, because they compare their datasets and samplers to find out which.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        placement: Placement,
        sampler: UserSampler | None,
        shuffle: bool,
        shard: bool | None,
    ) -> None:
        self._communicator = communicator = placement.communicator
        self._dataset: Any = loader.dataset
        self._sampler = sampler
        self._shuffle = shuffle
        self._batched = sampler is not None and sampler.batched
        self._workers = Workers()
        declared = sampler is not None and sampler.distributed is not None
        if shard or (shard is None and not declared):
            self._order_source = OrderSource.SHARED
        elif sampler is not None and sampler.is_round_robin(communicator.rank, communicator.size):
            self._order_source = OrderSource.DISTRIBUTED_SAMPLER
        else:
            self._order_source = OrderSource.PER_RANK
        # Mixed into the seed where ranks with orders of their own would draw the same one.
        self._rank_seed_offset = 0
        # Where the ranks' orders differ in length, the length that decides the number of batches.
        self._longest = 0
        #: The length of rank 0's dataset, where the ranks' datasets differ in length.
        self.main_length: int | None = None
        if communicator.size > 1 and self._order_source is not OrderSource.DISTRIBUTED_SAMPLER:
            self._compare_ranks(placement.seed, shard)
        if communicator.size > 1 and shard is not False:
            warn_if_ranks_differ(self._dataset, communicator, indices_only=shard is True)
        self._collator = Collator(loader, communicator.size, self.per_rank)
        ranks = 1 if self.per_rank else communicator.size
        self.split = Split(loader.batch_size or 1, ranks, placement.grad_accum, loader.drop_last)
        if sampler is not None and self.per_rank:
            _check_distributed(sampler.distributed, loader.batch_size, communicator.size)

    @property
    def per_rank(self) -> bool:
        """Whether this rank takes all of the order that it draws, and not a slice."""
        return self._order_source in (OrderSource.PER_RANK, OrderSource.DISTRIBUTED_SAMPLER)

    @property
    def _stride(self) -> int:
        """How far the position advances with each whole batch."""
        if self._order_source is OrderSource.DISTRIBUTED_SAMPLER:
            return self.split.step * self._communicator.size
        return self.split.step

    def _compare_ranks(self, seed: int, shard: bool | None) -> None:
        """Compare the ranks' lengths and first indices, and settle the source of the order."""
        sampler, size = self._sampler, length_of(self._dataset)
        undeclared = sampler is not None and (sampler.distributed is None or shard is True)
        preview = sampler.preview(seed, size or 0) if sampler and undeclared else []
        mine = _Report(size, self._own_length(), preview)
        reports: list[_Report] = self._communicator.gather_objects(mine)
        equal = all(report == reports[0] for report in reports)
        sizes = [report.dataset_length for report in reports]
        if len(set(sizes)) > 1 and not self.per_rank:
            raise StokeError(
                f"The ranks' datasets differ in length ({sizes}), so they cannot share one. Give "
                f"every rank the same dataset, or pass shard=False if each has its own."
            )
        if len(set(sizes)) > 1:
            self.main_length = sizes[0]
        if not equal and not self.per_rank:
            sets = [set(report.preview) for report in reports]
            disjoint = sum(map(len, sets)) == len(set().union(*sets))
            own = shard is None and undeclared and disjoint
            self._order_source = OrderSource.PER_RANK if own else OrderSource.MAIN_RANK
        if self.per_rank and (sampler is None or (undeclared and equal)):
            # Otherwise every rank would draw the very same samples.
            self._rank_seed_offset = self._communicator.rank
        lengths = [report.length or 0 for report in reports]
        if len(set(lengths)) > 1:
            self._longest = max(lengths) if self.per_rank else lengths[0]

    def _own_length(self) -> int | None:
        return length_of(self._dataset if self._sampler is None else self._sampler.sampler)

    def __len__(self) -> int:
        length = self._own_length()
        if length is None:
            raise TypeError("This loader has no length, because its sampler or dataset has none.")
        return self.split.count(self._longest or length)

    def ordering(self, expected: Ordering | None = None) -> Ordering:
        """Describe what a position in this source depends on. Only a stream needs `expected`."""
        if self._sampler is None:
            order = "shuffled" if self._shuffle else "sequential"
        else:
            order = "a batch sampler" if self._batched else "a sampler"
        if self._order_source is OrderSource.PER_RANK:
            return {"order": f"{order} per rank", "world_size": self._communicator.size}
        if self._order_source is OrderSource.DISTRIBUTED_SAMPLER:
            order = "a DistributedSampler"
        return {"order": order, "dataset_length": length_of(self._dataset)}

    def batches_before(self, position: Position) -> int:
        """Return how many of this rank's batches lie before `position` in its epoch."""
        return -(-int(position[0]) // self._stride) if position else 0

    def batches(
        self, loader: DataLoader[Any], seed: int, this_pass: Pass
    ) -> Generator[tuple[Any, int, Position], None, None]:
        """Yield the rest of `this_pass`: each batch, its real samples and the next position."""
        communicator, epoch = self._communicator, this_pass.first_epoch + this_pass.epoch
        (start,) = this_pass.begin(self.ordering()) or (0,)
        rank, ranks = communicator.rank, communicator.size
        round_robin = self._order_source is OrderSource.DISTRIBUTED_SAMPLER
        skip = max(0, -(-(start - rank) // ranks)) if round_robin else start
        # Whether the ranks may have different numbers of batches left, and so need fillers.
        uneven = self.per_rank and ranks > 1 and not (round_robin and start % ranks == 0)
        order, again = self._order(seed, this_pass), []
        if uneven and start and not round_robin:
            rest = chain(order)
            head = list(islice(rest, self.split.window))
            order, again = chain(head, rest), [*islice(self._specs(seed, epoch, head, 0), 1)]
        specs = self._specs(seed, epoch, order, skip)
        if uneven:
            ahead = list(islice(specs, self._lookahead() // self.split.size + 1))
            guaranteed = min(gather_ints(communicator, len(ahead)))
            specs = chain(again, ahead, specs)
        workers_seed = mix(seed, epoch, rank)
        make_reader = partial(_Reader, loader, self._collator)
        with self._workers.inner_loader(loader, make_reader, workers_seed) as inner:
            reader: Any = inner.dataset
            reader.sampler.of_pass = specs
            # Without workers or pinning, bypassing torch's loader saves its cost per batch.
            direct = not (loader.num_workers or loader.pin_memory)
            read = map(reader.__getitem__, specs) if direct else inner
            if not self.per_rank:
                for data, samples, position in read:
                    yield data, samples, (position,)
                return
            own: Iterator[tuple[Any, int]] = ((data, samples) for data, samples, _ in read)
            first = None
            if uneven and (again or not start):
                first, own = read_first(own, workers_seed, resumed=bool(start))
            if self._collator.may_empty_a_rank:
                own = fillers_for_empty(own, first)
            if uneven:
                own = with_fillers(own, communicator, guaranteed, first)
            stride = self._stride
            for data, samples in own:
                start += stride
                yield data, samples, (start,)

    def _specs(
        self, seed: int, epoch: int, order: Iterable[Any], position: int
    ) -> Iterator[BatchSpec]:
        """Yield what this rank reads at each micro-step, from `position` in its order on."""
        split, rank = self.split, self._communicator.rank
        slice_index = 0 if self.per_rank else rank
        others = self._collator.may_empty_a_rank and not self.per_rank
        for group in split.steps(order, position):
            items, real = split.share(group, slice_index)
            indices = items[0] if self._batched else items
            seed_parts = (seed, epoch, position + slice_index * split.size, rank - slice_index)
            position += len(group)
            shares = split.real_shares(group, slice_index) if others else []
            if self._batched:
                shares = [share[0] for share in shares]
            yield indices, len(indices) if real else 0, position, seed_parts, shares

    def _order(self, seed: int, this_pass: Pass) -> Iterable[Any]:
        epoch, first = this_pass.epoch, this_pass.first_epoch
        if self._sampler is None:
            seed = mix(seed, self._rank_seed_offset) if self._rank_seed_offset else seed
            return epoch_order(len(self._dataset), self._shuffle, seed, first + epoch)
        order = self._sampler.draw(seed, epoch, self._rank_seed_offset, first)
        return self._from_main(order) if self._order_source is OrderSource.MAIN_RANK else order

    def _from_main(self, order: Iterator[Any]) -> Iterator[Any]:
        """Yield rank 0's `order` on every rank, which is sent in chunks."""
        size = self._lookahead()
        pending = chunks(order, size)
        while True:
            chunk = self._communicator.broadcast(
                next(pending, []) if self._communicator.rank == 0 else None
            )
            yield from chunk
            if len(chunk) < size:
                return

    def _lookahead(self) -> int:
        """Return how many items of the order to draw at once."""
        indices = _AHEAD_UNSIZED if self._own_length() is None else _AHEAD_SIZED
        return indices // 16 if self._batched else indices


def _check_distributed(sampler: Any, batch_size: int | None, world_size: int) -> None:
    """Refuse or warn of a sampler that divides the data among the ranks wrongly."""
    if isinstance(sampler, BucketedDistributedSampler) and batch_size not in (
        None,
        sampler.batch_size,
    ):
        raise ValueError(
            f"The bucketed sampler's batch_size is {sampler.batch_size} and the loader's is "
            f"{batch_size}, so batches would mix buckets. Give it batch_size={batch_size}."
        )
    sharing = ranks_per_batch()
    if sampler is not None and sharing > 1 and sampler.num_replicas == world_size * sharing:
        raise StokeError(
            f"The sampler divides the data among all {sampler.num_replicas} ranks, but under "
            f"tensor or context parallelism each {sharing} of them must get the same batch. Leave "
            f"the sampler out, or give it num_replicas=s.data_world_size and rank=s.data_rank."
        )
    if sampler is not None and world_size > 1 and sampler.num_replicas != world_size:
        warn_the_script(
            f"The sampler divides the data among {sampler.num_replicas} replicas, but there are "
            f"{world_size} ranks, so samples are repeated or left out. Leave the sampler out and "
            f"the loader shards by itself."
        )
    elif isinstance(sampler, DistributedSampler):
        repeats = getattr(sampler, "total_size", 0) - (length_of(sampler.dataset) or 0)
        if repeats > 0 and type(sampler).__iter__ is DistributedSampler.__iter__:
            warn_the_script(
                f"DistributedSampler pads each epoch with {repeats} repeated sample(s), which "
                f"count twice in training and in gather(). Leave the sampler out and the loader "
                f"shards by itself, with every sample once."
            )
