"""Giving the run's time-out to process groups that a library makes, or that exist already.

torch has no public way to read or change a group's time-out. Known for torch 2.11 to 2.14.
"""

import contextlib
import weakref
from collections.abc import Iterator

import torch.distributed as dist

from stoke_like.liveness.pauses import transports
from stoke_like.parallel.communicator import Communicator, transport_timeout

# DeepSpeed keeps the group that it made for one run, and uses it in the next.
_made_in_a_set_up: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


@contextlib.contextmanager
def timeout_on_every_group(communicator: Communicator) -> Iterator[None]:
    """Give the time-out to the groups that the block adds, and at least that to shared ones.

    DeepSpeed makes groups of its own with torch's default, and those carry the gradients.
    """
    if communicator.group is None:
        yield
        return
    timeout, groups = transport_timeout(communicator.timeout), dist.distributed_c10d._world.pg_map
    shared = {communicator.group, communicator.host_group, *_made_in_a_set_up}
    for group in groups.keys() & shared:
        for transport in transports(group):
            transport._set_default_timeout(max(timeout, transport.options._timeout))
    before = set(groups)
    yield
    for group in groups.keys() - before:
        _made_in_a_set_up.add(group)
        for transport in transports(group):
            transport._set_default_timeout(timeout)
