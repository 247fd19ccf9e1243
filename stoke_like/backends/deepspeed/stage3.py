"""ZeRO stage 3, which shards the parameters too."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.backends.base import Setup
from stoke_like.backends.deepspeed import stage3_internals as internals
from stoke_like.backends.deepspeed import stage3_setup
from stoke_like.backends.deepspeed.engine import DeepSpeed
from stoke_like.backends.deepspeed.gradient_queue import GradientQueue
from stoke_like.backends.parameter_sharded import ParameterSharded
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterEntry
from stoke_like.parallel.regions import Span
from stoke_like.parallel.shards import Shard
from stoke_like.runtime.patching import around_forward, replace
from stoke_like.training.reducer import BackwardCall
from stoke_like.weights.sharded import ShardedEdits
from stoke_like.weights.stand_in import Source
from stoke_like.weights.watch import CopyWatch


class Zero3(ParameterSharded, DeepSpeed):
    """Each parameter is sharded by itself, and gathered for each module that uses it."""

    route_advice = (
        "ZeRO-3 gathers each module's parameters as it runs, so all ranks must run the same "
        "modules in the same order. Name the module that chooses among them, such as an encoder "
        'with LayerDrop, in DeepspeedZeROConfig.leaf_module, or pass backend="deepspeed-zero2".'
    )

    _stand_in_class = internals.Stage3StandIn
    _shows_gathered = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._install_precision()
        if self.precision.old is not None and self.precision.low is None:
            stage3_setup.cast_before_linear(self.precision.old.cast_if_mixed, self.undo)
        self._refuse_partial_state_dicts()
        around_forward(self.module, self._in_forward, self.undo)
        #: Parameters that a forward has gathered outside their modules, and not for a gradient.
        self._fetched: list[Tensor] = []
        for layer in self.module.modules():
            if internals.has_hooks(layer):
                self._unit_runs.watch(layer, self._after_forward)

    def follow_edits(self, mesh: Mesh) -> ShardedEdits:
        edits = super().follow_edits(mesh)
        for entry in self.table.values():
            watch = edits.watch_copy(entry, entry.parameter)
            watch.before_move = partial(self._before_move, watch)
        return edits

    def gathered_copy(self, entry: ParameterEntry) -> Tensor | None:
        return entry.parameter if internals.has_whole(self._zero, entry.parameter) else None

    def master_written(self, entry: ParameterEntry) -> None:
        self._copy_to_local(entry)
        internals.gather_after_writes(self._zero, self.communicator.device)

    def _stand_in_for(self, entry: ParameterEntry) -> Source | None:
        source = super()._stand_in_for(entry)
        replace(
            entry.parameter,
            internals.ON_GATHERED,
            partial(self._on_gathered, entry.name),
            self.undo,
        )
        replace(entry.parameter, internals.ON_OPENED, partial(self._on_opened, entry), self.undo)
        return source

    def _on_gathered(self, name: str) -> None:
        if self._shows_gathered:
            self._stand_ins[name].show()

    def _on_opened(self, entry: ParameterEntry) -> None:
        """One rank is about to edit it, and DeepSpeed will broadcast that without a trace."""
        self._edits.loans.settle()
        self._stand_ins[entry.name].show()
        self._edits.watch_copy(entry, entry.parameter).count_as_written()

    def _before_move(self, watch: CopyWatch, value: Tensor) -> None:
        """Keep an edit of a gathered parameter, which is about to be freed."""
        if not value.numel():
            self._edits.settle_copies([watch])
            self._stand_ins[watch.name].hide()

    @contextlib.contextmanager
    def _showing_gathered(self) -> Iterator[None]:
        """A context in which a parameter is an ordinary one for as long as it is gathered."""
        self._shows_gathered = True
        for source in self._stand_ins.values():
            if internals.is_gathered(source.parameter):
                source.show()
        try:
            yield
        finally:
            self._shows_gathered = False
            for source in self._stand_ins.values():
                source.hide()

    def _values(self, entry: ParameterEntry) -> Tensor:
        # A layer that the script has called directly gathers its parameters too.
        in_use = internals.is_in_use(entry.parameter)
        return self._values_in_forward(entry) if in_use else super()._values(entry)

    def _values_in_forward(self, entry: ParameterEntry) -> Tensor:
        if not internals.has_whole(self._zero, entry.parameter):
            self._note(f"the gather of {entry.name!r}")
            if internals.fetch(self._zero, entry.parameter):
                self._fetched.append(entry.parameter)
        self._stand_ins[entry.name].show()
        return entry.parameter

    def _after_forward(self, first: int, layer: nn.Module, output: Any) -> None:
        if internals.gathers_parameters(layer):
            self._unit_runs.add(first, output, partial(internals.start_backward, self._zero, layer))

    def _wrap(self, setup: Setup) -> None:
        stage3_setup.prepare_layers(self.module)
        stage3_setup.accept_any_values()
        stage3_setup.accept_nested_tensors()
        exact = {name: self._partition(entry, setup) for name, entry in self.table.items()}
        with stage3_setup.lean_start() as allocate_gradients:
            self._start_engine()
        self._allocate_gradients: Callable[[Any], None] | None = allocate_gradients
        self._zero = self.engine.optimizer
        if setup.uneven_pieces:
            stage3_setup.share_norms_once(self._zero, setup.mesh.tensor, self.undo)
        trainable: dict[Tensor, Shard] = {}
        for partition, shards in stage3_setup.partitions(self._zero, self.communicator.rank):
            self._partitions.append((partition, list(shards.values())))
            trainable |= shards
        for name, entry in self.table.items():
            shard, rounded_from = trainable.get(entry.parameter), exact.pop(name)
            if shard is not None and rounded_from is not None:
                shard.master.copy_(rounded_from.master)
            entry.shard = shard or rounded_from or self._local_shard(entry)
        names = {layer: repr(name or "the model") for name, layer in self.module.named_modules()}
        internals.refuse_new_parameters(self._zero, {m: n for n, m in self.module.named_modules()})
        internals.follow_gathered_parameters(self._library)
        internals.look_up_reuses(self._zero)
        internals.announce(self._zero, names, self._note)
        stage3_setup.show_empty_parameters(self._zero, self.module)
        self._queue = GradientQueue(self._zero, self.module, self.table.trainable, self._note)
        self.tracker.on_arrival(self._queue.check_in_time)
        internals.gather_after_writes(self._zero, self.communicator.device)

    def _partition(self, entry: ParameterEntry, setup: Setup) -> Shard | None:
        """Shard one parameter. Returns this rank's exact values if they were rounded."""
        parameter, low = entry.parameter, self.precision.low
        size = math.ceil(entry.shape.numel() / self.communicator.size)
        start = self.communicator.rank * size
        needs_more = stage3_setup.has_second_partition(self._settings)
        setup.weights.place([parameter], None if needs_more else lambda _: Span(start, size))
        if entry.trainable:
            self._require_fp32([entry])
        exact = None
        # Autocast leaves float64 alone.
        if (
            low is not None
            and parameter.is_floating_point()
            and parameter.dtype not in (low, torch.float64)
        ):
            values = parameter.data.reshape(-1)[start : start + size].to("cpu", copy=True)
            exact = Shard.of(values, start)
            parameter.data = parameter.data.to(low)
        first = next(iter(self.table.values())).parameter
        stage3_setup.partition_parameter(self._library, parameter, first, self._settings, self._mpu)
        return exact

    def _local_shard(self, entry: ParameterEntry) -> Shard:
        local = internals.local(entry.parameter)
        return Shard.cut(local, self.communicator.rank * local.numel(), 0, entry.shape.numel())

    def _forward(self, args: Any, kwargs: dict[str, Any]) -> Any:
        # The root's hooks are part of the forward too, since they may be given a parameter.
        with self._showing_gathered(), self._in_forward():
            output = self.engine(*args, **kwargs)
            self._edits.settle_copies()
        while self._fetched:
            internals.free(self._zero, self._fetched.pop())
        return output

    def _backward(self, call: BackwardCall) -> None:
        if self._allocate_gradients is not None:
            self._allocate_gradients(self._zero)
            self._allocate_gradients = None
        self.tracker.forbid_second_arrival()
        self._queue.begin()
        with self._showing_gathered():
            DeepSpeed.backward(self, call)

    def update(self, apply: Callable[[], None]) -> None:
        if self._pending:
            internals.keep_gradients_of_the_frozen(self._zero)
        super().update(apply)
        internals.gather_after_writes(self._zero, self.communicator.device)

    def _after_apply(self) -> None:
        super()._after_apply()
        # The engine copied these back before they were updated.
        internals.copy_masters_back(self._zero, len(self._partitions) - 1)

    @torch.no_grad()
    def copy_masters_to_model(self) -> None:
        with contextlib.nullcontext() if (uncut := self._edits.uncut) is None else uncut.hidden():
            internals.release(self._zero)
        internals.copy_masters_back(self._zero, len(self._partitions))
        for entry in self.table.values():
            if not entry.trainable:
                self._copy_to_local(entry)
        internals.gather_after_writes(self._zero, self.communicator.device)

    def _copy_to_local(self, entry: ParameterEntry) -> None:
        internals.local(entry.parameter)[: entry.shard.size].copy_(entry.shard.master.data)

    @contextlib.contextmanager
    def _gathered(self) -> Iterator[None]:
        whole = internals.whole(self._library, self._zero, self.module)
        with whole, self._showing_gathered():
            yield
