"""The private parts of Fairscale that we rely on. Known for 0.4.13, its last release.

The contract suite runs each of these on the real classes.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from fairscale.nn.data_parallel import FullyShardedDataParallel, TrainingState
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_like.runtime.autograd import fill_missing_gradient, requiring_grad
from stoke_like.runtime.patching import replaced


def share_groups(oss: Any, optimizer: Optimizer) -> None:
    """Put `optimizer` inside `oss`, sharing its groups, so that a scheduler on either works."""
    oss.optim = optimizer
    oss.param_groups, oss.state = optimizer.param_groups, optimizer.state
    oss.defaults = optimizer.defaults

    def step(_: Any) -> None:
        # Its own step wants this rank to own part of the first group.
        optimizer.step()
        broadcast_parameters(oss)

    oss.step = step.__get__(oss)
    oss.state_dict, oss.load_state_dict = optimizer.state_dict, optimizer.load_state_dict


def broadcast_parameters(oss: Any) -> None:
    """Send each parameter from the rank that has updated it to the others.

    If OSS saw that it is on CUDA it would first wait for the whole device, which torch's
    collectives do not need.
    """
    device, oss._default_device = oss._default_device, torch.device("cpu")
    try:
        oss._broadcast_params()
    finally:
        oss._default_device = device


class ShardedReducers:
    """Sharded DDP's reductions, started by us instead of by its hooks."""

    def __init__(self, sddp: Any, parameters: Sequence[Tensor]) -> None:
        sddp.refresh_trainable()
        for hook in sddp._grad_hooks:
            hook.remove()
        reducers = dict(zip(sddp._trainable_params, sddp._manual_reduce, strict=True))
        self._sddp = sddp
        self._parameters = parameters
        self._reducers = [reducers[parameter] for parameter in parameters]
        #: Each gradient's place in a bucket, or None for one that travels alone.
        self._places = [parameter.grad for parameter in parameters]

    def begin(self) -> None:
        """Start a reduction."""
        self._sddp._clear_counters()
        self._sddp._bucket_flush_callback_set = True

    def send(self, index: int) -> None:
        """Send one parameter's gradient to its owner."""
        parameter, place = self._parameters[index], self._places[index]
        if place is not None and parameter.grad is not place:
            # optimizer.zero_grad() has taken it out of its bucket.
            assert parameter.grad is not None
            parameter.grad = place.copy_(parameter.grad)
        self._reducers[index]()

    def wait(self) -> None:
        """Send what is left in the buckets, and wait for all."""
        self._sddp._flush_reduce_calls()

    def clear(self) -> None:
        """Drop the gradients. Those in buckets become zeros."""
        for parameter, place in zip(self._parameters, self._places, strict=True):
            parameter.grad = place
        for bucket in self._sddp._bucket_list:
            bucket.zero()


class _Cut(torch.autograd.Function):
    """Cuts the flat parameter into the model's own, which share its memory.

    To autograd they are not views of it. Else an edit of one would count as an edit of them all.
    """

    @staticmethod
    def forward(ctx: Any, flat: Tensor, shapes: list[torch.Size]) -> tuple[Tensor, ...]:
        parts = flat.data.split([shape.numel() for shape in shapes])
        ctx.set_materialize_grads(False)
        ctx.sizes = [part.numel() for part in parts]
        return tuple(part.view(shape).data for part, shape in zip(parts, shapes, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        like = next((gradient for gradient in gradients if gradient is not None), None)
        if like is None:
            return None, None
        parts = zip(gradients, ctx.sizes, strict=True)
        return torch.cat(
            [like.new_zeros(n) if g is None else g.reshape(-1) for g, n in parts]
        ), None


class FSDP(FullyShardedDataParallel):  # type: ignore[misc]
    """Fairscale's FSDP as one unit, which reduces when the backward has ended.

    Its own hooks reduce in order of arrival, pile up over forwards, and leave unused and frozen
    parameters gathered.
    """

    def __init__(self, module: nn.Module, **options: Any) -> None:
        # It refuses frozen 16-bit parameters, so they look like fp32 until they are sharded.
        self._narrow = {p: p.data for p in module.parameters() if p.dtype != torch.float32}
        for parameter in self._narrow:
            parameter.data = parameter.new_empty(0, dtype=torch.float32)
        super().__init__(module, **options)

    def connect(
        self,
        is_ours: Callable[[], bool],
        before_backward: Callable[[], None],
        *,
        cast_buffers: bool,
    ) -> None:
        """Finish the set-up. `is_ours` tells this Stoke's backward from any other."""
        self._is_ours = is_ours
        self._before_backward = before_backward
        self._casts_buffers = cast_buffers
        self._trained = [parameter for parameter in self.params if parameter.requires_grad]
        #: The sum over the window of each parameter's gradient shard.
        self.gradients: dict[Tensor, Tensor] = {}
        #: With a flat parameter, the model's own as the last forward cut them from it.
        self.views: list[Tensor] = []
        self._placeholders: Sequence[Tensor] = ()
        self._slots: list[tuple[nn.Module, str, int]] = []
        self.cut_views: Callable[[], None] = lambda: None
        self._drop_views: Callable[[], None] = lambda: None
        self._lazy_init()

    def local_shards(self) -> Iterator[tuple[Tensor, Tensor, list[int]]]:
        """Each parameter, its fp32 shard, and the sizes of the model's parameters within it."""
        for parameter in self.params:
            sizes = getattr(parameter, "_param_numels", None) or [parameter._orig_size.numel()]
            yield parameter, parameter._fp32_shard.view(-1), sizes

    def keep_placeholders(
        self, originals: Sequence[Any], places: list[tuple[nn.Module, dict[str, Any]]]
    ) -> None:
        """Put the model's parameters back, empty, and let the forward read views in their place.

        Flattening leaves the model without any, so that `model.device` would raise and freezing
        a layer would do nothing.
        """
        wrapper, shapes = self._fsdp_wrapped_module, [p.shape for p in originals]
        indices = {id(parameter): index for index, parameter in enumerate(originals)}
        for parameter in originals:
            parameter._orig_size, parameter.data = parameter.shape, parameter.new_empty(0)
        for layer, parameters in places:
            layer._parameters.clear()
            layer._parameters.update(parameters)
        del wrapper.module._unflattened_param_views
        self._slots = [
            (m, n, indices[id(p)]) for m, ps in places for n, p in ps.items() if p is not None
        ]

        def cut_views() -> None:
            cut = _Cut.apply(self.params[0], shapes)  # type: ignore[no-untyped-call]
            self.views = [
                part if original.requires_grad else part.data
                for part, original in zip(cut, originals, strict=True)
            ]
            self.show_views(True)

        def drop_views() -> None:
            self.views = []
            self.show_views(False)

        self.cut_views = wrapper._unflatten_params_as_views = cut_views
        self._drop_views, self._placeholders = drop_views, originals
        drop_views()

    def show_views(self, shown: bool) -> None:
        """Let the layers' attributes give the views, or the model's own parameters."""
        for layer, name, index in self._slots:
            if shown:
                vars(layer)[name] = self.views[index]
            else:
                vars(layer).pop(name, None)

    def close(self) -> None:
        """Drop the reducer's buckets, which hold the group. A cache keeps the reducer for good."""
        if self._reducer is not None:
            self._reducer.buckets.clear()

    def reshard(self) -> None:
        """Free the gathered parameters."""
        self._drop_views()
        self._free_full_params()
        self._use_fp32_param_shard()

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """A context in which the model's own parameters have their whole values."""
        # Only this makes the stream of the gather wait for the optimizer's writes.
        self._lazy_init()
        self._rebuild_full_params()
        self.cut_views()
        for placeholder, view in zip(self._placeholders, self.views, strict=True):
            placeholder.data = view.data
        self._drop_views()
        try:
            yield
        finally:
            for placeholder in self._placeholders:
                placeholder.data = placeholder.new_empty(0, dtype=torch.float32)
            self.reshard()

    def whole_of(self, parameter: Any) -> Tensor:
        """The gathered values. After a forward they may be kept, while `.data` is the shard."""
        full = getattr(parameter, "_full_param_padded", None)
        if full is None or parameter.data.data_ptr() == full.data_ptr():
            return cast(Tensor, parameter)
        return cast(Tensor, full.data[: parameter._orig_size.numel()].view(parameter._orig_size))

    def gather_after_writes(self) -> None:
        """Make later gathers, which have their own streams, wait for the writes queued so far."""
        self._wait_for_previous_optim_step()

    def _shard_parameters_(self) -> None:
        """Gives the 16-bit parameters their values back, and leaves out its check for fp32."""
        while self._narrow:
            parameter, values = self._narrow.popitem()
            parameter.data = values
        with replaced(self, "mixed_precision", False):
            super()._shard_parameters_()

    def _init_param_attributes(self, p: Any) -> None:
        """Keeps a frozen 16-bit shard so. Without mixed precision it is gathered in that type."""
        if hasattr(p, "_fp32_shard") or p.dtype == torch.float32:
            super()._init_param_attributes(p)
            return
        dtype = self.compute_dtype if self.mixed_precision else p.dtype
        with replaced(self, "mixed_precision", False), replaced(self, "compute_dtype", dtype):
            super()._init_param_attributes(p)
        if self.mixed_precision and p._fp16_shard is None:
            p._fp16_shard = torch.empty_like(p._fp32_shard, dtype=dtype)
            p._fp16_shard.untyped_storage().resize_(0)

    def _cast_buffers(self, *args: Any, **kwargs: Any) -> None:
        if self._casts_buffers:
            super()._cast_buffers(*args, **kwargs)

    def _register_post_backward_hooks(self) -> None:
        pass

    def _use_full_params(self) -> None:
        """Gathers again if something has released them since the forward."""
        self._rebuild_full_params()

    def _prep_grads_for_backward(self) -> None:
        self._before_backward()

    def _wait_for_post_backward(self) -> None:
        reduces = self._is_ours()
        with requiring_grad(self._trained, True):
            if reduces:
                for parameter in self._trained:
                    fill_missing_gradient(parameter)
                for parameter in self._trained:
                    self._post_backward_hook(parameter)
            self.reshard()
            self.training_state = TrainingState.BACKWARD_POST
            self._require_backward_grad_sync = reduces
            super()._wait_for_post_backward()
            self._require_backward_grad_sync = True
        if reduces:
            self._collect_gradients()

    @torch.no_grad()
    def _collect_gradients(self) -> None:
        for parameter in self._trained:
            # On a single rank it is still in 16 bits.
            gradient, parameter.grad = parameter.grad.reshape(-1).float(), None
            if parameter in self.gradients:
                self.gradients[parameter] += gradient
            else:
                # With offload it is a buffer that the next backward overwrites.
                self.gradients[parameter] = gradient.clone() if self.move_grads_to_cpu else gradient
