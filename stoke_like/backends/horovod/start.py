"""Starting Horovod under any launcher, beside a torch process group for control messages.

Its rendezvous server is not a documented interface. Known for Horovod 0.28.1.
"""

import os
import socket
import threading
from datetime import timedelta

import horovod.torch as hvd
import torch.distributed as dist
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from stoke_like.errors import StokeError
from stoke_like.liveness import watchdog
from stoke_like.liveness.pauses import LONGEST_PAUSE
from stoke_like.parallel import rendezvous
from stoke_like.parallel.communicator import Communicator, transport_timeout
from stoke_like.runtime import network
from stoke_like.runtime.environment import variables
from stoke_like.runtime.launcher_files import PAUSE, launcher_file
from stoke_like.runtime.stores import host_store
from stoke_like.status import StokeStatus
from stoke_like.validation import slurm

# Horovod waits for ever for a gradient that a live rank does not send.
watchdog.ENDLESS_WAITS.add(hvd.synchronize.__code__)


def open_store(status: StokeStatus) -> dist.Store:
    """The ranks' store. horovodrun names no address for torch, so rank 0's is sent by Horovod."""
    ranks = status.ranks
    if ranks.launcher != "horovod" or ranks.world_size == 1:
        return rendezvous.open_store(status)
    _init(status)
    if "HOROVOD_GLOO_IFACE" in os.environ:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", os.environ["HOROVOD_GLOO_IFACE"])
    timeout = timedelta(seconds=status.timeout)
    if ranks.rank == 0:
        host = _own_address(status, os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR"))
        store = host_store(host, timeout)
        hvd.broadcast_object((host, store.port), name="stoke_like/store")
        return store
    host, port = hvd.broadcast_object(None, name="stoke_like/store")
    return dist.TCPStore(host, port, timeout=timeout)


def start(status: StokeStatus, communicator: Communicator) -> None:
    """Start Horovod with the same ranks as torch. It stays up for the life of the process."""
    rank, size = communicator.rank, communicator.size
    if hvd.is_initialized() and hvd.size() != size:
        # An early hvd.init() under torchrun has made each process a run of its own.
        hvd.shutdown()
    if not hvd.is_initialized():
        launcher = status.ranks.launcher
        by_itself = size == 1 or launcher == "horovod" or (launcher == "mpi" and hvd.mpi_built())
        with variables(**({} if by_itself else _rendezvous(status, communicator))):
            _init(status)
    if (hvd.rank(), hvd.size()) != (rank, size):
        raise StokeError(
            f"Horovod made this process rank {hvd.rank()} of {hvd.size()}, but it was started as "
            f"rank {rank} of {size}. Start it with `stoke-like launch`, torchrun or horovodrun."
        )


def _init(status: StokeStatus) -> None:
    # Its default of 30 s would end a rank that waits for a slow one.
    seconds = int(transport_timeout(status.timeout).total_seconds())
    if launcher_file(PAUSE):
        # It talks all the time, so a pause always finds it waiting. The watchdog ends a real stall.
        seconds = int(LONGEST_PAUSE.total_seconds())
    timeout = os.environ.get("HOROVOD_GLOO_TIMEOUT_SECONDS", seconds)
    with variables(HOROVOD_DISABLE_GROUP_FUSION=1, HOROVOD_GLOO_TIMEOUT_SECONDS=timeout):
        hvd.init()


def _rendezvous(status: StokeStatus, communicator: Communicator) -> dict[str, object]:
    """Start the server on rank 0, and return the variables that horovodrun would have set."""
    rank = communicator.rank
    address = _own_address(status, os.environ.get("MASTER_ADDR") or slurm.first_host())
    _require_reachable_names(communicator, address)
    port = None
    if rank == 0:
        server = RendezvousHTTPServer((address, 0), RendezvousHandler, verbose=0)
        threading.Thread(target=server.serve_forever, name="stoke-horovod", daemon=True).start()
        port = server.server_address[1]
    hosts, ports = zip(*communicator.gather_objects((address, port)), strict=True)
    local_ranks = [hosts[:index].count(host) for index, host in enumerate(hosts)]
    across = [index for index, local in enumerate(local_ranks) if local == local_ranks[rank]]
    return {
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": hosts[0],
        "HOROVOD_GLOO_RENDEZVOUS_PORT": ports[0],
        "HOROVOD_GLOO_IFACE": os.environ.get("HOROVOD_GLOO_IFACE") or _interface(address),
        "HOROVOD_HOSTNAME": address,
        "HOROVOD_RANK": rank,
        "HOROVOD_SIZE": len(hosts),
        "HOROVOD_LOCAL_RANK": local_ranks[rank],
        "HOROVOD_LOCAL_SIZE": hosts.count(address),
        "HOROVOD_CROSS_RANK": across.index(rank),
        "HOROVOD_CROSS_SIZE": len(across),
    }


def _require_reachable_names(communicator: Communicator, address: str) -> None:
    """Refuse a host whose name the others cannot reach.

    Whatever HOROVOD_GLOO_IFACE says, Horovod's process sets listen where the host's name leads.
    If that is loopback on one of several hosts, it aborts the process.
    """
    fit = network.is_loopback(address) or network.name_is_reachable()
    for name, own, reachable in communicator.gather_objects((socket.gethostname(), address, fit)):
        if not reachable:
            raise StokeError(
                f"Horovod needs each host's name to lead to an address that the others can reach, "
                f"and {name!r} does not. Map it to {own} in that host's /etc/hosts, or pass "
                f'backend="ddp".'
            )


def _own_address(status: StokeStatus, peer: str | None) -> str:
    """This host's address as the other hosts reach it, or loopback if there are none."""
    if rendezvous.on_one_host(status):
        return network.LOOPBACK
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    address = network.interfaces().get(chosen)
    address = address or network.address_towards(peer or socket.gethostname())
    if address is None:
        raise StokeError("Cannot tell how the other hosts reach this one. Set GLOO_SOCKET_IFNAME.")
    return address


def _interface(address: str) -> str:
    if name := network.interface_with(address):
        return name
    raise StokeError(f"No network interface has the address {address}. Set HOROVOD_GLOO_IFACE.")
