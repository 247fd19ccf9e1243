"""Run a training script in several processes on this machine.

Everything after the script's name goes to the script. The exit status is that of the rank that
failed, or 128 plus the number of the signal that ended the run.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.machinery
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from stoke_like.configs.checks import ConfigError, one_of
from stoke_like.status import BACKENDS, PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.usage = (
        "%(prog)s [-n N] [--backend B] [--precision P] [--gpu] (script.py | -m module) [args ...]"
    )
    parser.add_argument(
        "-n", type=_count, default=1, metavar="N", help="how many processes to start (default: 1)"
    )
    parser.add_argument(
        "--backend",
        type=_name_among(BACKENDS),
        metavar="B",
        help=f"{', '.join(BACKENDS)} (default: the script's choice)",
    )
    parser.add_argument(
        "--precision",
        type=_name_among(PRECISIONS),
        metavar="P",
        help=f"{', '.join(PRECISIONS)} (default: the script's choice)",
    )
    parser.add_argument("--gpu", action="store_true", help="train on CUDA, one device per process")
    parser.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as `python -m` does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(args: argparse.Namespace) -> int:
    """Start the ranks, wait for them, and return the exit status."""
    arguments = _python_arguments(args.script, module=args.module)
    if args.backend == "single" and args.n > 1:
        raise argparse.ArgumentError(
            None,
            f"--backend single would train {args.n} separate models. "
            "Pass -n 1, or a distributed backend such as --backend ddp.",
        )

    from stoke_like.cli._elastic import run_workers

    if args.backend:
        os.environ["STOKE_BACKEND"] = args.backend
    if args.precision:
        os.environ["STOKE_PRECISION"] = args.precision
    if args.gpu:
        os.environ["STOKE_GPU"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // args.n)))
    # Gloo otherwise listens on whichever address the host's name resolves to.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    return run_workers(args.n, arguments)


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores this process may use, which in a container are fewer than the machine has."""
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota, period = map(int, quota_file.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def _python_arguments(words: list[str], *, module: bool) -> list[str]:
    if words[:1] == ["--"]:
        words = words[1:]
    if not words:
        raise argparse.ArgumentError(
            None, "name the script to run, as in: stoke-like launch -n 2 train.py"
        )
    name = words[0]
    if module and not _module_exists(name):
        raise argparse.ArgumentError(None, f"no module named {name!r}")
    if not module and not (os.path.isfile(name) or Path(name, "__main__.py").is_file()):
        raise argparse.ArgumentError(None, f"no such script: {name}")
    # Unbuffered, so that a rank that is stopped loses none of its output.
    return ["-u", "-m" if module else "--", *words]


def _module_exists(name: str) -> bool:
    """Look for the top-level package only: finding a submodule would run its parents here."""
    top = name.partition(".")[0]
    finder = importlib.machinery.PathFinder
    return bool(top and (finder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _name_among(names: Iterable[str]) -> Callable[[str], str]:
    check = one_of(names)

    def parse(text: str) -> str:
        try:
            check(text)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return parse
