"""Telling the script's use of a parameter from that of the libraries that manage it."""

import functools
import sys
from typing import Any

_MANAGERS = ("stoke_like.", "deepspeed.", "fairscale.", "horovod.", "apex.", "torch.distributed.")
# Modules that only pass an operation on.
_RELAYS = {
    *("torch._tensor", "torch.overrides", "torch.functional", "torch.autograd.graph"),
    *("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"),
    *("stoke_like.weights.stand_in", "stoke_like.training.edit_guard"),
    "stoke_like.runtime.collective_dispatch",
}


def called_by_a_library(depth: int = 1) -> bool:
    """Whether the caller's caller, or the frame `depth` above the caller, manages parameters.

    Such code must see a parameter as it is stored. All other code, torch's layers and utilities
    included, must see what it would see in plain torch.
    """
    return _manages_parameters(sys._getframe(depth + 1).f_globals.get("__name__"))


def operation_is_a_librarys(relays: tuple[str, ...] = ()) -> bool:
    """Like `called_by_a_library`, for a `__torch_function__`, which is called indirectly.

    `relays` are the prefixes of further modules that only pass the operation on.
    """
    frame: Any = sys._getframe(2)
    while True:
        module = frame.f_globals.get("__name__") or ""
        if not (frame.f_back and (module in _RELAYS or module.startswith(relays))):
            return _manages_parameters(module)
        frame = frame.f_back


def is_a_librarys(hook: object) -> bool:
    """Whether a function, or the one in a `partial`, belongs to code that manages parameters."""
    return _manages_parameters(getattr(getattr(hook, "func", hook), "__module__", None))


@functools.cache
def _manages_parameters(module: str | None) -> bool:
    return f"{module}.".startswith(_MANAGERS) and module != "stoke_like.weights.reading"
