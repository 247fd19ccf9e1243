"""Run a training script in several processes, on this host or as one host of several.

Everything after the script's name goes to the script. The exit status is that of the rank that
failed, or 128 plus the number of the signal that ended the run.
"""

from __future__ import annotations

import argparse
import atexit
import gc
import sys
from typing import TYPE_CHECKING

import attrs

from stoke_like.catalog import BACKEND_OPTIONS, PRECISIONS
from stoke_like.cli._options import add_cut_options, name_among, whole_number
from stoke_like.launcher.environment import find_config_file, rank_environment
from stoke_like.launcher.errors import Stopped
from stoke_like.launcher.script import checked_command
from stoke_like.launcher.sizes import backend_problem, sizes_problem

if TYPE_CHECKING:
    from stoke_like.launcher.topology import TopologyFlags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.usage = "%(prog)s [-n N] [options] (script.py | -m module) [args ...]"
    parser.add_argument(
        "-n",
        *_spellings("nproc-per-node"),
        dest="nproc_per_node",
        type=whole_number(1),
        metavar="N",
        help="how many processes to start on this host (default: the config file's, or 1)",
    )
    parser.add_argument(
        "--backend",
        type=name_among(BACKEND_OPTIONS),
        metavar="B",
        help=f"{', '.join(BACKEND_OPTIONS)} (default: the script's choice)",
    )
    parser.add_argument(
        "--precision",
        type=name_among(PRECISIONS),
        metavar="P",
        help=f"{', '.join(PRECISIONS)} (default: the script's choice)",
    )
    add_cut_options(parser, "the script's choice")
    parser.add_argument("--gpu", action="store_true", help="train on CUDA, one device per process")
    parser.add_argument(
        "--config", metavar="FILE", help="a config file: our own, Accelerate's or DeepSpeed's"
    )
    parser.add_argument(
        *_spellings("max-restarts"),
        type=whole_number(0),
        default=0,
        metavar="N",
        help="how often to start all ranks again after a failure (default: 0)",
    )
    parser.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as `python -m` does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    hosts = parser.add_argument_group("several hosts, as under torchrun")
    for name, kind, metavar, text in [
        ("nnodes", _host_counts, "N", "how many hosts, or MIN:MAX under c10d (default: 1)"),
        ("node-rank", whole_number(0), "R", "this host's number, from 0"),
        ("master-addr", str, "HOST", "the address of node 0"),
        ("master-port", whole_number(0, 65535), "PORT", "its port (default: 29500)"),
        ("rdzv-backend", str, "NAME", "static (the default), or c10d, which needs no --node-rank"),
        ("rdzv-endpoint", str, "HOST[:PORT]", "where the hosts meet, in place of --master-addr"),
        ("rdzv-id", str, "ID", "a name for the run, the same on every host"),
        (
            "rdzv-conf",
            _key_values,
            "KEY=VALUE,...",
            "the rendezvous's options, such as timeout=900",
        ),
    ]:
        hosts.add_argument(*_spellings(name), type=kind, metavar=metavar, help=text)


def run(args: argparse.Namespace) -> int:
    """Start the ranks, wait for them, and return the exit status."""
    command = checked_command(args.script, module=args.module)

    from stoke_like.launcher.agent import run_workers
    from stoke_like.launcher.topology import resolve_topology

    config = find_config_file(args.config)
    count, hosts = resolve_topology(topology_flags(args), config)
    tensor, context = args.tensor_parallel, args.context_parallel
    problem = sizes_problem(count, tensor, context, hosts=range(hosts.least, hosts.most + 1))
    world_size = count * hosts.most
    problem = problem or backend_problem(args.backend, world_size, tensor, has_config=bool(config))
    if problem:
        raise argparse.ArgumentError(None, problem)
    environment = rank_environment(
        count,
        backend=args.backend,
        precision=args.precision,
        gpu=args.gpu,
        config=config,
        tensor_parallel=tensor,
        context_parallel=context,
        one_host=hosts.most == 1,
    )
    arguments = ["-m" if args.module else "--", *command]
    # Python's last collection would walk all of torch, and delay the exit by half a second.
    atexit.register(gc.freeze)
    try:
        ending = run_workers(count, arguments, environment, hosts, max_restarts=args.max_restarts)
    except Stopped as stop:
        print(f"stoke-like: {stop}", file=sys.stderr)
        return 128 + stop.signum
    if ending.message:
        print(f"stoke-like: {ending.message}", file=sys.stderr)
    return ending.status


def topology_flags(args: argparse.Namespace) -> TopologyFlags:
    """Pick out the options that say where the ranks run."""
    from stoke_like.launcher.topology import TopologyFlags

    return TopologyFlags(**{name: getattr(args, name) for name in attrs.fields_dict(TopologyFlags)})


def _spellings(name: str) -> list[str]:
    """Return an option with hyphens and with underscores, since torchrun takes both."""
    return sorted({f"--{name}", f"--{name.replace('-', '_')}"})


def _host_counts(text: str) -> tuple[int, int]:
    first, _, second = text.partition(":")
    least = whole_number(1)(first)
    return least, whole_number(least)(second or first)


def _key_values(text: str) -> dict[str, str]:
    options = {}
    for item in text.split(","):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {item!r}")
        if key.endswith("timeout"):
            whole_number(1)(value)
        options[key] = value
    return options
