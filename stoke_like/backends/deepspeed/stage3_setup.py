"""The private parts of DeepSpeed that stage 3's set-up relies on. Known for 0.20.3 to 0.20.x.

`zero` is the engine's ZeRO optimizer. The contract suite runs each of these on the real engine.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.model.deferred_logits import DeferredLogits
from stoke_like.model.precompiled import is_compile_wrapper
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.shards import Shard
from stoke_like.runtime.heap import Trimmer
from stoke_like.runtime.patching import call_before, do_nothing, replace, replaced


def prepare_layers(module: nn.Module) -> None:
    """Give each layer a place for what stage 3 keeps on it.

    Its counters would appear in the first forward, and be taken for the user's in a copy. And
    `torch.compile`'s wrapper would pass all of it on to the module inside, which has its own.
    """
    for layer in module.modules():
        vars(layer).update(ds_grads_remaining=0, applied_pre_backward_ref_cnt=0)
        if is_compile_wrapper(layer):
            wrapper: Any = type(layer)
            layer.__class__ = _keeping_own_state(wrapper)


@functools.cache
def _keeping_own_state(wrapper: Any) -> type[nn.Module]:
    def is_own(name: str) -> bool:
        names = ("_parameters", "_original_parameters", "_external_params", "all_parameters")
        return name in names or name.startswith(
            ("ds_", "_z3_", "applied_pre_", "pre_bwd", "post_bwd")
        )

    def get(layer: nn.Module, name: str) -> Any:
        return (nn.Module if is_own(name) else wrapper).__getattr__(layer, name)

    def put(layer: nn.Module, name: str, value: Any) -> None:
        (nn.Module if is_own(name) else wrapper).__setattr__(layer, name, value)

    return type(wrapper.__name__, (wrapper,), {"__getattr__": get, "__setattr__": put})


def has_second_partition(settings: Any) -> bool:
    """Whether ZeRO++ gives each rank a larger part of each parameter too, beside its own."""
    return bool(settings["zero_optimization"].get("zero_hpz_partition_size", 1) > 1)


def partition_parameter(
    deepspeed: Any, parameter: Any, first: Any, settings: Any, mpu: Any
) -> None:
    """Stage 3: shard one parameter now, with the settings that the `first` one was given.

    DeepSpeed would first broadcast rank 0's values, but each rank already has those that it keeps.
    """
    with replaced(deepspeed.comm, "broadcast", do_nothing):
        if parameter is not first:
            first.convert_to_zero_parameters(param_list=[parameter])
            return
        zero = deepspeed.runtime.config.DeepSpeedConfig(settings, mpu).zero_config
        offload = zero.offload_param
        deepspeed.zero.Init(
            module=nn.ParameterList([parameter]),
            config_dict_or_path=settings,
            mpu=mpu,
            data_parallel_group=mpu and mpu.get_data_parallel_group(),
            remote_device=offload.device if offload and offload.device != "none" else None,
            pin_memory=bool(offload and offload.pin_memory),
        )


@contextlib.contextmanager
def lean_start() -> Iterator[Callable[[Any], None]]:
    """Lower the peak memory of stage 3's set-up.

    It starts with a scratch buffer and the gradient partitions, each as large as the weights.
    This skips the first, and yields the function that allocates the second later. It also skips
    the gather of each parameter before it is given a hook, which only torch before 2.1 needed.
    """
    from deepspeed.runtime.zero import stage3

    optimizer, defragment = stage3.DeepSpeedZeroOptimizer_Stage3, stage3.defragment

    set_up, scratch = optimizer._setup_for_real_optimizer, optimizer.initialize_optimizer_states

    def lean_set_up(zero: Any, **_: object) -> None:
        set_up(zero, allocate_grad_partitions=zero.offload_optimizer)

    def allocate_gradients(zero: Any) -> None:
        if not zero.offload_optimizer:
            with (
                replaced(zero, "_create_fp32_partitions", do_nothing),
                replaced(zero, "_create_next_swappable_fp32_groups", do_nothing),
                replaced(zero, "initialize_optimizer_states", do_nothing),
            ):
                set_up(zero)

    def lean_scratch(zero: Any) -> None:
        if zero.offload_optimizer:
            scratch(zero)

    def hooks_without_gathering(zero: Any) -> None:
        with contextlib.ExitStack() as undo:
            for parameter in itertools.chain(*zero.fp16_groups):
                replace(parameter, "all_gather", do_nothing, undo)
            add_hooks(zero)

    add_hooks = optimizer.create_reduce_and_remove_grad_hooks
    with (
        replaced(optimizer, "create_reduce_and_remove_grad_hooks", hooks_without_gathering),
        replaced(stage3, "defragment", lambda ts: (_join if ts[0].is_cpu else defragment)(ts)),
        replaced(optimizer, "_setup_for_real_optimizer", lean_set_up),
        replaced(optimizer, "initialize_optimizer_states", lean_scratch),
    ):
        yield allocate_gradients


def _join(tensors: list[Tensor]) -> Tensor:
    """Move the partitions into one vector, giving each one's memory back on the way."""
    joined, trimmer = tensors[0].new_empty(sum(t.numel() for t in tensors)), Trimmer()
    for tensor, place in zip(tensors, joined.split([t.numel() for t in tensors]), strict=True):
        tensor.data = place.copy_(tensor.data)
        trimmer.freed(tensor.nbytes)
    return joined


def partitions(zero: Any, rank: int) -> Iterator[tuple[Tensor, dict[Tensor, Shard]]]:
    """Each sub-group's fp32 vector, which joins a padded part of each of its parameters."""
    for partition, parameters in zip(
        zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True
    ):
        shards, offset = {}, 0
        for parameter in parameters:
            size = parameter.partition_numel()
            part = partition.data[offset : offset + size]
            shards[parameter] = Shard.cut(part, rank * size, 0, parameter.ds_numel)
            offset += size
        yield partition, shards


def cast_before_linear(cast: Callable[[Any], Any], undo: contextlib.ExitStack) -> None:
    """Pass the arguments of stage 3's `F.linear` through `cast`.

    It is an autograd function, whose backward would miss a cast made within its forward.
    """
    from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3 as Linear

    apply = Linear.apply
    replace(Linear, "apply", staticmethod(lambda *args: apply(*cast(args))), undo)


def share_norms_once(zero: Any, tensor: Communicator, undo: contextlib.ExitStack) -> None:
    """Make the `tensor` ranks agree on the engine's norm with one message.

    It would send one for each sub-group, and uneven pieces give the ranks different numbers of
    those. Its norm only serves to skip an update, for which any group's is -1.
    """
    of_sub_groups = zero._get_norm_groups

    def with_the_others() -> list[Tensor]:
        with replaced(zero, "_model_parallel_all_reduce", do_nothing):
            norms = of_sub_groups()
        return [*norms, tensor.all_reduce(torch.stack(norms).min(), "min").clamp(max=0)]

    replace(zero, "_get_norm_groups", with_the_others, undo)


def show_empty_parameters(zero: Any, module: nn.Module) -> None:
    """Give parameters without elements their shapes, since stage 3 skips a gather of nothing."""
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    parameters: list[Any] = list(module.parameters())
    empty = [parameter for parameter in parameters if not parameter.ds_numel]

    def show(_: nn.Module) -> None:
        for parameter in empty:
            if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE:
                parameter.data = parameter.new_empty(parameter.ds_shape)
                parameter.ds_status = ZeroParamStatus.AVAILABLE

    for direction in ("forward", "backward") if empty else ():
        call_before(zero.parameter_offload, f"pre_sub_module_{direction}_function", show)


@functools.cache
def accept_any_values() -> None:
    """Mend how stage 3's hooks walk a module's arguments and results.

    They raise for an object without a `__dict__`, such as a number, and warn of others. And they
    detach each argument by itself, though attention asks whether its three are one and the same.
    """
    from deepspeed.runtime.zero import parameter_offload

    walk = parameter_offload.apply_to_tensors_only

    def apply_once_to_each(function: Callable[[Tensor], Tensor], value: Any, **_: object) -> Any:
        results: dict[int, tuple[Tensor, Tensor]] = {}

        def once(tensor: Tensor) -> Tensor:
            if isinstance(tensor, DeferredLogits):
                return tensor  # They have no graph yet. `UnitRuns` starts the head's backward.
            if id(tensor) not in results:
                results[id(tensor)] = tensor, function(tensor)
            return results[id(tensor)][1]

        return walk(once, value) if torch.is_grad_enabled() else value

    parameter_offload.apply_to_tensors_only = apply_once_to_each
    parameter_offload.vars = lambda item: getattr(item, "__dict__", {})


@functools.cache
def accept_nested_tensors() -> None:
    """Give torch's own `linear` the nested tensors on which stage 3's fails.

    `nn.TransformerEncoder` makes them when it evaluates a padded batch.
    """
    from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3 as Linear

    own = Linear.apply
    Linear.apply = staticmethod(
        lambda x, *rest: (torch._C._nn.linear if x.is_nested else own)(x, *rest)
    )
