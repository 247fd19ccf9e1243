"""DeepSpeed's work must grow with the number of tensors, and not with its square."""

import sys
from functools import partial

from contract.models import Net, Tied
from contract.registry import case, only
from stoke_like import DeepspeedConfig, DeepspeedLeafModuleConfig, DeepspeedZeROConfig


def calls_in(work):
    """How many functions `work` calls, and its result. Unlike a time, it is always the same."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "c_call"

    sys.setprofile(note)
    try:
        result = work()
    finally:
        sys.setprofile(None)
    return count, result


def bends(counts):
    """Of three counts at even distances, how much larger the second increase is than the first."""
    return (counts[2] - counts[1]) / (counts[1] - counts[0])


@case(applies=only("deepspeed-zero2"))
def the_set_up_is_linear_in_the_tensors(job):
    models = [job.model(partial(Net, blocks=blocks)) for blocks in (2, 2, 22, 42)]
    _, *counts = (calls_in(partial(job.stoke, model))[0] for model in models)
    assert bends(counts) < 1.1, counts


@case(
    applies=only("deepspeed-zero3"),
    near={"stage3_max_reuse_distance": 150},
    leaves={
        "stage3_max_reuse_distance": 300,
        "leaf_module": DeepspeedLeafModuleConfig(classes=["Block"]),
    },
)
def stage_3_releases_what_it_would_without_walking_its_trace(job, **fields):
    from deepspeed.runtime.zero import partitioned_param_coordinator as library

    fields |= {"stage3_param_persistence_threshold": 5, "stage3_prefetch_bucket_size": 20}
    zero = DeepspeedZeROConfig(stage=3, **fields)
    s = job.stoke(job.model(Tied), configs=[DeepspeedConfig(zero_optimization=zero)])
    coordinator = s.model_access.optimizer.parameter_offload.get_param_coordinator()
    name, sizes, counts = "_PartitionedParameterCoordinator__params_to_release", set(), []
    ours = vars(coordinator)[name]

    def compare(module, step):
        count, released = calls_in(partial(ours, module, step))
        assert released == getattr(library.PartitionedParameterCoordinator, name)(
            coordinator, module, step
        )
        sizes.add(len(released))
        counts.append(count)
        return released

    vars(coordinator)[name] = compare
    job.train(s, job.windows([1] * 3))
    assert len(sizes) > 1
    # Only a call that makes an index goes through the trace.
    assert sum(count > max(counts) / 4 for count in counts) <= 2, counts
