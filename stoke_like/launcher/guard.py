"""A small process that pauses the ranks with their launcher, and ends them if it is killed.

The launcher cannot handle SIGSTOP or SIGKILL itself, and Ctrl-Z does not reach the ranks, which
have sessions of their own. This file is also the guard's program, so it imports only the standard
library at its top. `liveness/pauses.py` is the ranks' side of a pause.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0  # between SIGTERM and SIGKILL


class Guard:
    """The launcher's end of the pipe to its guard, which acts when the pipe closes."""

    def __init__(self, folder: str) -> None:
        from stoke_like.runtime.launcher_files import BUSY, PAUSE

        theirs, ours = os.pipe()
        self._pipe = open(ours, "wb", buffering=0)  # noqa: SIM115
        arguments = [str(os.getpid()), folder, PAUSE, BUSY]
        with open(theirs, "rb") as lines:
            subprocess.run(
                [sys.executable, "-I", "-S", __file__, *arguments],
                stdin=lines,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                check=False,
            )

    def watch(self, groups: Iterable[int]) -> None:
        """Name the ranks' process groups, in place of any earlier ones."""
        self._send(" ".join(map(str, groups)))

    def close(self) -> None:
        """End the guard, and leave the ranks alone."""
        self._send("end")
        self._pipe.close()

    def _send(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._pipe.write(f"{line}\n".encode())


def _guard(launcher: int, folder: Path, pause: Path, busy: str) -> None:
    groups: list[int] = []
    stopped = False
    while _exists(launcher):
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            if not (lines := os.read(0, 2**16).splitlines()):
                break
            if lines[-1] == b"end":
                return
            groups = [int(word) for word in lines[-1].split()]
        # Once a group is empty its number may go to a stranger.
        groups = _signal(groups, 0)
        if not _is_stopped(launcher):
            if stopped:
                stopped, groups = False, _signal(groups, signal.SIGCONT)
            pause.unlink(missing_ok=True)
        elif not stopped:
            pause.touch()
            if not any(_exists(int(file.name[len(busy) :])) for file in folder.glob(f"{busy}*")):
                stopped, groups = True, _signal(groups, signal.SIGSTOP)
    groups = _signal(_signal(groups, signal.SIGTERM), signal.SIGCONT)
    deadline = time.monotonic() + _GRACE_SECONDS
    while (groups := _signal(groups, 0)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    _signal(groups, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


def _signal(groups: list[int], number: int) -> list[int]:
    """Signal process groups, and return those that are still there."""
    found = []
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
            found.append(group)
    return found


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _is_stopped(pid: int) -> bool:
    try:
        if sys.platform == "linux":
            state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
        else:
            state = subprocess.check_output(["ps", "-o", "state=", "-p", str(pid)])
    except (OSError, subprocess.CalledProcessError):
        return False
    return state.strip().startswith(b"T")


if __name__ == "__main__":
    # A scheduler signals every process of a job.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    # It leaves the launcher's family, so that what stops or kills that tree spares it.
    if not os.fork():
        _guard(int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[2], sys.argv[3]), sys.argv[4])
