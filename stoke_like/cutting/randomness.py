"""A second random stream, for the parts of a forward in which each rank has its own activations.

Ranks that share a batch must draw the same dropout masks wherever they compute the same thing, or
their replicas drift apart. Where each has its own heads or positions, the same mask would repeat.
"""

import contextlib
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from stoke_like.runtime.randomness import rank_seed


class OwnStream:
    """Switches a device to a stream that differs by `place`, such as the rank, and back.

    The stream follows from the shared one's state, so a recomputation repeats it and a checkpoint
    holds it. The shared stream moves on by one draw, and only if something was drawn in between.
    """

    def __init__(self, *place: int) -> None:
        self._place = place
        self._entered: tuple[torch.device, Tensor, Tensor] | None = None

    def enter(self, device: torch.device) -> None:
        """Draw from the own stream from now on."""
        if self._entered is not None and _same_seed(state_of(device), self._entered[2]):
            return
        shared = state_of(device)
        seed = rank_seed(zlib.crc32(shared.numpy().data), *self._place)
        self._entered = device, shared, seeded(device, seed)

    def leave(self) -> None:
        """Draw from the shared stream from now on."""
        if self._entered is None:
            return
        (device, shared, unused), self._entered = self._entered, None
        # A recomputation that stops early has put the shared stream back itself.
        if not _same_seed(state := state_of(device), unused):
            return
        if device.type == "cuda":
            torch.cuda.set_rng_state(shared, device)
        else:
            torch.set_rng_state(shared)
        if not torch.equal(state, unused):
            torch.rand(1, device=device)


def state_of(device: torch.device) -> Tensor:
    """The state of a device's random stream."""
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def seeded(device: torch.device, seed: int) -> Tensor:
    """Seed the stream of this device alone, and return its state."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
    return state_of(device)


def _same_seed(first: Tensor, second: Tensor) -> bool:
    """The state of each of torch's generators begins with its seed."""
    return torch.equal(first[:8], second[:8])


@contextlib.contextmanager
def own_random_stream(device: torch.device, *place: int) -> Iterator[None]:
    """A context in which `device` draws from an `OwnStream`."""
    stream = OwnStream(*place)
    stream.enter(device)
    try:
        yield
    finally:
        stream.leave()
