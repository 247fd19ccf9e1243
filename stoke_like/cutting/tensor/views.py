"""Views by the uncut width, in a block whose ranks each have only their own heads.

`y.view(B, T, C)` takes `C` from the block's input, so no attribute can correct it.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_VIEWS = (Tensor.view, Tensor.reshape, torch.reshape)
_BY_EXAMPLE = {Tensor.view_as: Tensor.view, Tensor.reshape_as: Tensor.reshape}


class NarrowedViews(TorchFunctionMode):
    """Divides one size of each view that asks for `ranks` times the elements that there are.

    That is the last but one, the heads, if the view adds dimensions, and else the last. The choice
    never depends on the sizes, so what the self-check has confirmed holds for any batch.
    """

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self._ranks = ranks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BY_EXAMPLE and len(args) == 2:
            func, args = _BY_EXAMPLE[func], (args[0], args[1].shape)
        if func in _VIEWS and len(args) > 1:
            x, shape = args[0], [*(args[1] if isinstance(args[1], (tuple, list)) else args[1:])]
            if all(type(n) is int for n in shape) and shape:
                dim = -2 if len(shape) > max(x.ndim, 1) else -1
                is_uncut = math.prod(shape) == self._ranks * math.prod(x.shape) > 0
                if is_uncut and shape[dim] % self._ranks == 0:
                    shape[dim] //= self._ranks
                    args = x, shape
        return func(*args, **(kwargs or {}))
