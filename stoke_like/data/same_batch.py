"""Holding the ranks of a tensor or context group to one batch and one random state.

They each compute a part of one forward. With different inputs they would add up parts of different
samples, and with different dropout masks their replicas would drift apart, both without an error.
"""

import functools
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.runtime import transfers
from stoke_like.runtime.nests import parts_of
from stoke_like.runtime.randomness import random_state, set_random_state

# A tensor's digest is made from at most so many of its elements, evenly spaced.
_ELEMENTS = 2**14
_DIGEST_SIZE = 4
# Reading a digest from a GPU waits for it. So they are added up there, and read only now and then.
_FORWARDS_READ_AT_ONCE, _FORWARDS_BETWEEN_READS = 3, 100
# Relative to a tensor's norm. An input may come from a kernel that does not repeat its last bits.
_TOLERANCE_BY_BYTES = {1: 1e-1, 2: 2e-2, 4: 1e-4, 8: 1e-9}

#: The size of the group in each open run, from the oldest to the newest.
_group_sizes: dict[object, int] = {}


def ranks_per_batch() -> int:
    """How many neighbouring ranks share each batch in this process's newest run."""
    return next(reversed(_group_sizes.values()), 1)


class SameBatch:
    """Gives `ranks` their first one's random state, and refuses inputs that differ among them."""

    def __init__(self, ranks: Communicator, undo: ExitStack) -> None:
        self._ranks = ranks
        self._forwards = 0
        self._unread: list[Tensor] = []
        _group_sizes[run := object()] = ranks.size
        undo.callback(_group_sizes.pop, run)
        if ranks.size > 1:
            self._share_random_state()

    @torch.no_grad()
    def check(self, inputs: Any) -> None:
        """Compare a forward's arguments, by one small message. The caller opens the `call`."""
        leaves = list(_leaves(inputs))
        digests = [_digest(leaf) for leaf in leaves if _has_values(leaf)]
        values = torch.zeros(_DIGEST_SIZE, dtype=torch.float64, device="cpu")
        for digest in digests:
            if transfers.is_read_without_a_wait(digest):
                values += digest
            else:
                self._unread = [sum(self._unread, digest)]
        self._forwards += 1
        if self._forwards <= _FORWARDS_READ_AT_ONCE or not self._forwards % _FORWARDS_BETWEEN_READS:
            values += self._read()
        forms = zlib.crc32(repr(list(map(_form, leaves))).encode())
        random_gap, *gaps = self._gaps([self._random_digest(), 2 * forms, *values.tolist()])
        if random_gap:
            self._share_random_state()
            # What was drawn for this batch may differ too.
            gaps += self._gaps(self._read().tolist())
        if max(gaps) > 1:
            raise StokeError(
                f"The {self._ranks.size} ranks that share a batch under tensor or context "
                f"parallelism have passed different inputs to the model. Take the batches from "
                f"s.DataLoader, or divide the data by s.data_rank and s.data_world_size, not by "
                f"s.rank. Whatever is random in them must come from a seed that these ranks "
                f"share, such as that of the global generators, from which all then draw alike."
            )

    def _read(self) -> Tensor:
        unread, self._unread = self._unread, []
        return unread[0].cpu() if unread else torch.zeros(_DIGEST_SIZE, device="cpu")

    def _gaps(self, numbers: list[float]) -> list[float]:
        """For each of the numbers, how far the ranks are apart."""
        message = torch.zeros(self._ranks.size, len(numbers), dtype=torch.float64, device="cpu")
        message[self._ranks.rank] = message.new_tensor(numbers)
        self._ranks.sum_on_host(message)
        return (message.amax(0) - message.amin(0)).tolist()

    def _random_digest(self) -> int:
        state = random_state(self._ranks.device)
        digest = zlib.crc32(str(hash(state["python"][1])).encode())
        tensors = [value.numpy() for value in state.values() if isinstance(value, Tensor)]
        for part in (*tensors, *state["numpy"]["state"].values()):
            is_array = isinstance(part, np.ndarray)
            digest = zlib.crc32(part.data if is_array else str(part).encode(), digest)
        return digest

    def _share_random_state(self) -> None:
        device = self._ranks.device
        set_random_state(self._ranks.broadcast(random_state(device)), device)


def _leaves(nest: Any) -> Iterator[Any]:
    if (parts := parts_of(nest)) is None:
        yield nest
        return
    # Ranks may have filled a dict in different orders, as from a set.
    for key in sorted(parts, key=str):
        yield from _leaves(parts[key])


def _form(leaf: Any) -> Any:
    """What is known of a leaf on the host. An object, such as a cache, may be each rank's own."""
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.device.type, None if leaf.is_nested else tuple(leaf.shape)
    return leaf if isinstance(leaf, (int, float, str, bytes)) else type(leaf).__name__


def _has_values(leaf: Any) -> bool:
    is_plain = type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested
    return is_plain and leaf.numel() > 0 and not (leaf.is_meta or leaf.is_quantized)


def _digest(tensor: Tensor) -> Tensor:
    """Weighted sums of some elements, and their norm's logarithm, in units of the tolerance."""
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    tolerance = _TOLERANCE_BY_BYTES[values.element_size() if values.is_floating_point() else 8]
    while values.numel() > _ELEMENTS:
        # A view, where flattening would copy all of an expanded mask.
        dim = max(range(values.ndim), key=values.size)
        step = min(-(-values.numel() // _ELEMENTS) | 1, values.size(dim))
        values = values[(slice(None),) * dim + (slice(None, None, step),)]
    # A mask may hold infinities, or the largest numbers of its type.
    flat = values.reshape(-1).double().nan_to_num(0).clamp(-1e18, 1e18)
    norm = flat.norm() + 1e-30
    sums = (_weights(flat.device)[:, : len(flat)] * flat).sum(1)
    return torch.cat([sums / norm, norm.log()[None]]) / tolerance


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Rows of numbers without a pattern, made without touching any random stream."""
    steps = torch.arange((_DIGEST_SIZE - 1) * _ELEMENTS, device=device, dtype=torch.float64)
    return (steps + 1).square().sin().view(-1, _ELEMENTS)
