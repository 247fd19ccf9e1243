"""What plain torch would give as a view of a parameter, where that has to be a copy."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from stoke_like.errors import StokeError
from stoke_like.runtime.nests import map_tensors, tensors_in
from stoke_like.runtime.torch_internals import memory_id
from stoke_like.weights.operations import name_of, written_by
from stoke_like.weights.reading import as_the_script


class PassingCopy(Tensor):
    """A tensor that refuses to be written to, since the write would be lost."""

    #: What a subclass tells the script that tries.
    refusal: ClassVar[str]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, _) = kwargs or {}, name_of(func)
        targets = [] if name == "requires_grad_" else written_by(name, args, kwargs)
        if any(isinstance(tensor, cls) for tensor in targets):
            raise StokeError(cls.refusal)
        with torch._C.DisableTorchFunctionSubclass():
            memory = {memory_id(t) for t in tensors_in((args, kwargs)) if isinstance(t, cls)}
            args, kwargs = map_tensors(
                lambda t: t.as_subclass(Tensor) if isinstance(t, cls) else t, (args, kwargs)
            )
        result = as_the_script(func, *args, **kwargs)
        return map_results(lambda t: t.as_subclass(cls) if memory_id(t) in memory else t, result)


def map_results(change: Callable[[Tensor], Tensor], result: Any) -> Any:
    """Apply `change` to a tensor or to the parts of a split. No other result can be a view."""
    if type(result) in (tuple, list):
        return type(result)(change(x) if isinstance(x, Tensor) else x for x in result)
    return change(result) if isinstance(result, Tensor) else result
