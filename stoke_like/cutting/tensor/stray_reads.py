"""Refusing a model that computes with a cut weight outside its block.

`hidden @ self.embedding.weight.T` would run on a piece, and no check of a block would see it.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.cutting.base import Cut
from stoke_like.cutting.tensor.forwards import Region, WrappedForward
from stoke_like.cutting.tensor.plan import Block
from stoke_like.errors import StokeError
from stoke_like.runtime.callers import operation_is_a_librarys
from stoke_like.runtime.nests import map_tensors, tensors_in

_WITH_VALUES = {"T", "mT", "H", "mH", "data"}
_OF_FORM = {"size", "dim", "numel", "element_size", "is_floating_point", "get_device", "__hash__"}
# These take only the type and the device of their second tensor.
_CASTS = {"to", "type_as"}


class WatchedForward(WrappedForward):
    """The model's forward. During the first in each mode, cut weights are hidden by tripwires."""

    def __init__(
        self, module: nn.Module, cut: Cut, regions: Mapping[Block, Region], undo: ExitStack
    ) -> None:
        super().__init__(module, undo)
        self._cut, self._regions = cut, regions
        self._watched_modes: set[bool] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = self._module.training
        if torch.compiler.is_compiling() or mode in self._watched_modes or not self._cut.is_active:
            return self.__wrapped__(*args, **kwargs)
        with ExitStack() as stack:
            for block, region in self._regions.items():
                region.tripwires = [
                    (leaf, key, _Tripwire.of(layer.name, leaf, key))
                    for layer in block.layers
                    for leaf, key, _ in layer.places()
                    if layer.key is None
                ]
                region.set_tripwires()
                stack.callback(region.remove_tripwires)
            output = self.__wrapped__(*args, **kwargs)
        self._watched_modes.add(mode)
        return output


class _Tripwire(Tensor):
    """Stands for a cut parameter, and tells only of its form."""

    layer_name: str
    parameter: Callable[[], Tensor]

    @staticmethod
    def of(name: str, leaf: nn.Module, key: str) -> Tensor:
        """A tripwire for one of a layer's parameters."""
        made = torch.empty(0, device="meta").as_subclass(_Tripwire)
        vars(made).update(layer_name=name, parameter=lambda: leaf._parameters.get(key))
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, call = getattr(func, "__name__", ""), (args, kwargs or {})
        is_harmless = (
            (name == "__get__" and getattr(func.__self__, "__name__", "") not in _WITH_VALUES)
            or (name in _CASTS and not isinstance(args[0], cls))
            or name in _OF_FORM
            or name.startswith("new_")
        )
        if not is_harmless and not operation_is_a_librarys():
            layer = next(x for x in tensors_in(call) if isinstance(x, cls)).layer_name
            raise StokeError(
                f"The model computes with a parameter of {layer!r} without calling that layer, but "
                f"tensor_parallel has cut it, so a rank has only a piece. Call the layer, or pass "
                f"a TensorParallelConfig whose plan leaves it out."
            )
        args, kwargs = map_tensors(lambda x: x.parameter() if isinstance(x, cls) else x, call)
        return func(*args, **kwargs)
