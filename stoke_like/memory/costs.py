"""What each backend holds and sends, with its default config.

These follow the code in `backends`, and tests/system/test_plan.py holds them to real runs.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from stoke_like.catalog import BACKENDS, OWNER_BUCKET_BYTES
from stoke_like.memory.job import WHOLE_STATE, Job

# Elements: the libraries' own defaults.
_ZERO0_BUCKET = 500_000_000
_ZERO3_KEPT = 500_000_000
_SDDP_BUCKET = 2**23


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What a backend costs its fullest rank, in bytes.

    The first four fields are held when a window's last backward ends.
    """

    parameters: float
    gradients: float
    #: With master weights, where those are a copy.
    optimizer: float
    buckets: float = 0
    #: What comes on top for a while, within a backward or an update.
    transient: float = 0
    #: What comes on top while the optimizer steps, and the elements that it steps.
    in_update: float = 0
    stepped: float
    #: The part of `in_update` that is messages between shards and their owners.
    to_owners: float = 0
    #: For each update.
    sent: float

    @property
    def held(self) -> float:
        """All that is held when a window's last backward ends."""
        return self.parameters + self.gradients + self.optimizer + self.buckets


def ideal_bytes(backend: str, job: Job) -> float:
    """Return what a rank holds by the ZeRO paper's formula.

    For mixed-precision Adam that is 12 bytes of optimizer state, 2 of gradient and 2 of weight for
    each element. Stage N divides the first N of these by the number of ranks.
    """
    model, low = job.model, job.gathered_bytes
    master = 4 if job.mixed else 0
    weights = job.mean_gathered_bytes * model.total
    parts = [(master + job.state_bytes) * model.trainable, low * model.trainable, weights]
    return sum(
        part / job.ranks if i < BACKENDS[backend].stage else part for i, part in enumerate(parts)
    )


def _replicated(job: Job) -> Cost:
    """Every rank holds everything, and all-reduces the gradients once for an update."""
    model, trained = job.model, job.model.trainable
    master = 4 * job.half_model
    return Cost(
        parameters=job.weight_bytes * trained
        + job.frozen_bytes
        + 2 * (model.frozen - model.frozen_fp16) * job.half_model,
        gradients=job.weight_bytes * trained,
        optimizer=(master + job.state_bytes) * trained,
        transient=master * trained,
        in_update=master * trained,
        stepped=trained,
        sent=2 * job.ring_share * job.weight_bytes * trained,
    )


def _ddp(job: Job) -> Cost:
    """DDP adds its buckets, which are a second copy of the gradients."""
    cost = _replicated(job)
    return cost if job.gradient_as_bucket_view else replace(cost, buckets=cost.gradients)


def _largest_share(job: Job) -> float:
    """Return the elements of the rank that owns most under Fairscale's OSS."""
    return max(map(sum, job.owned), default=job.model.trainable / job.ranks)


def _oss(job: Job) -> Cost:
    """OSS is DDP with the optimizer's state divided, and a broadcast of the new weights."""
    cost, share = _ddp(job), _largest_share(job)
    return replace(cost, optimizer=job.state_bytes * share, stepped=share, sent=1.5 * cost.sent)


def _sddp(job: Job) -> Cost:
    """Sharded DDP keeps a bucket for each owner, and whole gradients until the last backward."""
    trained, share = job.model.trainable, _largest_share(job)
    in_buckets = (job.ranks - 1) * min(_SDDP_BUCKET, share)
    if job.owned:
        room = min(_SDDP_BUCKET, job.model.total)
        filled = (itertools.accumulate(sorted(s)) for s in job.owned)
        fills = [max((fill for fill in sums if fill < room), default=0) for sums in filled]
        in_buckets = sum(fills) - fills[[sum(sizes) for sizes in job.owned].index(int(share))]
    return replace(
        _replicated(job),
        gradients=4 * share,
        optimizer=job.state_bytes * share,
        buckets=4 * in_buckets,
        stepped=share,
        transient=4 * (trained - share - in_buckets) if job.micro_batches > 1 else 0,
    )


def _sharded(job: Job, *, transient: float, sent_per_batch: float) -> Cost:
    """Weights, gradients and optimizer state are all divided evenly between the ranks."""
    share = job.model.trainable / job.shards
    return Cost(
        stepped=share,
        parameters=4 * share + job.frozen_bytes / job.shards,
        gradients=4 * share,
        optimizer=job.state_bytes * share,
        transient=transient,
        sent=job.micro_batches * job.ring_share * sent_per_batch,
    )


def _fsdp2(job: Job) -> Cost:
    """FSDP2 keeps the root gathered. A block's backward adds the next block, and fp32 messages.

    What it keeps for a window is whole when the last backward starts, and is sent only once.
    """
    model, low = job.model, job.mean_gathered_bytes
    gradient = (job.gathered_bytes + 8) * model.trainable / model.total
    batches, keeps = job.micro_batches, job.keep != "nothing"
    regathers = job.reshard_after_forward and not keeps
    weights = low * (model.root + 2 * model.block if regathers else model.total)
    gathers = low * (2 * model.total - model.root if regathers else model.total)
    reductions = 1 if job.keep == "gradients" else batches
    sums = 4 * model.trainable * job.ring_share if reductions < batches else 0
    cost = _sharded(
        job,
        transient=weights + sums + gradient * (model.root + model.block),
        sent_per_batch=(gathers * (1 if keeps else batches) + 4 * model.trainable * reductions)
        / batches,
    )
    # Under hybrid sharding, the replicas all-reduce each shard.
    between = 2 * (1 - job.shards / job.ranks) * cost.gradients * reductions
    return replace(cost, sent=cost.sent + between)


def _fairscale_fsdp(job: Job) -> Cost:
    """Fairscale's FSDP gathers the model as one unit, makes its whole gradient and flattens it."""
    weights = job.mean_gathered_bytes * job.model.total
    gradients = job.gathered_bytes * job.model.trainable
    return _sharded(job, transient=weights + 2 * gradients, sent_per_batch=weights + gradients)


def _zero0(job: Job) -> Cost:
    """ZeRO stage 0 is replicated, with a bucket while it reduces."""
    cost = _replicated(job)
    bucket = job.weight_bytes * min(job.model.trainable, _ZERO0_BUCKET)
    return replace(
        cost, transient=max(cost.transient, bucket), in_update=max(cost.transient, bucket)
    )


def _zero1(job: Job) -> Cost:
    """ZeRO stage 1 all-reduces the gradients, and then gathers the weights."""
    cost, share = _replicated(job), job.model.trainable / job.ranks
    return replace(
        cost,
        optimizer=(4 * job.half_model + job.state_bytes) * share,
        buckets=job.weight_bytes * job.zero_bucket,
        transient=4 * share,
        in_update=4 * share,
        stepped=share,
        sent=1.5 * cost.sent,
    )


def _zero2(job: Job) -> Cost:
    """ZeRO stage 2 all-reduces in every backward, through a bucket that exists only then."""
    cost = _zero1(job)
    return replace(
        cost,
        gradients=cost.gradients / job.ranks,
        buckets=0,
        transient=max(2 * cost.buckets + job.weight_bytes * job.model.block, cost.transient),
        sent=(job.micro_batches + 0.5) * _replicated(job).sent,
    )


def _zero3(job: Job) -> Cost:
    """ZeRO stage 3 keeps the last layers gathered for the backward, and in 16 bits has masters."""
    model, low, share = job.model, job.mean_gathered_bytes, job.model.trainable / job.ranks
    bucket, kept = job.weight_bytes * job.zero_bucket, min(model.total, _ZERO3_KEPT)
    cost = _sharded(
        job,
        transient=max(low * kept + bucket, 2 * bucket, 4 * share * job.half_model),
        sent_per_batch=low * (2 * model.total - kept) + job.weight_bytes * model.trainable,
    )
    if not job.mixed:
        return replace(cost, buckets=bucket)
    return replace(
        cost,
        parameters=low * model.total / job.ranks,
        gradients=job.weight_bytes * share,
        optimizer=(4 + job.state_bytes) * share,
        buckets=bucket,
    )


#: The backends that have a cost function of their own, in the order of the plan's rows.
COSTS: dict[str, Callable[[Job], Cost]] = {
    "single": _replicated,
    "ddp": _ddp,
    "horovod": _replicated,
    "deepspeed-zero0": _zero0,
    "fairscale-oss": _oss,
    "deepspeed-zero1": _zero1,
    "fairscale-sddp": _sddp,
    "deepspeed-zero2": _zero2,
    "fsdp2": _fsdp2,
    "fairscale-fsdp": _fairscale_fsdp,
    "deepspeed-zero3": _zero3,
}
_COSTS_BY_STAGE = (_replicated, _zero1, _zero2, _fsdp2)


def _with_owners(cost: Cost, job: Job, *, is_sharded: bool) -> Cost:
    """An owner keeps a copy of its tensors and all their state, and gets their whole gradients.

    For each update the weights and the gradients go to the owners, and the weights come back.
    """
    share, owned = job.with_owners(is_sharded=is_sharded)
    elsewhere = 1 - 1 / (job.world_size if is_sharded else job.tensor)
    messages = 2 * min(OWNER_BUCKET_BYTES, 4 * elsewhere * owned)
    return replace(
        cost,
        optimizer=cost.optimizer + 4 * owned + WHOLE_STATE[job.optimizer] * (owned - share),
        transient=max(cost.transient, 4 * owned + messages),
        in_update=cost.in_update + 4 * owned + messages,
        to_owners=messages,
        sent=cost.sent + elsewhere * (8 * share + 4 * owned),
    )


def cost_of(backend: str, job: Job) -> Cost:
    """Return a backend's cost. One that is not in `COSTS` gets a typical cost for its stage."""
    function = COSTS.get(backend, _COSTS_BY_STAGE[BACKENDS[backend].stage])
    cost = function(job)
    if job.optimizer == "none":
        # ZeRO stage 3 makes room for its gradients at the start.
        return replace(cost, gradients=cost.gradients if function is _zero3 else 0, sent=0)
    is_sharded = BACKENDS[backend].stage > 0 and function not in (_oss, _sddp)
    needs_owners = job.whole_elements and (is_sharded or job.tensor > 1)
    return _with_owners(cost, job, is_sharded=is_sharded) if needs_owners else cost
