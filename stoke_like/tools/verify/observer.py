"""Recording one Stoke's updates. Nothing here communicates, so the run's messages stay the same."""

import contextlib
import random
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from stoke_like.model.widening import SIXTEEN_BITS
from stoke_like.stoke import Stoke
from stoke_like.tools.verify.evaluations import after_call, before_call
from stoke_like.tools.verify.exact_steps import WithoutRounding
from stoke_like.tools.verify.records import Evaluation, History, Snapshot
from stoke_like.tools.verify.sketches import is_dense, moments, sketch, sketch_of_piece, values_of
from stoke_like.training.combined_optimizer import members_of
from stoke_like.training.optimizer_probe import is_known_elementwise
from stoke_like.training.update import Signal, StepResult, UpdateHook

# A gradient this far below the typical one is rounding, in 32 bits and in 16.
_NOISE, _LOW_NOISE = 1e-5, 1e-2
# The evaluation calls that each rank records between two updates.
_CALLS_KEPT = 256


class Clock:
    """The script's time, without that which watching it takes."""

    def __init__(self) -> None:
        self._lost = 0.0

    def now(self) -> float:
        """The seconds so far, once the device has caught up."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - self._lost

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """A context whose time does not count."""
        before = self.now()
        try:
            yield
        finally:
            self._lost += self.now() - before


def random_mark() -> int:
    """A hash of the random state, which changes when Python, NumPy or torch draws a number."""
    states = [torch.get_rng_state()]
    states += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    numpy: Any = np.random.get_state(legacy=False)["state"]
    parts = [part.tobytes() if hasattr(part, "tobytes") else part for part in numpy.values()]
    return hash((random.getstate(), *parts, *(state.numpy().tobytes() for state in states)))


class Observer(UpdateHook):
    """Fills in the `history` of one Stoke for its first `steps` updates.

    It calls `updated` after each update, applied or not. `is_cut` says whether the script has a cut
    in any of the runs that are compared.
    """

    def __init__(
        self, stoke: Stoke, clock: Clock, steps: int, updated: Callable[[], None], *, is_cut: bool
    ) -> None:
        self._is_cut = is_cut
        self._updated = updated
        self._run = run = stoke._run
        self._clock = clock
        self._steps = steps
        self._data = moments(())
        self._noisy: dict[str, dict[Hashable, int]] = {}
        self._rates: list[float] = []
        self._skipped = 0
        self._around_step = contextlib.ExitStack()
        self._exact: WithoutRounding | None = None
        #: The calls under way, outermost first. The one being recorded has its random state.
        self._calls: list[tuple[Evaluation, int] | None] = []
        #: The parameters of which this rank has elements that count.
        self._held = {
            n for n, entry in run.uncut.items() if entry.shard.size and not entry.is_repeat
        }
        self.updates = 0
        tensors = [*run.module.parameters(), *run.module.buffers()]
        self.history = History(
            model=type(run.module).__name__,
            precision=stoke.precision,
            sizes={name: entry.shape.numel() for name, entry in run.uncut.items()},
            traits=_traits(stoke),
            has_16_bits=run.precision.low is not None
            or any(tensor.dtype in SIXTEEN_BITS for tensor in tensors),
            shares_buffers=run.backend.shares_buffers,
        )
        run.hooks.append(self)
        self._snapshot(0.0)
        self._since = clock.now()

    @property
    def is_open(self) -> bool:
        """Whether the Stoke can still make updates."""
        return self._run.why_closed is None

    @property
    def is_recording(self) -> bool:
        """Whether the next update is one of those that are compared."""
        return self.updates < self._steps

    def note_data(self, data: Tensor, *, drew_numbers: bool) -> None:
        """Add a micro-batch's `moments`, and whether the loop drew random numbers for it."""
        self._data += data
        if drew_numbers and self.is_recording:
            has_dropout = any(map(_drops, self._run.module.modules()))
            self.history.traits.add("dropout" if has_dropout else "random")

    def enter_call(self, of: str, layer: nn.Module, arguments: Any) -> None:
        """Note the start of a call. Only an outermost one that does not train is recorded."""
        snapshot, call = self.history.snapshots[-1], None
        trains = torch.is_grad_enabled() and layer.training
        if not (self._calls or trains or self.updates > self._steps):
            snapshot.is_partial |= len(snapshot.evaluations) >= _CALLS_KEPT
            if not snapshot.is_partial:
                with self._clock.stopped():
                    call = before_call(of, layer, arguments), random_mark()
        self._calls.append(call)

    def leave_call(self, output: Any) -> None:
        """Note the end of the latest call, with None for one that failed."""
        if self._calls and (call := self._calls.pop()):
            evaluation, mark = call
            with self._clock.stopped():
                evaluation.drew_numbers = mark != random_mark()
                after_call(evaluation, output, with_caches=not self._is_cut)
            if evaluation.outputs:
                self.history.snapshots[-1].evaluations.append(evaluation)

    def after_update(self, result: StepResult, signals: frozenset[Signal]) -> None:
        applied = bool(result)
        if applied and self.is_recording:
            seconds = self._clock.now() - self._since
            with self._clock.stopped():
                self._snapshot(seconds)
        self.updates += applied
        self._skipped += not applied
        self._data, self._noisy, self._since = moments(()), {}, self._clock.now()
        self._updated()

    def before_step(self) -> None:
        if not self.is_recording:
            return
        optimizer = self._run.user_optimizer
        members = members_of(optimizer)
        with self._clock.stopped():
            self._rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
            # SGD leaves rounding as small as it is.
            if not all(isinstance(member, torch.optim.SGD) for member in members):
                self._count_noise()
        if not all(map(is_known_elementwise, members)):
            self._exact = self._around_step.enter_context(WithoutRounding(optimizer))

    def after_step(self) -> None:
        self._around_step.close()
        if self._exact is not None and self._exact.is_active:
            self.history.traits.add("unrounded")

    def _count_noise(self) -> None:
        table = self._run.uncut
        shards = {name: entry.shard for name, entry in table.items()}
        gradients = {
            name: gradient.coalesce().values() if gradient.is_sparse else gradient
            for name, shard in shards.items()
            if (gradient := shard.master.grad) is not None
        }
        squares = sum(float(torch.linalg.vector_norm(g)) ** 2 for g in gradients.values())
        typical = (squares / max(1, sum(g.numel() for g in gradients.values()))) ** 0.5
        floor = typical * (_NOISE if self._run.precision.low is None else _LOW_NOISE)
        for name, gradient in gradients.items():
            if not table[name].is_repeat:
                count = int(((gradient.abs() < floor) & (gradient != 0)).sum())
                self._noisy[name] = {shards[name].region: count}

    def _averages(self) -> dict[str, dict[Hashable, Tensor]]:
        """Sketch the weight averages, which are compared like further parameters."""
        found = {}
        for index, shards in enumerate(self._run.averages.added):
            for entry, values in shards.values.items():
                name = f"average {index} of {entry.name}"
                self.history.sizes[name] = self.history.sizes[entry.name]
                if entry.name not in self._held:
                    continue
                found[name] = self._sketch(entry.name, values)
                self._noisy[name] = self._noisy.get(entry.name, {})
                # Until it was added, an average counts as the weights.
                for snapshot in self.history.snapshots:
                    snapshot.weights.setdefault(name, snapshot.weights[entry.name])
        return found

    def _snapshot(self, seconds: float) -> None:
        table = self._run.uncut
        weights = {
            name: self._sketch(name, entry.shard.master)
            for name, entry in table.items()
            if name in self._held
        }
        weights |= self._averages()
        buffers = {
            key: [values_of(value)]
            for key, slot in self._run.state_keys.slots()
            if slot.is_buffer and isinstance(value := slot.get(), Tensor) and is_dense(value)
        }
        self.history.snapshots.append(
            Snapshot(
                weights=weights,
                noisy=self._noisy,
                data=self._data,
                rates=self._rates,
                skipped=self._skipped,
                seconds=seconds,
                buffers=buffers,
            )
        )

    def _sketch(self, name: str, values: Tensor) -> dict[Hashable, Tensor]:
        """The sketch of what this rank holds of a parameter, or of its average, by its region."""
        region, whole = self._run.uncut[name].shard.region, self.history.sizes[name]
        if self._run.table[name].piece is not None:
            return {region: sketch_of_piece(values, region, whole)}
        return {region: sketch(values, next(region.spans()).start, whole)}


def _drops(layer: nn.Module) -> bool:
    rate = layer.p if isinstance(layer, _DropoutNd) else getattr(layer, "dropout", 0)
    return layer.training and isinstance(rate, float) and rate > 0


def _traits(stoke: Stoke) -> set[str]:
    layers = list(stoke._run.module.modules())
    has_norm = any(isinstance(layer, _BatchNorm) for layer in layers)
    horovod, oss, sddp = stoke.horovod_config, stoke.oss_config, stoke.sddp_config
    found = {
        "batch norm": has_norm,
        "shared batch norm": (has_norm and stoke.status.sync_batch_norm)
        or any(isinstance(layer, nn.SyncBatchNorm) for layer in layers),
        "compression": (horovod and horovod.compression)
        or (oss and oss.broadcast_fp16)
        or (sddp and sddp.reduce_fp16),
        "no average": horovod and horovod.op != "Average",
    }
    return {name for name, present in found.items() if present}
