"""Changes to a request that does not fit. Each is offered only if a search finds that it fits."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from stoke_like.catalog import AUTO
from stoke_like.choosing.judge import Judge, Option, Refused
from stoke_like.choosing.limit import Limit
from stoke_like.choosing.search import Search, divisors
from stoke_like.configs import FSDP2Config
from stoke_like.validation import open_choices
from stoke_like.validation.resolution import Resolution

_MOST_RANKS = 4096
#: A change in words, and the request after it.
_Change = tuple[str, Resolution]


def ways_out(asked: Resolution, limit: Limit, judge: Judge) -> list[str]:
    """The single changes after which the request fits, each as the script would write it."""

    def best(changed: Resolution) -> Option | None:
        with contextlib.suppress(Refused):
            return Search(changed, limit, judge).best()
        return None

    def first(changes: Iterable[_Change]) -> list[str]:
        return next(([text] for text, changed in changes if best(changed)), [])

    settings = [text for text, changed in _other_settings(asked) if best(changed)]
    return [*first(_smaller_micro_batches(asked)), *settings, *first(_more_ranks(asked))]


def _with(asked: Resolution, **changes: Any) -> Resolution:
    return Resolution(attrs.evolve(asked.request, **changes), asked.machine)


def _with_fsdp2(asked: Resolution, **changes: Any) -> Resolution:
    config = attrs.evolve(asked.config(FSDP2Config), **changes)
    return _with(asked, given_configs={**asked.request.given_configs, FSDP2Config: config})


def _smaller_micro_batches(asked: Resolution) -> Iterator[_Change]:
    """Those that leave the global batch as it is, the largest first."""
    share = asked.batch_size * asked.grad_accum
    for size in (size for size in divisors(share) if size < asked.batch_size):
        text, steps = f"batch_size_per_device={size}", None
        if asked.request.global_batch_size is None or (asked.request.grad_accum or 1) > 1:
            steps = share // size
            text += f" with grad_accum_steps={steps}"
        yield text, _with(asked, batch_size_per_device=size, grad_accum=steps)


def _other_settings(asked: Resolution) -> Iterator[_Change]:
    request = asked.request
    if not open_choices.has_backends_to_choose_from(asked):
        yield f'backend="{AUTO}"', _with(asked, backend=AUTO, launcher_backend=None)
    if request.activation_checkpointing is not True and not open_choices.chooses_checkpointing(
        asked
    ):
        changed = _with(asked, activation_checkpointing=True, names_checkpointing=True)
        yield "activation_checkpointing=True", changed
    if asked.config(FSDP2Config).keep != "nothing":
        yield 'FSDP2Config(keep="nothing")', _with_fsdp2(asked, keep="nothing")
    if not asked.precision.mixed:
        yield 'precision="bf16"', _with(asked, precision="bf16", launcher_precision=None)
    if not request.chunked_loss:
        yield "chunked_loss=True", _with(asked, chunked_loss=True)
    if asked.gpu and not asked.config(FSDP2Config).cpu_offload:
        yield "FSDP2Config(cpu_offload=True) in configs", _with_fsdp2(asked, cpu_offload=True)


def _more_ranks(asked: Resolution) -> Iterator[_Change]:
    """Twice as many, and so on, on more hosts like this one."""
    ranks = asked.machine.ranks
    launcher = "torch" if ranks.launcher == "none" else ranks.launcher
    count = ranks.world_size
    while (count := 2 * count) <= _MOST_RANKS:
        more = attrs.evolve(ranks, world_size=count, launcher=launcher)
        changed = Resolution(asked.request, attrs.evolve(asked.machine, ranks=more))
        if (asked.request.global_batch_size or 0) % changed.global_micro_batch:
            return
        yield f"{count} ranks with this much memory each", changed
