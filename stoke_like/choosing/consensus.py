"""Making one answer of what each rank has found by itself, so that all choose and raise alike."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from stoke_like.parallel.communicator import Communicator

T = TypeVar("T")


def largest(world: Communicator, figures: Sequence[float]) -> list[float]:
    """The largest of each figure over all ranks."""
    own = torch.tensor(figures, dtype=torch.float64, device="cpu")
    found: list[float] = world.all_reduce(own, "max").tolist()
    return found


def first_found(world: Communicator, value: T | None) -> T | None:
    """The value of the lowest rank that has one, on all ranks. None if no rank has."""
    [negated] = largest(world, [-(world.size if value is None else world.rank)])
    found: T | None = None if -negated == world.size else world.broadcast(value, int(-negated))
    return found
