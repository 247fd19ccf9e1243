"""Giving a script plain torch's result when it uses a piece of a cut tensor.

An element-wise operation runs on the piece, and its result is a piece again. Any other runs on the
whole tensor, which the ranks gather for it, and each keeps its piece of what was written there.
A forward is refused instead, since it would gather in every step what the cut is meant to divide.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from stoke_like.errors import StokeError
from stoke_like.model.deferred_logits import uncompiled
from stoke_like.runtime.callers import is_a_librarys, operation_is_a_librarys
from stoke_like.runtime.nests import map_tensors, tensors_in
from stoke_like.runtime.patching import replaced
from stoke_like.runtime.torch_internals import memory_id
from stoke_like.weights import operations
from stoke_like.weights.passing_copies import PassingCopy, map_results
from stoke_like.weights.piece_callers import RELAYS, Caller
from stoke_like.weights.pieces import OWN_CLASSES, Kind, Mark, mark_of, stray_error
from stoke_like.weights.reading import PIECE_MARK, as_the_script, with_whole_values

#: Besides the element-wise operations, those whose result is the same piece.
_KEEP_THE_PIECE = {
    *operations.CONVERSIONS,
    *("data", "detach", "clone", "__deepcopy__", "type_as", "zeros_like", "ones_like"),
    *("empty_like", "full_like"),
}
_DATA = vars(torch._C.TensorBase)["data"]
_SET_GRADIENT = vars(torch._C.TensorBase)["grad"].__set__


class GuardedPiece(Tensor):
    """The class of a plain tensor that is a piece, while the script has it."""

    __slots__ = ()
    intercepts_pieces = True
    # Through `__torch_function__`, and not through the property of a watched parameter.
    data = _DATA

    def __reduce_ex__(self, protocol: Any) -> Any:
        vars(self)[PIECE_MARK].warn_of_pickling()
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Whoever calls, since `GradientReadGuard` may stand between the script and this.
        own = mark_of(args[0]) if func == _SET_GRADIENT and args[1] is not None else None
        if own is not None and _is_whole(args[1], own):
            args = args[0], put_mark(own.piece.read(args[1]), own.of_kind(Kind.DERIVED))
        is_the_scripts = not operation_is_a_librarys(RELAYS)
        if is_the_scripts:
            if (result := on_cut_tensors(func, args, kwargs)) is not NotImplemented:
                return result
            if not all(issubclass(kind, GuardedPiece) for kind in types):
                mark = next(filter(None, map(mark_of, tensors_in((args, kwargs)))))
                return mark.on_pieces(func, *args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if func in (_DATA.__get__, _DATA.__set__) and type(args[0]) in OWN_CLASSES:
                # A watch has to see it, and goes by who calls.
                access = getattr(OWN_CLASSES[type(args[0])].data, func.__name__)
                return as_the_script(access, *args) if is_the_scripts else access(*args)
            return func(*args, **kwargs)


class _ViewOfWhole(PassingCopy):
    """A view of a tensor that was gathered for one operation."""

    refusal = (
        "This writes to a view of a tensor that tensor_parallel has cut, and that view is a copy. "
        "Assign to the tensor, as in `weight[0] = 0`, or edit it inside `with s.unsharded():`."
    )


def guard(tensors: Iterable[Tensor]) -> None:
    """Give marked tensors the class that intercepts operations, unless their own does."""
    for tensor in tensors:
        tensor.__class__ = _guarded_class(type(tensor))


def put_mark(tensor: Tensor, mark: Mark) -> Tensor:
    """Mark a tensor as a piece, and guard it."""
    vars(tensor)[PIECE_MARK] = mark
    tensor.__class__ = _guarded_class(type(tensor))
    return tensor


def guard_for_good(tensor: Tensor) -> None:
    """Like `guard`, after the backend has stopped passing on the operations of its DTensors."""
    tensor.__class__ = _guarded_class(type(tensor), has_backend=False)


@functools.cache
def _guarded_class(own: type[Tensor], *, has_backend: bool = True) -> type[Tensor]:
    if hasattr(own, "intercepts_pieces") or (has_backend and hasattr(own, "device_mesh")):
        return own
    guarded = type(f"Cut{own.__name__}", (GuardedPiece, own), {"__slots__": ()})
    OWN_CLASSES[guarded] = own
    return guarded


def on_whole_gradients(hook: Callable[[Tensor], Any], mark: Mark) -> Callable[[Tensor], Any]:
    """A script's gradient hook for a cut parameter, to which the gradient is a marked piece."""

    def run(gradient: Tensor) -> Any:
        with replaced(mark.holders, "in_hook", True):
            result = hook(put_mark(gradient.view_as(gradient), mark.of_kind(Kind.DERIVED)))
        if result is None:
            return None
        return mark.piece.read(result) if _is_whole(result, mark) else result.view_as(result)

    return run


def after_whole_gradients(hook: Callable[[Tensor], Any], mark: Mark) -> Callable[[Tensor], Any]:
    """Like `on_whole_gradients`, for a hook that is given the parameter once it has its `.grad`."""
    if is_a_librarys(hook):
        return hook

    def run(parameter: Tensor) -> Any:
        if parameter.grad is not None:
            put_mark(parameter.grad, mark.of_kind(Kind.DERIVED))
        with replaced(mark.holders, "in_hook", True):
            return hook(put_mark(parameter, mark))

    return run


def on_cut_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation of the script's, or return `NotImplemented` if it needs nothing from us."""
    marks = list(filter(None, map(mark_of, tensors_in((args, kwargs)))))
    if not marks or (holders := marks[0].holders).is_passing:
        return NotImplemented
    name, is_attribute = operations.name_of(func)
    # A block's code is fitted to the shapes of its pieces, and only their layers to the values.
    is_expected = holders.cut.block_runs if name in operations.OF_FORM else holders.cut.layer_runs
    strays = (mark for mark in marks if holders.in_hook or not is_expected(mark.name))
    if (mark := next(strays, None)) is None:
        return NotImplemented
    caller = Caller(mark)
    if caller.is_the_compiler or (holders.are_working and not caller.is_the_model):
        return NotImplemented
    if name in ("register_hook", "register_post_accumulate_grad_hook"):
        wrap = on_whole_gradients if name == "register_hook" else after_whole_gradients
        return mark.on_pieces(func, args[0], wrap(args[1] if args[1:] else kwargs["hook"], mark))
    if name == "grad":
        return _on_gradient(func, args, kwargs, mark, is_attribute)
    is_own = name not in operations.OF_VALUES if is_attribute else name in operations.OF_THE_OBJECT
    if is_own and name not in ("shape", "__deepcopy__"):
        return NotImplemented
    if holders.wholes and any(map(_whole_parameter, tensors_in((args, kwargs)))):
        args, kwargs = map_tensors(lambda t: (_whole_parameter(t) or [t])[0], (args, kwargs))
        return as_the_script(_callable(func, name, is_attribute), *args, **kwargs)
    if caller.is_the_model:
        return _in_a_forward(func, name, args, kwargs, mark, caller)
    if name in operations.OF_FORM:
        return _whole_form(func, args, kwargs, mark) if caller.needs_whole_shape else NotImplemented
    return _run(_callable(func, name, is_attribute), name, args, kwargs, caller)


def _in_a_forward(func: Any, name: str, args: Any, kwargs: Any, mark: Mark, caller: Caller) -> Any:
    """Outside its layer, the model's code may ask for a piece's form, but not for its values."""
    if name in operations.OF_SIZE and not caller.is_checkpointed:
        return _whole_form(func, args, kwargs, mark)
    if name in operations.OF_FORM - operations.OF_SIZE or _takes_only_the_type(name, args):
        return NotImplemented
    raise stray_error(mark.name, name)


def _takes_only_the_type(name: str, args: Any) -> bool:
    return name.startswith("new_") or (name in ("to", "type_as") and not mark_of(args[0]))


def _callable(func: Any, name: str, is_attribute: bool) -> Any:
    """`func`, or for an attribute one that goes through any property of the tensor's class."""
    if not is_attribute:
        return func
    access = setattr if func.__name__ == "__set__" else getattr
    return lambda tensor, *value: as_the_script(access, tensor, name, *value)


def _whole_parameter(tensor: Tensor) -> list[Tensor]:
    """Inside `unsharded`, the copy that the layers have in place of this parameter, if any."""
    mark = mark_of(tensor)
    is_shown = mark is not None and mark.kind is Kind.PARAMETER and mark.name in mark.holders.wholes
    return [mark.holders.wholes[mark.name]] if mark and is_shown else []


def _is_whole(tensor: Tensor, mark: Mark) -> bool:
    """Whether a tensor has the shape that the marked one has before it is cut."""
    return not mark_of(tensor) and as_the_script(Tensor.size, tensor) == mark.piece.shape


def _whole_form(func: Any, args: Any, kwargs: Any, mark: Mark) -> Any:
    dtype = mark.on_pieces(getattr, args[0], "dtype")
    return func(torch.empty(mark.piece.shape, dtype=dtype, device="meta"), *args[1:], **kwargs)


def _on_gradient(func: Any, args: Any, kwargs: Any, mark: Mark, is_attribute: bool) -> Any:
    """`torch.autograd.grad`. A parameter's `.grad` is marked already."""
    if is_attribute:
        return NotImplemented
    gradients = mark.on_pieces(func, *args, **kwargs)
    for gradient, tensor in zip(gradients, args[1], strict=True):
        if gradient is not None and (own := mark_of(tensor)):
            put_mark(gradient, own.of_kind(Kind.DERIVED))
    return gradients


def _run(func: Any, name: str, args: Any, kwargs: Any, caller: Caller) -> Any:
    tensors = list(tensors_in((args, kwargs)))
    if (mark := next(filter(None, map(mark_of, tensors)), None)) is None:
        return as_the_script(func, *args, **kwargs)
    if name.startswith("_foreach_") and len(args[0]) > 1:
        return _one_by_one(func, name, args, kwargs, caller)
    if _takes_only_the_type(name, args):
        return mark.on_pieces(func, *args, **kwargs)
    assigns = name == "data" and len(args) == 2
    targets = [args[0]] if assigns else operations.written_by(name, args, kwargs)
    if mark.holders.wholes and any((m := mark_of(t)) and m.kind is Kind.ALIAS for t in targets):
        raise StokeError(
            f"This edits {mark.name!r} through a tensor from before unsharded(), which is only "
            f"this rank's piece. Inside that block, edit the parameter itself."
        )
    plain = [tensor for tensor in tensors if not mark_of(tensor)]
    sized = [t for t in plain if as_the_script(Tensor.size, t) == mark.piece.own_shape]
    if sized and any(map(mark_of, targets)) and not caller.is_an_optimizer:
        raise StokeError(
            f"This writes a tensor of shape {tuple(mark.piece.own_shape)} to {mark.name!r}. That "
            f"is the shape of this rank's piece, and the uncut one is {mark.piece.shape}. Make it "
            f"with a function such as torch.randn_like, or edit inside `with s.unsharded():`."
        )
    if sized and (name in ("equal", "allclose") or _is_collective(func)):
        return mark.on_pieces(func, *args, **kwargs)
    if _keeps_the_piece(name, args) and _fit(tensors, targets, mark):
        return _on_pieces(func, name, args, kwargs, mark)
    return _on_whole(func, name, args, kwargs)


def _one_by_one(func: Any, name: str, args: Any, kwargs: Any, caller: Caller) -> Any:
    """A `_foreach` operation, so that no more than one tensor is gathered at a time."""
    results: list[Tensor] = []
    for index in range(len(args[0])):
        own = [[item[index]] if isinstance(item, (list, tuple)) else item for item in args]
        results += _run(func, name, own, kwargs, caller) or ()
    return tuple(results) or None


def _is_collective(func: Any) -> bool:
    return str(getattr(func, "__module__", "")).startswith("torch.distributed")


def _keeps_the_piece(name: str, args: Any) -> bool:
    # torch tags these as pointwise for another of their forms, or for what they compare.
    if name.removeprefix("_foreach_") in ("max", "min", "equal", "allclose", "rrelu", "rrelu_"):
        return False
    if name == "where":
        return len(args) > 1
    return name in _KEEP_THE_PIECE or operations.is_element_wise(name)


def _fit(tensors: list[Tensor], targets: list[Tensor], mark: Mark) -> bool:
    """Whether an element-wise operation on these needs nothing from the other ranks."""
    piece = mark.piece
    if not all(map(mark_of, targets)):
        return False
    for tensor in tensors:
        if (own := mark_of(tensor)) is not None:
            if own.piece != piece:
                return False
            continue
        shape = as_the_script(Tensor.size, tensor)
        is_alike = shape == piece.own_shape or (bool(targets) and shape == piece.shape)
        # Such a tensor would get only this piece's part of its gradient.
        if len(shape) > len(piece.shape) or (tensor.requires_grad and torch.is_grad_enabled()):
            return False
        if not is_alike and (*[1] * len(piece.shape), *shape)[piece.dim - len(piece.shape)] != 1:
            return False
    return True


def _on_pieces(func: Any, name: str, args: Any, kwargs: Any, mark: Mark) -> Any:
    def own_part(tensor: Tensor) -> Tensor:
        return mark.piece.read(with_whole_values(tensor)) if _is_whole(tensor, mark) else tensor

    def marked(tensor: Tensor) -> Tensor:
        shares = name in ("data", "detach") and mark.kind is not Kind.DERIVED
        if mark_of(tensor) is not None:
            guard([tensor])
            return tensor
        return put_mark(tensor, mark.of_kind(Kind.ALIAS if shares else Kind.DERIVED))

    if name != "__deepcopy__":
        args, kwargs = map_tensors(own_part, (args, kwargs))
    return map_results(marked, mark.on_pieces(func, *args, **kwargs))


def _on_whole(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    wholes: dict[int, tuple[Tensor, Mark, Tensor, int]] = {}

    def whole_of(tensor: Tensor) -> Tensor:
        if (mark := mark_of(tensor)) is not None and id(tensor) not in wholes:
            whole = mark.whole(tensor, name)
            wholes[id(tensor)] = tensor, mark, whole, whole._version
        return tensor if mark is None else wholes[id(tensor)][2]

    args, kwargs = map_tensors(whole_of, (args, kwargs))
    result = as_the_script(func, *args, **kwargs)
    # A collective leaves no trace of what it has written.
    if (is_collective := _is_collective(func)) and hasattr(result, "wait"):
        result.wait()
    for tensor, mark, whole, version in wholes.values():
        if is_collective or whole._version != version:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not tensor.is_leaf):
                mark.on_pieces(Tensor.copy_, tensor, mark.piece.read(whole))
            result = tensor if result is whole else result
    if name == "numpy":
        result.setflags(write=False)
    copies = {memory_id(whole) for _, _, whole, _ in wholes.values()}
    return map_results(
        lambda t: t.as_subclass(_ViewOfWhole) if memory_id(t) in copies else t, result
    )
