"""Build and install Horovod for the installed torch.

Downloads Horovod's released source package, checks its hash, patches and compiles it, caches the
wheel and installs it in this Python environment. Does nothing if Horovod already works.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument(
        "--source",
        type=Path,
        metavar="FILE",
        help="a local copy of Horovod's source package, in place of a download; "
        "its hash is still checked",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="build and install even if Horovod already works or a wheel is cached",
    )
    parser.add_argument("--mpi", action="store_true", help="build with MPI beside Gloo")
    parser.add_argument(
        "--cache-dir",
        type=Path,
        metavar="DIR",
        help="where wheels and build logs are kept "
        "(default: stoke_like/horovod in $XDG_CACHE_HOME or ~/.cache)",
    )


def run(args: argparse.Namespace) -> int:
    """Install Horovod, and return the exit status."""
    from stoke_like.installers.horovod import install
    from stoke_like.installers.pip_runner import InstallError

    try:
        install(
            source=args.source,
            force=args.force,
            mpi=args.mpi,
            cache_dir=args.cache_dir,
            report=lambda line: print(line, flush=True),
        )
    except (InstallError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the command again to finish the installation.", file=sys.stderr)
        return 130
    return 0
