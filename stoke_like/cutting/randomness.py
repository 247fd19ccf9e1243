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
        self._entered: tuple[torch.device, int, Tensor, Tensor] | None = None

    def enter(self, device: torch.device) -> None:
        """Draw from the own stream from now on."""
        if self._is_entered():
            return
        generator = _generator(device)
        shared = generator.get_state()
        seed = rank_seed(zlib.crc32(shared.numpy()), *self._place)
        self._entered = device, seed, shared, generator.manual_seed(seed).get_state()

    def leave(self) -> None:
        """Draw from the shared stream from now on."""
        if self._entered is not None and self._is_entered():
            device, _, shared, unused = self._entered
            generator = _generator(device)
            has_drawn = not torch.equal(generator.get_state(), unused)
            generator.set_state(shared)
            if has_drawn:
                torch.rand(1, device=device)
        self._entered = None

    def _is_entered(self) -> bool:
        # A recomputation that stops early puts the shared stream back itself.
        entered = self._entered
        return entered is not None and _generator(entered[0]).initial_seed() == entered[1]


def _generator(device: torch.device) -> torch.Generator:
    on_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_cuda else torch.default_generator


@contextlib.contextmanager
def own_random_stream(device: torch.device, *place: int) -> Iterator[None]:
    """A context in which `device` draws from an `OwnStream`."""
    stream = OwnStream(*place)
    stream.enter(device)
    try:
        yield
    finally:
        stream.leave()
