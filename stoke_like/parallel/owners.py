"""Giving each sharded matrix an owner, and moving its values between the shards and that rank."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from stoke_like.catalog import OWNER_BUCKET_BYTES
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.parameters import ParameterEntry
from stoke_like.parallel.regions import Region, Span

#: Gives a contiguous tensor by a parameter's name: this rank's shard of it, or the owner's whole.
TensorOf = Callable[[str], Tensor]


class _Transfer(NamedTuple):
    """Consecutive elements of the shard that one rank holds of a parameter."""

    name: str
    holder: int
    owner: int
    #: Where they start in the holder's shard, and where they lie in the whole parameter.
    in_shard: int
    region: Region
    #: In bytes.
    size: int
    #: Whether an earlier tensor rank holds them too, so that the owner need not be sent these.
    is_repeat: bool


@attrs.define
class _Bucket:
    """The transfers of one collective in which this rank takes part, and each rank's bytes."""

    held: list[int]
    owned: list[int]
    transfers: list[_Transfer] = attrs.Factory(list)


class Owners:
    """The owners of some parameters among `ranks`, which are the mesh's `model` axis.

    `loads` counts the elements that each rank owns. Several `Owners` may share it. All ranks call
    each method together, and the caller opens the `call`.
    """

    def __init__(self, ranks: Communicator, loads: list[int]) -> None:
        self._ranks, self._loads = ranks, loads
        self._buckets: list[_Bucket] = []
        #: The transfers from this rank to itself.
        self._local: list[_Transfer] = []

    def assign(self, entries: Sequence[ParameterEntry]) -> list[ParameterEntry]:
        """Give each entry to the rank that owns least, largest first. Returns this rank's."""
        holdings = self._ranks.gather_objects([(e.shard.region, e.is_repeat) for e in entries])
        own = []
        for index in sorted(range(len(entries)), key=lambda i: -entries[i].shape.numel()):
            entry, held = entries[index], [of_rank[index] for of_rank in holdings]
            owner = min(range(len(held)), key=lambda r: (self._loads[r], -held[r][0].size))
            self._loads[owner] += entry.shape.numel()
            own += [entry] if owner == self._ranks.rank else []
            for holder, (region, is_repeat) in enumerate(held):
                self._plan(entry, region, holder, owner, is_repeat=is_repeat)
        return own

    def to_owners(self, shard_of: TensorOf, whole_of: TensorOf, device: torch.device) -> None:
        """Copy every rank's shards into the owners' whole tensors, all of which are on `device`."""
        self._exchange(shard_of, whole_of, device, inwards=True)

    def to_shards(self, shard_of: TensorOf, whole_of: TensorOf, device: torch.device) -> None:
        """The reverse of `to_owners`."""
        self._exchange(shard_of, whole_of, device, inwards=False)

    def _plan(
        self, entry: ParameterEntry, region: Region, holder: int, owner: int, *, is_repeat: bool
    ) -> None:
        width = entry.shard.master.element_size()
        step = max(1, OWNER_BUCKET_BYTES // width)
        for at in range(0, region.size, step):
            part = region.part(Span(at, min(step, region.size - at)))
            self._add(_Transfer(entry.name, holder, owner, at, part, part.size * width, is_repeat))

    def _add(self, transfer: _Transfer) -> None:
        holder, owner, size, ranks = transfer.holder, transfer.owner, transfer.size, self._ranks
        if holder == owner:
            self._local += [transfer] if owner == ranks.rank else []
            return
        fitting = (
            b
            for b in self._buckets
            if max(b.held[holder], b.owned[owner]) + size <= OWNER_BUCKET_BYTES
        )
        if (bucket := next(fitting, None)) is None:
            self._buckets.append(bucket := _Bucket([0] * ranks.size, [0] * ranks.size))
        bucket.held[holder] += size
        bucket.owned[owner] += size
        if ranks.rank in (holder, owner):
            bucket.transfers.append(transfer)

    def _exchange(
        self, shard_of: TensorOf, whole_of: TensorOf, device: torch.device, *, inwards: bool
    ) -> None:
        def in_shard(transfer: _Transfer) -> Tensor:
            flat = shard_of(transfer.name).detach().view(-1)
            return flat.narrow(0, transfer.in_shard, transfer.region.size)

        def needed(transfers: list[_Transfer]) -> list[_Transfer]:
            return [each for each in transfers if not (inwards and each.is_repeat)]

        for transfer in needed(self._local):
            shard, whole = in_shard(transfer), whole_of(transfer.name).detach()
            if inwards:
                transfer.region.write(whole, shard)
            else:
                shard.copy_(transfer.region.read(whole))
        for bucket in self._buckets:
            # By the rank at the other end.
            shards: list[list[Tensor]] = [[] for _ in bucket.held]
            wholes: list[list[Tensor]] = [[] for _ in bucket.held]
            # The elements of a piece are not consecutive in the whole, so they arrive beside it.
            staged: list[tuple[Region, Tensor, Tensor]] = []
            for transfer in needed(bucket.transfers):
                if transfer.holder == self._ranks.rank:
                    shards[transfer.owner].append(in_shard(transfer).view(torch.uint8))
                    continue
                region, whole = transfer.region, whole_of(transfer.name).detach()
                if inwards and region.is_cut:
                    staged.append((region, whole, part := whole.new_empty(region.size)))
                else:
                    part = region.read(whole)
                wholes[transfer.holder].append(part.view(torch.uint8))
            sources, targets = (shards, wholes) if inwards else (wholes, shards)
            self._all_to_all(sources, targets, device)
            for region, whole, part in staged:
                region.write(whole, part)

    def _all_to_all(
        self, sources: list[list[Tensor]], targets: list[list[Tensor]], device: torch.device
    ) -> None:
        """Send each rank its list of byte vectors, and fill its other list with what it sends."""
        out_sizes, in_sizes = (
            [sum(map(len, of_rank)) for of_rank in x] for x in (sources, targets)
        )
        received = torch.empty(sum(in_sizes), dtype=torch.uint8, device=device)
        sent = torch.cat([received[:0], *(part for of_rank in sources for part in of_rank)])
        dist.all_to_all_single(received, sent, in_sizes, out_sizes, self._ranks.group_for(sent))
        parts = [part for of_rank in targets for part in of_rank]
        if parts:
            torch._foreach_copy_(parts, received.split([len(part) for part in parts]))
