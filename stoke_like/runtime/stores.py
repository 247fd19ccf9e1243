"""Serving torch's key-value store, and using one whose host may be gone."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from stoke_like.runtime import network

T = TypeVar("T")

#: A rank's connections to the server: its main thread's, its heartbeat's, and a `StoreProbe`.
SOCKETS_PER_RANK = 3


def host_store(host: str, timeout: timedelta, port: int = 0) -> dist.TCPStore:
    """Start a store's server at `host`, by default on a free port.

    We make the socket, since torch would listen on every interface. The store is multi-tenant:
    torch joins it where it would start another on the same port.
    """
    listener = network.listen(host, port)
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def poll_pause(waited: float, ranks: int) -> float:
    """Return how long to sleep before asking the store again, if `ranks` ranks may all be asking.

    Together they make at most 10,000 requests a second, and in a long wait about 1,000. Beyond
    that, a pause adds a tenth to the seconds that have been `waited`.
    """
    return min(ranks / 10_000 + waited / 10, max(0.02, ranks / 1000), 1.0)


def without_prefix(store: dist.Store) -> dist.Store:
    """Return the store that lies under any number of `PrefixStore`s."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def own_connection(store: dist.Store) -> dist.Store:
    """Open a second connection to `store`, for use on another thread.

    The main thread may hold the first connection in a blocking wait.
    """
    clone: dist.Store = store.clone()  # type: ignore[attr-defined]
    return clone


class StoreProbe:
    """An idle connection to a store's server, which shows when the server is gone.

    The store would show it too, but with a page of C++ frames on the user's terminal.
    """

    def __init__(self, store: dist.Store) -> None:
        self._socket: socket.socket | None = None
        self._lost = False
        server = without_prefix(store)
        if isinstance(server, dist.TCPStore):
            try:
                self._socket = socket.create_connection((server.host, server.port), timeout=30)
            except OSError:
                self._lost = True

    def holds(self) -> bool:
        """Whether the connection is still up, without blocking.

        A store that has no server counts as up until `close`.
        """
        if self._socket is not None and not self._lost:
            # The server never writes here, so anything to read means that it has closed.
            events = select.poll()
            events.register(self._socket, select.POLLIN)
            self._lost = bool(events.poll(0))
        return not self._lost

    def close(self) -> None:
        """Close the connection, after which `holds` is False."""
        self._lost = True
        if self._socket is not None:
            self._socket.close()


def ask(store: dist.Store, question: Callable[[dist.Store], T], seconds: float = 2) -> T | None:
    """Return `question(store)`, or None if that fails or takes longer than `seconds`.

    It runs on a thread, because the store's own calls can block for ever.
    """
    answers: list[T] = []

    def ask_if_connected() -> None:
        with contextlib.closing(StoreProbe(store)) as probe, contextlib.suppress(RuntimeError):
            if probe.holds():
                answers.append(question(store))

    thread = threading.Thread(target=ask_if_connected, name="stoke-store", daemon=True)
    thread.start()
    thread.join(seconds)
    return answers[0] if answers else None
