"""The example batch at another size, and the loss that a script is taken to compute from it."""

import contextlib
import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoke_like.memory.fakes import SMALL, Untraceable
from stoke_like.memory.recorder import Recorder
from stoke_like.runtime.nests import map_tensors, parts_of, tensors_in

#: The arguments of one call of the model.
Batch = tuple[Any, ...] | Mapping[str, Any]
_REGRESSIONS = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCEWithLogitsLoss)
_REGRESSION_FUNCTIONS = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    F.binary_cross_entropy_with_logits,
)


def samples_in(batch: Batch) -> int:
    """The first dimension of the first tensor that has one, as `Stoke.model` counts. Else 0."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)


def time_major_layers(module: nn.Module) -> list[nn.Module]:
    """Those of torch's layers that have the time in the first dimension of their input."""
    kinds = (nn.RNNBase, nn.MultiheadAttention)
    return [m for m in module.modules() if isinstance(m, kinds) and not m.batch_first]


def resized(batch: Batch, size: int | None, recorder: Recorder, *, strictly: bool) -> Batch:
    """A copy on the recorder's device, in which the samples are repeated or cut to `size`.

    `strictly` resizes the tensors that have a row for each sample. Otherwise it is also those that
    have several, such as flattened labels, and the lists that have an item for each.
    """
    samples, device = samples_in(batch), recorder.device
    if size is not None and not samples:
        raise Untraceable("the example batch has no tensor with a sample in it")

    def copied(tensor: Tensor) -> Tensor:
        shape, rows = list(tensor.shape), len(tensor) if tensor.ndim else 0
        if size is not None and rows and (rows == samples if strictly else rows % samples == 0):
            shape[0] = rows // samples * size
        # Few branches depend on the values of images or features.
        is_bulk = tensor.is_floating_point() and tensor.ndim > 2 and math.prod(shape) > SMALL
        if tensor.is_meta or is_bulk:
            empty = recorder.count(recorder.fakes.empty(shape, tensor.dtype, device))
            return empty.requires_grad_(tensor.requires_grad)
        values = tensor.detach().to(device, copy=True)
        if shape != list(tensor.shape):
            values = values[torch.arange(shape[0], device=device) % rows]
        return values.requires_grad_(tensor.requires_grad)

    def repeated(item: Any) -> Any:
        if size is None or strictly or type(item) is not list or len(item) != samples:
            return item
        return [item[index % samples] for index in range(size)]

    own = map_tensors(copied, batch, _private)
    if isinstance(own, Mapping):
        return {key: repeated(item) for key, item in own.items()}
    return tuple(map(repeated, own))


def _private(argument: Any) -> Any:
    """A copy of an argument that the model may write to, such as a cache of keys and values."""
    with contextlib.suppress(Exception):
        return argument if callable(argument) else copy.deepcopy(argument)
    return argument


def assumed_loss(output: Any, function: Any) -> tuple[Tensor, Tensor | None]:
    """A loss for the model's output, and the labels that the script would hold for it.

    It is the model's own loss if there is one. Otherwise it is a cross-entropy of the largest
    result, or a squared error if `function` is one of torch's losses by element. The user's
    function is not called, since its labels are unknown and it may keep state.
    """
    results = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    own = (parts_of(output) or {}).get("loss")
    if isinstance(own, Tensor):
        return own.mean(), None
    if not results:
        raise Untraceable("the model returns no tensor that has a gradient")
    largest = max(results, key=Tensor.numel)
    rest = sum(tensor.mean() for tensor in results if tensor is not largest)
    if scalars := [tensor for tensor in results if not tensor.ndim]:
        return torch.stack(scalars).sum(), None
    is_regression = isinstance(function, _REGRESSIONS) or function in _REGRESSION_FUNCTIONS
    if is_regression or largest.ndim == 1 or largest.is_complex():
        labels = torch.zeros_like(largest, dtype=torch.float32)
        return F.mse_loss(largest.real, labels) + rest, labels
    # A sequence has its classes last, and an image has them second.
    logits = largest.flatten(0, 1) if largest.ndim == 3 else largest
    labels = logits.new_zeros((len(logits), *logits.shape[2:]), dtype=torch.long)
    return F.cross_entropy(logits, labels) + rest, labels
