"""The figures of all backends side by side, and the one to take."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stoke_like.catalog import BACKENDS, PRECISIONS, BackendInfo
from stoke_like.errors import StokeError
from stoke_like.memory.candidate import Checkpointing, Estimate
from stoke_like.memory.costs import COSTS, cost_of, ideal_bytes
from stoke_like.memory.job import Job

#: From a backend, its job and the checkpointing to an estimate with activations.
Tracer = Callable[[str, Job, Checkpointing], Estimate]
#: The kinds of checkpointing, by their keys in the JSON output.
CHECKPOINTING: dict[str, Checkpointing] = {"selective": "selective", "full": True}


def plan(job: Job, memory: float | None, tracer: Tracer | None = None) -> dict[str, dict[str, Any]]:
    """Return a row for each backend that can run the job, the least sharded first.

    The recommended one is the least sharded that fits in `memory` bytes. Among equals, it is one
    whose costs are its own and not its stage's, then one that needs no other library, and then the
    one with the smallest peak.
    """
    names = sorted(dict.fromkeys([*COSTS, *BACKENDS]), key=lambda name: BACKENDS[name].stage)
    rows = {n: _row(n, job, memory, tracer) for n in names if _can_run(BACKENDS[n], job)}
    if "fsdp2" in rows:
        rows["fsdp2"]["keep"] = {
            keep: _peaks("fsdp2", replace(job, keep=keep), memory, tracer)
            for keep in ("weights", "gradients")
        }

    def preference(name: str) -> tuple[int, bool, bool, int]:
        info = BACKENDS[name]
        return info.stage, name not in COSTS, info.library is not None, rows[name]["peak_bytes"]

    fitting = [name for name, row in rows.items() if row["fits"] and row["ranks"] == job.world_size]
    if fitting:
        rows[min(fitting, key=preference)]["recommended"] = True
    return rows


def _can_run(backend: BackendInfo, job: Job) -> bool:
    return (
        PRECISIONS[job.precision].runs_on(backend)
        and (job.tensor == 1 or backend.cuts_tensors)
        and (job.context == 1 or backend.distributed is not None)
    )


def _row(backend: str, job: Job, memory: float | None, tracer: Tracer | None) -> dict[str, Any]:
    """Return one backend's figures, under the keys of the JSON output."""
    job = replace(job, ranks=1) if backend == "single" else job
    cost = cost_of(backend, job)
    parts = ("parameters", "gradients", "optimizer", "buckets")
    row: dict[str, Any] = {
        "stage": BACKENDS[backend].stage,
        "ranks": job.world_size,
        "ideal_bytes": round(ideal_bytes(backend, job)),
        "bytes": round(cost.held),
        "parts": {part: round(getattr(cost, part)) for part in parts},
        **_peaks(backend, job, memory, tracer),
        "recommended": False,
    }
    if job.is_cut:
        sent = job.model.sent_per_token
        row["cut_bytes_per_token"] = None if sent is None else round(sent * job.gathered_bytes)
    return row


def _peaks(backend: str, job: Job, memory: float | None, tracer: Tracer | None) -> dict[str, Any]:
    """Return the figures that depend on the activations, or on what FSDP2 keeps."""

    def sized(peak: int) -> dict[str, Any]:
        return {"peak_bytes": peak, "fits": None if memory is None else peak <= memory}

    cost = cost_of(backend, job)
    figures = sized(round(cost.held + cost.transient))
    figures["communicated_bytes"] = round(cost.sent)
    if tracer is None:
        return figures
    estimate = tracer(backend, job, False)
    if not estimate.is_traced:
        return figures | {"traced": False, "untraced_because": estimate.untraced}
    figures |= sized(estimate.peak) | {"traced": True, "peak_parts": dict(estimate.parts)}
    figures |= {"branches_on_values": estimate.has_guessed, "checkpointing": {}}
    for name, checkpointing in CHECKPOINTING.items() if job.optimizer != "none" else ():
        # A model without blocks cannot be checkpointed.
        with contextlib.suppress(StokeError):
            if (other := tracer(backend, job, checkpointing)).is_traced:
                figures["checkpointing"][name] = sized(other.peak)
    return figures
