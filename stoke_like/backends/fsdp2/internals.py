"""The private parts of FSDP2 that we rely on. Known for torch 2.11 to 2.14."""

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_state import _get_module_fsdp_state


def initialize_now(root: nn.Module) -> None:
    """Do what FSDP2 leaves for the first forward.

    It may move the local shards then, which the optimizer holds views of, and it takes the
    gradients' type from the parameters that are trainable then, which under `frozen()` is none.
    """
    state = _get_module_fsdp_state(root)
    assert state is not None
    state._lazy_init()
