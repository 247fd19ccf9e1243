"""Twins of a block, on which a cut is compared with the uncut block before it trains.

A twin has the block's code and none of its weights. It gets random ones for the comparison, so it
does not matter if the real ones are zero, not yet read, or sharded.
"""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.model.logit_chunks import saving_as_usual
from stoke_like.runtime.randomness import random_state, set_random_state

#: The largest relative difference that is rounding, also in TF32. Wrong cuts are off by 0.1 or more.
TOLERANCE = 5e-3
_HOOK_TABLES = [name for name, value in vars(nn.Module()).items() if name.endswith("_hooks")]


def weightless_twin(block: nn.Module, model: nn.Module) -> nn.Module:
    """A copy of `block` with its parameters and buffers on the meta device.

    It has none of the script's hooks. Where it refers to the rest of `model`, that is not copied.
    """
    memo: dict[int, Any] = {id(layer): layer for layer in model.modules()}
    for layer in block.modules():
        memo.pop(id(layer), None)
        for parameter in layer.parameters(recurse=False):
            memo[id(parameter)] = nn.Parameter(_weightless(parameter), requires_grad=False)
        for buffer in layer.buffers(recurse=False):
            memo[id(buffer)] = _weightless(buffer)
        for value in vars(layer).values():
            if isinstance(value, Tensor):
                memo.setdefault(id(value), value.detach())
        for table in filter(None, map(vars(layer).get, _HOOK_TABLES)):
            memo[id(table)] = OrderedDict()
    twin = copy.deepcopy(block, memo)
    for layer in block.modules():
        # By these, weight norm and pruning compute a layer's weight.
        for key, hook in layer._forward_pre_hooks.items():
            if type(hook).__module__.startswith("torch.nn.utils."):
                memo[id(layer)]._forward_pre_hooks[key] = copy.deepcopy(hook, memo)
    return twin


def _weightless(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def filled(twin: nn.Module, block: nn.Module, device: torch.device) -> nn.Module:
    """A copy of `twin` in fp32 and in evaluation mode, with the same random weights on all ranks.

    Each floating-point parameter is trainable. The buffers are copies of those that `block` has.
    """
    generator, memo = torch.Generator().manual_seed(0), {}
    for parameter in twin.parameters():
        values = torch.randn(
            parameter.shape, generator=generator, dtype=torch.float32, device="cpu"
        )
        if not parameter.is_floating_point():
            values = values.abs().to(parameter.dtype)
        elif parameter.ndim > 1:
            values /= max(*parameter.shape[-2:], 1) ** 0.5
        else:
            values = 0.5 + 0.3 * values
        memo[id(parameter)] = nn.Parameter(values.to(device), values.is_floating_point())
    real = dict(block.named_buffers(remove_duplicate=False))
    for name, buffer in twin.named_buffers():
        value = real.get(name, buffer)
        value = torch.ones_like(value, device=device) if value.is_meta else value.detach()
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        memo[id(buffer)] = value.to(device, dtype, copy=True)  # type: ignore[assignment]
    inside = set(twin.modules())
    for layer in inside:
        for value in vars(layer).values():
            for item in value if isinstance(value, (list, tuple)) else [value]:
                if isinstance(item, nn.Module) and item not in inside:
                    memo[id(item)] = item  # type: ignore[assignment]
    return copy.deepcopy(twin, memo).eval()


@contextlib.contextmanager
def apart_from_the_run(device: torch.device) -> Iterator[None]:
    """A context with gradients and without autocast, which leaves the random streams as they are."""
    state = random_state(device)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            saving_as_usual(),
        ):
            yield
    finally:
        set_random_state(state, device)


def worst_difference(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor]
) -> tuple[str, float]:
    """The name of the tensor that is the furthest from the expected one, and how far, relatively.

    A gradient that is zero but for rounding, as a key's bias has, is measured against the others.
    """
    plain = {name: _finite(tensor) for name, tensor in expected.items()}
    sizes = sorted(float(tensor.norm()) for tensor in plain.values())
    floor = 1e-2 * sizes[len(sizes) // 2] + 1e-12 if sizes else 1.0
    worst = "", 0.0
    for name, tensor in plain.items():
        if name not in found or found[name].shape != tensor.shape:
            return name, float("inf")
        gap = float((_finite(found[name]) - tensor).norm()) / max(float(tensor.norm()), floor)
        worst = max(worst, (name, gap), key=lambda pair: pair[1])
    return worst


def _finite(tensor: Tensor) -> Tensor:
    """Masks that blocks pass on hold infinities, or the lowest number that there is."""
    return tensor.detach().float().nan_to_num(0.0).clamp(-1e9, 1e9)
