"""A rank's side of a pause, which the launcher's guard asks for while the launcher is stopped.

Gloo's and NCCL's time-outs run on while a process is stopped, and a collective keeps the one that
it began with. So a rank first lifts them, and agrees to be stopped once its open call has ended.
torch has no public way to read or change a group's time-out. Known for torch 2.11 to 2.14.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stoke_like.liveness.positions import CallState
from stoke_like.runtime.launcher_files import BUSY, PAUSE, launcher_file, tell_launcher

K = TypeVar("K")
T = TypeVar("T")

#: The time-out of a collective during a pause. Gloo takes at most 2**31 ms in places.
LONGEST_PAUSE = timedelta(days=24)
_HOST = torch.device("cpu")


class Pauses:
    """Gets this rank ready for a pause, and back to normal after it."""

    def __init__(self, state: CallState) -> None:
        self._state = state
        self._request = launcher_file(PAUSE)
        self._busy = f"{BUSY}{os.getpid()}"
        self._timeouts = ExitStack()
        #: During a pause, the number of the last call that began with the usual time-outs.
        self._last_call: int | None = None
        tell_launcher(self._busy)

    def follow(self) -> bool:
        """Return whether a pause is asked for, and act on that. It is called again and again."""
        state = self._state
        if self._request is None or not os.path.exists(self._request):
            if self._last_call is not None:
                tell_launcher(self._busy)
                self._timeouts.close()
                self._last_call = None
            return False
        if self._last_call is None:
            self._lift_timeouts()
            self._last_call = state.count
        # A rank that is `waiting` waits for the launcher's store, and not in a collective.
        if state.count > self._last_call or state.waiting or not state.depth:
            tell_launcher(self._busy, False)
        return True

    def close(self) -> None:
        """Let this process be stopped at any time."""
        tell_launcher(self._busy, False)
        self._timeouts.close()

    def _lift_timeouts(self) -> None:
        for group in list(dist.distributed_c10d._world.pg_map):
            for transport in transports(group):
                self._timeouts.callback(transport._set_default_timeout, timeout_of(transport))
                transport._set_default_timeout(LONGEST_PAUSE)


def transports(group: dist.ProcessGroup) -> list[Any]:
    """The group's Gloo and NCCL backends. MPI is left out, since it has no time-out."""
    found = [group._get_backend(device) for device in group._device_types]
    return [transport for transport in found if hasattr(transport, "_set_default_timeout")]


def gloo_of(group: dist.ProcessGroup) -> Any:
    """The backend that carries the group's CPU tensors if that is plain Gloo, and else None."""
    transport = group._get_backend(_HOST) if _HOST in group._device_types else None
    return transport if isinstance(transport, dist.ProcessGroupGloo) else None


def timeout_of(transport: Any) -> timedelta:
    """The time-out that a collective of this backend would begin with now."""
    timeout: timedelta = transport.options._timeout
    return timeout


def across_a_pause(read: Callable[[K], T], keys: K) -> T:
    """Read keys that the store has, and again if a pause has used up the read's time-out."""
    try:
        return read(keys)
    except dist.DistStoreError:
        return read(keys)
