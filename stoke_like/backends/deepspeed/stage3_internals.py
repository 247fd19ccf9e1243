"""The private parts of DeepSpeed that stage 3's steps rely on. Known for 0.20.3 to 0.20.x.

`zero` is the engine's ZeRO optimizer. The contract suite runs each of these on the real engine.
"""

import bisect
import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.runtime.patching import call_before, do_nothing, intercept, replaced
from stoke_like.weights.refusals import replaced_error
from stoke_like.weights.stand_in import StandIn

#: The attribute of a parameter that is called when it has been gathered.
ON_GATHERED = "_on_gathered"
#: The one that is called when a script has gathered it in order to edit it.
ON_OPENED = "_on_opened"
_COORDINATORS = "_PartitionedParameterCoordinator__"


def leaf_module_of(parameter: Tensor) -> nn.Module | None:
    """The module with which stage 3 gathers this parameter, if that is gathered as a whole."""
    return getattr(parameter, "ds_z3_leaf_module", None)


def take_over_reduction(
    zero: Any,
    on_gradient: Callable[[Tensor], None],
    before_forward: Callable[[nn.Module], None],
    before_backward: Callable[[nn.Module], None],
    before_end: Callable[[], None],
) -> Callable[[Tensor], None]:
    """Stop stage 3 from filling its buckets in order of arrival, and return the way to do it."""
    for hook in zero._leaf_module_hooks:
        hook.remove()
    send: Callable[[Tensor], None] = zero.reduce_ready_partitions_and_remove_grads
    zero.reduce_ready_partitions_and_remove_grads = on_gradient
    call_before(zero.parameter_offload, "pre_sub_module_forward_function", before_forward)
    call_before(zero.parameter_offload, "pre_sub_module_backward_function", before_backward)
    call_before(zero, "independent_gradient_partition_epilogue", before_end)
    return send


def fill_missing_gradient(parameter: Any) -> None:
    """Give a parameter without a gradient a whole one of zeros, even if it is not gathered."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
        parameter.grad.data = parameter.grad.new_zeros(parameter.ds_shape)


def local(parameter: Any) -> Tensor:
    """This rank's padded part of a parameter, in the type in which it is gathered."""
    local: Tensor = parameter.ds_tensor.data
    return local


def copy_masters_back(zero: Any, sub_groups: int) -> None:
    """Copy the masters of the first so many sub-groups to the parts that are gathered."""
    for index in range(sub_groups):
        zero._reassign_or_swap_out_partitioned_parameters(index)


def gather_after_writes(zero: Any, device: torch.device) -> None:
    """Make later gathers, which have a stream of their own, wait for the writes queued so far."""
    if device.type == "cuda":
        written = torch.cuda.current_stream(device).record_event()
        coordinator = zero.parameter_offload.get_param_coordinator()
        coordinator.wait_for_external_allgather_dependencies([written])


def release(zero: Any) -> None:
    """Drop every gathered copy, and finish the gathers that were started ahead."""
    zero.parameter_offload.partition_all_parameters()


def look_up_reuses(zero: Any) -> None:
    """Let stage 3 find in an index which of a module's parameters it will soon need again.

    It would walk through the rest of its trace for each module, in quadratic time.
    """
    from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params
    from deepspeed.utils import z3_leaf_module

    state = vars(zero.parameter_offload.get_param_coordinator())
    indices: dict[bool, _Uses] = {}

    def to_release(module: nn.Module, step: int) -> frozenset[int]:
        trace, recurse = state[_COORDINATORS + "submodule_order"], z3_leaf_module(module)
        if recurse not in indices or indices[recurse].trace is not trace:
            indices[recurse] = _Uses(trace, functools.partial(iter_params, recurse=recurse))
        fetched_for = state[_COORDINATORS + "most_recent_step_id_param_fetched_for"]
        near = state[_COORDINATORS + "max_reuse_dist_in_numel"]
        return frozenset(
            parameter.ds_id
            for parameter in iter_params(module, recurse=recurse)
            if not parameter.ds_persist
            and fetched_for[parameter] <= step
            and indices[recurse].distance_to_next(parameter, step) >= near
        )

    # It clears this cache when it drops the trace.
    state[_COORDINATORS + "params_to_release"] = functools.cache(to_release)


class _Uses:
    """The steps of a trace of modules at which each parameter is used."""

    def __init__(self, trace: Any, parameters_of: Callable[[nn.Module], Iterator[Any]]) -> None:
        self.trace = trace
        self._steps: dict[int, list[int]] = defaultdict(list)
        self._elements_before = [0]
        for step, module in enumerate(trace):
            self._elements_before.append(self._elements_before[-1])
            for parameter in parameters_of(module):
                self._steps[parameter.ds_id].append(step)
                self._elements_before[-1] += parameter.ds_numel

    def distance_to_next(self, parameter: Any, step: int) -> float:
        """How many elements of parameters are used from `step` on, before this one is."""
        steps = self._steps[parameter.ds_id]
        if (place := bisect.bisect_left(steps, step)) == len(steps):
            return float("inf")
        return self._elements_before[steps[place]] - self._elements_before[step]


def announce(zero: Any, names: dict[nn.Module, str], note: Callable[[str], None]) -> None:
    """Call `note` before each thing that may make stage 3 communicate."""
    offload = zero.parameter_offload
    for direction in ("forward", "backward"):
        labels = {layer: f"the {direction} of {name}" for layer, name in names.items()}
        call_before(
            offload,
            f"pre_sub_module_{direction}_function",
            lambda layer, labels=labels: note(labels.get(layer, "a new module")),
        )
    call_before(zero, "independent_gradient_partition_epilogue", lambda: note("its last reduction"))


@contextlib.contextmanager
def whole(deepspeed: Any, zero: Any, module: nn.Module) -> Iterator[None]:
    """A context with all parameters gathered, and the hooks that gather or free them idle."""
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    offload = zero.parameter_offload
    release(zero)
    with (
        deepspeed.zero.GatheredParameters(list(module.parameters())),
        replaced(offload, "pre_sub_module_forward_function", FWD_MODULE_STACK.append),
        replaced(offload, "post_sub_module_forward_function", do_nothing),
        replaced(offload.get_param_coordinator(), "reset_step", do_nothing),
        torch.no_grad(),
    ):
        yield


class Stage3StandIn(StandIn):
    """A stand-in that tells when stage 3 has gathered it."""

    __slots__ = ()

    @property
    def ds_status(self) -> Any:
        """Where stage 3 says whether the parameter is gathered."""
        return vars(self)["ds_status"]

    @ds_status.setter
    def ds_status(self, status: Any) -> None:
        vars(self)["ds_status"] = status
        if status.name == "AVAILABLE" and ON_GATHERED in vars(self):
            vars(self)[ON_GATHERED]()


def has_hooks(layer: nn.Module) -> bool:
    """Whether stage 3 follows this layer's calls. Inside a leaf module it does not."""
    return "ds_id" in vars(layer)


def gathers_parameters(layer: nn.Module) -> bool:
    """Whether stage 3 gathers anything for this layer: its own, or others' that it has used."""
    return any(vars(layer).get(name) for name in ("_parameters", "_external_params", "_z3_leaf"))


def is_gathered(parameter: Any) -> bool:
    """Whether a parameter has its whole values."""
    return bool(parameter.ds_status.name == "AVAILABLE")


def is_in_use(parameter: Any) -> bool:
    """Whether a running module has gathered this parameter."""
    return bool(parameter.ds_active_sub_modules)


def has_whole(zero: Any, parameter: Any) -> bool:
    """Like `is_gathered`, but a gather that was started ahead is finished first."""
    if parameter.ds_status.name == "INFLIGHT":
        coordinator = zero.parameter_offload.get_param_coordinator()
        coordinator._PartitionedParameterCoordinator__inflight_param_registry.pop(parameter).wait()
    return is_gathered(parameter)


def fetch(zero: Any, parameter: Any) -> bool:
    """Gather a parameter that is used outside its module. Returns whether to free it later.

    For a gradient it must be there in the backward too. So it is then gathered with the running
    module from now on, as stage 3 does for one that it sees being looked up.
    """
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
    from deepspeed.runtime.zero.partition_parameters import register_external_parameter

    if torch.is_grad_enabled():
        register_external_parameter(FWD_MODULE_STACK[-1], parameter)
    parameter.all_gather()
    return not torch.is_grad_enabled()


def free(zero: Any, parameter: Any) -> None:
    """Free a gathered parameter, unless a module is using it."""
    if is_gathered(parameter) and not is_in_use(parameter):
        parameter.partition()


def start_backward(zero: Any, layer: nn.Module, node: Any) -> None:
    """Gather a module for its backward, unless `node` is stage 3's own for doing that."""
    if getattr(node, "module", None) is not layer or not hasattr(node, "pre_backward_function"):
        zero.parameter_offload.pre_sub_module_backward_function(layer)


def keep_gradients_of_the_frozen(zero: Any) -> None:
    """Give the step the window's gradients of parameters that were frozen in its last backward.

    Stage 3 would put zeros for them.
    """
    if not zero.offload_optimizer:
        parts = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        for index, group in enumerate(zero.fp16_groups):
            zero.averaged_gradients[index] = [parts[parameter.ds_id] for parameter in group]


def refuse_new_parameters(zero: Any, names: dict[nn.Module, str]) -> None:
    """Raise if a forward has given its layer a parameter that stage 3 does not know."""

    def check(layer: nn.Module) -> None:
        for key, parameter in layer._parameters.items():
            if parameter is not None and "ds_id" not in vars(parameter):
                raise replaced_error(f"{names.get(layer, '')}.{key}".lstrip("."))

    for moment in ("pre", "post"):
        call_before(zero.parameter_offload, f"{moment}_sub_module_forward_function", check)


@functools.cache
def follow_gathered_parameters(deepspeed: Any) -> None:
    """Call `ON_OPENED` in a script's `GatheredParameters` that has a rank to broadcast from."""

    def enter(original: Callable[[Any], None], context: Any) -> None:
        original(context)
        if context.enabled and context.src_rank is not None:
            for parameter in context.params:
                vars(parameter).get(ON_OPENED, do_nothing)()

    intercept(deepspeed.zero.GatheredParameters, "__enter__", enter)
