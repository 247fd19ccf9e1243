"""Which tensors of a model that arrives in 16 bits become fp32.

A trainable parameter always does, because small updates round away in 16 bits. The others follow
only where the forward could not run beside it otherwise, since a frozen base is most of a model.
"""

import weakref

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from stoke_like.catalog import PrecisionInfo
from stoke_like.runtime.warning import warn_the_script

SIXTEEN_BITS = (torch.bfloat16, torch.float16)

# A model stays wide when its Stoke closes, but the script's inputs keep their type for the next.
_TRAINED_IN: weakref.WeakKeyDictionary[nn.Module, set[torch.dtype]] = weakref.WeakKeyDictionary()


def _types(tensors: list[Tensor]) -> set[torch.dtype]:
    return {tensor.dtype for tensor in tensors if tensor.dtype in SIXTEEN_BITS}


class Widening:
    """The choice for one model in one precision. It is made before anything has changed."""

    def __init__(self, module: nn.Module, precision: PrecisionInfo) -> None:
        self._module = module
        self._precision = precision
        trained: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        everything = [*module.parameters(), *module.buffers()]
        self._trained_in = _types(trained)
        earlier = _TRAINED_IN.get(module, set())
        follows = self._trained_in or earlier or precision.mixed
        #: The 16-bit types that the script and the model's code may go on using beside others.
        self.old_types = frozenset(_types(everything) | earlier if follows else ())
        chosen = everything if self._trained_in and not precision.mixed else trained
        if self._trained_in or precision.half_model:
            chosen = [*chosen, *module.buffers()]
        for layer in module.modules() if precision.mixed else ():
            # Their kernels take fp32 beside any input, if statistics and weights are of one type.
            if isinstance(layer, _NormBase):
                chosen += layer.buffers(recurse=False)
            if isinstance(layer, _BatchNorm) and precision.half_model:
                chosen += layer.parameters(recurse=False)
        #: The ids of the tensors that become fp32.
        self.chosen = frozenset(id(tensor) for tensor in chosen if tensor.dtype in SIXTEEN_BITS)

    def begin(self) -> None:
        """Widen the buffers, and warn if the whole model is going to compute in fp32.

        The parameters are left to `InitialWeights`, which takes a few at a time.
        """
        if self._trained_in and not self._precision.mixed:
            names = " and ".join(sorted(str(t).removeprefix("torch.") for t in self._trained_in))
            warn_the_script(
                f'The model has trainable parameters in {names}, but the precision is "fp32", so '
                f"it is converted to fp32 and returns fp32. s.model and s.loss cast their "
                f"arguments to match. To compute in 16 bits with fp32 master weights, pass "
                f'precision="bf16". To stay in fp32 without this warning, call model.float().'
            )
        if self._trained_in:
            _TRAINED_IN[self._module] = self._trained_in
        for buffer in self._module.buffers():
            if id(buffer) in self.chosen:
                buffer.data = buffer.data.float()
