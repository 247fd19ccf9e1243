"""Runs without a launcher, many at once. See programs/forked_runs.py."""

import contextlib
import json
import re
import socket
import sys

import attrs
from launching import TESTS, run


@attrs.frozen
class Rank:
    code: int
    #: From the moment that the script marked to the end of the process.
    seconds: float
    out: str
    err: str


def torch_variables(count):
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "{port}"}
    return [shared | {"RANK": str(rank)} for rank in range(count)]


def run_forked(folder, runs):
    """`runs` maps a name to (function, arguments, each rank's variables). Returns its Ranks."""
    filled = {}
    # Below the ports that clients are given, one of which could take a port that was free.
    ports = filter(_is_free, range(30000, 32768))
    for name, (function, arguments, variables) in runs.items():
        port = next(ports)
        variables = [{k: v.format(port=port) for k, v in own.items()} for own in variables]
        filled[name] = function, arguments, variables
    (folder / "runs.json").write_text(json.dumps(filled))
    command = [sys.executable, TESTS / "programs" / "forked_runs.py", folder]
    run(
        ["env", "-u", "GLOO_SOCKET_IFNAME", *command],
        env={"OMP_NUM_THREADS": "1"},
        timeout=400,
        cwd=folder,
    )
    endings = json.loads((folder / "endings.json").read_text())

    def rank(name):
        out, err = ((folder / f"{name}.{kind}").read_text() for kind in ("out", "err"))
        code, end = endings[name]
        start = re.search(r"from (\S+)", out)
        return Rank(code, end - float(start[1]) if start else float("nan"), out, err)

    return {
        name: [rank(f"{name}.{number}") for number in range(len(variables))]
        for name, (_, _, variables) in runs.items()
    }


def _is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False
