"""Calling an optimizer's `step` without the range that torch opens for its profiler.

torch opens that range whether or not a profiler runs, and on a small model it takes as long as all
of the facade's checks. This module uses private parts of `torch.optim`, which are known for torch
2.11 to 2.14. Where it does not recognize them, it makes the ordinary call.
"""

from typing import Any

from torch.autograd import profiler
from torch.optim import Optimizer

from stoke_like.training.optimizer_parts import GLOBAL_STEP_HOOKS

#: The code of the wrapper that torch puts around the `step` of every optimizer class.
_WRAPPER = Optimizer.profile_hook_step(print).__code__


def step_optimizer(optimizer: Optimizer) -> None:
    """Do what `optimizer.step()` does, with its hooks."""
    wrapper: Any = type(optimizer).step
    own: Any = optimizer.__dict__.get("step")
    if (
        profiler._is_profiler_enabled
        or getattr(wrapper, "__code__", None) is not _WRAPPER
        or any(GLOBAL_STEP_HOOKS)
        or not (own is None or _is_a_schedulers(own, wrapper))
    ):
        optimizer.step()
        return
    if own is not None:
        optimizer._opt_called = True  # type: ignore[attr-defined]
    args: tuple[Any, ...] = (optimizer,)
    kwargs: dict[str, Any] = {}
    for before in optimizer._optimizer_step_pre_hooks.values():
        if (changed := before(optimizer, args, kwargs)) is not None:
            args, kwargs = changed
    wrapper.__wrapped__(*args, **kwargs)
    for after in optimizer._optimizer_step_post_hooks.values():
        after(optimizer, args, kwargs)


def _is_a_schedulers(step: Any, wrapper: Any) -> bool:
    """Whether `step` is what a scheduler puts on an optimizer, only to note that it was called."""
    return hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is wrapper
