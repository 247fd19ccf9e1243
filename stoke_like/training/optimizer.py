"""Building the user's optimizer on the plain model."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stoke_like.errors import StokeError
from stoke_like.model.widening import SIXTEEN_BITS
from stoke_like.training.combined_optimizer import CombinedOptimizer

_FORMS = (
    "StokeOptimizer(optimizer=torch.optim.AdamW, optimizer_kwargs={...}), an optimizer built on "
    "the model, a function from the model to an optimizer, a list of those, or None"
)
# Several times faster, and the same up to rounding. Fused SGD is neither much faster nor able to
# take a parameter that gets its first gradient late.
_FUSED = (torch.optim.Adam, torch.optim.AdamW)
_FP32_MASTERS = (torch.float32, *SIXTEEN_BITS)
_IMPLEMENTATIONS = {"fused", "foreach", "capturable", "differentiable"}


def build_optimizer(given: Any, module: nn.Module) -> Optimizer:
    """Make one optimizer from any of the forms that `Stoke` takes, and check it.

    This comes before the wrapping, so that the user's code sees real names and shapes.
    """
    if given is None:
        return CombinedOptimizer([])
    optimizers = _built(given, module)
    _check(optimizers, module)
    return optimizers[0] if len(optimizers) == 1 else CombinedOptimizer(optimizers)


def _built(given: Any, module: nn.Module) -> list[Optimizer]:
    if isinstance(given, (list, tuple)) and given:
        return [optimizer for item in given for optimizer in _built(item, module)]
    if isinstance(given, Mapping):
        made = _from_class(given, module)
    elif isinstance(given, Optimizer):
        made = given
    elif callable(given) and not isinstance(given, (type, nn.Module)):
        made = given(module)
    else:
        raise TypeError(f"optimizer must be {_FORMS}; got {given!r}.")
    optimizers = list(made) if isinstance(made, (list, tuple)) and made else [made]
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must give a torch.optim.Optimizer, not {optimizer!r}.")
    return optimizers


def _from_class(given: Mapping[str, Any], module: nn.Module) -> Any:
    if "optimizer" not in given or given.keys() - {"optimizer", "optimizer_kwargs"}:
        raise TypeError(f"optimizer must be {_FORMS}; got the keys {list(given)}.")
    if not callable(given["optimizer"]):
        raise TypeError(
            "StokeOptimizer takes an optimizer class. Pass a built optimizer to Stoke directly."
        )
    options = {"params": list(module.parameters()), **(given.get("optimizer_kwargs") or {})}
    if given["optimizer"] in _FUSED and not options.keys() & _IMPLEMENTATIONS and _fusable(module):
        options["fused"] = True
    return given["optimizer"](**options)


def _fusable(module: nn.Module) -> bool:
    """Whether the fused kernels can be used, which read only dense, contiguous, real numbers."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return not any(getattr(layer, "sparse", None) is True for layer in module.modules()) and all(
        not nn.parameter.is_lazy(p) and p.dtype in _FP32_MASTERS and p.is_contiguous()
        for p in trained
    )


def _check(optimizers: list[Optimizer], module: nn.Module) -> None:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    taken: dict[int, int] = {}
    for position, optimizer in enumerate(optimizers):
        _refuse_closure(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) not in names:
                    raise StokeError(
                        f"Parameter {index} (shape {tuple(parameter.shape)}) of the optimizer's "
                        f"group {number} is not in the model. Build the optimizer on the model "
                        f"that you pass to Stoke, and put any other trained tensor into that model."
                    )
                if (first := taken.setdefault(id(parameter), position)) != position:
                    raise StokeError(
                        f"Parameter {names[id(parameter)]!r} is in optimizers {first} and "
                        f"{position}, so each update would step it twice. Give each optimizer "
                        f'its own parameters; a StokeOptimizer takes them as "params" in its '
                        f"optimizer_kwargs."
                    )
    if not any(p.requires_grad and id(p) in taken for p in module.parameters()):
        raise StokeError(
            "The optimizer has no trainable parameter. A model that is never trained belongs in "
            "s.add_frozen(module), or in a Stoke with optimizer=None."
        )


def _refuse_closure(optimizer: Optimizer) -> None:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise StokeError(
            f"{type(optimizer).__name__} evaluates the loss again within its step, which a loop "
            f"of backward() and step() cannot do. Use a first-order optimizer."
        )
