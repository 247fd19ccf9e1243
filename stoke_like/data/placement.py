"""Where a loader's batches go."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from stoke_like.runtime.communicator import Communicator
from stoke_like.runtime.nests import map_tensors


@attrs.frozen
class Placement:
    """What a loader needs to know about the run. `seed` is the same on all ranks."""

    communicator: Communicator
    batch_size: int
    grad_accum: int
    seed: int
    fork_server: bool = False


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch` on `device`, with its types and dtypes as they were."""
    stay = {id(sizes) for sizes in _packed_sizes(batch)}

    def move(tensor: Tensor) -> Tensor:
        if id(tensor) in stay:
            return tensor
        return tensor.to(device, non_blocking=device.type == "cuda" and tensor.is_pinned())

    def move_other(item: Any) -> Any:
        moved = item.to(device) if callable(getattr(item, "to", None)) else None
        return item if moved is None else moved

    return map_tensors(move, batch, move_other)


def _packed_sizes(nest: Any) -> Iterator[Tensor]:
    """Recurrent layers need a packed sequence's batch sizes on the host."""
    if isinstance(nest, PackedSequence):
        yield nest.batch_sizes
    elif isinstance(nest, (list, tuple, Mapping)):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            if not isinstance(item, (Tensor, str, int, float)):
                yield from _packed_sizes(item)
    elif hasattr(nest, "__dataclass_fields__"):
        yield from _packed_sizes([getattr(nest, name, None) for name in nest.__dataclass_fields__])
