"""The estimator, which answers for any number of candidates from few traces."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_like.backends.fsdp2.units import choose_units
from stoke_like.catalog import BACKENDS, PRECISIONS
from stoke_like.configs import FSDP2Config
from stoke_like.cutting.tensor.plan import pieces_of, plan_blocks
from stoke_like.memory.batches import Batch, samples_in, time_major_layers
from stoke_like.memory.candidate import Candidate, Estimate
from stoke_like.memory.costs import cost_of
from stoke_like.memory.fakes import Untraceable
from stoke_like.memory.job import Job, Model
from stoke_like.memory.schedules import Inventory, schedule_of
from stoke_like.memory.sizes import measured
from stoke_like.memory.step import Step, step_of
from stoke_like.memory.trace import Pass, Trace, trace

_OFFLOADED = {
    "nothing": (),
    "optimizer": ("optimizer",),
    "everything": ("optimizer", "parameters", "gradients"),
}


@attrs.frozen
class _Division:
    """A model as one rank of a tensor cut has it, in the units of FSDP2."""

    model: Model
    trained: Mapping[str, int]
    units: Mapping[str, tuple[int, int]]
    #: The pieces that a trace computes with.
    pieces: tuple[tuple[str, torch.Size], ...]


class Estimator:
    """Estimates a rank's peak memory for a model, and leaves the model as it was.

    `optimizer` is one that is built on `module`, a name that the formula knows, or None for a run
    that only evaluates. `loss` is never called, and only tells what kind of labels there are.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer | str | None,
        example_batch: Batch | Tensor | None,
        device: torch.device,
        loss: Any = None,
    ) -> None:
        self._module, self._optimizer, self._device, self._loss = module, optimizer, device, loss
        self._batch = (example_batch,) if isinstance(example_batch, Tensor) else example_batch
        self._divisions: dict[tuple[Any, ...], _Division] = {}
        self._traces: dict[Pass, Trace | str] = {}

    def estimate(self, candidate: Candidate) -> Estimate:
        """Return what `candidate` costs, or raise the `StokeError` that its set-up would."""
        backend, division = BACKENDS[candidate.backend], self._division_for(candidate)
        inventory = self._inventory_for(candidate, division)
        schedule, sent = schedule_of(candidate.backend, inventory), round(inventory.cost.sent)
        found = self._trace_for(candidate, division)
        if isinstance(found, str):
            parts = schedule.peak_by_formula()
            return Estimate(peak=sum(parts.values()), parts=parts, sent=sent, untraced=found)
        parts = schedule.peak(found)
        is_divided = candidate.tensor * candidate.context > 1 or backend.stage == 3
        # The workspaces of CUDA's kernels and of 16-bit ones depend on the hardware.
        has_workspaces = not inventory.on_cpu or inventory.job.mixed
        return Estimate(
            peak=sum(parts.values()),
            parts=parts,
            sent=sent,
            flops=found.flops,
            operations=found.operations,
            moved=found.moved,
            has_guessed=found.has_guessed,
            is_loose=is_divided or schedule.races or found.has_guessed or has_workspaces,
            written_buffers=found.written_buffers,
            changed_again=found.changed_again,
        )

    @cached_property
    def _step(self) -> Step:
        return step_of(self._optimizer, self._device)

    def _division_for(self, candidate: Candidate) -> _Division:
        wrap = candidate.wrap if candidate.backend == "fsdp2" else None
        cut = (candidate.tensor, candidate.tensor_plan, candidate.chunked_loss)
        if (key := (wrap, *cut)) not in self._divisions:
            self._divisions[key] = self._divide(wrap, *cut)
        return self._divisions[key]

    def _divide(self, wrap: Any, tensor: int, plan: Any, chunked_loss: bool) -> _Division:
        module, blocks = self._module, []
        if tensor > 1:
            blocks = plan_blocks(module, plan and dict(plan), tensor, chunked_loss=chunked_loss)
        pieces = pieces_of(module, blocks, 0)
        shapes = {
            name: pieces[name].own_shape if name in pieces else p.shape
            for name, p in module.named_parameters()
        }
        left = {p: shapes[name].numel() for name, p in module.named_parameters()}
        trained = {name: left[p] for name, p in module.named_parameters() if p.requires_grad}
        units = {}
        for name, unit in [*choose_units(module, FSDP2Config(wrap=wrap)).items(), ("", module)]:
            own = [(p.requires_grad, left.pop(p)) for p in unit.parameters() if p in left]
            trainable = sum(size for trains, size in own if trains)
            units[name] = trainable, sum(size for _, size in own) - trainable
        # A layer that is cut alone takes and returns whole tensors.
        inside = pieces_of(module, [block for block in blocks if not block.layers[0].alone], 0)
        traced = tuple((name, shapes[name]) for name in inside)
        return _Division(measured(module, pieces), trained, units, traced)

    def _inventory_for(self, candidate: Candidate, division: _Division) -> Inventory:
        step, model = self._step, division.model
        whole = (model.uncut or model).trainable
        job = Job(
            model,
            candidate.ranks // candidate.tensor,
            candidate.precision,
            step.name,
            candidate.grad_accum,
            candidate.averages,
            candidate.tensor,
            candidate.context,
            measured_state=None if step.state is None else step.state / max(whole, 1),
            keep=candidate.keep,
            reshard_after_forward=candidate.reshard_after_forward,
            shard_size=candidate.shard_size if candidate.backend == "fsdp2" else None,
            gradient_as_bucket_view=candidate.gradient_as_bucket_view,
            reduce_bucket_size=candidate.reduce_bucket_size,
        )
        on_cpu = self._device.type == "cpu"
        return Inventory(
            job=job,
            cost=cost_of(candidate.backend, job),
            step=step,
            trained=division.trained,
            units=division.units,
            buffers=sum(b.numel() * b.element_size() for b in self._module.buffers()),
            on_cpu=on_cpu,
            offloaded=() if on_cpu else _OFFLOADED[candidate.offload],
        )

    def _trace_for(self, candidate: Candidate, division: _Division) -> Trace | str:
        """The candidate's trace, or why there is none."""
        if self._batch is None:
            return "there is no example batch"
        differs = PRECISIONS[candidate.precision].mixed or candidate.chunked_loss
        size = candidate.batch_size
        what = Pass(
            batch_size=None if size == samples_in(self._batch) else size,
            precision=candidate.precision,
            checkpointing=candidate.checkpointing,
            chunked_loss=candidate.chunked_loss,
            is_gathered=differs and BACKENDS[candidate.backend].stage == 3,
            units=tuple(filter(None, division.units)),
            pieces=division.pieces,
            context=candidate.context,
            trains=self._step.name != "none",
        )
        if size is not None and (samples := self._time_major_samples(self._batch, what)):
            if samples != size:
                return (
                    f"the example batch has its {samples} samples in its second dimension, so it "
                    f"stands only for a micro-batch of {samples}, and not of {size}"
                )
            what = attrs.evolve(what, batch_size=None)
        found = self._traced(self._batch, what)
        if isinstance(found, str) and what.pieces:
            # The model's code may count on whole layers. Their activations are an upper bound.
            return self._traced(self._batch, attrs.evolve(what, pieces=()))
        return found

    def _time_major_samples(self, batch: Batch, what: Pass) -> int | None:
        """The example's samples, if the model takes its first dimension for the time."""
        if not time_major_layers(self._module):
            return None
        found = self._traced(batch, attrs.evolve(what, batch_size=None, pieces=()))
        return None if isinstance(found, str) else found.time_major_samples

    def _traced(self, batch: Batch, what: Pass) -> Trace | str:
        if what not in self._traces:
            try:
                self._traces[what] = trace(self._module, batch, self._loss, self._device, what)
            except Untraceable as reason:
                self._traces[what] = str(reason)
        return self._traces[what]
