"""The parameters of a sharded frozen model, as the script and the model's own code see them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.runtime.nests import map_tensors
from stoke_like.runtime.torch_internals import memory_id
from stoke_like.weights.operations import BY_EXAMPLE, OF_FORM, OF_THE_OBJECT, OF_VALUES, name_of
from stoke_like.weights.passing_copies import PassingCopy, map_results


class ShardedParameter(nn.Parameter):
    """A parameter with its true shape and no memory, which is gathered for each use of its values.

    Unlike a `StandIn` it does so for every caller, since no library manages it.
    """

    #: Opens a context in which it has these whole values. What is written to them is kept.
    _whole: Callable[[], AbstractContextManager[Tensor]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A copy has values of its own, so it is an ordinary parameter."""
        return nn.Parameter(*args, **kwargs)

    @classmethod
    def replace(
        cls, parameter: nn.Parameter, whole: Callable[[], AbstractContextManager[Tensor]]
    ) -> None:
        """Free the memory of `parameter`, and make it one of these. It stays the same object."""
        filling = torch.nan if parameter.is_floating_point() else 0
        parameter.data = parameter.new_full((), filling).expand(parameter.shape)
        parameter.__class__ = cls
        vars(parameter)["_whole"] = whole

    def __deepcopy__(self, memo: Any) -> Any:
        return nn.Parameter(self.clone(), requires_grad=False)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.clone(), False)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded parameter of shape {tuple(self.shape)}"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, is_attribute) = kwargs or {}, name_of(func)
        needs_no_values = (
            (name not in OF_VALUES if is_attribute else name in OF_FORM or name in OF_THE_OBJECT)
            or (name in BY_EXAMPLE and not isinstance(args[0], cls))
            or name.startswith("new_")
        )
        if needs_no_values:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        parameters: dict[int, Tensor] = {}
        with ExitStack() as gathered:

            def values_of(tensor: Tensor) -> Tensor:
                if not isinstance(tensor, cls):
                    return tensor
                whole = gathered.enter_context(tensor._whole())
                parameters[id(whole)] = tensor
                memory.add(memory_id(whole))
                return whole

            memory: set[int] = set()
            args, kwargs = map_tensors(values_of, (args, kwargs))
            result = func(*args, **kwargs)
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                torch.autograd.graph.increment_version(args[0])

        def outliving(tensor: Tensor) -> Tensor:
            if id(tensor) in parameters:
                return parameters[id(tensor)]
            # A view would keep its whole block in memory.
            return tensor.clone().as_subclass(_Copy) if memory_id(tensor) in memory else tensor

        return map_results(outliving, result)


class _Copy(PassingCopy):
    """A view of a parameter that was gathered for one operation."""

    refusal = (
        "This writes to a view or the .data of a parameter of add_frozen(shard=True), which is "
        "only a copy. Write to the parameter itself on all ranks, as load_state_dict() does, or to "
        "a .clone()."
    )
