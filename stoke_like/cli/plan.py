"""Work out each backend's memory and traffic for a model, and recommend one.

Counts the model's state on one rank: weights, gradients, optimizer state and the backend's
buckets. Activations are not counted. Nothing is trained, and no backend has to be installed.

  stoke-like plan --parameters 7.5e9 --world-size 64 --memory 80GB
  stoke-like plan my_project.models:build --world-size 8 --precision fp32
  stoke-like plan HuggingFaceTB/SmolLM2-135M --world-size 2
  stoke-like plan models/llama --world-size 16 --tensor-parallel 4
"""

from __future__ import annotations

import argparse
import json
import os
import re
from typing import Any

from stoke_like.catalog import PRECISIONS
from stoke_like.cli._options import (
    add_cut_options,
    byte_size,
    large_count,
    name_among,
    whole_number,
)
from stoke_like.launcher.sizes import sizes_problem
from stoke_like.memory.job import ASSUMED_BLOCKS, OPTIMIZERS, Job, Model
from stoke_like.tools import display
from stoke_like.tools.plan.choice import plan

_SHARDS = ("nothing", "optimizer", "+ gradients", "+ weights")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument(
        "factory",
        nargs="?",
        type=_reference,
        metavar="MODEL",
        help="a pretrained model's folder or name on the Hugging Face Hub, or MODULE:FUNCTION, a "
        "function without arguments that returns the model and runs on the meta device",
    )
    model.add_argument(
        "--parameters",
        type=large_count,
        metavar="COUNT",
        help="the model's size, such as 7.5e9, 7.5B or 350M",
    )
    add = parser.add_argument
    add(
        "-n",
        "--world-size",
        type=whole_number(1),
        default=8,
        metavar="N",
        help="ranks (default: 8)",
    )
    add_cut_options(parser, "1")
    add(
        "--precision",
        type=name_among(PRECISIONS),
        default="bf16",
        metavar="P",
        help=f"{', '.join(PRECISIONS)} (default: bf16)",
    )
    add(
        "--optimizer",
        type=lambda text: name_among(OPTIMIZERS)(text.lower()),
        default="adam",
        metavar="NAME",
        help=f"{', '.join(OPTIMIZERS)}; momentum is SGD with momentum, and muon has AdamW for all "
        f"but the blocks' matrices (default: adam)",
    )
    add(
        "--averages",
        type=whole_number(0),
        default=0,
        metavar="N",
        help="weight averages, as from add_average (default: 0)",
    )
    add(
        "--grad-accum-steps",
        type=whole_number(1),
        default=1,
        metavar="K",
        help="micro-batches in an update (default: 1)",
    )
    add(
        "--memory",
        type=byte_size,
        metavar="SIZE",
        help="what one device has for the model's state, such as 80GB or 24GiB",
    )
    add("--json", action="store_true", help="print an object keyed by backend")


def run(args: argparse.Namespace) -> int:
    """Print the plan, and return the exit status."""
    tensor, context = args.tensor_parallel or 1, args.context_parallel or 1
    if problem := sizes_problem(args.world_size, tensor, context):
        raise argparse.ArgumentError(None, problem)
    if args.factory:
        model = _built(args.factory, tensor, context)
    else:
        model = Model.of_count(args.parameters, tensor)
    settings = args.precision, args.optimizer, args.grad_accum_steps, args.averages
    job = Job(model, args.world_size // tensor, *settings, tensor, context)
    rows = plan(job, args.memory)
    if args.json:
        print(json.dumps(rows, indent=2))
    else:
        _show(job, rows, args.memory)
    return 0


def _built(reference: str, tensor: int, context: int) -> Model:
    from stoke_like.tools.plan.factory import build

    try:
        return build(reference, tensor, context)
    except ValueError as error:
        raise argparse.ArgumentError(None, str(error)) from None


def _show(job: Job, rows: dict[str, dict[str, Any]], memory: int | None) -> None:
    model = job.model.uncut or job.model
    frozen = f" ({model.trainable:,} trainable)" if model.frozen else ""
    optimizer = "no optimizer" if job.optimizer == "none" else job.optimizer
    averages = f" and {display.counted(job.averages, 'average')}" if job.averages else ""
    display.paragraph(
        f"{model.total:,} parameters{frozen} on {display.counted(job.world_size, 'rank')}, in "
        f"{job.precision}, with {optimizer}{averages}. All figures are for one rank."
    )
    print()
    heads = ["backend", "shards", "ideal", "held", "peak", "sent/update", "fits"]
    keys = ("ideal_bytes", "bytes", "peak_bytes", "communicated_bytes")
    cells = [
        [name, _SHARDS[row["stage"]], *(display.size(row[key]) for key in keys)]
        + (["yes" if row["fits"] else "no"] if memory else [])
        for name, row in rows.items()
    ]
    display.table(heads[: len(cells[0])], cells, right=range(2, 6))
    print()
    blocks = "" if model.tensors else f", taking the model as {ASSUMED_BLOCKS} equal blocks"
    print("ideal: the ZeRO paper's formula. held: what this implementation keeps.")
    display.paragraph(f"peak: an estimate that adds gathered weights and messages{blocks}.")
    display.paragraph("Activations are not counted, nor is the device's own overhead.")
    if job.is_cut:
        print()
        display.paragraph(_about_cuts(job, next(iter(rows.values()))["cut_bytes_per_token"]))
    print()
    display.paragraph(_advice(job, rows, memory))


def _about_cuts(job: Job, sent_per_token: int | None) -> str:
    model = job.model
    mesh = f"data {job.ranks // job.context} x context {job.context} x tensor {job.tensor}"
    sentences = [f"The mesh is {mesh}."]
    if model.uncut:
        assumed = "" if model.tensors else ", if all of them are cut"
        sentences.append(f"A tensor rank has {model.total:,} of the parameters{assumed}.")
    if job.context > 1:
        sentences.append("A context cut saves activations, and none of the bytes above.")
    if sent_per_token is None:
        sentences.append(
            "What the cuts send is not counted, and needs the model's layers and heads."
        )
    else:
        sentences.append(
            f"Beside sent/update, the blocks send about {display.size(sent_per_token)} for each "
            "token of a micro-batch."
        )
    return " ".join(sentences)


def _advice(job: Job, rows: dict[str, dict[str, Any]], memory: int | None) -> str:
    if memory is None:
        return "For a recommendation, pass the device's size, as in --memory 80GB."
    for name, row in rows.items():
        if row["recommended"]:
            return (
                f"Recommended: {name}, the least sharded that fits in {display.size(memory)}. It "
                f"leaves {display.size(memory - row['peak_bytes'])} for activations."
            )
    usable = [name for name, row in rows.items() if row["ranks"] == job.world_size]
    least = min(usable, key=lambda name: rows[name]["peak_bytes"])
    return (
        f"No backend fits in {display.size(memory)}. The smallest is {least}, at "
        f"{display.size(rows[least]['peak_bytes'])}. Use more ranks, or offload to the CPU."
    )


def _reference(text: str) -> str:
    if re.fullmatch(r"[\d._e+]+[KMBT]?|.*\.py", text, re.IGNORECASE) and not os.path.isdir(text):
        raise argparse.ArgumentTypeError(
            f"expected a folder, a name on the Hub, package.module:function or file.py:function, "
            f"got {text!r}. A count goes after --parameters"
        )
    return text
