"""Making the collectives of older versions of torch ask a tensor's class, as the newer ones do.

In torch 2.11, `dist.broadcast(p.data, 0)` reads the memory behind `p` directly. For a sharded or
cut parameter that is one rank's part, which would overwrite the other ranks' own.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.overrides import handle_torch_function, has_torch_function

from stoke_like.runtime.nests import tensors_in

# Not `isend` and `irecv`, which `P2POp` knows by their identity.
_NAMES = (
    "broadcast",
    "reduce",
    "send",
    "recv",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
)


@functools.cache
def dispatch_collectives() -> None:
    """Replace, for good, those functions of `torch.distributed` that do not ask."""
    if "has_torch_function" in inspect.unwrap(dist.distributed_c10d.broadcast).__code__.co_names:
        return
    for name in _NAMES:
        setattr(dist, name, _asking(getattr(dist, name)))


def _asking(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def asking(*args: Any, **kwargs: Any) -> Any:
        tensors = tuple(tensors_in((args, kwargs)))
        if has_torch_function(tensors):
            return handle_torch_function(asking, tensors, *args, **kwargs)
        return collective(*args, **kwargs)

    return asking
