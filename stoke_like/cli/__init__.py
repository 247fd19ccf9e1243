"""The `stoke-like` command.

Each command is a module with a docstring whose first line is its help, `add_arguments(parser)`,
and `run(args)`, which returns the exit status. `run` may raise `argparse.ArgumentError` for a
request that it refuses before doing anything.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from stoke_like import __version__
from stoke_like.cli import config, install_horovod, launch

COMMANDS = {"launch": launch, "config": config, "install-horovod": install_horovod}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return the exit status."""
    # No abbreviations: argparse would also match them against a launched script's own options.
    parser = argparse.ArgumentParser(prog="stoke-like", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        description = module.__doc__ or ""
        module.add_arguments(
            commands.add_parser(
                name,
                help=description.partition("\n")[0],
                description=description,
                formatter_class=argparse.RawDescriptionHelpFormatter,
                allow_abbrev=False,
            )
        )
    args = parser.parse_args(argv)
    try:
        status: int = COMMANDS[args.command].run(args)
    except argparse.ArgumentError as error:
        commands.choices[args.command].error(str(error))
    except KeyboardInterrupt:
        return 130
    return status
