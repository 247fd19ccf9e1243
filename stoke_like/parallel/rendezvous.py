"""How the processes of a run find each other."""

import os
import time
import uuid
import zlib
from datetime import timedelta

import torch.distributed as dist

from stoke_like.configs import DeepspeedConfig
from stoke_like.errors import StokeError
from stoke_like.liveness.positions import describe
from stoke_like.runtime import network
from stoke_like.runtime.stores import host_store, poll_pause
from stoke_like.status import StokeStatus
from stoke_like.validation import slurm

#: Holds the prefix of the ranks' current keys, for the launcher to read their call states.
PREFIX_KEY = "stoke_like/prefix"

# Below the ports that Linux hands out to clients, and below torch's default.
_JOB_PORTS = range(15000, 29000)
_JOB_VARIABLES = {
    "slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    "mpi": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
}


def open_store(status: StokeStatus) -> dist.Store:
    """Connect to the key-value store that all ranks share. Rank 0 serves it if no launcher does."""
    ranks, timeout = status.ranks, timedelta(seconds=status.timeout)
    if ranks.world_size == 1:
        return dist.HashStore()
    if status.init_method != "env://":
        store: dist.Store
        url = status.init_method
        store, _, _ = next(dist.rendezvous(url, ranks.rank, ranks.world_size, timeout=timeout))
        store.set_timeout(timeout)
        return store
    host, port = main_host(status), main_port(status)
    choose_interface(status, host)
    if ranks.rank == 0 and not launcher_serves_store():
        return _serve(host, port, timeout)
    if not network.wait_for_listener(host, port, status.timeout):
        raise StokeError(
            f"Timed out after {status.timeout:g} s: rank {ranks.rank} is in Stoke(), and nobody "
            f"answers at {host}:{port}. Either rank 0 has not reached Stoke(), or MASTER_ADDR and "
            f"MASTER_PORT must say where it is."
        )
    return dist.TCPStore(host, port, timeout=timeout)


def launcher_serves_store() -> bool:
    """Whether torch's elastic agent serves the store, so that rank 0 must not."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def on_one_host(status: StokeStatus) -> bool:
    """Whether the launcher says that all ranks are on this host. An assumption does not count."""
    ranks = status.ranks
    return ranks.local_world_size == ranks.world_size and "local_world_size" not in ranks.assumed


def main_host(status: StokeStatus) -> str:
    """Return the store's host: from `MASTER_ADDR`, SLURM or MPI, or loopback on a single host."""
    if host := os.environ.get("MASTER_ADDR"):
        return host
    launcher = status.ranks.launcher
    if launcher == "slurm" and not on_one_host(status) and (host := slurm.first_host()):
        return host
    if status.ranks.local_world_size == status.ranks.world_size:
        return network.LOOPBACK
    if launcher == "mpi":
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


def main_port(status: StokeStatus) -> int:
    """Return the store's port: `MASTER_PORT`, or else the configured one.

    Where nobody names a port, it comes from the SLURM or MPI job's id, so that jobs can share a
    host.
    """
    if port := os.environ.get("MASTER_PORT"):
        if not port.isdecimal() or not 0 < int(port) < 2**16:
            raise StokeError(f"MASTER_PORT must be a number from 1 to 65535, not {port!r}.")
        return int(port)
    job = [os.environ.get(name, "") for name in _JOB_VARIABLES.get(status.ranks.launcher, ())]
    if not any(job) or status.distributed_port != DeepspeedConfig().distributed_port:
        return status.distributed_port
    return _JOB_PORTS[zlib.crc32("/".join(job).encode()) % len(_JOB_PORTS)]


def choose_interface(status: StokeStatus, host: str) -> None:
    """Set `GLOO_SOCKET_IFNAME` to an interface that the other ranks reach, unless it is set.

    Left to itself, Gloo listens where this host's name points. That is often loopback, even in a
    run on several hosts.
    """
    if on_one_host(status) or network.is_loopback(host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", network.LOOPBACK_INTERFACE)
    elif "GLOO_SOCKET_IFNAME" not in os.environ and not network.name_is_reachable():
        interface = network.interface_with(network.address_towards(host))
        if interface not in (None, network.LOOPBACK_INTERFACE):
            os.environ["GLOO_SOCKET_IFNAME"] = str(interface)


def attempt_name(store: dist.Store, rank: int, world_size: int, timeout: float) -> str:
    """Return a name for this start of the ranks, the same on all, to prefix their keys with.

    A launcher's store outlives a restart, keys and all. On one host the name is the count of
    restarts. Launchers on several hosts may count differently, so there each rank draws a ticket
    number, which no rank of an earlier start has held, and rank 0 answers it with a new name.
    """
    if os.environ.get("GROUP_WORLD_SIZE", "1") == "1":
        return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store, start = dist.PrefixStore("stoke_like/tickets", store), time.monotonic()
    if rank == 0:
        name, answered = uuid.uuid4().hex, 0
        while (waited := time.monotonic() - start) < timeout:
            for ticket in range(answered, answered := store.add("drawn", 0)):
                store.set(str(ticket + 1), name)
            if store.add(f"{name}/arrived", 0) == world_size - 1:
                return name
            time.sleep(poll_pause(waited, 2))
        missing = [other for other in range(1, world_size) if not store.check([f"{name}/{other}"])]
        if not missing:
            return name
    else:
        key, missing = str(store.add("drawn", 1)), [0]
        while (waited := time.monotonic() - start) < timeout:
            if store.check([key]):
                name = store.get(key).decode()
                store.set(f"{name}/{rank}", "here")
                store.add(f"{name}/arrived", 1)
                return name
            time.sleep(poll_pause(waited, world_size))
    activities = dict.fromkeys(missing, "has not reached Stoke()") | {rank: "is in Stoke()"}
    raise StokeError(f"Timed out after {timeout:g} s: {describe(activities)}.")


def _serve(host: str, port: int, timeout: timedelta) -> dist.Store:
    try:
        return host_store(host, timeout, port)
    except OSError as error:
        try:
            # The port may belong to a store of this process, left from the script's own group.
            return dist.TCPStore(
                host, port, None, True, timeout, wait_for_workers=False, multi_tenant=True
            )
        except dist.DistError:
            raise StokeError(
                f"Rank 0 cannot listen at {host}:{port}: {error}. Set MASTER_PORT to a free port "
                f"on every rank."
            ) from None
