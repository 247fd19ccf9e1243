"""What each rank of `verify` does: it runs the user's script under watch, and leaves a record."""

import contextlib
import os
import re
import resource
import runpy
import sys
from pathlib import Path

import torch

from stoke_like.launcher.call_files import RankFiles
from stoke_like.liveness.failures import FollowOnError
from stoke_like.status import StatusError
from stoke_like.tools.verify import patches
from stoke_like.tools.verify.ending import Ending
from stoke_like.tools.verify.records import Record, Task
from stoke_like.tools.verify.settings import force_settings


def watch_script(files: RankFiles, task: Task) -> Record:
    """Run the task's script on this rank until it has made its updates, and record them.

    A failure goes into the record as well. The launcher's hook for exceptions would miss
    `sys.exit(1)`, and the script may replace that hook.
    """
    record, pid = Record(), os.getpid()

    def write() -> None:
        if os.getpid() == pid:  # and not a child that the script has forked
            record.peak_bytes = _peak_bytes(task.gpu)
            files.write_result(record)

    ending = Ending(files, task, record, write)
    patches.pin_randomness()
    force_settings(task, record)
    patches.withhold_files(record, files.folder)
    patches.Watch(record, task.steps, ending).install()
    if task.gpu:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        _run_script(task)
    except BaseException as error:
        with ending.lock:
            if not (isinstance(error, SystemExit) and not error.code):
                record.error = f"{type(error).__name__}: {' '.join(str(error).split())}"
                record.refused = isinstance(error, StatusError)
                record.follows = isinstance(error, FollowOnError)
        raise
    finally:
        with ending.lock:
            record.ended = True
            if ending.has_begun and not record.error and os.getpid() == pid:
                ending.finish()
            write()
    return record


def _run_script(task: Task) -> None:
    """Run the script as `python` would, with the same `sys.argv` and `sys.path`."""
    name = task.command[0]
    sys.argv = list(task.command)
    if task.module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(name, run_name="__main__", alter_sys=True)
        return
    if os.path.isfile(name):
        sys.path.insert(0, os.path.dirname(os.path.realpath(name)))
    runpy.run_path(os.path.abspath(name), run_name="__main__")


def _peak_bytes(gpu: bool) -> int:
    """Return the most memory that this process has used: torch's on a GPU, or else resident."""
    if gpu:
        return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    # On Linux, getrusage would count the memory of the process that started this one.
    with contextlib.suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
