"""A second random stream, for the parts of a forward in which each rank has its own activations.

Ranks that share a batch must draw the same dropout masks wherever they compute the same thing, or
their replicas drift apart. Where each has its own heads or positions, the same mask would repeat.
"""

import contextlib
import zlib
from collections.abc import Iterator

import torch

from stoke_like.runtime.randomness import rank_seed


@contextlib.contextmanager
def own_random_stream(device: torch.device, *place: int) -> Iterator[None]:
    """A context in which `device` draws from a stream that differs by `place`, such as the rank.

    The stream follows from the shared one's state, so a recomputation repeats it and a checkpoint
    holds it. The shared stream moves on by one draw, and only if something was drawn inside.
    """
    on_cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_cuda else torch.default_generator
    shared = generator.get_state()
    generator.manual_seed(rank_seed(zlib.crc32(shared.numpy()), *place))
    unused = generator.get_state()
    try:
        yield
    finally:
        has_drawn = not torch.equal(generator.get_state(), unused)
        generator.set_state(shared)
        if has_drawn:
            torch.rand(1, device=device)
