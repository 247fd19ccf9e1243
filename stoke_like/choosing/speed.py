"""A model of the time of an update, to rank set-ups by. Nothing is timed, so a choice repeats.

The time is the sum of computing, with any recomputation, of the optimizer's step, of sending, and
of the library's own work. Only the order of the results is meant to be right.
"""

from typing import Self

import attrs
from torch import nn

from stoke_like.catalog import BACKENDS, PRECISIONS
from stoke_like.memory.candidate import Candidate, Estimate
from stoke_like.model.blocks import repeated_blocks


@attrs.frozen(kw_only=True)
class Rates:
    """How fast a kind of device is, in operations or bytes a second, or else in seconds."""

    flops: float
    flops_in_16_bits: float
    #: Of reading and writing tensors, and of sending them to other ranks.
    memory: float
    network: float
    #: For each kernel, and for each collective.
    kernel: float
    collective: float


#: The CPU's are fitted to benchmarks/auto.py, for one core and Gloo. CUDA's are round figures from
#: the data sheet of an A100 with a fast network.
RATES = {
    "cpu": Rates(
        flops=6e10, flops_in_16_bits=6e10, memory=1e10, network=1e9, kernel=2e-5, collective=7e-4
    ),
    "cuda": Rates(
        flops=2e13, flops_in_16_bits=2e14, memory=1e12, network=2e10, kernel=1e-5, collective=3e-5
    ),
}


@attrs.frozen
class Habits:
    """What a library does beside sending the bytes that the estimate counts."""

    #: How often it copies each byte that it sends.
    copies: float
    #: The seconds of Python that it spends on each trained tensor, in a micro-batch and an update.
    per_micro_batch: float = 0
    per_update: float = 0


_HABITS = {
    "single": Habits(0),
    "ddp": Habits(4, 0, 1e-5),
    "horovod": Habits(14, 1e-5, 1e-4),
    "deepspeed-zero0": Habits(8, 3e-5, 2e-5),
    "fairscale-oss": Habits(4, 0, 5e-5),
    "deepspeed-zero1": Habits(20, 6e-5, 2e-5),
    "fairscale-sddp": Habits(4, 1e-5, 4e-5),
    "deepspeed-zero2": Habits(20, 1.5e-4, 2e-5),
    "fsdp2": Habits(18, 2e-4, 1e-4),
    "fairscale-fsdp": Habits(38, 2e-5, 2e-5),
    "deepspeed-zero3": Habits(20, 7e-4, 2e-4),
}
_UNKNOWN_HABITS = _HABITS["deepspeed-zero3"]
#: Another library's backends refuse more loops than torch's, so they have to win by this much.
_DOUBT = 1.04
#: The bytes that a step such as AdamW's, with clipping, reads and writes for each element.
_STEP_BYTES = 40
#: Checkpointing handles each saved tensor in Python, and the selective kind also each kernel. These
#: are factors on the time of a kernel's launch.
_CHECKPOINTING, _SELECTING = 2, 2.4
#: The bytes a second between a GPU and its host, and that the host's optimizer gets through.
_OFFLOAD_RATE = 2e10


@attrs.frozen
class Speed:
    """The model of time for one module on one kind of device."""

    rates: Rates
    #: The module's trained elements and tensors, and its repeated blocks.
    elements: int
    tensors: int
    blocks: int

    @classmethod
    def of(cls, module: nn.Module, device: str, *, trains: bool) -> Self:
        """The model for `module` on a device of this type."""
        sizes = [p.numel() for p in module.parameters() if p.requires_grad]
        return cls(RATES[device], sum(sizes) * trains, len(sizes), len(repeated_blocks(module)))

    def seconds(self, candidate: Candidate, estimate: Estimate) -> float:
        """The predicted time of one update."""
        habits = _HABITS.get(candidate.backend, _UNKNOWN_HABITS)
        python = self.tensors * (candidate.grad_accum * habits.per_micro_batch + habits.per_update)
        sending = estimate.sent * (1 / self.rates.network + habits.copies / self.rates.memory)
        doubt = _DOUBT if BACKENDS[candidate.backend].library else 1
        return doubt * (
            candidate.grad_accum * self._micro_batch(candidate, estimate)
            + self._step(candidate)
            + sending
            + self._collectives(candidate) * self.rates.collective
            + python
        )

    def _micro_batch(self, candidate: Candidate, estimate: Estimate) -> float:
        rates = self.rates
        flops = rates.flops_in_16_bits if PRECISIONS[candidate.precision].mixed else rates.flops
        kernels: float = estimate.operations
        if candidate.checkpointing:
            kernels *= _SELECTING if candidate.checkpointing == "selective" else _CHECKPOINTING
        # Each micro-batch after the first reads the gradients so far, and adds its own.
        adding = 12 * self.elements / candidate.tensor * (1 - 1 / candidate.grad_accum)
        return (
            estimate.flops / flops + (estimate.moved + adding) / rates.memory
        ) + kernels * rates.kernel

    def _step(self, candidate: Candidate) -> float:
        is_sharded = BACKENDS[candidate.backend].stage > 0
        sharing = (candidate.shard_size or 0) * candidate.tensor or candidate.ranks
        elements = self.elements / (sharing if is_sharded else candidate.tensor)
        on_host = candidate.offload != "nothing"
        return _STEP_BYTES * elements / (_OFFLOAD_RATE if on_host else self.rates.memory)

    def _collectives(self, candidate: Candidate) -> int:
        """Those of an update whose number grows with the model or with the window."""
        stage, steps = BACKENDS[candidate.backend].stage, candidate.grad_accum
        if candidate.ranks == candidate.tensor:
            return 0
        if candidate.backend == "fsdp2":
            gathers = steps * (1 + candidate.reshard_after_forward)
            gathers = gathers if candidate.keep == "nothing" else 1
            return (self.blocks + 1) * (gathers + (1 if candidate.keep == "gradients" else steps))
        if candidate.backend == "fairscale-sddp":
            return 2 * candidate.ranks  # A reduction to each owner, and a broadcast from it.
        if candidate.backend == "fairscale-oss":
            return 1 + candidate.ranks
        return (1, 2, steps + 1, 3 * steps)[stage]
