"""How the processes of a run find each other."""

import os
import socket
from datetime import timedelta

import torch.distributed as dist

from stoke_like.errors import StokeError
from stoke_like.status import StokeStatus


def open_store(status: StokeStatus) -> dist.Store:
    """The key-value store that all ranks share."""
    ranks = status.ranks
    if ranks.world_size == 1:
        return dist.HashStore()
    url = status.init_method
    if url == "env://" and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        port = os.environ.get("MASTER_PORT", status.distributed_port)
        url = f"tcp://{_main_host(status)}:{port}"
    timeout = timedelta(seconds=status.timeout)
    store: dist.Store
    store, _, _ = next(dist.rendezvous(url, ranks.rank, ranks.world_size, timeout=timeout))
    store.set_timeout(timeout)
    return store


def _main_host(status: StokeStatus) -> str:
    if "MASTER_ADDR" in os.environ:
        return os.environ["MASTER_ADDR"]
    if status.ranks.local_world_size == status.ranks.world_size:
        return "127.0.0.1"
    if status.ranks.launcher == "mpi":
        try:
            from mpi4py import MPI
        except ImportError:
            pass
        else:
            return str(MPI.COMM_WORLD.bcast(MPI.Get_processor_name()))
    raise StokeError(
        "The ranks are on several hosts and cannot find rank 0. Set MASTER_ADDR to its host on "
        "every rank (under mpirun: -x MASTER_ADDR, or `pip install mpi4py`)."
    )


def host_store(address: str, timeout: timedelta) -> dist.TCPStore:
    """A new store on a free port. It listens on `address` alone; torch's would take them all."""
    listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    return dist.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
