"""Prints compatibility.md, from the package's own tables of backends, rules and warnings."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from stoke_like.catalog import BACKENDS, CUT_VARIABLES, PRECISIONS, BackendInfo
from stoke_like.validation.cautions import CAUTIONS
from stoke_like.validation.launcher_variables import ALONE, Ranks
from stoke_like.validation.machine import Machine
from stoke_like.validation.request import read_request
from stoke_like.validation.resolution import Resolution
from stoke_like.validation.rules import RULES, TERMS, find_problems

# The page must not depend on where it is made.
_MACHINE = Machine(
    ranks=ALONE, cuda=False, gpu_count=0, nccl=False, mpi=False, has_library=lambda name: True
)
_SHARDS = (
    "nothing",
    "optimizer state",
    "optimizer state, gradients",
    "optimizer state, gradients, parameters",
)

_PAGE = """\
# Compatibility

<!-- Generated: python docs/make_compatibility.py > docs/compatibility.md -->

`Stoke` checks its settings before any process group starts, and raises one `StatusError` (a
`ValueError`) with every problem that it finds. This page is generated from the rules of that check.
It says what is accepted; [Testing](testing.md#what-has-run-where) says what has run on which
hardware.

## Backends

A backend may shard the optimizer's state, the gradients and the parameters, so that each rank holds
only a part of them. Most backends can also be chosen with [Stoke 0.2's flags](from-stoke.md).

{backends}

## Precisions and compilation

The table says which precisions each backend accepts, and whether it accepts `compile`. It holds on
the CPU and on CUDA.

{matrix}

Stoke 0.2's argument `fp16` chooses a precision too:

{spellings}

## Tensor and context parallelism

The table says which backends accept [`tensor_parallel`](tensor-parallelism.md) and
[`context_parallel`](context-parallelism.md). `single` takes the first only where it is the world
size, so that there is nothing to average.

{cuts}

## Refusals

`StatusError.problems` lists what was refused. Each problem has the name of its `rule`, a `reason`,
a `remedy`, and in `changes` the same remedy as data that a program can apply.

The table lists the rules on combinations of settings. In a real message, your own values take the
place of words such as BACKEND and WORLD_SIZE. Three more rules are not in the table: `bad-value`
for an argument that is wrong on its own, `launcher-variables` for rank variables that make no
sense, and `config-disagrees` for a `config=` and a `--config` that name different files.

{refusals}

## Warnings

These settings are accepted with a warning. It is given as a `StokeWarning` on rank 0 and in
`status.warnings` on every rank. A config for an inactive backend is accepted and ignored.

{warnings}
"""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _verdict(ranks: int = 1, **arguments: Any) -> str:
    machine = attrs.evolve(_MACHINE, ranks=Ranks(0, ranks, 0, ranks, "torch"))
    request = read_request(arguments, {}).request
    return "no" if find_problems(Resolution(request, machine)) else "yes"


def _stoke_02_flags(backend: BackendInfo) -> str:
    if not backend.in_stoke:
        return "none"
    flags = [f'distributed="{backend.distributed}"' if backend.distributed else "distributed=None"]
    flags += [f"{flag}=True" for flag in backend.flags]
    if backend.library == "deepspeed":
        flags.append(f"DeepspeedZeROConfig(stage={backend.stage})")
    return ", ".join(f"`{flag}`" for flag in flags)


def render() -> str:
    """Return the whole page as Markdown."""
    backends = [
        (
            f"`{info.name}`",
            _SHARDS[info.stage],
            _stoke_02_flags(info),
            f"`{info.install_hint}`" if info.install_hint else "included",
        )
        for info in BACKENDS.values()
    ]
    matrix = [
        (
            f"`{backend}`",
            *(_verdict(backend=backend, precision=precision) for precision in PRECISIONS),
            _verdict(backend=backend, compile=True),
        )
        for backend in BACKENDS
    ]
    cuts = [
        (f"`{name}`", *(_verdict(2, backend=name, **{size: 2}) for size in CUT_VARIABLES))
        for name in BACKENDS
    ]
    spellings = [(f"`{p.name}`", f'`fp16="{p.fp16}"`') for p in PRECISIONS.values() if p.fp16]
    placeholders = {term: term.upper() for term in TERMS}
    refusals = [
        (f"`{rule.name}`", rule.reason.format_map(placeholders), rule.remedy.summary)
        for rule in RULES
    ]
    return _PAGE.format(
        backends=_table(["Backend", "Shards", "Stoke 0.2's flags", "Install"], backends),
        matrix=_table(["Backend", *(f"`{name}`" for name in [*PRECISIONS, "compile"])], matrix),
        cuts=_table(["Backend", *(f"`{name}`" for name in CUT_VARIABLES)], cuts),
        spellings=_table(["Precision", "Stoke 0.2's flag"], spellings),
        refusals=_table(["Rule", "Reason", "Remedy"], refusals),
        warnings="\n".join(f"- {caution.message}" for caution in CAUTIONS),
    )


if __name__ == "__main__":
    print(render(), end="")
