"""Random streams for data that leave the training's own streams alone."""

import hashlib
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def mix(*parts: int | str) -> int:
    """A seed from `parts`. Sums would collide: seed 1, epoch 0 with seed 0, epoch 1."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # Not torch.manual_seed, which would reseed the accelerators too.
    torch.default_generator.manual_seed(seed)


class PrivateRandom:
    """Inside each `with`, the global generators go on from where the last one left them."""

    def __init__(self, seed: int, others: Mapping[torch.Generator, int] | None = None) -> None:
        others = others or {}
        self._generators = [torch.default_generator, *others]
        self._held = self._capture()
        seed_host(seed)
        for generator, own_seed in others.items():
            generator.manual_seed(own_seed)
        self._swap()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _capture(self) -> tuple[Any, Any, list[torch.Tensor]]:
        states = [generator.get_state() for generator in self._generators]
        numpy: Any = np.random.get_state(legacy=False)
        if numpy["bit_generator"] == "MT19937":
            # NumPy takes a list back many times faster than its own array.
            numpy["state"]["key"] = numpy["state"]["key"].tolist()
        return random.getstate(), numpy, states

    def _swap(self) -> None:
        (python, numpy, states), self._held = self._held, self._capture()
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
