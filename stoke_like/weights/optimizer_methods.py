"""An optimizer's methods of its own that move the weights, such as a schedule-free `eval()`."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from torch.optim import Optimizer

from stoke_like.runtime.patching import replace
from stoke_like.weights.edits import WatchedEdits
from stoke_like.weights.owner_step import OwnerStep

# A rank that holds no weights cannot see that these have moved them.
_ALWAYS_MOVE = ("train", "eval")


def follow_own_methods(
    optimizer: Optimizer,
    shown: Optimizer,
    edits: WatchedEdits,
    owners: OwnerStep | None,
    undo: ExitStack,
) -> None:
    """Make the model follow the masters after each public method that `Optimizer` lacks.

    `shown`, which a backend may have put around the optimizer, gets those methods too.
    """
    running = False

    def followed(name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal running
        if running or edits.in_step:
            return method(*args, **kwargs)
        edits.settle()
        running = True
        try:
            with owners.using_copies() if owners else nullcontext():
                result = method(*args, **kwargs)
        finally:
            running = False
        if edits.take_optimizers_edits() or owners or name in _ALWAYS_MOVE:
            edits.publish(f"optimizer.{name}()")
        return result

    for name, _ in inspect.getmembers(type(optimizer), inspect.isfunction):
        if not name.startswith("_") and not hasattr(Optimizer, name):
            method = getattr(optimizer, name)
            wrapper = functools.update_wrapper(functools.partial(followed, name, method), method)
            replace(optimizer, name, wrapper, undo)
            if not hasattr(shown, name):
                replace(shown, name, wrapper, undo)
