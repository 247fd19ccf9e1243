"""Noticing that some code looks at a tensor as a whole, and not element by element."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from stoke_like.runtime.nests import tensors_in

_READS_SHAPE = {Tensor.size, Tensor.dim, Tensor.ndimension, Tensor.numel, Tensor.__len__}
_READS_SHAPE |= {Tensor.shape.__get__, Tensor.ndim.__get__}  # type: ignore[attr-defined]


class Communicated(BaseException):
    """Ends watched code before its first collective, which it names. No `except` there takes it."""


class ShapeWatch(TorchFunctionMode):
    """A context that notes whether a tensor's shape is read, reduced or changed within it.

    An optimizer may look at a norm or a shape and act on it only now and then, which a few steps
    on random numbers would not show.
    """

    def __init__(self) -> None:
        super().__init__()
        self.saw_whole = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            raise Communicated(func.__name__)
        shapes = {t.shape for t in tensors_in([args, kwargs or {}])}
        result = func(*args, **(kwargs or {}))
        if any(shape.numel() > 1 for shape in shapes):
            is_reshaped = any(tensor.shape not in shapes for tensor in tensors_in(result))
            self.saw_whole |= is_reshaped or func in _READS_SHAPE
        return result
