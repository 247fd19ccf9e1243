"""The model and the run that are planned for."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from stoke_like.catalog import LARGEST_ZERO_BUCKET, PRECISIONS

#: Bytes of state for each element that is stepped by itself. Muon leaves those to AdamW.
OPTIMIZERS = {"adam": 8, "adamw": 8, "momentum": 4, "rmsprop": 4, "adagrad": 4, "sgd": 0}
OPTIMIZERS |= {"muon": 8, "lamb": 0, "adafactor": 0, "none": 0}
#: Bytes of state for each element of a tensor that is stepped as a whole.
WHOLE_STATE = {"muon": 4, "lamb": 8, "adafactor": 0}
#: Where only a count is known, the model is taken to be this many equal blocks.
ASSUMED_BLOCKS = 32


@dataclass(frozen=True)
class Model:
    """The sizes of a model, in elements unless the name says bytes.

    Under tensor parallelism they are those of the largest piece, which is what a backend sees.
    """

    trainable: int
    #: The largest block that FSDP2 gathers, and what lies outside all blocks.
    block: float
    root: int = 0
    frozen: int = 0
    #: As the model is built.
    frozen_bytes: int = 0
    #: The frozen elements in bf16 and in fp16, and whether any trainable ones are in either.
    frozen_bf16: int = 0
    frozen_fp16: int = 0
    trains_16_bits: bool = False
    #: Each trainable tensor, where they are known.
    tensors: tuple[int, ...] = ()
    #: Those that Muon is for: the matrices in the blocks.
    matrices: tuple[int, ...] = ()
    #: The model that this is a piece of.
    uncut: "Model | None" = None
    #: The elements that a rank sends within the blocks for each token. None where it is not known.
    sent_per_token: float | None = None

    @classmethod
    def of_count(cls, count: int, tensor: int = 1) -> "Model":
        """Describe a model of which only the number of parameters is known. All of it is cut."""
        own = -(-count // tensor)
        return cls(own, own / ASSUMED_BLOCKS, uncut=cls.of_count(count) if tensor > 1 else None)

    @property
    def total(self) -> int:
        """The trainable and the frozen elements together."""
        return self.trainable + self.frozen


@dataclass(frozen=True)
class Job:
    """A model with the settings of the run that trains it."""

    model: Model
    #: Those whose gradients the backend averages, of which each has a group of `tensor` ranks.
    ranks: int
    precision: str
    optimizer: str
    micro_batches: int = 1
    #: How many weight averages it keeps.
    averages: int = 0
    tensor: int = 1
    context: int = 1
    #: The optimizer's bytes for each trained element, where a trace has given them.
    measured_state: float | None = None
    #: From the configs, as in `Candidate`.
    keep: str = "nothing"
    reshard_after_forward: bool = True
    shard_size: int | None = None
    gradient_as_bucket_view: bool = False
    reduce_bucket_size: int | None = None

    @property
    def shards(self) -> int:
        """The ranks that together hold one copy of a sharded weight."""
        return self.shard_size or self.ranks

    @property
    def zero_bucket(self) -> int:
        """The elements that ZeRO reduces at once."""
        return self.reduce_bucket_size or min(self.model.total, LARGEST_ZERO_BUCKET)

    @property
    def world_size(self) -> int:
        """The number of processes."""
        return self.ranks * self.tensor

    @property
    def is_cut(self) -> bool:
        """Whether some ranks share a batch."""
        return self.tensor * self.context > 1

    @property
    def half_model(self) -> bool:
        """Whether the module is held in 16 bits beside masters, and not run under autocast."""
        return PRECISIONS[self.precision].half_model

    @property
    def mixed(self) -> bool:
        """Whether the forward pass computes in 16 bits."""
        return PRECISIONS[self.precision].mixed

    @property
    def weight_bytes(self) -> int:
        """The bytes in an element of a whole weight, and in one of its gradient."""
        return 2 if self.half_model else 4

    @property
    def gathered_bytes(self) -> int:
        """The bytes in an element of a weight that is gathered from its shards."""
        return 2 if self.mixed else 4

    @property
    def frozen_bytes(self) -> int:
        """The bytes of the frozen weights, which in fp32 are widened along with trainable ones."""
        model = self.model
        widened = model.trains_16_bits and not self.mixed
        return model.frozen_bytes + 2 * (model.frozen_bf16 + model.frozen_fp16) * widened

    @property
    def mean_gathered_bytes(self) -> float:
        """`gathered_bytes` over all weights. In fp32, frozen ones are gathered as they are held."""
        model = self.model
        return 2 if self.mixed else (4 * model.trainable + self.frozen_bytes) / model.total

    @property
    def whole_tensors(self) -> tuple[int, ...]:
        """The sizes of the tensors that the optimizer steps as a whole, where they are known."""
        if self.optimizer not in WHOLE_STATE:
            return ()
        return self.model.matrices if self.optimizer == "muon" else self.model.tensors

    @property
    def whole_elements(self) -> int:
        """The elements of `whole_tensors`. Of a model that is only a count, all or none."""
        is_count = self.optimizer in WHOLE_STATE and not self.model.tensors
        return self.model.trainable if is_count else sum(self.whole_tensors)

    @property
    def state_bytes(self) -> float:
        """The bytes of optimizer state and of averages for each trained element, in the mean."""
        if self.measured_state is not None:
            return self.measured_state + 4 * self.averages
        whole = self.whole_elements / max(self.model.trainable, 1)
        state = (1 - whole) * OPTIMIZERS[self.optimizer] + whole * WHOLE_STATE.get(
            self.optimizer, 0
        )
        return state + 4 * self.averages

    @property
    def ring_share(self) -> float:
        """The share of a tensor that a rank sends in a ring's gather, scatter or broadcast."""
        return (self.shards - 1) / self.shards

    @cached_property
    def owned(self) -> list[list[int]]:
        """The sizes of the tensors that each rank owns under Fairscale's OSS."""
        return _dealt(self.model.tensors, self.ranks)

    def with_owners(self, *, is_sharded: bool) -> tuple[float, float]:
        """Of the `whole_tensors` that need an owner: a rank's share, and the most that one owns.

        They need one if a cut divides them, or the backend, where it `is_sharded`.
        """
        shards = self.shards if is_sharded else 1
        uncut = replace(self, model=self.model.uncut or self.model).whole_tensors
        if not uncut:
            return self.whole_elements / shards, self.whole_elements / shards
        pairs = zip(self.whole_tensors, uncut, strict=True)
        divided = [(own, whole) for own, whole in pairs if is_sharded or own != whole]
        dealt = _dealt(sorted((whole for _, whole in divided), reverse=True), shards * self.tensor)
        return sum(own for own, _ in divided) / shards, max(map(sum, dealt), default=0)


def _dealt(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Give each size in turn to the rank that has least."""
    owned: list[list[int]] = [[] for _ in range(min(ranks, len(sizes)))]
    loads = [(0, rank) for rank in range(len(owned))]
    for size in sizes:
        load, rank = loads[0]
        owned[rank].append(size)
        heapq.heapreplace(loads, (load + size, rank))
    return owned
