"""torch's default process group: joined or started for the first Stoke, released by the last."""

import atexit
import functools
import itertools
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist

from stoke_like.liveness.failures import Reporter
from stoke_like.liveness.lockstep import Lockstep
from stoke_like.liveness.votes import anyone_wishes
from stoke_like.parallel import rendezvous
from stoke_like.parallel.communicator import Communicator, transport_timeout
from stoke_like.parallel.mesh import carries_host_tensors, new_host_group
from stoke_like.runtime.open_files import allow_sockets
from stoke_like.runtime.stores import SOCKETS_PER_RANK, without_prefix
from stoke_like.status import StokeStatus


def pick_device(status: StokeStatus) -> torch.device:
    """This rank's device, which is made the current one if it is a GPU."""
    if not status.gpu:
        return torch.device("cpu")
    launched = status.ranks.launcher != "none"
    chosen = status.device_index
    device = torch.device("cuda", chosen if launched or chosen else torch.cuda.current_device())
    torch.cuda.set_device(device)
    return device


class _Process:
    """What outlasts a session. There is one of these, as there is one default process group."""

    def __init__(self) -> None:
        self.current: Session | None = None
        #: A session that an exception ended, and whose group is still there.
        self.abandoned: Session | None = None
        #: Outlives the group, so that a later group does not race the others for the same port.
        self.store: dist.Store | None = None
        #: Names this start of the ranks in the store, and `generations` each session within it.
        self.attempt: str | None = None
        self.generations = itertools.count()


_process = _Process()


def new_vote(world: Communicator) -> Callable[[bool], bool]:
    """Prepare one use of `anyone_wishes` among all ranks, which call this together."""
    session = _process.current
    if world.size == 1 or session is None:
        return bool
    store = dist.PrefixStore(f"vote/{next(session.votes)}", session.store)
    return functools.partial(anyone_wishes, store, world.size)


def _sockets_to_open(status: StokeStatus, owns_group: bool) -> int:
    """How many sockets a new session takes: Gloo's, and the store's if this rank serves it."""
    others = status.ranks.world_size - 1
    has_server = status.init_method.startswith(("env://", "tcp://"))
    serves = has_server and status.ranks.rank == 0 and not rendezvous.launcher_serves_store()
    # A store that is there already has one connection of each rank.
    is_new = owns_group and _process.store is None
    return others * (owns_group + serves * (SOCKETS_PER_RANK - (not is_new)))


class Session:
    """One process group's lifetime, shared by the Stoke objects that coexist."""

    def __init__(self, status: StokeStatus, open_store: Callable[[StokeStatus], dist.Store]):
        rank, world_size = status.ranks.rank, status.ranks.world_size
        self._owns_group = not dist.is_initialized()
        allow_sockets(_sockets_to_open(status, self._owns_group))
        if self._owns_group:
            store = _process.store = _process.store or open_store(status)
        else:
            store = dist.distributed_c10d._get_default_store()
        if _process.attempt is None:
            _process.attempt = rendezvous.attempt_name(store, rank, world_size, status.timeout)
        server = without_prefix(store)
        prefix = f"stoke_like/{_process.attempt}/{next(_process.generations)}"
        self.store = dist.PrefixStore(prefix, server)
        self._lockstep = None
        if world_size == 1:
            self._join(status)
        else:
            by_launcher = rendezvous.launcher_serves_store()
            if by_launcher:
                server.set(rendezvous.PREFIX_KEY, prefix)
            self._lockstep = Lockstep(
                self.store,
                rank,
                world_size,
                status.timeout,
                store_on_main=isinstance(server, dist.TCPStore) and not by_launcher,
                asynchronous=status.gpu,
            )
            self._join_watched(status, self._lockstep)
        self._users = 0
        self._labels = itertools.count(1)
        self.votes = itertools.count()
        atexit.register(self._end_at_exit)

    def _join_watched(self, status: StokeStatus, lockstep: Lockstep) -> None:
        """Join the group within a call, so that a rank which never comes is named."""
        hook = sys.excepthook
        try:
            with lockstep.call("Stoke()", status.timeout):
                self._join(status)
        except BaseException:
            lockstep.close()
            raise
        finally:
            # For each group, torch wraps the hook in one that adds "[rank0]: " to every line.
            if isinstance(hook, Reporter):
                sys.excepthook = hook
            Reporter(lockstep.heartbeat, self.store)

    def _join(self, status: StokeStatus) -> None:
        if self._owns_group:
            dist.init_process_group(
                status.process_group_backend,
                store=dist.PrefixStore("group", self.store),
                rank=status.ranks.rank,
                world_size=status.ranks.world_size,
                timeout=transport_timeout(status.timeout),
            )
        assert dist.group.WORLD is not None
        self._group: dist.ProcessGroup = dist.group.WORLD
        self._host_group = self._group
        on_nccl = "nccl" in dist.get_backend_config() and status.ranks.world_size > 1
        self._waits_to_end = self._owns_group and on_nccl
        if not carries_host_tensors(self._group):
            self._host_group = new_host_group(status.timeout)

    @classmethod
    def acquire(
        cls, status: StokeStatus, open_store: Callable[[StokeStatus], dist.Store]
    ) -> "Session":
        """The session of this process, started if there is none. Each call needs a `release`."""
        if _process.current is not None and _process.current._group is not dist.group.WORLD:
            _process.current._end(failing=False)
        if _process.abandoned is not None:
            _process.abandoned._destroy_group()
            _process.abandoned = None
        if _process.current is None:
            _process.current = cls(status, open_store)
        _process.current._users += 1
        return _process.current

    def communicator(self, device: torch.device, timeout: float) -> Communicator:
        """All ranks, for one Stoke. Its calls carry its number, to tell them from another's."""
        number = next(self._labels)
        return Communicator(
            device,
            self._group,
            self._host_group,
            lockstep=self._lockstep,
            timeout=timeout,
            label="" if number == 1 else f" of Stoke number {number}",
        )

    def release(self) -> None:
        """Give the session back. The last user's call ends it."""
        self._users -= 1
        if self._users == 0 and _process.current is self:
            self._end(failing=sys.exception() is not None)

    def _end_at_exit(self) -> None:
        uncaught = hasattr(sys, "last_value")
        if _process.abandoned is not self:
            self._end(failing=uncaught)
        elif not uncaught:
            self._destroy_group()

    def _end(self, *, failing: bool) -> None:
        """Stop watching the other ranks, and destroy the group unless that could hang.

        NCCL's destroy waits for the other ranks, which a rank that fails alone must not: they
        would stop on its account, and the launcher would end it before it shows its traceback.
        """
        _process.current = None
        if self._lockstep is not None:
            self._lockstep.close()
        if failing and self._waits_to_end:
            _process.abandoned = self
        else:
            self._destroy_group()

    def _destroy_group(self) -> None:
        atexit.unregister(self._end_at_exit)
        if self._group is not dist.group.WORLD:
            return
        if self._owns_group:
            dist.destroy_process_group()
        elif self._host_group is not self._group:
            dist.destroy_process_group(self._host_group)
