"""Refusing, before any process starts, a number of ranks that the flags rule out.

Each rank's `StokeStatus` checks the same again, with what the script and a config file add.
"""

import os
from collections.abc import Callable, Iterable

from stoke_like.catalog import AUTO, BACKENDS, CUT_VARIABLES

#: How the caller writes a setting with its value: as an option, or as a keyword.
Spelling = Callable[[str, object], str]


def as_option(name: str, value: object) -> str:
    """A setting as the command line has it."""
    return f"-n {value}" if name == "n" else f"--{name.replace('_', '-')} {value}"


def as_keyword(name: str, value: object) -> str:
    """A setting as a call has it."""
    return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"


def sizes_problem(
    count: int,
    tensor: int | None,
    context: int | None,
    *,
    hosts: Iterable[int] = (1,),
    spell: Spelling = as_option,
) -> str | None:
    """Why `count` ranks on each host cannot be divided so, at one of these numbers of `hosts`."""
    sizes = dict(zip(CUT_VARIABLES, (tensor or 1, context or 1), strict=True))
    asked = " with ".join(spell(name, size) for name, size in sizes.items() if size > 1)
    group = (tensor or 1) * (context or 1)
    more = spell("n", count + -count % group)
    for number in hosts:
        if count * number % group:
            return (
                f"{asked} needs groups of {group} ranks, but the world size is {count * number}. "
                f"Pass {more}, or sizes that divide {count * number}."
            )
    if tensor and count % tensor:
        return (
            f"{spell('tensor_parallel', tensor)} would put a group on several hosts, though its "
            f"ranks exchange activations in every block. Pass {more}, or a size that divides "
            f"{count}. A context group may span hosts."
        )
    return None


def backend_problem(
    backend: str | None,
    world_size: int,
    tensor: int | None,
    *,
    has_config: bool,
    spell: Spelling = as_option,
) -> str | None:
    """Why `backend` cannot run these ranks. A config file may still supply a `tensor` of None."""
    if backend is None or backend == AUTO:
        return None
    if (tensor or 1) > 1 and not BACKENDS[backend].cuts_tensors:
        return (
            f"{spell('tensor_parallel', tensor)} is not supported with {backend}. Pass "
            f"{spell('backend', 'ddp')}, fsdp2 or a DeepSpeed backend."
        )
    is_open = tensor is None and (has_config or os.environ.get(CUT_VARIABLES["tensor_parallel"]))
    models = world_size // (tensor or 1)
    if backend == "single" and models > 1 and not is_open:
        return (
            f"{spell('backend', 'single')} would train {models} separate models. Pass "
            f"{spell('n', tensor or 1)}, or a distributed backend such as "
            f"{spell('backend', 'ddp')}, or {spell('tensor_parallel', world_size)} to cut one."
        )
    return None
