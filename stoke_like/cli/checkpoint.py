"""List, inspect, verify and export checkpoints.

PATH is a checkpoint or a folder of them, local or a URL. Given a folder, `inspect` and `export`
take the newest. The exit status is 1 for damage or a failed transfer, and 2 for a wrong request.
"""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from stoke_like.cli._checkpoint_tables import show_checkpoints, show_details
from stoke_like.cli._options import byte_size
from stoke_like.errors import CheckpointError

if TYPE_CHECKING:
    from stoke_like.checkpoint.inventory import FolderEntry
    from stoke_like.checkpoint.storage import Folder

_DTYPES = ("float32", "bfloat16", "float16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's actions and their options."""
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    parsers = {}
    for name, (_, about) in _ACTIONS.items():
        own = parsers[name] = actions.add_parser(name, help=about, description=about)
        own.add_argument("path", metavar="PATH", help="a checkpoint, or a folder of them")
        own.add_argument("--json", action="store_true", help="print JSON")
    parsers["inspect"].add_argument("--tensors", action="store_true", help="list the weights too")
    add = parsers["export"].add_argument
    add("out", metavar="OUT", help="a folder, or one file whose name ends in .safetensors")
    add("--trainable-only", action="store_true", help="leave out the frozen parameters")
    add("--peft", action="store_true", help="the same, as PEFT's adapter_model.safetensors")
    average = "write a weight average in place of the weights: the first, or number N from 0"
    add("--average", type=int, nargs="?", const=0, metavar="N", help=average)
    add("--dtype", choices=_DTYPES, help="convert floating-point tensors")
    add("--max-shard-size", type=byte_size, default="5GB", metavar="SIZE", help="default: 5GB")
    add("--force", action="store_true", help="replace weights that are already in OUT")


def run(args: argparse.Namespace) -> int:
    """Carry out the action, and return the exit status."""
    from stoke_like.checkpoint import inventory

    root = _opened(args.path)
    try:
        entries = [entry for entry in inventory.search(root) if entry.condition != "foreign"]
        if not entries and not (args.action == "list" and root.exists() and not root.is_file()):
            raise argparse.ArgumentError(None, f"There is no stoke_like checkpoint in {root}.")
        if args.action != "verify" and (doubt := inventory.doubt(root, entries)):
            print(f"warning: {doubt}", file=sys.stderr)
        return _ACTIONS[args.action][0](args, root, entries)
    except argparse.ArgumentError:
        raise
    except Exception as error:  # Each storage client has errors of its own.
        kind = "" if isinstance(error, CheckpointError) else f"{type(error).__name__}: "
        print(f"error: {kind}{error}", file=sys.stderr)
        return 1


def _list(args: argparse.Namespace, root: Folder, entries: list[FolderEntry]) -> int:
    from stoke_like.checkpoint.reports import summary

    return _show_rows(args, [summary(root, entry) for entry in entries])


def _verify(args: argparse.Namespace, root: Folder, entries: list[FolderEntry]) -> int:
    from stoke_like.checkpoint.reports import verified

    return _show_rows(args, [verified(root, entry) for entry in entries])


def _show_rows(args: argparse.Namespace, rows: list[dict[str, Any]]) -> int:
    if args.json:
        print(json.dumps(rows, indent=1))
    else:
        show_checkpoints(rows)
    # A save that is under way looks torn too, so that is a fault only with nothing beside it.
    conditions = {row["condition"] for row in rows}
    nothing_to_load = args.action == "verify" and "whole" not in conditions
    return int(nothing_to_load or bool(conditions & {"damaged", "newer"}))


def _inspect(args: argparse.Namespace, root: Folder, entries: list[FolderEntry]) -> int:
    from stoke_like.checkpoint.reports import details

    report = details(root, _newest(entries), with_tensors=args.tensors)
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        show_details(report)
    return 0


def _export(args: argparse.Namespace, root: Folder, entries: list[FolderEntry]) -> int:
    from stoke_like.checkpoint.export import ADAPTER, EXPORTED, Export
    from stoke_like.checkpoint.reading import Stored
    from stoke_like.checkpoint.values import dtype_named

    out, name = _opened(args.out), ADAPTER if args.peft else None
    if out.path.endswith(".safetensors"):
        out, name = out.parent, out.path.rpartition("/")[2]
    there = [n for n in out.names() if (n == name if name else EXPORTED.fullmatch(n))]
    if there and not args.force:
        raise argparse.ArgumentError(None, f"{out / there[0]} exists. Pass --force to replace it.")
    entry = _newest(entries)
    assert entry.manifest is not None
    export = Export(
        Stored(root / entry.tag, entry.manifest),
        trainable_only=args.trainable_only,
        peft=args.peft,
        dtype=args.dtype and dtype_named(args.dtype),
        average=args.average,
    )
    files = export.to_file(out, name) if name else export.to_folder(out, args.max_shard_size)
    if export.left_out:
        print(
            f"warning: no dense tensors, so left out: {', '.join(export.left_out)}", file=sys.stderr
        )
    report = {
        "checkpoint": str(root / entry.tag),
        "files": [str(out / file) for file in files],
        "tensors": len(export.weights),
        "trainable_only": export.partial,
    }
    kind = "trainable tensors and buffers" if export.partial else "tensors"
    text = f"Exported {len(export.weights)} {kind} of {root / entry.tag} to {out / files[-1]}"
    print(json.dumps(report, indent=1) if args.json else text)
    return 0


def _newest(entries: list[FolderEntry]) -> FolderEntry:
    """Return the newest finished checkpoint, and raise if it is damaged.

    An older one's weights would pass for the newest.
    """
    entry = next((entry for entry in entries if entry.condition != "unfinished"), entries[0])
    if entry.problem:
        raise CheckpointError(f"{entry.problem} To use another checkpoint, give its own path.")
    return entry


def _opened(location: str) -> Folder:
    from stoke_like.checkpoint.storage import open_folder

    try:
        return open_folder(location)
    except CheckpointError as error:
        raise argparse.ArgumentError(None, str(error)) from None


_ACTIONS = {
    "list": (_list, "show the checkpoints, newest first, by their manifests alone"),
    "inspect": (_inspect, "show what one checkpoint holds"),
    "verify": (_verify, "read every file and compare its checksum"),
    "export": (_export, "write the weights as plain safetensors"),
}
