"""Counting the memory and the work of operators that run on fake tensors."""

import contextlib
import enum
import gc
import random
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from stoke_like.cutting.twins import apart_from_the_run
from stoke_like.memory.fakes import Fakes, Untraceable, aten, tensors_among, without_logs
from stoke_like.runtime.torch_internals import memory_id
from stoke_like.training.optimizer_parts import GLOBAL_STEP_HOOKS

#: torch's private tables of the hooks for all layers and all optimizers.
_GLOBAL_HOOKS: list[Any] = [
    *(
        table
        for name, table in vars(torch.nn.modules.module).items()
        if name.startswith("_global_") and isinstance(table, dict)
    ),
    *GLOBAL_STEP_HOOKS,
]
# torch counts the FLOPs of CUDA's attention only.
_LIKE_ON_CUDA = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        aten._scaled_dot_product_flash_attention_backward
    ),
}


class Moment(enum.Enum):
    """The points in a micro-batch at which a backend takes memory, or gives it back."""

    ENTER = enum.auto()
    LEAVE = enum.auto()
    BEGIN_BACKWARD = enum.auto()
    GRADIENT = enum.auto()
    END_BACKWARD = enum.auto()


class Event(NamedTuple):
    """A moment, with the bytes of activations."""

    moment: Moment
    #: The unit, where the whole model is "", or for a gradient the parameter.
    name: str
    #: The most since the event before, and what is alive now.
    peak: int
    live: int


class Recorder(TorchDispatchMode):
    """A mode in which operators run on `fakes`, and which follows the memory that they make."""

    def __init__(self, fakes: Fakes, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fakes, self.device = fakes, device
        self.events: list[Event] = []
        self.live = self.peak = self.flops = self.operations = self.moved = 0
        #: The part of each new tensor, and of the work, that falls to this rank.
        self.share = 1.0
        #: The tensors that may get a gradient, by id. None until the copy is made that has them.
        self.leaves: set[int] | None = None
        self._counted: dict[int, weakref.ref[UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        inputs = tensors_among((args, kwargs))
        if self.leaves is not None and any(map(self._is_the_users, inputs)):
            raise Untraceable("it computes with a parameter that none of its layers holds")
        result = self.fakes.run(func, args, kwargs)
        if func.is_view:
            return result
        outputs = tensors_among(result)
        # Not every operator that returns its input's memory is marked as a view.
        old = {memory_id(tensor) for tensor in inputs}
        for tensor in outputs:
            if memory_id(tensor) not in old:
                self.count(tensor)
        self.peak = max(self.peak, self.live + round(self.share * _workspace(func, args, outputs)))
        self.operations += 1
        self.moved += round(self.share * sum(map(_bytes_touched, inputs + outputs)))
        self.flops += round(self.share * _flops(func, args, kwargs, result))
        return result

    def _is_the_users(self, tensor: Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter) and id(tensor) not in (self.leaves or ())

    def count(self, tensor: Tensor) -> Tensor:
        """Count the memory of `tensor` until it is freed, if it is new and on the device."""
        if tensor.layout != torch.strided or tensor.device.type != self.device.type:
            return tensor
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._counted:
            size = round(self.share * storage.nbytes())
            self._counted[key] = weakref.ref(storage, lambda _: self._release(key, size))
            self.live += size
            self.peak = max(self.peak, self.live)
        return tensor

    def _release(self, key: int, size: int) -> None:
        del self._counted[key]
        self.live -= size

    def restart(self) -> None:
        """Leave out all that has been counted until now."""
        self._counted.clear()
        self.live = self.peak = self.flops = self.operations = self.moved = 0

    def note(self, moment: Moment, name: str) -> None:
        """Add an event."""
        self.events.append(Event(moment, name, self.peak, self.live))
        self.peak = self.live

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Enter the mode, so that each trace counts the same and the script notices nothing."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(apart_from_the_run(self.device))
            # Autocast frees its copies of the weights only when the outermost context ends.
            while True:
                stack.callback(torch.autocast_increment_nesting)
                if torch.autocast_decrement_nesting() <= 0:
                    break
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(without_logs())
            stack.enter_context(without_global_hooks())
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            random.seed(0)
            np.random.seed(0)
            stack.enter_context(self)
            yield


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    """A context in which the hooks for all layers and all optimizers are not called."""
    with contextlib.ExitStack() as undo:
        for hooks in _GLOBAL_HOOKS:
            undo.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def _bytes_touched(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        return 0
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _workspace(func: Any, args: Any, outputs: list[Tensor]) -> int:
    """The bytes that a kernel takes while it runs: a convolution's copies in its own layout."""
    if func is aten.convolution.default:
        return int(args[1].nbytes + max(args[0].nbytes, outputs[0].nbytes))
    if func is aten.convolution_backward.default:
        return int(sum(tensor.nbytes for tensor in args[:3]))
    return 0


def _flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    kind = func.overloadpacket
    if kind.__name__ == "_grouped_mm":
        columns = args[1].shape[-1]
        return int(2 * args[0].numel() * columns)
    formula = flop_registry.get(_LIKE_ON_CUDA.get(kind, kind))
    return 0 if formula is None else int(formula(*args, **kwargs, out_val=result))
