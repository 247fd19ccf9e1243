"""The question that an estimate answers, and the answer."""

from collections.abc import Mapping
from typing import Literal

import attrs

#: What `activation_checkpointing` can be, with a tuple for a list of classes.
Checkpointing = bool | str | tuple[type, ...]


@attrs.frozen(kw_only=True)
class Candidate:
    """One way to run a model: all the settings that its memory depends on."""

    backend: str
    #: The number of processes, with those of the cuts.
    ranks: int = 1
    precision: str = "fp32"
    #: The samples in a micro-batch. None takes the example batch as it is.
    batch_size: int | None = None
    grad_accum: int = 1
    checkpointing: Checkpointing = False
    chunked_loss: bool = False
    tensor: int = 1
    context: int = 1
    #: What is kept on the host. On the CPU that saves nothing.
    offload: Literal["nothing", "optimizer", "everything"] = "nothing"
    #: The number of weight averages.
    averages: int = 0
    #: These four are `FSDP2Config`'s.
    keep: str = "nothing"
    wrap: tuple[type | str, ...] | None = None
    reshard_after_forward: bool = True
    shard_size: int | None = None
    #: `DDPConfig`'s.
    gradient_as_bucket_view: bool = False
    #: `DeepspeedZeROConfig`'s, in elements. None is the fitted default.
    reduce_bucket_size: int | None = None
    #: `TensorParallelConfig`'s, as pairs. None is the model's own plan.
    tensor_plan: tuple[tuple[str, str], ...] | None = None


@attrs.frozen(kw_only=True)
class Estimate:
    """What a candidate costs its fullest rank."""

    #: The most bytes of tensors at any moment of an update, without the allocator's overhead.
    peak: int
    #: What they are at that moment: parameters, gradients, optimizer, buckets, gathered,
    #: activations and temporaries. They add up to `peak`.
    parts: Mapping[str, int]
    #: The bytes that it sends for an update, apart from those of the cuts.
    sent: int
    #: Why activations are not counted, as a clause. None if they are.
    untraced: str | None = None
    #: Of one micro-batch's forward and backward on a rank, with recomputation. 0 if untraced.
    flops: int = 0
    #: The kernels that it launches, and the bytes that these read and write.
    operations: int = 0
    moved: int = 0
    #: Whether the model branches on values that only training gives. The larger way is counted.
    has_guessed: bool = False
    #: Whether the true peak may be a tenth higher. Otherwise the tests find it at most 3% higher.
    is_loose: bool = True
    #: The names of the buffers that a micro-batch changes.
    written_buffers: tuple[str, ...] = ()
    #: What else its recomputation changes, in words, such as a counter or a random state.
    changed_again: str | None = None

    @property
    def is_traced(self) -> bool:
        """Whether the activations are counted."""
        return self.untraced is None
