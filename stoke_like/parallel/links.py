"""Small collectives on the host, built from messages between pairs of ranks.

Gloo's all-reduce and all-gather are rings, in which a message makes a hop for every rank. These
take a number of hops that grows with the logarithm of the number of ranks.
"""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_like.liveness.pauses import gloo_of, timeout_of

T = TypeVar("T")

# Far from the tags that a script gives its own messages on the same group. MPI need not take one
# above 32,767.
_GLOO_TAG, _OTHER_TAG = 0x57000000, 2**15 - 1


class Links:
    """One rank's connections to the others of a group, for one thread at a time."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank, self.size = group.rank(), group.size()
        self.is_gloo = gloo_of(group) is not None
        self._tag = _GLOO_TAG if self.is_gloo else _OTHER_TAG

    def start_sending(self, message: Tensor, to: int) -> dist.Work:
        """Begin to send a contiguous CPU tensor. The result must be passed to `finish`."""
        return self._group.send([message], to, self._tag)

    def finish(self, work: dist.Work) -> None:
        """Wait for a message, for as long as a collective of the group would now."""
        # Left to itself, it would keep the time-out with which the group was made.
        if (gloo := gloo_of(self._group)) is not None:
            work.wait(timeout_of(gloo))
        else:
            work.wait()

    def send(self, message: Tensor, to: int) -> None:
        """Send a contiguous CPU tensor to a rank that calls `receive`."""
        self.finish(self.start_sending(message, to))

    def receive(self, message: Tensor, source: int) -> None:
        """Fill a contiguous CPU tensor with what `source` sends."""
        self.finish(self._group.recv([message], source, self._tag))

    def all_reduce(self, values: Tensor, combine: Callable[..., Tensor]) -> None:
        """Reduce a contiguous CPU tensor in place, with a function such as `torch.add`.

        This is recursive doubling: in each round, a rank swaps its result so far with a partner.
        Both combine the two in the same order, so all ranks end with the same bits. The ranks
        beyond the last power of two hand their values to a partner first, and get the result back.
        """
        rank, core = self.rank, 1 << self.size.bit_length() - 1
        if rank >= core:
            self.send(values, rank - core)
            self.receive(values, rank - core)
            return
        theirs, has_guest = torch.empty_like(values), rank + core < self.size
        if has_guest:
            self.receive(theirs, rank + core)
            combine(values, theirs, out=values)
        for level in range(core.bit_length() - 1):
            partner = rank ^ 1 << level
            sending = self.start_sending(values, partner)
            self.receive(theirs, partner)
            self.finish(sending)
            combine(*((values, theirs) if rank < partner else (theirs, values)), out=values)
        if has_guest:
            self.send(values, rank + core)

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's object, in rank order. Each round doubles what a rank has (Bruck's way)."""
        rank, size, known = self.rank, self.size, [pickle.dumps(value)]
        while (step := len(known)) < size:
            sending = self._start_bytes(pickle.dumps(known[: size - step]), (rank - step) % size)
            known += pickle.loads(self._receive_bytes((rank + step) % size))
            for work in sending:
                self.finish(work)
        return [pickle.loads(known[(other - rank) % size]) for other in range(size)]

    def merge_on_main(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Merge the ranks' objects up a binomial tree. Only rank 0's result is that of all.

        `merge` gets the results of two adjacent ranges of ranks, the lower one first.
        """
        for child in self._children(self.rank):
            value = merge(value, pickle.loads(self._receive_bytes(child)))
        if self.rank:
            self._send_bytes(pickle.dumps(value), _parent(self.rank))
        return value

    def broadcast(self, value: T, source: int = 0) -> T:
        """The object of rank `source`, passed down a binomial tree."""
        place = (self.rank - source) % self.size
        if place:
            data = self._receive_bytes((_parent(place) + source) % self.size)
        else:
            data = bytearray(pickle.dumps(value))
        for child in reversed(self._children(place)):
            self._send_bytes(data, (child + source) % self.size)
        return pickle.loads(data) if place else value

    def _children(self, place: int) -> list[int]:
        below = min(place & -place or self.size, self.size - place)
        return [place + (1 << level) for level in range((below - 1).bit_length())]

    def _start_bytes(self, data: bytes | bytearray, to: int) -> list[dist.Work]:
        writable = data if isinstance(data, bytearray) else bytearray(data)
        parts = bytearray(len(data).to_bytes(8, "little")), writable
        return [self.start_sending(_as_tensor(part), to) for part in parts]

    def _send_bytes(self, data: bytes | bytearray, to: int) -> None:
        for work in self._start_bytes(data, to):
            self.finish(work)

    def _receive_bytes(self, source: int) -> bytearray:
        self.receive(_as_tensor(length := bytearray(8)), source)
        self.receive(_as_tensor(data := bytearray(int.from_bytes(length, "little"))), source)
        return data


def _parent(place: int) -> int:
    return place & place - 1


def _as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
