"""The settings that `verify` imposes on each Stoke of the script."""

import copy
import inspect
import math
import os
from collections.abc import Mapping
from typing import Any

from stoke_like.catalog import AUTO, CUT_VARIABLES
from stoke_like.config_files.merging import chosen_file
from stoke_like.configs import DeepspeedConfig, TensorParallelConfig
from stoke_like.runtime.patching import intercept
from stoke_like.status.stoke_status import as_asked, status_from_arguments
from stoke_like.stoke import Stoke
from stoke_like.tools.verify.records import Record, Task
from stoke_like.validation.cut_sizes import CutSize
from stoke_like.validation.request import read_request


def force_settings(task: Task, record: Record) -> None:
    """Drop the script's choices that the launcher's variables replace, such as the backend.

    One process cuts nothing, and takes the samples of as many ranks as a cut leaves with their own.
    """
    launched = {name: os.environ.get(name, "") for name in CUT_VARIABLES.values()}
    is_reference = task.backend == "single"
    if is_reference:
        os.environ.update(dict.fromkeys(launched, "1"))
    #: By the id of a Stoke, how many times as large its micro-batches are.
    widened: dict[int, int] = {}

    def construct(original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        given |= {"backend": None, "distributed": None, "gpu": False, "memory": None}
        given |= {name: False for name in given if name.startswith("fairscale_")}
        if task.precision:
            given |= {"precision": None, "fp16": None}
        group = _group_size(given, launched)
        record.group_size = math.lcm(record.group_size, group)
        given |= {name: 1 for name, variable in CUT_VARIABLES.items() if os.environ.get(variable)}
        if isinstance(given["configs"], (list, tuple)):
            dropped = TensorParallelConfig if is_reference else ()
            kept = [config for config in given["configs"] if not isinstance(config, dropped)]
            given["configs"] = [_without_stage(config) for config in kept]
        _fix_micro_batch(given, max(1, task.ranks // group))
        data_ranks = max(1, task.ranks // group) if is_reference else 1
        widened[id(given["self"])] = data_ranks if task.mode == "widen" else 1
        if data_ranks > 1:
            asked = status_from_arguments(given)
            if task.mode == "widen":
                given["batch_size_per_device"] = asked.batch_size * data_ranks
            elif asked.global_batch_size is None:
                given["grad_accum_steps"] = asked.grad_accum * data_ranks
        original(**given)

    def widen_loader(
        original: Any, stoke: Stoke, *args: Any, batch_size: Any = None, **kwargs: Any
    ) -> Any:
        size = batch_size and batch_size * widened[id(stoke)]
        return original(stoke, *args, batch_size=size, **kwargs)

    intercept(Stoke, "__init__", construct)
    if is_reference and task.mode == "widen":
        intercept(Stoke, "DataLoader", widen_loader)


def _fix_micro_batch(given: dict[str, Any], data_ranks: int) -> None:
    """Give "auto" one value for all runs: the smallest micro-batch that has several samples."""
    if given["batch_size_per_device"] not in (None, AUTO):
        return
    request = as_asked(status_from_arguments(given)).request
    if request.batch_size_per_device == AUTO and request.global_batch_size:
        steps = request.grad_accum or 1
        share = max(1, request.global_batch_size // (data_ranks * steps))
        sizes = (size for size in range(2, share) if share % size == 0 and steps == 1)
        given["batch_size_per_device"] = next(sizes, share)


def _group_size(given: Mapping[str, Any], launched: Mapping[str, str]) -> int:
    """How many ranks would share a batch: by the flags, or else the arguments, or else the file."""
    request = read_request({name: given[name] for name in CUT_VARIABLES}, launched).request
    file = chosen_file(given["config"], os.environ)
    settings = file.settings if file else {}
    sizes = [CutSize.of(request, name) for name in CUT_VARIABLES]
    return math.prod(
        size.asked if size.launcher or size.argument > 1 else settings.get(size.name, 1)
        for size in sizes
    )


def _without_stage(config: object) -> object:
    if isinstance(config, DeepspeedConfig):
        config = copy.deepcopy(config)
        config.zero_optimization.stage = 0
    return config
