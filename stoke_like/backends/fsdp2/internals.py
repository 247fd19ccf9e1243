"""The private parts of FSDP2 that we rely on. Known for torch 2.11 to 2.14."""

import contextlib
from collections.abc import Iterator

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState, _get_module_fsdp_state


def initialize_now(root: nn.Module) -> None:
    """Do what FSDP2 leaves for the first forward.

    It may move the local shards then, which the optimizer holds views of, and it takes the
    gradients' type from the parameters that are trainable then, which under `frozen()` is none.
    """
    _state(root)._lazy_init()


def reduce_leftovers(root: nn.Module) -> None:
    """Reentrant checkpointing of a block that ran twice brings gradients after its reduction.

    FSDP2 would leave them for the next backward, which may belong to the next update.
    """
    _state(root)._root_post_backward_final_callback()


@contextlib.contextmanager
def whole_state_dicts(root: nn.Module) -> Iterator[None]:
    """Its hook on `state_dict()` shards the parameters again."""
    hooks = {layer: layer._state_dict_pre_hooks for layer in root.modules()}
    for layer, own in hooks.items():
        layer._state_dict_pre_hooks = {
            key: hook
            for key, hook in own.items()
            if getattr(hook, "__name__", None) != "to_sharded_hook"
        }
    try:
        yield
    finally:
        for layer, own in hooks.items():
            layer._state_dict_pre_hooks = own


def _state(root: nn.Module) -> FSDPState:
    state = _get_module_fsdp_state(root)
    assert state is not None
    return state
