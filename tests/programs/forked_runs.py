"""Many runs with no launcher, for the price of one `import torch`: each rank is a fork.

Usage: forked_runs.py FOLDER, where FOLDER/runs.json maps a name to a function of
failure_cases.py, its arguments and each rank's variables. A fork leaves this file at its end, so
exceptions and exit handlers take their usual course.
"""

import atexit
import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

import failure_cases
import horovod.torch  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401

AT_ONCE, LIMIT_SECONDS = 8, 90


def fork_all(folder):
    """Returns a rank's work in each fork, and None in the parent once all have ended."""
    todo = list(json.loads((folder / "runs.json").read_text()).items())
    ranks, deadlines, endings = {}, {}, {}
    while todo or ranks:
        if todo and len({name for name, _ in ranks.values()}) < AT_ONCE:
            name, (function, arguments, variables) = todo.pop(0)
            deadlines[name] = time.monotonic() + LIMIT_SECONDS
            for rank, own in enumerate(variables):
                if not (pid := os.fork()):
                    os.environ.update(own)
                    for descriptor, kind in ((1, "out"), (2, "err")):
                        with open(folder / f"{name}.{rank}.{kind}", "w") as file:
                            os.dup2(file.fileno(), descriptor)
                    return getattr(failure_cases, function), arguments
                ranks[pid] = name, rank
        time.sleep(0.02)
        for pid, (name, rank) in list(ranks.items()):
            reaped, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
            last = [other for other, _ in ranks.values()].count(name) == 1
            if reaped and not os.WIFSTOPPED(status):
                endings[f"{name}.{rank}"] = os.waitstatus_to_exitcode(status), time.time()
                del ranks[pid]
            elif reaped:
                endings[f"{name}.{rank}"] = "frozen"
            elif time.monotonic() > deadlines[name] or (last and f"{name}.{rank}" in endings):
                os.kill(pid, signal.SIGKILL)
    (folder / "endings.json").write_text(json.dumps(endings))
    return None


def leave_quickly():
    """After the other exit handlers. Tearing torch down would copy most of a fork's pages."""
    sys.stdout.flush()
    os._exit(int(hasattr(sys, "last_value")))


atexit.register(leave_quickly)
gc.collect()
gc.freeze()
if work := fork_all(Path(sys.argv[1])):
    work[0](**work[1])
