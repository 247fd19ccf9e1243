"""Counting what the ranks ask of each other and of the store, also for ranks that are threads.

The threads run the package's own code. Only the transport under it is replaced, by queues. They
take turns, since a thousand that want the interpreter's lock at once would hardly move.
"""

import collections
import contextlib
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stoke_like.checkpoint import writing
from stoke_like.checkpoint.lineage import RunHistory
from stoke_like.checkpoint.manifest import Manifest
from stoke_like.checkpoint.reading import Stored
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.checkpoint.storage import Folder
from stoke_like.errors import StokeError
from stoke_like.liveness.heartbeat import Heartbeat
from stoke_like.liveness.lockstep import Lockstep
from stoke_like.liveness.positions import CallState
from stoke_like.parallel import links, session
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.mesh import Mesh, MeshShape
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.parallel.regions import Region
from stoke_like.parallel.shards import Shard
from stoke_like.training.weighting import Weighting

PATIENCE = 600
#: What a checkpoint with Adam's state has for each parameter.
KINDS = ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq")


class Message(NamedTuple):
    """A message that a rank has sent to `peer`, or received from it."""

    is_sent: bool
    peer: int
    size: int


def hops(logs: Sequence[Sequence[Message]]) -> int:
    """The longest chain of messages in the ranks' logs, each sent after the one before arrived."""
    under_way: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
    left, depths = [collections.deque(log) for log in logs], [0] * len(logs)
    while count := sum(map(len, left)):
        for rank, log in enumerate(left):
            while log and (log[0].is_sent or under_way[log[0].peer, rank]):
                is_sent, peer, _ = log.popleft()
                if is_sent:
                    under_way[rank, peer].append(depths[rank] + 1)
                else:
                    depths[rank] = max(depths[rank], under_way[peer, rank].pop(0))
        if count == sum(map(len, left)):
            raise ValueError("A rank has received a message that none has sent.")
    return max(depths)


def most_bytes(logs: Sequence[Sequence[Message]], *, sent: bool) -> int:
    """The bytes that the busiest rank has sent, or received."""
    return max(sum(message.size for message in log if message.is_sent == sent) for log in logs)


class ThreadGroup:
    """What a `Communicator` needs of a process group, for one of several threads."""

    def __init__(self, rank: int, size: int, queues: dict[Any, Any], turn: threading.Lock) -> None:
        self._turn = turn
        self.rank, self.size, self._queues = lambda: rank, lambda: size, queues
        self.log: list[Message] = []

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Any:
        self.log.append(Message(True, to, tensors[0].nbytes))
        self._queue(self.rank(), to, tag).put(tensors[0].clone())
        return SimpleNamespace(wait=lambda _: None)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Any:
        self.log.append(Message(False, source, tensors[0].nbytes))

        def wait(seconds: float) -> None:
            self._turn.release()
            try:
                message = self._queue(source, self.rank(), tag).get(timeout=seconds)
            finally:
                self._turn.acquire()
            tensors[0].copy_(message)

        return SimpleNamespace(wait=wait)

    def _queue(self, *key: int) -> Any:
        return self._queues.setdefault(key, queue.SimpleQueue())


def on_threads(
    size: int, work: Callable[[Communicator], Any], seconds: float = PATIENCE
) -> tuple[list[Any], list[list[Message]]]:
    """Run `work` as `size` ranks. Returns their results and their logs."""
    queues: dict[Any, Any] = {}
    turn = threading.Lock()
    groups: list[Any] = [ThreadGroup(rank, size, queues, turn) for rank in range(size)]

    def in_turn(world: Communicator) -> Any:
        with turn:
            return work(world)

    with (
        mock.patch.multiple(links, gloo_of=lambda group: group, timeout_of=lambda _: seconds),
        ThreadPoolExecutor(size) as pool,
    ):
        ranks = [Communicator(torch.device("cpu"), group, group) for group in groups]
        return list(pool.map(in_turn, ranks)), [group.log for group in groups]


def send_the_updates_message(mesh: Mesh) -> None:
    """Send the message of one update, and check what comes back."""
    weighting, size = Weighting(mesh, 1, 3), mesh.world.size
    weighting.add(mesh.world.rank + 1)
    with mesh.world.call("step()"):
        totals = weighting.exchange({0, 2} if mesh.world.rank == size - 1 else {0})
    if (totals.weight, totals.unused) != (size * (size + 1) / 2, [1]):
        raise AssertionError(f"The update's message gave {totals}.")


def simulate_update(size: int) -> list[list[Message]]:
    """The ranks' logs of the update's message."""
    return on_threads(size, lambda world: send_the_updates_message(Mesh(world, MeshShape(size))))[1]


def sockets_foreseen(size: int) -> dict[str, int]:
    """The sockets to other ranks that a start makes room for. Threads would have none to count."""

    def of(rank: int) -> int:
        ranks = SimpleNamespace(rank=rank, world_size=size)
        status: Any = SimpleNamespace(ranks=ranks, init_method="env://")
        return session._sockets_to_open(status, owns_group=True)

    return {"sockets foreseen for a rank": of(size - 1), "sockets foreseen for rank 0": of(0)}


@contextlib.contextmanager
def counting_json() -> Iterator[collections.Counter[int]]:
    """Count the bytes of JSON that are read, by the `id` of the `Folder` that reads them."""
    counts, read = collections.Counter[int](), Folder.read

    def counted(folder: Folder, name: str) -> bytes:
        data = read(folder, name)
        counts[id(folder)] += len(data) * name.endswith(".json")
        return data

    with mock.patch.object(Folder, "read", counted):
        yield counts


def simulate_checkpoint(size: int, parameters: int, path: Path) -> dict[str, int]:
    """Save and load even shards of each parameter and its Adam state. Returns the counts."""
    model = nn.ParameterList(torch.empty(4 * size, device="meta") for _ in range(parameters))
    target = writing.Target(Folder(str(path)), "tag", "", None, frozenset(), "0" * 12, RunHistory())
    folders = [Folder(target.folder.path) for _ in range(size)]

    def own(rank: int) -> tuple[Region, Tensor]:
        values = torch.arange(4 * rank, 4 * rank + 4) + 4 * size * torch.arange(parameters)[:, None]
        return Region(4 * rank, 4), values.float()

    def save(world: Communicator) -> None:
        table, snapshot = ParameterTable(model, world), RankSnapshot(world.rank)
        region, values = own(world.rank)
        for entry, master in zip(table.values(), values, strict=True):
            entry.shard = Shard(master, region)
        snapshot.assign_writers(table)
        for entry in snapshot.written_here(table):
            for kind in KINDS:
                snapshot.add(f"{kind}/{entry.name}", entry.shape, region, entry.shard.master)
        snapshot.common = {"set_up": {}, "counters": {}}
        writing.write(world, target, snapshot)

    _, logs = on_threads(size, save)
    with counting_json() as read:
        for rank, folder in enumerate(folders):
            region, values = own(rank)
            stored, loaded = Stored(folder, Manifest.read(folder)), torch.zeros(3, parameters, 4)
            stored.verify(stored.share_of_files(rank, size))
            keys = [f"{kind}/{number}" for kind in KINDS for number in range(parameters)]
            rows = zip(keys, loaded.view(-1, 4), strict=True)
            stored.fill_regions([(key, region, row) for key, row in rows])
            if not torch.equal(loaded, values.expand_as(loaded)):
                raise AssertionError(f"Rank {rank} has loaded other values than it saved.")
    return {
        "save: bytes sent": most_bytes(logs, sent=True),
        "save: bytes received": most_bytes(logs, sent=False),
        "load: bytes of JSON read": max(read.values()),
        "files": len(target.folder.names()),
    }


@contextlib.contextmanager
def counting_requests() -> Iterator[collections.Counter[str]]:
    """Count this process's requests to any store, and the keys in them.

    `beats` are the heartbeats. Those requests that other threads make are also `calls`.
    """
    counts, lock = collections.Counter[str](), threading.Lock()

    def counted(name: str) -> Callable[..., Any]:
        method = getattr(dist.Store, name)

        def request(store: dist.Store, keys: str | list[str], *others: Any) -> Any:
            with lock:
                counts["requests"] += 1
                counts["keys"] += 1 if isinstance(keys, str) else len(keys)
                counts["beats"] += name == "set" and keys[:9] == "position/"
                counts["calls"] += threading.current_thread().name != "stoke-heartbeat"
            return method(store, keys, *others)

        return request

    names = ("set", "get", "add", "check", "compare_set", "multi_get", "delete_key", "wait")
    with mock.patch.multiple(dist.Store, **{name: counted(name) for name in names}):
        yield counts


def requests_during(seconds: float) -> collections.Counter[str]:
    """What `counting_requests` counts while this thread sleeps, and the `seconds` of that."""
    with counting_requests() as counts:
        start = time.monotonic()
        time.sleep(seconds)
        return collections.Counter(counts, seconds=time.monotonic() - start)


def watched_ranks(store: dist.Store, ranks: Sequence[int], size: int) -> list[Lockstep]:
    """Failure detection for these ranks, without the watchdogs, which may end the process."""
    made = []
    for rank in ranks:
        made.append(Lockstep(store, rank, size, PATIENCE))
        made[-1]._watchdog.stop()
    return made


def simulate_waits(size: int, beats: int) -> dict[str, collections.Counter[str]]:
    """The store's load for so many heartbeats while a rank is missing, and within a slow call.

    The ranks beat in turns, in a random order. `seconds` is how long that takes them in a run.
    """
    counts = {}
    for wait, present in (("missing rank", size - 1), ("slow call", size)):
        store = dist.HashStore()
        with mock.patch.object(Heartbeat, "_beat_until_detached", lambda *_: None):
            ranks = [
                Heartbeat(store, rank, size, CallState(count=1, depth=1), on_main=False)
                for rank in random.Random(0).sample(range(present), present)
            ]
        # The first two are not counted: in those, the ranks are still arriving.
        for rounds in (2, beats):
            with counting_requests() as counts[wait]:
                for heartbeat in ranks * rounds:
                    heartbeat._publish(store)
                    heartbeat._read(store, current=False)
        if any(len(heartbeat.behind()) != size - present for heartbeat in ranks):
            raise AssertionError(f"A rank does not know where the others are, with a {wait}.")
        counts[wait]["seconds"] = beats * ranks[0].interval
    return counts


def polls_in_a_meeting(size: int, seconds: float) -> int:
    """The requests of one of `size` ranks that waits in vain for the others to compare a call."""
    (lockstep,) = watched_ranks(dist.HashStore(), [0], size)
    with contextlib.closing(lockstep), counting_requests() as counts:
        with contextlib.suppress(StokeError):
            lockstep.call("Stoke()", seconds)
        return counts["calls"]
