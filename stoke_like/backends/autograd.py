"""Starting a backward without the checks and allocations that `Tensor.backward` repeats.

On a small model they are a tenth of a step. The entry point is private, and has been the same
from torch 2.11 to 2.14.
"""

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward


class Backward:
    """`backward(loss, factor)` does what `(loss * factor).backward()` does, for a 0-d loss."""

    def __init__(self) -> None:
        self._seed = torch.ones(())
        self._made_for: tuple[object, ...] = ()

    def __call__(self, loss: Tensor, factor: float, keep_graph: bool = False) -> None:
        if type(loss) is not Tensor:
            (loss * factor).backward(retain_graph=keep_graph)
            return
        wanted = (factor, loss.dtype, loss.device)
        # A custom function may have written to the gradient that it was given.
        if wanted != self._made_for or self._seed._version:
            self._seed = torch.full((), factor, dtype=loss.dtype, device=loss.device)
            self._made_for = wanted
        _engine_run_backward((loss,), (self._seed,), keep_graph, False, (), True, True)
