"""The private parts of DeepSpeed's engine and stages 0 to 2. Known for 0.20.3 to 0.20.x.

`zero` is the engine's ZeRO optimizer. The contract suite runs each of these on the real engine.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from stoke_like.parallel.shards import Shard
from stoke_like.runtime.patching import call_before, do_nothing, replaced


@contextlib.contextmanager
def starting(deepspeed: Any) -> Iterator[None]:
    """Prepare the library for a new engine, which is to be set up inside this context."""
    from deepspeed.comm import comm
    from deepspeed.utils import groups

    accelerator = deepspeed.get_accelerator()
    # It caches groups for the life of the process, but a closed Stoke may have ended them.
    if (
        groups._WORLD_GROUP is not None
        and groups._WORLD_GROUP not in dist.distributed_c10d._world.pg_map
    ):
        groups._WORLD_GROUP = comm.cdb = None
    if accelerator.device_name() == "cpu":
        # Its shared-memory all-reduce would be compiled now, for minutes.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # It asks for hardware support, but torch computes in 16 bits on any CPU.
        accelerator.is_fp16_supported = accelerator.is_bf16_supported = lambda: True
    engine = deepspeed.runtime.engine
    with (
        # It would warn of an untested optimizer, but the one that it sees does no arithmetic.
        replaced(engine, "is_zero_supported_optimizer", lambda _: True),
        # That one has each parameter once, and the check takes the square of their number.
        replaced(engine.DeepSpeedEngine, "_check_for_duplicates", do_nothing),
    ):
        yield


def on_groups_of(mpu: object | None) -> contextlib.AbstractContextManager[Any]:
    """A context in which the library takes its process groups from `mpu`, if there is one.

    It would keep the last `mpu` for the life of the process, and use it for every other engine.
    """
    if mpu is None:
        return contextlib.nullcontext()
    return replaced(sys.modules["deepspeed.utils.groups"], "mpu", mpu)


def destroy(deepspeed: Any, engine: Any) -> None:
    """End the engine. After an exception, without its usual wait for the device.

    The device may then be in a collective that never ends.
    """
    with contextlib.ExitStack() as stack:
        if sys.exception() is not None:
            stack.enter_context(replaced(deepspeed.get_accelerator(), "synchronize", do_nothing))
        engine.destroy()


def ignore_foreign_backwards(engine: Any, is_ours: Callable[[], bool]) -> None:
    """Let the engine prepare for a backward only while `is_ours()`.

    It takes any gradient through its outputs for the start of its own backward. That is wrong for
    `autograd.grad`, and for a frozen model in another model's backward.
    """
    prologue = engine._backward_prologue
    engine._backward_prologue = lambda: prologue() if is_ours() else None


def scale_state(engine: Any) -> dict[str, Any]:
    """The loss scale of the engine's own fp16, in a GradScaler's terms."""
    scaler = _loss_scaler(engine)
    state = {"scale": float(scaler.cur_scale)}
    if engine.dynamic_loss_scale():
        state["_growth_tracker"] = scaler.cur_iter - scaler.last_overflow_iter - 1
        state["hysteresis"] = getattr(scaler, "cur_hysteresis", 1)
    return state


def load_scale_state(engine: Any, state: dict[str, Any]) -> None:
    """Restore what `scale_state` gave. A fixed scale stays as it is."""
    if engine.dynamic_loss_scale():
        scaler = _loss_scaler(engine)
        scaler.cur_scale = state["scale"]
        scaler.last_overflow_iter = scaler.cur_iter - state.get("_growth_tracker", 0) - 1
        scaler.cur_hysteresis = state.get("hysteresis", getattr(scaler, "cur_hysteresis", 1))


def _loss_scaler(engine: Any) -> Any:
    optimizer = engine.optimizer
    return optimizer.loss_scaler if engine.zero_optimization() else optimizer.loss_scale_config


def unsharded_masters(engine: Any) -> list[Tensor]:
    """The master weights of stage 0, in the engine's own fp16."""
    return list(engine.optimizer.fp32_groups[0])


def flat_partition(zero: Any, parameters: list[Tensor], rank: int) -> tuple[Tensor, list[Shard]]:
    """Stages 1 and 2: this rank's fp32 span of the flat model, and its part of each parameter."""
    partition = zero.single_partition_of_fp32_groups[0]
    own = zero.parallel_partitioned_bit16_groups[0][rank]
    if (own.dtype, own.device) == (partition.dtype, partition.device):
        # In fp32 the master is a needless copy, which would also undo edits of the weights.
        partition.data = own.data
        for parameter in parameters:
            if (mapping := getattr(parameter, "_hp_mapping", None)) is not None:
                place = mapping.hp_fragment_address
                mapping.hp_fragment = partition.narrow(0, place.start, place.numel)
    origin = zero.bit16_groups_flat[0].storage_offset()
    return partition, [
        Shard.cut(partition, rank * partition.numel(), p.storage_offset() - origin, p.numel())
        for p in parameters
    ]


def model_partitions(zero: Any) -> list[Tensor]:
    """Stages 1 and 2: each rank's span of the flat model that the forward reads."""
    return list(zero.parallel_partitioned_bit16_groups[0])


def take_over_reduction(
    zero: Any, on_gradient: Callable[[], None], before_end: Callable[[], None]
) -> Callable[[Tensor], None]:
    """Stop stage 2 from filling its buckets in order of arrival, and return the way to do it."""
    process, end = zero.process_gradients, zero.overlapping_partition_gradients_reduce_epilogue
    zero.process_gradients = lambda *_: on_gradient()
    call_before(zero, end.__name__, before_end)
    return lambda parameter: process(parameter, 0)
