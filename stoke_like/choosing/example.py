"""Telling an example batch that the model rejects from one that merely cannot be traced."""

import copy
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.choosing.refusals import hooked_layer
from stoke_like.cutting.twins import apart_from_the_run
from stoke_like.memory.batches import Batch
from stoke_like.memory.recorder import without_global_hooks
from stoke_like.memory.trace import set_training
from stoke_like.runtime.nests import map_tensors


def rejection(module: nn.Module, batch: Batch, untraced: str) -> str | None:
    """The message for a batch whose trace has failed with `untraced`, if the batch is to blame.

    It is, if a copy of the model on the meta device fails with the same kind of error, and that
    error is not about the device. A model with the script's hooks gets the benefit of the doubt:
    they may be what mends the arguments, and must not see a batch that is none of the run's.
    """
    if " raises " not in untraced or hooked_layer(module, set(module.modules())) is not None:
        return None
    try:
        held = itertools.chain(module.parameters(), module.buffers())
        twin = copy.deepcopy(module, {id(tensor): _on_meta(tensor) for tensor in held})
        set_training(twin, False)
        example: Any = map_tensors(_on_meta, batch)
    except Exception:
        return None
    args, kwargs = ((), example) if isinstance(example, Mapping) else (example, {})
    try:
        with (
            apart_from_the_run(torch.device("cpu")),
            without_global_hooks(),
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(action="ignore"),
        ):
            twin(*args, **kwargs)
    except Exception as error:
        kind, text = type(error).__name__, str(error).strip().partition("\n")[0].rstrip(".")
        is_the_devices = isinstance(error, NotImplementedError) or "meta" in str(error).lower()
        if f" raises {kind}" in untraced and not is_the_devices:
            return (
                f"The model rejects example_batch, with {kind}: {text}. Pass the arguments of one "
                f"s.model call, as a tuple for s.model(*batch) or a dict for s.model(**batch)."
            )
    return None


def _on_meta(tensor: Tensor) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
