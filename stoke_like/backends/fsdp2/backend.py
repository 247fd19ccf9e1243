"""FSDP2: parameters, gradients and optimizer state sharded on dimension 0, block by block."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
)
from torch.distributed.tensor import DTensor

from stoke_like.backends.base import Setup
from stoke_like.backends.fsdp2 import internals
from stoke_like.backends.fsdp2.borrowing import Borrowing
from stoke_like.backends.fsdp2.dtensors import ShardedTensors
from stoke_like.backends.fsdp2.keeping import Keeping, KeepingWhole
from stoke_like.backends.fsdp2.layer_drop import keep_layer_drop
from stoke_like.backends.fsdp2.units import check_types, choose_units, compile_within_units
from stoke_like.backends.gathered_memory import without_memory_of
from stoke_like.backends.parameter_sharded import ParameterSharded
from stoke_like.backends.unit_runs import UnitRun
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterEntry
from stoke_like.parallel.regions import Span
from stoke_like.parallel.shards import Shard
from stoke_like.runtime.autograd import requiring_grad
from stoke_like.runtime.nests import map_tensors, tensors_in
from stoke_like.runtime.patching import around_forward
from stoke_like.runtime.torch_internals import run_hooks_of
from stoke_like.runtime.transfers import arguments_to_device
from stoke_like.status import StokeStatus
from stoke_like.training.reducer import BackwardCall
from stoke_like.weights.piece_operations import guard
from stoke_like.weights.refusals import replaced_error
from stoke_like.weights.sharded import ShardedEdits
from stoke_like.weights.stand_in import Source
from stoke_like.weights.watch import CopyWatch


class FSDP2(ParameterSharded):
    """Shards with torch's `fully_shard`, each block as a unit of its own.

    Every micro-batch gathers and reduces, unless `FSDP2Config.keep` says otherwise.
    """

    route_advice = (
        "FSDP2 gathers each block as it runs, so all ranks must run the same blocks in the same "
        "order. Make the module that chooses among them the unit, with FSDP2Config(wrap=...), "
        'or pass backend="deepspeed-zero2".'
    )

    @classmethod
    def shard_size(cls, status: StokeStatus, ranks: int) -> int:
        return status.fsdp2_config.shard_size or ranks

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._config = self.status.fsdp2_config
        blocks = choose_units(self.module, self._config)
        check_types(self.module, blocks)
        self._compile(*(blocks.values() or [self.module]))
        if self.status.compile is None:
            self._compiled |= compile_within_units(self.module, blocks, self._compilers, self.undo)
        self._device_mesh = mesh = setup.mesh.device_mesh()
        self._edit_guard, self._shard_ranks = setup.edit_guard, setup.mesh.shard
        self._indices = {entry.name: index for index, entry in enumerate(self.table.trainable)}
        self._gathered_leaves: list[Tensor] = []
        self._units: dict[FSDPModule, bool] = {}
        self._names = {id(entry.parameter): name for name, entry in self.table.items()}
        #: Each unit's parameters, by their keys in it.
        self._entries: dict[nn.Module, dict[str, ParameterEntry]] = {}
        #: The watches on each unit's gathered parameters, which exist from its first gather on.
        self._watches: dict[nn.Module, list[CopyWatch]] = {}
        self._places: dict[nn.Module, list[tuple[nn.Module, str]]] = {}
        self._layers: dict[nn.Module, list[nn.Module]] = {}
        self._gathered_parameters: dict[str, Tensor] = {}
        #: Whether the last forward had gradients, and no backward has followed it.
        self._awaits_backward = False
        own_rows = partial(_own_rows, rank=setup.mesh.shard.rank, size=setup.mesh.shard.size)
        for name, unit in [*blocks.items(), ("", self.module)]:
            setup.weights.place(unit.parameters(), own_rows)
            self._shard(name, unit, mesh)
        internals.initialize_now(self.module)
        keep_layer_drop(self.module, set(blocks.values()))
        if (device := self.communicator.device).type == "cuda":
            move = partial(arguments_to_device, device=device, keep_lengths=True)
            internals.move_arguments_with(self.module, move)
            self.undo.callback(internals.wait_for_its_streams, self.module)

        for name, parameter in self.module.named_parameters():
            entry = self.table[name]
            entry.parameter, entry.aliased_by_backend = parameter, True
            _share_attributes(entry.original, parameter)
            if parameter is not entry.original and parameter.requires_grad:
                for hook in (entry.original._post_accumulate_grad_hooks or {}).values():
                    parameter.register_post_accumulate_grad_hook(hook)
            entry.shard = _local_shard(parameter, setup.mesh.shard.rank, setup.mesh.shard.size)
        self.leaves = [entry.parameter for entry in self.table.trainable]
        self._masters = [entry.shard.master for entry in self.table.trainable]
        self._keeping = Keeping()
        if (keep := self._config.keep) != "nothing":
            self._keeping = KeepingWhole(
                self.module,
                self._entries,
                self._watches,
                self.communicator,
                gradients=keep == "gradients",
            )
            self.undo.callback(self._keeping.drop_weights)
            self.undo.callback(self._keeping.drop_deferred)
        self._install_precision()
        around_forward(self.module, self._in_forward, self.undo)
        in_blocks = {layer for block in blocks.values() for layer in block.modules()}
        self._refuse_calls_from_outside(
            (name, layer)
            for name, layer in self.module.named_modules()
            if name and (name in blocks or (layer not in in_blocks and layer._parameters))
        )

    def _shard(self, name: str, unit: nn.Module, mesh: DeviceMesh) -> None:
        own = {
            key: parameter
            for key, parameter in unit.named_parameters()
            if not isinstance(parameter, DTensor) and parameter.numel()
        }
        self._entries[unit] = {key: self.table[self._names[id(p)]] for key, p in own.items()}
        paths = [key.rpartition(".") for key in own]
        self._places[unit] = [(unit.get_submodule(path), key) for path, _, key in paths]
        inside = {layer for inner in self._layers.values() for layer in inner}
        self._layers[unit] = [layer for layer in unit.modules() if layer not in inside]
        scalars = [key for key, parameter in own.items() if parameter.ndim == 0]
        for parameter in own.values():
            parameter.data = torch.atleast_1d(parameter.data)
        # The root's parameters are the first that the backward needs.
        reshard = bool(name) and self._config.reshard_after_forward
        low, on_cuda = self.precision.low, mesh.device_type == "cuda"
        # These come to lie between FSDP2's hooks and the user's.
        self.undo.enter_context(unit.register_forward_pre_hook(self._after_gather, prepend=True))
        self.undo.enter_context(unit.register_forward_hook(self._before_reshard))
        sharded = internals.shard(
            unit,
            mesh=mesh,
            # It cannot reduce their gradients, and there is nothing to shard.
            ignored_params={p for p in unit.parameters() if not p.numel()},
            reshard_after_forward=reshard,
            mp_policy=MixedPrecisionPolicy(low, low and torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(on_cuda)
            if self._config.cpu_offload
            else OffloadPolicy(),
        )
        # The user's optimizer still refers to the originals.
        for parameter in own.values():
            parameter.data = parameter.new_empty(0)
        self._units[sharded] = reshard
        # What stays gathered can be read outside the unit, by nodes that run after its backward.
        sharded.set_reshard_after_backward(reshard or not name, recurse=False)
        internals.keep_own_forward(unit)
        internals.gather_as_scalars(unit, [unit.get_parameter(key) for key in scalars])
        internals.reduce_unused_parameters(unit)
        label = repr(name) if name else "the model"
        announce = partial(self._before_gather, label)
        self.undo.enter_context(unit.register_forward_pre_hook(announce, prepend=True))
        self._unit_runs.watch(unit, partial(self._after_forward, label))

    def follow_edits(self, mesh: Mesh) -> ShardedEdits:
        edits = super().follow_edits(mesh)
        self._borrowing = Borrowing(self.table, mesh, self.tracker, self._model_runs)
        self._sharded_tensors = ShardedTensors(
            self.table, self._device_mesh, mesh.gradient, self, edits, self._borrowing, self.undo
        )
        return edits

    def gathered_copy(self, entry: ParameterEntry) -> Tensor | None:
        gathered = self._gathered_parameters.get(entry.name)
        if gathered is None or not gathered.untyped_storage().nbytes():
            return None
        return None if self._keeping.is_set_aside(entry) else gathered

    def master_written(self, entry: ParameterEntry) -> None:
        self._keeping.master_written(entry, by_model=self._model_runs())
        if self.communicator.device.type == "cuda":
            internals.gather_after_writes(self.module)

    def _stand_in_for(self, entry: ParameterEntry) -> Source | None:
        return None if entry.original is entry.parameter else super()._stand_in_for(entry)

    def _values(self, entry: ParameterEntry) -> Tensor:
        is_read = self._is_unsharded or self._model_runs()
        return self._values_in_forward(entry) if is_read else entry.parameter

    def _values_in_forward(self, entry: ParameterEntry) -> Tensor:
        gathered = self.gathered_copy(entry)
        return entry.parameter if gathered is None else gathered

    def _before_gather(self, label: str, unit: nn.Module, args: Any) -> None:
        self._note(f"the forward of {label}{self._keeping.remark_on(unit)}")
        if unit is self.module and not self._is_unsharded:
            self._keeping.before_forward()

    def _after_gather(self, unit: nn.Module, args: Any = ()) -> None:
        """Track and watch the gathered parameters, which exist from the first gather on."""
        if unit in self._watches:
            return
        self._watches[unit] = []
        for key, entry in self._entries[unit].items():
            gathered = self._gathered_parameters[entry.name] = unit.get_parameter(key)
            _share_attributes(entry.original, gathered)
            self._watches[unit].append(watch := self._edits.watch_copy(entry, gathered))
            watch.on_restore = self._edits.note_restored
            if entry.trainable:
                self._gathered_leaves.append(gathered)
                relay = partial(run_hooks_of, (entry.original, entry.parameter))
                self.tracker.attach(gathered, self._indices[entry.name], relay)
            if entry.piece is not None:
                guard([gathered])

    def _before_reshard(self, unit: nn.Module, args: Any, output: Any) -> Any:
        watches = self._watches[unit]
        for watch, (layer, key) in zip(watches, self._places[unit], strict=True):
            if layer._parameters.get(key) is not watch.tensor and self._edits.uncut is None:
                raise replaced_error(watch.name)
        self._edits.settle_copies(watches)
        output = without_memory_of((w.tensor for w in watches), self._layers[unit], output)
        # An in-place operation on a view would drop FSDP2's hook, and with it the gather.
        if torch.is_grad_enabled() and any(
            tensor.requires_grad and tensor._base is not None for tensor in tensors_in(output)
        ):
            output = map_tensors(lambda t: t if t._base is None else t.clone(), output)
        if torch.is_grad_enabled():
            # Before FSDP2's own hooks, since the gather is announced first.
            self._ending = ending = _Ending()
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(ending)
        return output

    def _after_forward(self, label: str, first: int, unit: nn.Module, output: Any) -> None:
        start = partial(self._start_backward, label, unit)
        self._ending.run = self._unit_runs.add(first, output, start)

    def _start_backward(self, label: str, unit: nn.Module, _: object) -> None:
        # Another model's backward adds zeros to our gradients.
        self._edit_guard.disarm()
        self._note(f"the backward of {label}")
        self._keeping.before_unit_backward()
        internals.start_backward(unit)

    def _forward(self, args: Any, kwargs: dict[str, Any]) -> Any:
        output = self.module(*args, **kwargs)
        self._awaits_backward = torch.is_grad_enabled()
        if not self._awaits_backward:
            self._wait_for_offloaded_shards()
        return output

    def _wait_for_offloaded_shards(self) -> None:
        """Let the gathers read the host's shards before an edit or an update can write to them.

        A backward that reduces does that by itself, as it waits for the gradients.
        """
        if self._config.cpu_offload and (device := self.communicator.device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()

    def _backward(self, call: BackwardCall) -> None:
        with self._keeping.backward(call.closes_window):
            self._run_backward(call)
            if any(leaf.grad is not None for leaf in self._gathered_leaves):
                self._note("the reduction of late gradients")
                internals.reduce_leftovers(self.module)
        self._borrowing.reduce()
        self._awaits_backward = False
        if self._keeping.has_deferred:
            self._wait_for_offloaded_shards()
        if not self._config.reshard_after_forward:
            self.reshard()

    def update(self, apply: Callable[[], None]) -> None:
        if self._awaits_backward:
            self._wait_for_offloaded_shards()
        # A forward that had no backward leaves gathered copies, which the update would outdate.
        self._keeping.drop_weights()
        self.reshard()
        self._keeping.reduce_deferred()
        for leaf, master in zip(self.leaves, self._masters, strict=True):
            if leaf.grad is not None and master.numel():
                master.grad = cast(DTensor, leaf.grad).to_local().view(-1)
        apply()
        self.clear_gradients()

    def shows_mean_gradients(self) -> bool:
        return not self._keeping.has_deferred

    def clear_gradients(self) -> None:
        self._keeping.drop_deferred()
        for tensor in (*self.leaves, *self._masters):
            tensor.grad = None

    @contextlib.contextmanager
    def _gathered(self) -> Iterator[None]:
        # In there a rank may edit its copies alone.
        self._keeping.drop_weights()
        for unit in self._units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
            self._after_gather(cast(nn.Module, unit))
        try:
            with internals.kept_gathered(self.module):
                yield
        finally:
            for unit, reshard in self._units.items():
                unit.set_reshard_after_forward(reshard, recurse=False)
            self.reshard()

    def copy_masters_to_model(self) -> None:
        # There they stay gathered, so FSDP2 would not gather them anew.
        for name, gathered in self._gathered_parameters.items() if self._is_unsharded else ():
            whole = self.table.gather_everywhere(self.table[name], self._shard_ranks)
            gathered.data.copy_(whole.view(gathered.shape))
        # A pending backward may read these units' parameters before it would gather them.
        kept = [
            unit
            for unit, entries in self._entries.items()
            if any(self.gathered_copy(entry) is not None for entry in entries.values())
        ]
        self._keeping.drop_weights()
        self.reshard()
        if self.communicator.device.type == "cuda":
            internals.gather_after_writes(self.module)
        for unit in kept:
            cast(FSDPModule, unit).unshard()

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def frozen(self) -> contextlib.AbstractContextManager[None]:
        return requiring_grad([*self.leaves, *self._gathered_leaves], False)


class _Ending:
    """A hook on a unit's outputs, which starts its backward. The run is known a moment later."""

    run: UnitRun

    def __call__(self, _: Tensor) -> None:
        self.run.start(None)


def _share_attributes(original: Tensor, other: Tensor) -> None:
    """Make what a script keeps on one of a parameter's objects appear on the other too."""
    vars(original).update(vars(other))
    other.__dict__ = vars(original)


def _own_rows(parameter: Tensor, rank: int, size: int) -> Span:
    """FSDP2 gives each rank the same number of rows, and the last ones what is left."""
    rows, *others = parameter.shape or (1,)
    count = math.ceil(rows / size) * math.prod(others)
    return Span(rank * count, count)


def _local_shard(parameter: Tensor, rank: int, size: int) -> Shard:
    """This rank's rows of a sharded parameter."""
    if not parameter.numel():
        return Shard.nothing(parameter)
    local = cast(DTensor, parameter.detach()).to_local()
    if not local.numel():
        return Shard.nothing(local)
    return Shard.of(local.data.view(-1), _own_rows(parameter, rank, size).start)
