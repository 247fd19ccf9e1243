"""How the launchers of one run meet, and how they end or restart together."""

from __future__ import annotations

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from datetime import timedelta

import attrs
from torch.distributed import Store
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
)
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from stoke_like.errors import StokeError
from stoke_like.runtime import network
from stoke_like.runtime.open_files import allow_sockets
from stoke_like.runtime.stores import SOCKETS_PER_RANK, StoreProbe, host_store, own_connection

_POLL_SECONDS = 0.2
_SILENCE_SECONDS = 60.0  # after which the other launchers count as gone


@attrs.frozen(kw_only=True)
class Hosts:
    """The hosts of a run and where they meet. The defaults are one host, and a free port on
    loopback.
    """

    #: The least and the most hosts, and this one's number among them.
    least: int = 1
    most: int = 1
    rank: int = 0
    #: The kind of rendezvous, as in `--rdzv-backend`.
    backend: str = "static"
    address: str = network.LOOPBACK
    port: int = 0
    run_id: str | None = None
    options: Mapping[str, str] = attrs.Factory(dict)

    @property
    def timeout(self) -> int:
        """The seconds for which the hosts wait for each other."""
        return int(self.options.get("timeout", self.options.get("join_timeout", 600)))


@contextlib.contextmanager
def rendezvous(hosts: Hosts, ranks_per_host: int) -> Iterator[RendezvousHandler]:
    """Wait until the meeting place is up, and yield torch's rendezvous handler for it.

    The first host serves the store here, because torch would serve it on every interface.
    """
    store, port = None, hosts.port
    static = hosts.backend == "static"
    serves = (
        hosts.rank == 0 if static else hosts.backend == "c10d" and network.is_own(hosts.address)
    )
    # Each launcher connects as a rank does. In an elastic run, any may come to serve the ranks.
    per_host = SOCKETS_PER_RANK * (ranks_per_host + 1)
    allow_sockets(serves * hosts.least * per_host, perhaps=hosts.most * per_host)
    if serves:
        try:
            store = host_store(hosts.address, timedelta(seconds=hosts.timeout), port)
            port = store.port
        except OSError as error:
            # Under c10d, another launcher on this host may have been first.
            if static:
                raise StokeError(
                    f"cannot listen at {hosts.address}:{port} ({error.strerror}). "
                    f"Pass another --master-port."
                ) from None
    if store is None and not network.wait_for_listener(hosts.address, port, hosts.timeout):
        raise StokeError(f"nobody answered at {hosts.address}:{port} in {hosts.timeout} s")
    run_id = hosts.run_id or (uuid.uuid4().hex if hosts.most == 1 else "none")
    if static:
        yield _Rounds(hosts.address, port, hosts.rank, hosts.most, run_id, hosts.timeout)
        return
    # torch would announce this host by its name, even where that leads to loopback.
    own = hosts.address if store else network.address_towards(hosts.address)
    host = f"[{hosts.address}]" if ":" in hosts.address else hosts.address
    options = {"is_host": "false"} if hosts.backend == "c10d" else {}
    handler = get_rendezvous_handler(
        RendezvousParameters(
            hosts.backend,
            f"{host}:{port}",
            run_id,
            hosts.least,
            hosts.most,
            local_addr=own,
            **options | dict(hosts.options),
        )
    )
    yield handler


class _Rounds(StaticTCPRendezvous):
    """A static rendezvous that uses new keys for each restart.

    With the old ones, a launcher would not wait for the others.
    """

    _round = 0

    def next_rendezvous(self) -> RendezvousInfo:
        run_id, self._round = self.run_id, self._round + 1
        self.run_id = f"{run_id}/{self._round}"
        try:
            return super().next_rendezvous()
        finally:
            self.run_id = run_id


@attrs.frozen
class Ending:
    """The launcher's exit status, and what it has to say about it."""

    status: int = 0
    message: str = ""


class Peers:
    """The link to the other launchers during one attempt, over which all learn of a failure.

    Without it, torch's agents learn of a failure on another host only if their own workers fail of
    it. A thread does the talking, because the store blocks for ever once its host is cut off.
    """

    def __init__(self, store: Store, count: int, *, first: bool) -> None:
        #: The first failure that any launcher reported.
        self.failure: Ending | None = None
        self._own: Ending | None = None
        self._count = count
        self._first = first
        self._closed = False
        self._heard = time.monotonic()
        self._thread = threading.Thread(target=self._run, args=(store,), daemon=True)
        self._thread.start()

    def report(self, ending: Ending) -> None:
        """Tell the other launchers how this host's ranks have ended. Only the first call counts."""
        self._own = self._own or ending

    @property
    def settled(self) -> bool:
        """Whether all launchers know the outcome, or nothing more can be learnt."""
        return not self._thread.is_alive() or time.monotonic() - self._heard > _SILENCE_SECONDS

    def close(self) -> None:
        """Stop the thread, and wait a moment for it."""
        self._closed = True
        self._thread.join(2)

    def _run(self, shared: Store) -> None:
        """Exchange endings through the store until every launcher has reported, or it is gone."""
        with contextlib.closing(StoreProbe(shared)) as line, contextlib.suppress(RuntimeError):
            store = own_connection(shared)
            pulse, reported = 0, False
            while line.holds() and not self._closed:
                own = self._own
                # Launchers with workers keep a counter moving for those that wait.
                if pulse != (pulse := store.add("stoke_like/pulse", int(own is None))):
                    self._heard = time.monotonic()
                if own and own.status and not reported:
                    store.compare_set("stoke_like/failure", "", json.dumps(attrs.astuple(own)))
                done = store.add("stoke_like/done", int(own is not None and not reported))
                reported = own is not None
                if store.check(["stoke_like/failure"]):
                    self.failure = Ending(*json.loads(store.get("stoke_like/failure")))
                if done == self._count:
                    store.add("stoke_like/left", 1)
                    # The first launcher usually serves the store, so it leaves last.
                    while self._first and not self._closed and line.holds():
                        if store.add("stoke_like/left", 0) == self._count:
                            break
                        time.sleep(_POLL_SECONDS / 4)
                    return
                time.sleep(_POLL_SECONDS)
