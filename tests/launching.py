"""Running a script in real processes, through the product's own launcher."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent


def environment(base=None, **extra):
    """The caller's environment without any launcher's variables."""
    launcher = ("STOKE_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_")
    env = {
        key: value for key, value in (base or os.environ).items() if not key.startswith(launcher)
    }
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), env.get("PYTHONPATH")]))
    return env | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"} | extra


def run(command, *, env=None, timeout=120, check=True, cwd=None, base=None):
    """Run a launcher. On a time-out it gets SIGTERM first, so that it ends its workers."""
    with subprocess.Popen(
        [str(part) for part in command],
        env=environment(base, **(env or {})),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()
            try:
                out, err = process.communicate(timeout=45)
            finally:
                process.kill()
            err += f"\nNot finished after {timeout} s."
    assert not check or process.returncode == 0, f"{out[-4000:]}\n{err[-8000:]}"
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def run_ranks(script, n, *args, flags=(), **options):
    """`stoke-like launch -n N [flags] script [args]`, with the options of `run`."""
    launch = [sys.executable, "-m", "stoke_like", "launch", "-n", n, *flags]
    return run([*launch, script, *args], **options)
