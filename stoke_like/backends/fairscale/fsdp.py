"""Fairscale's FSDP, with one wrapper around the whole model, as in Stoke 0.2."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from stoke_like.backends.base import Setup
from stoke_like.backends.fairscale import internals
from stoke_like.backends.fairscale.on_cpu import run_on_cpu
from stoke_like.backends.gathered_memory import without_memory_of
from stoke_like.backends.parameter_sharded import ParameterSharded
from stoke_like.backends.parameter_types import ParameterTypes
from stoke_like.configs.fields import is_default
from stoke_like.model.precision import cast_floats
from stoke_like.model.widening import SIXTEEN_BITS
from stoke_like.parallel.parameters import ParameterEntry
from stoke_like.parallel.shards import Shard
from stoke_like.runtime.nests import tensors_in
from stoke_like.runtime.torch_internals import next_node_number, run_hooks_of
from stoke_like.training.reducer import BackwardCall


class _InputHidingWrapper(nn.Module):
    """The module that Fairscale's wrapper is given, around the user's.

    Through it the wrapper sees no inputs, which it would cast to fp16 and detach, and a plain list
    of outputs, in which it finds every tensor.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], list[Tensor]]) -> list[Tensor]:
        return run()


class FSDP(ParameterSharded):
    """Shards the whole model as one unit, which is gathered for each forward and backward."""

    parameter_types = ParameterTypes.ONLY_FP32
    route_advice = (
        "Fairscale's FSDP reduces gradients when the backward leaves the model, so every rank's "
        'loss must come from s.model(). Use weight=0 to leave one out, or pass backend="ddp".'
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        setup.weights.place_all()
        self._require_fp32(e for e in self.table.values() if e.parameter.dtype not in SIXTEEN_BITS)
        layers = [(name, m) for name, m in self.module.named_modules() if m._parameters or not name]
        self._config = self.status.fsdp_config
        self._layers = list(self.module.modules())
        self._indices = {name: index for index, name in enumerate(self.table)}
        places = [(m, dict(m._parameters)) for _, m in layers]
        self.fsdp = self._wrap()
        self.undo.callback(self.fsdp.close)
        self._pieces: list[tuple[Tensor, Tensor, list[Shard]]] = []
        entries = iter(self.table.values())
        for parameter, local, sizes in self.fsdp.local_shards():
            origin = self.communicator.rank * local.numel()
            starts = itertools.accumulate(sizes, initial=0)
            shards = [Shard.cut(local, origin, *span) for span in zip(starts, sizes, strict=False)]
            for shard in shards:
                next(entries).shard = shard
            self._pieces.append((parameter, local, shards))
        if self.fsdp.flatten_parameters:
            self.fsdp.keep_placeholders(self.leaves, places)
        else:
            self._track_leaves()
        self._install_precision()
        self._refuse_partial_state_dicts()
        self._refuse_calls_from_outside(layers)

    def _wrap(self) -> internals.FSDP:
        config, device, low = self._config, self.communicator.device, self.precision.low
        options = attrs.asdict(config)
        before, after = (options.pop(f"gradient_{when}divide_factor") for when in ("pre", "post"))
        # One flat parameter is either trained or frozen.
        options["flatten_parameters"] &= len(self.leaves) == len(self.table)
        options |= {"mixed_precision": low is not None, "compute_dtype": low or torch.float32}
        if config.move_params_to_cpu:
            self.module._apply(lambda t: t.cpu() if isinstance(t, nn.Parameter) else t)
        if is_default(config, "bucket_cap_mb"):
            # Every backward allocates the bucket and fills it with zeros.
            size = sum(leaf.nbytes for leaf in self.leaves) / 2**20
            options["bucket_cap_mb"] = min(config.bucket_cap_mb, math.ceil(size))
        group = self.communicator.group
        fsdp = internals.FSDP(
            _InputHidingWrapper(self.module),
            process_group=group,
            process_group_reduce_scatter=group,
            compute_device=device,
            **options,
        )
        world = self.communicator.size
        before = before or (world / after if after else fsdp.gradient_predivide_factor)
        fsdp.set_gradient_divide_factors(before, after or world / before, recursive=False)
        if device.type == "cpu":
            run_on_cpu(fsdp)
        fsdp.connect(
            lambda: self.tracker.in_backward,
            self._before_backward,
            cast_buffers=config.buffer_dtype is not None,
        )
        return fsdp

    def _forward(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._config.force_input_to_fp32 and self.precision.low is None:
            args, kwargs = cast_floats((args, kwargs), torch.float32)
        output, first = None, next_node_number()
        # The wrapper puts its hook on this too, and so lets us start the backward.
        starter = torch.empty(0, device="cpu", requires_grad=True)

        def run() -> list[Tensor]:
            nonlocal output
            self._show_gathered()
            output = self.module(*args, **kwargs)
            self._edits.settle_copies()
            output = without_memory_of(self.fsdp.params, self._layers, output)
            return [starter, *tensors_in(output)]

        try:
            with self._in_forward():
                self.fsdp(run)
        finally:
            self._hide_parameters()
        if torch.is_grad_enabled():
            self._unit_runs.add(first, output, lambda _: run_hooks_of([starter], starter))
        return output

    def gathered_copy(self, entry: ParameterEntry) -> Tensor | None:
        if not self.fsdp.has_full_params:
            return None
        views = self.fsdp.views
        return views[self._indices[entry.name]] if views else self.fsdp.whole_of(entry.parameter)

    def master_written(self, entry: ParameterEntry) -> None:
        if self.communicator.device.type == "cuda":
            self.fsdp.gather_after_writes()

    def _values(self, entry: ParameterEntry) -> Tensor:
        # Until the backward, the last forward's views can still take a gradient.
        has_views = self.fsdp.views and self.fsdp.has_full_params and not self._model_runs()
        if has_views and torch.is_grad_enabled() and entry.parameter.requires_grad:
            return self._values_in_forward(entry).clone()
        return super()._values(entry)

    def _values_in_forward(self, entry: ParameterEntry) -> Tensor:
        gathered = self.gathered_copy(entry)
        if gathered is None:
            return self._edits.lend(entry).detach()
        if gathered is entry.parameter:
            self._stand_ins[entry.name].show()
        return gathered

    def _show_gathered(self) -> None:
        """Watch and track the tensors through which the model now reads its whole parameters."""
        views = self.fsdp.views
        for index, (name, entry) in enumerate(self.table.items()):
            if not views:
                self._stand_ins[name].show()
            elif views[index].requires_grad:
                views[index].register_hook(partial(self._view_gradient, index))
            shown = views[index] if views else entry.parameter
            # A script may keep attributes on a parameter, and expects them inside the forward.
            shown.__dict__ = vars(entry.parameter)
            self._edits.watch_copy(entry, shown).on_restore = self._edits.note_restored

    def _hide_parameters(self) -> None:
        self.fsdp.show_views(False)
        for source in self._stand_ins.values():
            source.hide()

    def _view_gradient(self, index: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        self.tracker.record_arrival(index)
        return run_hooks_of([self.leaves[index]], gradient)

    def _before_backward(self) -> None:
        self._note("the backward of the model")
        # Checkpointed blocks run again on the views, which a later forward may have cut anew.
        if self.tracker.in_backward:
            with torch.enable_grad():
                self.fsdp.cut_views()
                self._show_gathered()
        elif not self.fsdp.views:
            with self.frozen():
                self.fsdp.cut_views()
        else:
            self.fsdp.show_views(True)

    def _backward(self, call: BackwardCall) -> None:
        try:
            self._run_backward(call)
        finally:
            self._hide_parameters()

    def update(self, apply: Callable[[], None]) -> None:
        self.fsdp.reshard()
        for parameter, local, shards in self._pieces:
            if (gradient := self.fsdp.gradients.get(parameter)) is not None:
                for shard in shards:
                    shard.take_gradient(local, gradient)
        apply()
        self.clear_gradients()

    def clear_gradients(self) -> None:
        self.fsdp.gradients.clear()
        for entry in self.table.values():
            entry.shard.master.grad = None

    def copy_masters_to_model(self) -> None:
        self.reshard()
        # The next gather may be a backward's, which does not wait by itself.
        if self.communicator.device.type == "cuda":
            self.fsdp.gather_after_writes()

    def reshard(self) -> None:
        self.fsdp.reshard()
        self._hide_parameters()

    @contextlib.contextmanager
    def _gathered(self) -> Iterator[None]:
        with self.fsdp.whole():
            self._show_gathered()
            try:
                yield
            finally:
                self._hide_parameters()
