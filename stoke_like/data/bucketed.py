"""Batches of samples that are alike, so that little of each is padding."""

import sys
from collections.abc import Iterator, Sequence, Sized
from enum import Enum
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from stoke_like.data.same_batch import ranks_per_batch
from stoke_like.errors import StokeError

_BACKENDS = ("horovod", "ddp", "deepspeed")
_SMALLEST_BUCKET = 100


class BucketedDistributedSampler(Sampler[int]):
    """Yields this rank's indices, so that each batch of `batch_size` comes from one bucket.

    `sorted_idx` holds the dataset's indices, sorted by the bucketing key, and is cut into `buckets`
    parts. All ranks are in the same bucket at the same step. A bucket is padded with repeats to
    whole steps, or with `drop_last` cut to them; `allow_bucket_overlap` then makes mixed batches of
    what was cut off.

    `num_replicas` and `rank` are looked up if they are left out, and `backend` must then be "ddp",
    "deepspeed" or "horovod". `shuffle` shuffles each bucket and the order of the batches, by `seed`
    and the epoch. The rank `info_rank` prints the sizes.
    """

    def __init__(
        self,
        dataset: Sized,
        buckets: int,
        batch_size: int,
        sorted_idx: Sequence[int],
        backend: Enum | str,
        allow_bucket_overlap: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        info_rank: int = 0,
    ) -> None:
        if num_replicas is None or rank is None:
            found_replicas, found_rank = _look_up_ranks(backend)
            num_replicas = found_replicas if num_replicas is None else num_replicas
            rank = found_rank if rank is None else rank
        length = len(dataset)
        _check_arguments(length, buckets, batch_size, sorted_idx, num_replicas, rank)
        self.num_replicas = num_replicas
        self.rank = rank
        self.buckets = buckets
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        self.allow_bucket_overlap = allow_bucket_overlap
        self.epoch = 0
        self.sorted_n_samples = sorted_idx
        self.bucket_idx = [list(part) for part in np.array_split(np.asarray(sorted_idx), buckets)]

        self.slice_size = batch_size * num_replicas
        self.num_samples_per_bucket = self._divide(length, buckets)
        self.num_slices_per_bucket = self._divide(self.num_samples_per_bucket, self.slice_size)
        self._check_buckets()
        self.rounded_num_samples_per_bucket = self.num_slices_per_bucket * self.slice_size
        self._mixed_slices = 0
        if allow_bucket_overlap and drop_last:
            left_over = length - self.rounded_num_samples_per_bucket * buckets
            self._mixed_slices = left_over // self.slice_size
        slices = self.num_slices_per_bucket * buckets + self._mixed_slices
        self.rounded_num_samples_per_replica = slices * batch_size
        if rank == info_rank:
            print(
                f"BucketedDistributedSampler: {self.rounded_num_samples_per_bucket} samples per "
                f"bucket, {self.rounded_num_samples_per_replica} per replica"
            )

    def __len__(self) -> int:
        return self.rounded_num_samples_per_replica

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch by which the next pass is shuffled. `Stoke.DataLoader` calls this."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        generator = self._generator()
        kept = self.rounded_num_samples_per_bucket
        shares, left_over = [], []
        for indices in self.bucket_idx:
            bucket = self._shuffled(np.asarray(indices), generator)
            share = bucket[:kept][self.rank :: self.num_replicas]
            # resize pads with the share's own first items.
            shares.append(np.resize(share, kept // self.num_replicas))
            left_over.append(bucket[kept:])
        mixed = np.concatenate(left_over)[: self._mixed_slices * self.slice_size]
        shares.append(mixed[self.rank :: self.num_replicas])
        batches = np.concatenate(shares).reshape(-1, self.batch_size)
        order: list[int] = self._shuffled(batches, self._generator()).ravel().tolist()
        return iter(order)

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed + self.epoch)

    def _shuffled(self, rows: Any, generator: torch.Generator) -> Any:
        if not self.shuffle:
            return rows
        return rows[torch.randperm(len(rows), generator=generator, device="cpu").numpy()]

    def _divide(self, total: int, parts: int) -> int:
        """Divide, rounding down with `drop_last` and up without."""
        return total // parts if self.drop_last else -(-total // parts)

    def _check_buckets(self) -> None:
        size = self.num_samples_per_bucket
        if size < self.slice_size or self.num_slices_per_bucket < 2:
            raise ValueError(
                f"A bucket of {size} samples is too small for two steps of {self.slice_size} "
                f"(batch_size times num_replicas). Use fewer buckets or a smaller batch_size."
            )
        if size < _SMALLEST_BUCKET:
            raise ValueError(
                f"A bucket of {size} samples leaves too little to shuffle: it needs at least "
                f"{_SMALLEST_BUCKET}. Use fewer buckets."
            )


def _check_arguments(
    length: int, buckets: int, batch_size: int, sorted_idx: Sequence[int], replicas: int, rank: int
) -> None:
    for name, value in {"buckets": buckets, "batch_size": batch_size}.items():
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}.")
    if not 0 <= rank < replicas:
        raise ValueError(f"rank must be at least 0 and below num_replicas={replicas}, not {rank}.")
    if not np.array_equal(np.sort(np.asarray(sorted_idx)), np.arange(length)):
        raise ValueError(
            f"sorted_idx must hold each of the dataset's {length} indices once, as "
            f"numpy.argsort(lengths) does. It has {len(sorted_idx)} entries."
        )


def _look_up_ranks(backend: Enum | str) -> tuple[int, int]:
    """Return the number of data ranks and this one's, from torch.distributed or else Horovod.

    `backend` is only checked: every distributed Stoke starts torch.distributed.
    """
    if getattr(backend, "value", backend) not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}.")
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size() // ranks_per_batch(), dist.get_rank() // ranks_per_batch()
    horovod = sys.modules.get("horovod.torch")
    if horovod is not None and horovod.is_initialized():
        return horovod.size(), horovod.rank()
    raise StokeError(
        "The sampler cannot look up its rank, because no distributed backend has started. Make "
        "the Stoke first, or pass num_replicas=s.data_world_size and rank=s.data_rank."
    )
