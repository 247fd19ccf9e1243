"""Tensors that hold one rank's positions, and pass for the whole sequence.

A block's own code runs on them. It reads the whole length from their shape, so its masks, rotary
tables and positions are those of one process. A rule then maps each operation to this rank's share
of it. An operation without a rule gets whole tensors, which is always right.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, Protocol

import attrs
import torch
import torch.utils.checkpoint
from torch import Tensor

from stoke_like.cutting.context.layout import Layout
from stoke_like.cutting.context.writes import GatheredViews, counting_writes
from stoke_like.cutting.randomness import own_random_stream
from stoke_like.errors import StokeError
from stoke_like.model.deferred_logits import uncompiled
from stoke_like.runtime.callers import called_by_a_library
from stoke_like.runtime.torch_internals import in_any_backward

WAY_OUT = "Pass context_parallel=1. activation_checkpointing=True also saves activation memory."
_WRITING_OPERATORS = {
    *("iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"),
    *("iand", "ior", "ixor", "ilshift", "irshift", "setitem"),
}
_BACKWARDS = {"BackwardCFunction.apply", "BackwardCFunction.apply_boxed"}
# The ranks' streams differ from those of a tensor cut, which go by the rank alone.
_STREAM = 1


class Observer(Protocol):
    """What the self-check is told of a block's operations."""

    def mixed(self, operation: str, whole: Tensor) -> None:
        """An operation across positions was given the gathered tensor `whole`."""

    def attended(self, *, by_position: bool) -> None:
        """Attention found the cut in its queries' positions, or else in its batch."""


@attrs.define(eq=False)
class Context:
    """What the parts of one cut have in common."""

    rule_for: Callable[["Operation"], Callable[["Operation"], Any]]
    #: How many cut blocks are running.
    depth: int = 0
    observer: Observer | None = None
    is_closed: bool = False
    views: GatheredViews = attrs.Factory(GatheredViews)


class Part(Tensor):
    """This rank's positions of a tensor. To autograd, that is all there is of it."""

    layout_: Layout
    context_: Context

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            operation = Operation(func, args, kwargs or {}, len(types) > 1)
            if _is_differentiating() and operation.name not in ("detach", "data"):
                return operation.run()
            if operation.name == "setitem":
                operation.context.views.forget(operation.tensors[0], operation.tensors[-1])
            for tensor in () if operation.is_attribute else operation.tensors:
                _refuse_missed_write(tensor)
            return operation.context.rule_for(operation)(operation)

    def as_subclass(self, cls: Any) -> Any:
        """Another class would not know of the cut, so the script's gets all positions."""
        return Tensor.as_subclass(self if called_by_a_library() else whole(self), cls)


def _refuse_missed_write(tensor: Tensor) -> None:
    if isinstance(tensor, Part) and tensor.context_.views.has_missed_a_write(tensor):
        raise StokeError(
            "A tensor from inside a block was written to through a view across its positions, as "
            "by x[:, 0].zero_(). Under context_parallel such a view is of a copy. Assign in one "
            f"step, as by x[:, 0] = 0. Or: {WAY_OUT}"
        )


def _is_differentiating() -> bool:
    """Whether an autograd function's backward is running, whose gradients are plain and local."""
    if torch.is_grad_enabled() or not in_any_backward():
        return False
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals is not vars(torch.utils.checkpoint):
        if frame.f_code.co_qualname in _BACKWARDS:
            return True
        frame = frame.f_back
    return frame is None


def as_part(own: Tensor, layout: Layout, context: Context) -> Part:
    """Make `own` a part, in place. A view of it would refuse some writes."""
    own.__class__ = Part
    assert isinstance(own, Part)
    own.layout_, own.context_ = layout, context
    return own


def as_plain(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor, as a plain one with the local shape."""
    return Tensor.as_subclass(tensor, Tensor) if isinstance(tensor, Part) else tensor


def like(example: Tensor, own: Tensor) -> Tensor:
    """`own`, which was computed from the positions that `example` holds in the same dimension."""
    return as_part(own, example.layout_, example.context_) if isinstance(example, Part) else own


def whole(tensor: Tensor, purpose: str = "") -> Tensor:
    """The plain tensor with all positions. All ranks of the group call it, for one `purpose`."""
    if not isinstance(tensor, Part):
        return tensor
    context, layout = tensor.context_, tensor.layout_
    if context.is_closed:
        raise StokeError(
            "This tensor was made inside a block under context_parallel, and the other ranks have "
            "the rest of its positions. Take its values, as by .tolist(), before s.close()."
        )
    with torch._C.DisableTorchFunctionSubclass():
        _refuse_missed_write(tensor)
        layout.agree(purpose, shape_of(tensor), tensor.dtype)
        return counting_writes(lambda: layout.join(tensor))


def shape_of(tensor: Tensor) -> torch.Size:
    """The shape that the model's code sees. For rules, to which `shape` is the local one."""
    return tensor.layout_.whole_shape(tensor.shape) if isinstance(tensor, Part) else tensor.shape


def positions_of(tensor: Tensor, layout: Layout | None) -> Tensor:
    """This rank's positions of any tensor by `layout`, or without one the whole tensor."""
    if isinstance(tensor, Part) and tensor.layout_ == layout:
        return tensor
    return whole(tensor) if layout is None else layout.own(whole(tensor))


def _map(convert: Callable[[Tensor], Any], item: Any) -> Any:
    """Apply `convert` to the tensors in lists and tuples, which are all that an operator enters."""
    if isinstance(item, Tensor):
        return convert(item)
    if type(item) in (tuple, list) or type(item).__module__ == "torch.return_types":
        return type(item)([_map(convert, value) for value in item])
    return item


class Operation:
    """One call of a torch function that has parts among its arguments."""

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any], has_others: bool) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        # Other subclasses among the arguments must still get their turn.
        self._has_others = has_others
        spelt = getattr(func, "__name__", "")
        #: Whether it gets or sets an attribute.
        self.is_attribute = spelt in ("__get__", "__set__", "__delete__")
        if self.is_attribute:
            owner = func.__self__
            spelt = getattr(getattr(owner, "fget", owner), "__name__", "")
        #: The name without its underscores.
        self.name: str = spelt.strip("_")
        #: Whether it writes to its first argument.
        self.writes = bool(
            spelt == f"{self.name}_" or self.name in _WRITING_OPERATORS or kwargs.get("inplace")
        )
        self.tensors: list[Tensor] = []
        _map(self.tensors.append, (args, tuple(kwargs.values())))
        #: The first part among the arguments.
        self.lead = next(tensor for tensor in self.tensors if isinstance(tensor, Part))
        self.context, self.layout = self.lead.context_, self.lead.layout_

    def argument(self, index: int, *names: str, default: Any = None) -> Any:
        """The argument at this place, or under one of these names."""
        if index < len(self.args):
            return self.args[index]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def run(self, convert: Callable[[Tensor], Tensor] | None = None) -> Any:
        """Call the function on the tensors as they are stored, or on what `convert` gives."""
        args, kwargs = self.args, self.kwargs
        if convert is not None:
            args, kwargs = _map(convert, args), {k: _map(convert, v) for k, v in kwargs.items()}
        return self.call(*args, **kwargs)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function on other arguments, of which parts count as they are stored."""
        return (self.call_on_plain if self._has_others else self.func)(*args, **kwargs)

    def call_on_plain(self, /, *args: Any, **kwargs: Any) -> Any:
        """`call`, during which subclasses of tensors act as usual."""
        args, kwargs = _map(as_plain, args), {k: _map(as_plain, v) for k, v in kwargs.items()}
        with torch._C._EnableTorchFunction():
            return self.func(*args, **kwargs)

    def as_parts(self, result: Any, layout: Layout | Callable[[Tensor], Layout]) -> Any:
        """Make each tensor of a result a part, with this layout or the one that it gives."""
        return _map(
            lambda t: as_part(t, layout(t) if callable(layout) else layout, self.context), result
        )

    def own_stream(self) -> contextlib.AbstractContextManager[None]:
        """A context for drawing random numbers for this rank's positions alone."""
        return own_random_stream(self.lead.device, _STREAM, self.layout.ranks.rank)

    def on_whole(self, *, mixes: bool = False) -> Any:
        """Run it on whole tensors. `mixes` says that it is known to combine positions."""
        gathered: dict[int, Tensor] = {}
        for tensor in self.tensors:
            if isinstance(tensor, Part) and id(tensor) not in gathered:
                gathered[id(tensor)] = whole(tensor, self.name)
                if mixes and self.context.observer:
                    self.context.observer.mixed(self.name, gathered[id(tensor)])
        result = self.run(lambda tensor: gathered.get(id(tensor), tensor))
        target = self.tensors[0] if self.writes else self.kwargs.get("out")
        if not isinstance(target, Part):
            results: list[Tensor] = []
            _map(results.append, result)
            for tensor in self.tensors:
                if id(tensor) in gathered:
                    self.context.views.note(tensor, gathered[id(tensor)], results)
            return result
        written = gathered[id(target)]
        if written.shape != shape_of(target):
            raise StokeError(
                f"{self.name}_() changes the shape of a tensor in place, inside a block whose "
                f"sequence is cut. Assign the result of {self.name}() instead. Or: {WAY_OUT}"
            )
        target.copy_(target.layout_.own(written))
        return target if result is written else result
