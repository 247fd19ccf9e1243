"""Keeping an optimizer's step in fp32 while `verify` watches.

Muon rounds each update to bfloat16 and then iterates on it, which magnifies the last bit of a
gradient to a percent of the step or more. A tolerance that allowed for that would hide real faults
of the same size, so all runs of a comparison do without the rounding.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from stoke_like.runtime.nests import tensors_in
from stoke_like.training.optimizer_parts import optimizers_in

_CASTS = (Tensor.bfloat16, Tensor.to, Tensor.type)


class WithoutRounding(TorchFunctionMode):
    """A context for one step of `optimizer`, in which a cast of a matrix to bfloat16 only copies.

    An optimizer that keeps its state in bfloat16 needs such casts, and is left alone.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._optimizer = optimizer
        #: Whether casts are left out. The first one decides, since the state exists by then.
        self.is_active: bool | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _CASTS or not isinstance(result, Tensor) or result.ndim < 2:
            return result
        if (args[0].dtype, result.dtype) != (torch.float32, torch.bfloat16):
            return result
        if self.is_active is None:
            state = [list(each.state.values()) for each in optimizers_in(self._optimizer)]
            self.is_active = all(tensor.dtype != torch.bfloat16 for tensor in tensors_in(state))
        return args[0].to(result.device, copy=True) if self.is_active else result
