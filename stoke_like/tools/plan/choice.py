"""The figures of all backends side by side, and the one to take."""

from dataclasses import replace
from typing import Any

from stoke_like.catalog import BACKENDS, PRECISIONS, BackendInfo
from stoke_like.memory.costs import COSTS, cost_of, ideal_bytes
from stoke_like.memory.job import Job


def plan(job: Job, memory: float | None) -> dict[str, dict[str, Any]]:
    """Return a row for each backend that can run the job, the least sharded first.

    The recommended one is the least sharded that fits in `memory` bytes. Among equals, it is one
    whose costs are its own and not its stage's, then one that needs no other library, and then the
    one with the smallest peak.
    """
    names = sorted(dict.fromkeys([*COSTS, *BACKENDS]), key=lambda name: BACKENDS[name].stage)
    rows = {name: _row(name, job, memory) for name in names if _can_run(BACKENDS[name], job)}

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


def _row(backend: str, job: Job, memory: float | None) -> dict[str, Any]:
    """Return one backend's figures, under the keys of the JSON output."""
    job = replace(job, ranks=1) if backend == "single" else job
    cost = cost_of(backend, job)
    peak = round(cost.held + cost.transient)
    parts = ("parameters", "gradients", "optimizer", "buckets")
    row: dict[str, Any] = {
        "stage": BACKENDS[backend].stage,
        "ranks": job.world_size,
        "ideal_bytes": round(ideal_bytes(backend, job)),
        "bytes": round(cost.held),
        "parts": {part: round(getattr(cost, part)) for part in parts},
        "peak_bytes": peak,
        "communicated_bytes": round(cost.sent),
        "fits": None if memory is None else peak <= memory,
        "recommended": False,
    }
    if job.is_cut:
        sent = job.model.sent_per_token
        row["cut_bytes_per_token"] = None if sent is None else round(sent * job.gathered_bytes)
    return row
