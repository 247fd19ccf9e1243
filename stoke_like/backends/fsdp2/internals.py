"""The private parts of FSDP2 that we rely on. Known for torch 2.11 to 2.14."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState, _get_module_fsdp_state
from torch.nn.utils import parametrize

from stoke_like.runtime.autograd import fill_missing_gradient
from stoke_like.runtime.patching import call_before, do_nothing, intercept, replace
from stoke_like.runtime.torch_internals import memory_id


def initialize_now(root: nn.Module) -> None:
    """Do what FSDP2 leaves for the first forward.

    It may move the local shards then, which the optimizer holds views of, and it takes the
    gradients' type from the parameters that are trainable then, which under `frozen()` is none.
    """
    _state(root)._lazy_init()
    # Autocast leaves these types alone, so they must not be gathered in 16 bits either.
    for group in filter(None, map(_group, root.modules())):
        for parameter in group.fsdp_params:
            if parameter.orig_dtype == torch.float64 or not parameter.orig_dtype.is_floating_point:
                parameter.param_dtype = parameter.reduce_dtype = None
        if group._orig_dtype == torch.float64:
            group._reduce_dtype = None


def shard(unit: nn.Module, **options: Any) -> FSDPModule:
    """`fully_shard`, also of integer parameters.

    torch 2.11 makes each shard trainable before it copies the flag, which an integer cannot be.
    """
    new = nn.Parameter.__new__
    defaults = new.__defaults__
    if not all(p.is_floating_point() or p.is_complex() for p in unit.parameters()):
        new.__defaults__ = (None, False)
    try:
        return fully_shard(unit, **options)
    finally:
        new.__defaults__ = defaults


def keep_own_forward(unit: nn.Module) -> None:
    """Let the class that `fully_shard` has given this unit inherit its `forward` unchanged.

    A Hugging Face layer wraps the `forward` of each subclass, and checkpoints only in the wrapper
    of the object's present class. Whoever has kept the earlier method would get no checkpointing.
    """
    if "forward" in vars(type(unit)):
        delattr(type(unit), "forward")


def gather_as_scalars(unit: nn.Module, scalars: Sequence[Tensor]) -> None:
    """Give these sharded parameters no dimension when they are gathered.

    FSDP2 refuses scalars, so they are sharded, and their gradients reduced, with one dimension.
    """
    for parameter in _group(unit).fsdp_params if scalars else ():
        if any(parameter.sharded_param is scalar for scalar in scalars):
            parameter._orig_size, parameter._contiguous_orig_stride = torch.Size(), ()
            parameter._get_grad_inner_tensor = torch.atleast_1d


def hide_from_model(layer: nn.Module) -> None:
    """Take away the sign by which a layer's own code can tell that FSDP2 manages it."""
    vars(layer).pop("_is_fsdp_managed_module", None)


def reduce_unused_parameters(unit: nn.Module) -> None:
    """Send zeros for a parameter without a gradient, so that ranks which used others still pair up.

    torch has this as an option from 2.13 on.
    """
    if (switch := getattr(unit, "set_reduce_scatter_unused_params", None)) is not None:
        switch(True, recurse=False)
        return
    group: Any = _state(unit)._fsdp_param_group
    if group is None:
        return
    reduce = group.post_backward

    def fill_and_reduce(*arguments: Any) -> None:
        for parameter in group.fsdp_params:
            gathered = getattr(parameter, "_unsharded_param", None)
            if gathered is not None and gathered.requires_grad:
                fill_missing_gradient(gathered)
        reduce(*arguments)

    group.post_backward = fill_and_reduce


def move_arguments_with(root: nn.Module, move: Callable[[Any], Any]) -> None:
    """Let `move` place the `(args, kwargs)` of the root's forward.

    On CUDA, FSDP2 itself would move every tensor to the device, even lengths that must not go.
    """
    state = _state(root)
    begin = state._root_pre_forward

    def begin_and_move(module: nn.Module, args: Any, kwargs: Any) -> Any:
        begin(module, (None,), {})  # torch 2.11 fails on no arguments at all.
        return move((args, kwargs))

    vars(state)["_root_pre_forward"] = begin_and_move


def wait_for_its_streams(root: nn.Module) -> None:
    """Queue later work behind FSDP2's, without a wait of the host.

    A backward that raised leaves gathers and reductions in flight. FSDP2 keeps their memory by
    holding references, so that of a discarded model would be reused under them.
    """
    for name, stream in vars(_state(root)._comm_ctx).items():
        if name.endswith("_stream"):
            torch.cuda.current_stream(stream.device).wait_stream(stream)


def reduce_leftovers(root: nn.Module) -> None:
    """Reduce gradients that came after their block's reduction.

    Reentrant checkpointing of a block that ran twice brings such gradients.
    FSDP2 would leave them for the next backward, which may belong to the next update.
    """
    _state(root)._root_post_backward_final_callback()


def kept_gathered(root: nn.Module) -> contextlib.ExitStack:
    """A context in which nothing shards the parameters again, or tells that FSDP2 is there.

    `state_dict()`, `load_state_dict()` and `.to()` would shard them. And `generate` would make all
    ranks agree on when to stop, if it saw FSDP2.
    """
    undo = contextlib.ExitStack()
    for layer in root.modules():
        if "_is_fsdp_managed_module" in vars(layer):
            replace(layer, "_is_fsdp_managed_module", False, undo)
        if (group := _group(layer)) is not None:
            replace(group, "_to_sharded", lambda: None, undo)
            for parameter in group.fsdp_params:
                replace(parameter, "reset_sharded_param", lambda: None, undo)
    return undo


class GatheredMemory:
    """The memory of a unit's gathered parameters, which can outlast a reshard.

    It does if `may_keep()`, and the next gather then only shows it again. `on_gather` is called
    before each gather that does communicate.
    """

    def __init__(
        self, unit: nn.Module, on_gather: Callable[[], None], may_keep: Callable[[], bool]
    ) -> None:
        self._group = group = _group(unit)
        self._on_gather, self._may_keep = on_gather, may_keep
        #: Whether the unit is sharded, and yet has its gathered values.
        self.is_set_aside = False
        self._frees = [parameter.free_unsharded_param for parameter in group.fsdp_params]
        for parameter in group.fsdp_params:
            parameter.free_unsharded_param = do_nothing
        intercept(group, "_to_sharded", self._reshard)
        intercept(group, "unshard", self._start_gather)
        intercept(group, "wait_for_unshard", self._finish_gather)

    def free(self) -> None:
        """Free the memory, if it is set aside."""
        if self.is_set_aside:
            self.is_set_aside = False
            for free in self._frees:
                free()

    def _reshard(self, reshard: Callable[[], None]) -> None:
        if not self._group.is_sharded:
            keeps, self.is_set_aside = self._may_keep(), True
            reshard()
            if not keeps:
                self.free()

    def _start_gather(self, start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._group.is_sharded and not self.is_set_aside:
            if self._group._all_gather_result is None:
                self._on_gather()
            start(*args, **kwargs)

    def _finish_gather(self, finish: Callable[[], None]) -> None:
        if self.is_set_aside:
            self.is_set_aside = False
            self._group._to_unsharded()
        else:
            finish()


class DeferredGradients:
    """A unit's whole gradients, summed over backwards in the type in which they are reduced.

    FSDP2's own deferral would raise for a unit that has never run, and for a parameter that only
    the last backward uses. And ranks that had used different ones would not pair up after a freeze.
    So here each parameter that a backward would have sent gets a sum, if only of zeros.
    """

    def __init__(self, unit: nn.Module) -> None:
        self._group = group = _group(unit)
        #: Whether there are sums that the unit's next reduction will send.
        self.are_held = False
        for parameter in group.fsdp_params:
            parameter.to_accumulated_grad_if_needed = do_nothing
        call_before(group, "post_backward", self._add_to_sums)

    def defer(self, defers: bool) -> None:
        """Say whether the unit's backward leaves its gradients unreduced."""
        self._group.reduce_grads = not defers

    def drop(self) -> None:
        """Forget the sums."""
        self.are_held = False
        for parameter in self._group.fsdp_params:
            parameter.unsharded_accumulated_grad = None

    @torch.no_grad()
    def _add_to_sums(self, *_: object) -> None:
        if self._group.reduce_grads and not self.are_held:
            return
        self.are_held = not self._group.reduce_grads
        for parameter in self._group.fsdp_params:
            gathered = getattr(parameter, "_unsharded_param", None)
            # FSDP2 adds the gradient to a sum that exists.
            if gathered is None or parameter.unsharded_accumulated_grad is not None:
                continue
            if gathered.grad is not None or gathered.requires_grad:
                dtype = parameter.reduce_dtype or gathered.dtype
                parameter.unsharded_accumulated_grad = fill_missing_gradient(gathered).to(dtype)
                gathered.grad = None


def start_backward(unit: nn.Module) -> None:
    """Do what FSDP2's hook on the unit's outputs does. Doing it again changes nothing."""
    _state(unit)._pre_backward(None)  # type: ignore[arg-type]


def gather_after_writes(root: nn.Module) -> None:
    """Make later gathers, which have streams of their own, wait for the writes queued so far."""
    for name, stream in vars(_state(root)._comm_ctx).items():
        if name.startswith("all_gather") and name.endswith("_stream"):
            stream.wait_stream(torch.cuda.current_stream(stream.device))


@functools.cache
def assign_parametrized_with(handler: Callable[..., None]) -> None:
    """Let `handler` stand between `layer.weight = value` and the parameters behind that weight."""
    intercept(parametrize, "_maybe_set", handler)


def local_tensor(tensor: Any) -> Tensor:
    """A DTensor's shard, without a node in the graph. Any other tensor is returned as it is."""
    return cast(Tensor, getattr(tensor, "_local_tensor", tensor))


def memory_of(tensor: Tensor) -> int:
    """The `memory_id` of a DTensor's shard, or of any other tensor."""
    return memory_id(local_tensor(tensor))


def replace_local_tensor(tensor: Any, local: Tensor) -> None:
    """Give a DTensor another shard."""
    tensor._local_tensor = local


def _group(layer: nn.Module) -> Any:
    """The parameters that this layer gathers, if it is a unit that has some."""
    state = _get_module_fsdp_state(layer)
    # Newer versions have a list, with one group for each mesh.
    groups = getattr(state, "_fsdp_param_groups", None) or [
        getattr(state, "_fsdp_param_group", None)
    ]
    return groups[0]


def _state(root: nn.Module) -> FSDPState:
    state = _get_module_fsdp_state(root)
    assert state is not None
    return state
