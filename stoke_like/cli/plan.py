"""Work out each backend's memory and traffic for a model, and recommend one.

Counts the model's state on one rank: weights, gradients, optimizer state and the backend's
buckets. With --sequence-length or --example-batch it also counts activations, by tracing the
model on fake tensors. Nothing is trained, and no backend has to be installed.

  stoke-like plan --parameters 7.5e9 --world-size 64 --memory 80GB
  stoke-like plan my_project.models:build --world-size 8 --precision fp32
  stoke-like plan HuggingFaceTB/SmolLM2-135M --world-size 2 --sequence-length 2048 --batch-size 4
  stoke-like plan models/llama --world-size 16 --tensor-parallel 4
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from stoke_like.catalog import PRECISIONS
from stoke_like.cli._options import (
    add_cut_options,
    byte_size,
    large_count,
    name_among,
    whole_number,
)
from stoke_like.errors import StokeError
from stoke_like.launcher.sizes import sizes_problem
from stoke_like.memory.job import ASSUMED_BLOCKS, OPTIMIZERS, Job, Model
from stoke_like.tools import display
from stoke_like.tools.plan.choice import CHECKPOINTING, Tracer, plan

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
    batch = parser.add_mutually_exclusive_group()
    batch.add_argument(
        "--sequence-length",
        type=whole_number(1),
        metavar="N",
        help="count the activations of a model that takes token ids, for sequences of this length",
    )
    batch.add_argument(
        "--example-batch",
        type=_function,
        metavar="MODULE:FUNCTION",
        help="count the activations for the arguments that this function returns, as a tuple or "
        "a dict",
    )
    add(
        "--batch-size",
        type=whole_number(1),
        metavar="N",
        help="samples in a rank's micro-batch (default: one sequence, or those of the example)",
    )
    add("--chunked-loss", action="store_true", help="count activations as with chunked_loss=True")
    add(
        "--memory",
        type=byte_size,
        metavar="SIZE",
        help="what one device has, such as 80GB or 24GiB",
    )
    add("--json", action="store_true", help="print an object keyed by backend")


def run(args: argparse.Namespace) -> int:
    """Print the plan, and return the exit status."""
    tensor, context = args.tensor_parallel or 1, args.context_parallel or 1
    if problem := sizes_problem(args.world_size, tensor, context):
        raise argparse.ArgumentError(None, problem)
    has_batch = bool(args.sequence_length or args.example_batch)
    if not has_batch and (args.batch_size or args.chunked_loss):
        problem = "--batch-size and --chunked-loss need --sequence-length or --example-batch"
    elif has_batch and not args.factory:
        problem = "activations are traced on a model, so give MODEL in place of --parameters"
    if problem:
        raise argparse.ArgumentError(None, problem)
    # What the user's code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            model, tracer = _model_and_tracer(args, tensor, context)
        except ValueError as error:
            raise argparse.ArgumentError(None, str(error)) from None
        settings = args.precision, args.optimizer, args.grad_accum_steps, args.averages
        job = Job(model, args.world_size // tensor, *settings, tensor, context)
        try:
            rows = plan(job, args.memory, tracer)
        except StokeError as error:
            raise argparse.ArgumentError(None, str(error)) from None
    if args.json:
        print(json.dumps(rows, indent=2))
    else:
        _show(job, rows, args.memory)
    return 0


def _model_and_tracer(
    args: argparse.Namespace, tensor: int, context: int
) -> tuple[Model, Tracer | None]:
    if not args.factory:
        return Model.of_count(args.parameters, tensor), None
    from stoke_like.memory.sizes import sizes_of
    from stoke_like.tools.plan import factory

    module = factory.build(args.factory)
    model = sizes_of(module, tensor, context)
    if args.example_batch:
        batch = factory.example_batch(args.example_batch)
    elif args.sequence_length:
        batch = factory.token_batch(module, args.sequence_length)
    else:
        return model, None
    from stoke_like.tools.plan.tracing import Tracing

    return model, Tracing(module, batch, args.optimizer, args.batch_size, args.chunked_loss)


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
    _show_table(job, rows, memory)
    print()
    print("ideal: the ZeRO paper's formula. held: what this implementation keeps.")
    for text in _about_peaks(job, rows):
        display.paragraph(text)
    if job.is_cut:
        print()
        display.paragraph(_about_cuts(job, next(iter(rows.values()))["cut_bytes_per_token"]))
    print()
    display.paragraph(_advice(job, rows, memory))


def _variants(job: Job, rows: dict[str, dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of the table. Without accumulation, the two kinds of `keep` are the same."""
    for name, row in rows.items():
        yield name, row
        for keep, own in row.get("keep", {}).items() if job.optimizer != "none" else ():
            if keep == "weights" or job.micro_batches > 1:
                yield f"  keep={keep}", row | own


def _show_table(job: Job, rows: dict[str, dict[str, Any]], memory: int | None) -> None:
    kinds = [
        k for k in CHECKPOINTING if all(k in r.get("checkpointing", ()) for r in rows.values())
    ]
    cells = []
    for name, row in _variants(job, rows):
        others = {kind: row["checkpointing"][kind] for kind in kinds}
        sizes = [row["ideal_bytes"], row["bytes"], row["peak_bytes"]]
        sizes += [*(other["peak_bytes"] for other in others.values()), row["communicated_bytes"]]
        fits = "yes" if row["fits"] else next((k for k in kinds if others[k]["fits"]), "no")
        cells.append([name, _SHARDS[row["stage"]], *map(display.size, sizes), fits])
    heads = ["backend", "shards", "ideal", "held", "peak", *kinds, "sent/update", "fits"]
    count = len(heads) - (not memory)
    display.table(heads[:count], [line[:count] for line in cells], right=range(2, len(heads) - 1))


def _about_peaks(job: Job, rows: dict[str, dict[str, Any]]) -> Iterator[str]:
    failed = {
        name: row["untraced_because"] for name, row in rows.items() if "untraced_because" in row
    }
    traced = [row for row in rows.values() if row.get("traced")]
    if traced:
        yield (
            "peak: an estimate with the activations, from a trace for this machine's kind of "
            "device. The device's own overhead is not counted."
        )
        if any(row["checkpointing"] for row in traced):
            yield 'selective, full: the peak with activation_checkpointing="selective", and True.'
        if any(row["branches_on_values"] for row in traced):
            yield "The model branches on values that training gives. The larger way is counted."
    else:
        blocks = "" if job.model.tensors else f", taking the model as {ASSUMED_BLOCKS} equal blocks"
        yield f"peak: an estimate that adds gathered weights and messages{blocks}."
        yield "Activations are not counted, nor is the device's own overhead."
    if failed:
        where = f" for {', '.join(failed)}" if traced else ""
        yield (
            f"The model could not be traced{where}, because {next(iter(failed.values()))}. The "
            f"peak is the formula's, without activations."
        )
    elif not traced and job.model.tensors:
        yield "To count activations, pass --sequence-length or --example-batch."


def _about_cuts(job: Job, sent_per_token: int | None) -> str:
    model = job.model
    mesh = f"data {job.ranks // job.context} x context {job.context} x tensor {job.tensor}"
    sentences = [f"The mesh is {mesh}."]
    if model.uncut:
        assumed = "" if model.tensors else ", if all of them are cut"
        sentences.append(f"A tensor rank has {model.total:,} of the parameters{assumed}.")
    if job.context > 1:
        sentences.append("A context cut saves activations, and none of the model's state.")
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
            use = "" if row.get("traced") else " for activations"
            return (
                f"Recommended: {name}, the least sharded that fits in {display.size(memory)}. It "
                f"leaves {display.size(memory - row['peak_bytes'])}{use}."
            )
    usable = [name for name, row in rows.items() if row["ranks"] == job.world_size]
    for kind, value in {"selective": '"selective"', "full": "True"}.items():
        for name in usable:
            if (other := rows[name].get("checkpointing", {}).get(kind)) and other["fits"]:
                return (
                    f"No backend fits in {display.size(memory)} without checkpointing. With "
                    f"activation_checkpointing={value}, "
                    f"{name} does, at {display.size(other['peak_bytes'])}."
                )
    least = min(usable, key=lambda name: rows[name]["peak_bytes"])
    smaller = "a smaller --batch-size, " if rows[least].get("traced") else ""
    return (
        f"No backend fits in {display.size(memory)}. The smallest is {least}, at "
        f"{display.size(rows[least]['peak_bytes'])}. Use {smaller}more ranks, or offload "
        f"to the CPU."
    )


def _reference(text: str) -> str:
    if re.fullmatch(r"[\d._e+]+[KMBT]?|.*\.py", text, re.IGNORECASE) and not os.path.isdir(text):
        raise argparse.ArgumentTypeError(
            f"expected a folder, a name on the Hub, package.module:function or file.py:function, "
            f"got {text!r}. A count goes after --parameters"
        )
    return text


def _function(text: str) -> str:
    if not re.fullmatch(r".+:[\w.]+", text):
        raise argparse.ArgumentTypeError(
            f"expected package.module:function or file.py:function, got {text!r}"
        )
    return text
