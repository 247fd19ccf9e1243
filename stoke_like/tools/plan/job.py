"""The model and the run that are planned for."""

import heapq
from dataclasses import dataclass
from functools import cached_property

#: Bytes of state for each trained element.
OPTIMIZERS = {"adam": 8, "adamw": 8, "momentum": 4, "rmsprop": 4, "adagrad": 4, "sgd": 0}
#: Where only a count is known, the model is taken to be this many equal blocks.
ASSUMED_BLOCKS = 32


@dataclass(frozen=True)
class Model:
    """Sizes are in elements."""

    trainable: int
    #: The largest block that FSDP2 gathers, and what lies outside all blocks.
    block: float
    root: int = 0
    frozen: int = 0
    frozen_bytes: int = 0
    #: Each trainable tensor, where they are known.
    tensors: tuple[int, ...] = ()

    @classmethod
    def of_count(cls, count: int) -> "Model":
        return cls(count, count / ASSUMED_BLOCKS)

    @property
    def total(self) -> int:
        return self.trainable + self.frozen


@dataclass(frozen=True)
class Job:
    model: Model
    ranks: int
    precision: str
    optimizer: str
    micro_batches: int = 1

    @property
    def half_model(self) -> bool:
        """Whether the module is held in 16 bits beside masters, and not run under autocast."""
        return self.precision in ("apex_O2", "deepspeed_fp16")

    @property
    def weight(self) -> int:
        """Bytes of a whole weight's element, and of its gradient's."""
        return 2 if self.half_model else 4

    @property
    def gathered(self) -> int:
        """Bytes of an element of a weight that is gathered."""
        return 4 if self.precision == "fp32" else 2

    @property
    def state(self) -> int:
        return OPTIMIZERS[self.optimizer]

    @property
    def others(self) -> float:
        """The share of a tensor that a rank sends in a ring's gather, scatter or broadcast."""
        return (self.ranks - 1) / self.ranks

    @cached_property
    def owned(self) -> list[list[int]]:
        """Each rank's tensors under Fairscale's OSS, which gives the next to the least loaded."""
        owned: list[list[int]] = [[] for _ in range(min(self.ranks, len(self.model.tensors)))]
        loads = [(0, rank) for rank in range(len(owned))]
        for size in self.model.tensors:
            load, rank = loads[0]
            owned[rank].append(size)
            heapq.heapreplace(loads, (load + size, rank))
        return owned
