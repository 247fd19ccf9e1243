"""Importing DeepSpeed for the run's device, with nothing to compile."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType

from stoke_like.errors import StokeError
from stoke_like.runtime.communicator import Communicator
from stoke_like.runtime.environment import variables


@contextlib.contextmanager
def deepspeed_for(communicator: Communicator) -> Iterator[ModuleType]:
    """The library, while the variables that it reads at start-up are set."""
    device = communicator.device
    if "deepspeed" not in sys.modules:
        os.environ.setdefault("DS_ACCELERATOR", device.type)
    import deepspeed

    chosen = deepspeed.get_accelerator().device_name()
    if chosen != device.type:
        raise StokeError(
            f"DeepSpeed is already set up for {chosen}, but this run is on {device.type}. "
            f"Set DS_ACCELERATOR={device.type} before the first `import deepspeed`."
        )
    # The local rank is the index of the device that it moves the model to.
    local_rank = os.environ.get("LOCAL_RANK", "0") if device.index is None else device.index
    with variables(
        LOCAL_RANK=local_rank, RANK=communicator.rank, WORLD_SIZE=communicator.world_size
    ):
        yield deepspeed
