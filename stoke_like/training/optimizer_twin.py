"""A copy of an optimizer that holds other tensors, so that it can be tried without harm."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoke_like.runtime.nests import tensors_in
from stoke_like.training.optimizer_binding import Place, move
from stoke_like.training.optimizer_parts import STEP_HOOKS, groups_in, optimizers_in


def twin_of(optimizer: Optimizer, places: dict[int, Place]) -> tuple[Optimizer, list[str]]:
    """A copy that holds only `places`, and the strays that `move` reports."""
    parameters = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    twin = _copy_of(optimizer, parameters)
    for each in optimizers_in(twin):
        # State such as Adafactor's has a shape of its own, and cannot be cut to a corner.
        for key, place in places.items():
            shapes = {t.shape for t in tensors_in(each.state.get(parameters[key])) if t.ndim}
            if shapes - {place.shape} and getattr(place.tensor, "shape", None) != place.shape:
                del each.state[parameters[key]]
    nothing = {key: Place(p.shape, None, torch.clone) for key, p in parameters.items()}
    strays = move(twin, nothing | places)
    for group in groups_in(twin):
        # A warm-up may have set these to nothing, and LARS adapts only where there is decay.
        for option in ("lr", "weight_decay"):
            if isinstance(group.get(option), (int, float)):
                group[option] = max(group[option], 1e-2)
    return twin, strays


def counters_of(twin: Optimizer) -> list[tuple[dict[Any, Any], Any, float]]:
    """Each single number in its attributes, groups and state, after the dict and key it is at."""
    optimizers = optimizers_in(twin)
    homes = [*map(vars, optimizers), *groups_in(twin)]
    for state in (each.state for each in optimizers):
        homes += [state, *(own for own in state.values() if isinstance(own, dict))]
    return [
        (home, key, float(value))
        for home in homes
        for key, value in home.items()
        if type(value) in (int, float)
        or (isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex())
    ]


def _copy_of(optimizer: Optimizer, parameters: dict[int, Tensor]) -> Optimizer:
    """A copy without step hooks, which shares the parameters and all else that is as large.

    `copy.deepcopy` would drop every attribute that torch does not know of.
    """
    originals = optimizers_in(optimizer)
    shapes = {parameter.shape for parameter in parameters.values() if parameter.numel() > 1}
    memo: dict[int, Any] = {id(each): object.__new__(type(each)) for each in originals}
    held = tensors_in([list(vars(each).values()) for each in originals])
    memo |= parameters | {id(tensor): tensor for tensor in held if tensor.shape in shapes}
    for each in originals:
        attributes = vars(memo[id(each)])
        for name, value in vars(each).items():
            # A scheduler puts its own `step` on the object, and that calls the original's.
            if name == "step":
                continue
            attributes[name] = {} if name in STEP_HOOKS else value
            if name not in STEP_HOOKS and not isinstance(value, torch.nn.Module):
                with contextlib.suppress(Exception):
                    attributes[name] = copy.deepcopy(value, memo)
    twin: Optimizer = memo[id(optimizer)]
    return twin
