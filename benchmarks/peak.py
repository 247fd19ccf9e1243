"""The measured peak: the most bytes of tensors that a rank has while it trains.

It is what torch's allocator has handed out, so it has the kernels' own temporaries and what only
C++ refers to, such as DDP's buckets. On CUDA that is `max_memory_allocated`.
"""

import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


def measured_peak(
    prepare: Callable[[], Callable[[], object]], device: torch.device, updates: int = 2
) -> int:
    """The peak of the first updates, with all that `prepare` made and that is still alive.

    `prepare` builds the model, the Stoke and the batch, and returns a function for one update.
    Two updates are the least, since the optimizer's state appears in the first.
    """
    gc.collect()
    before = torch.cuda.memory_allocated() if device.type == "cuda" else _allocated_on_the_cpu()
    update = prepare()
    gc.collect()

    def train() -> None:
        for _ in range(updates):
            update()

    if device.type != "cuda":
        return max(_totals(train)) - before
    torch.cuda.reset_peak_memory_stats()
    train()
    return torch.cuda.max_memory_allocated() - before


def _allocated_on_the_cpu() -> int:
    """The allocator's count, which from now on it keeps on all threads and without a profiler.

    The profiler alone would miss the messages that Gloo's threads free.
    """
    library = ctypes.CDLL(str(next(Path(torch.__file__).with_name("lib").glob("libc10.*"))))
    ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage").value = True
    return min(_totals(lambda: torch.empty(1)))


def _totals(work: Callable[[], object]) -> list[int]:
    """The allocator's count after each allocation and each release that `work` makes."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would print each start and stop.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        # A record of each operator would take longer than the work.
        torch.autograd._enable_record_function(False)
        try:
            work()
        finally:
            torch.autograd._enable_record_function(True)
    return list(_counts(profiler.profiler.kineto_results.experimental_event_tree()))


def _counts(events: list[Any]) -> Iterator[int]:
    for event in events:
        if event.name == "[memory]":
            yield event.extra_fields.total_allocated
        yield from _counts(event.children)
