"""What the control plane costs a rank, counted on 2, 4 and 8 real ranks and on 1,024 simulated.

Run it as one process. It prints a JSON row for each measure, or with `--table` Markdown.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import counting
import torch
import torch._dynamo  # These two once, and not in each fork.
import torch.distributed.fsdp
from common import Row
from counting import Message
from tables import table
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stoke_like import Stoke

PARAMETERS, WIDTH, SLOW_SECONDS = 96, 16, 3.0
Counts = dict[str, Any]


class Messages(TorchDispatchMode):
    """Logs this rank's messages. A library's collective counts as one from rank -1."""

    def __init__(self) -> None:
        super().__init__()
        self.log: list[Message] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if func.namespace == "c10d":
            name, size = func.__name__.split(".")[0], sum(t.nbytes for t in tree_leaves(args[0]))
            self.log.append(
                Message(name == "send", args[2] if name in ("send", "recv_") else -1, size)
            )
        return func(*args, **(kwargs or {}))


def sockets() -> int:
    names = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            names.append(os.readlink(descriptor))
    return sum(name.startswith("socket:") for name in names)


def one_rank(rank: int, size: int, port: int, folder: str) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    torch.set_num_threads(1)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(PARAMETERS // 2)))
    own: Counts = {"sockets": -sockets()}
    with Stoke(
        model, {"optimizer": torch.optim.AdamW}, None, 1, backend="fsdp2", verbose=False
    ) as s:

        def step() -> None:
            s.backward(s.model(torch.ones(1, WIDTH)).sum())
            s.step()

        for _ in range(4):
            step()
        with counting.counting_requests() as steady:
            step()
        own["steady"] = steady["calls"]
        with s._run.mesh.world.call("a slow call"):
            # The others' watchdogs take a call for slow after a second.
            time.sleep(1.5)
            own["slow call"] = counting.requests_during(SLOW_SECONDS)
        with Messages() as update:
            counting.send_the_updates_message(s._run.mesh)
        with Messages() as save:
            s.save(f"{folder}/saves")
        with Messages() as load, counting.counting_json() as read:
            s.resume(f"{folder}/saves")
        own |= {"update": update.log, "save": save.log, "load": load.log, "read": read.total()}
        own["sockets"] += (before := sockets())
        s.barrier()
        s.save(f"{folder}/background", blocking=False)
        own["background"] = sockets() - before
        s.barrier()
    Path(folder, f"{rank}.json").write_text(json.dumps(own))


def on_real_ranks(size: int, folder: str) -> Counts:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    fork = multiprocessing.get_context("fork").Process
    processes = [fork(target=one_rank, args=(rank, size, port, folder)) for rank in range(size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit(f"The run on {size} ranks has failed.")
    ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(size)]
    update, save, load = (
        [[Message(*message) for message in own[part]] for own in ranks]
        for part in ("update", "save", "load")
    )
    slow = sum((collections.Counter(own["slow call"]) for own in ranks), collections.Counter())
    slow["seconds"] /= size
    return {
        **of_the_update(update),
        "steady step: store requests": sum(own["steady"] for own in ranks),
        **of_a_wait("slow call", slow),
        "sockets of a rank": ranks[-1]["sockets"],
        "sockets of rank 0, with the store's": ranks[0]["sockets"],
        **counting.sockets_foreseen(size),
        "sockets that a background save adds": ranks[-1]["background"],
        "save: bytes sent": counting.most_bytes(save, sent=True),
        "save: bytes received": counting.most_bytes(save, sent=False),
        "load: bytes received": counting.most_bytes(load, sent=False),
        "load: bytes of JSON read": max(own["read"] for own in ranks),
        "files": len(list(Path(folder, "saves").glob("*/*"))),
    }


def simulated(size: int, folder: str) -> Counts:
    counts = of_the_update(counting.simulate_update(size))
    for wait, load in counting.simulate_waits(size, beats=2).items():
        counts |= of_a_wait(wait, load)
    counts["meeting: requests of a rank that waits for 5 s"] = counting.polls_in_a_meeting(size, 5)
    counts |= counting.sockets_foreseen(size)
    return counts | counting.simulate_checkpoint(size, PARAMETERS, Path(folder))


def of_the_update(logs: list[list[Message]]) -> Counts:
    peers = [{message.peer for message in log} for log in logs]
    if any(-1 in own for own in peers):
        return {"update's message: hops": "inside the library"}
    return {
        "update's message: hops": counting.hops(logs),
        "update's message: peers of a rank": max(map(len, peers)),
    }


def of_a_wait(wait: str, load: collections.Counter[str]) -> Counts:
    return {
        f"{wait}: requests for each heartbeat": round(load["requests"] / load["beats"], 1),
        f"{wait}: keys for each heartbeat": round(load["keys"] / load["beats"], 1),
        f"{wait}: keys a second, of all ranks": round(load["keys"] / load["seconds"]),
    }


def measure(real: list[int], threads: list[int]) -> list[Row]:
    """A row for each measure. Where it is a rank's, that is the busiest rank."""
    runs = [(f"{size} ranks", on_real_ranks, size) for size in real]
    runs += [(f"{size:,} simulated", simulated, size) for size in threads]
    columns = {}
    for label, count, size in runs:
        with tempfile.TemporaryDirectory() as folder:
            columns[label] = count(size, folder)
    names = dict.fromkeys(name for column in columns.values() for name in column)
    return [
        {"label": name, "cells": {label: column.get(name) for label, column in columns.items()}}
        for name in names
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 4, 8])
    parser.add_argument("--simulated", type=int, nargs="*", default=[1024])
    parser.add_argument("--table", action="store_true")
    args = parser.parse_args()
    rows = measure(args.ranks, args.simulated)
    print(table(rows) if args.table else "\n".join(map(json.dumps, rows)), flush=True)
