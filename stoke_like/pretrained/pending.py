"""Tensors whose values are read when something first needs them.

A meta tensor would not do for a pretrained weight. What is computed from one is lost, and PEFT
moves its adapters to the base weight's device, which erases their initial values. A `Pending` is a
CPU tensor, so code that runs before `Stoke(...)` gets plain torch's result. The exceptions are the
few calls that bypass `__torch_function__`, such as `torch.tensor(weight)`: see `is_blank`.
"""

import contextlib
import copy
import hashlib
import operator
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from stoke_like.runtime.nests import map_tensors, tensors_in

# What needs no values. Anything that is not listed reads them, which is always right.
_WITHOUT_VALUES = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device"}
    | {"is_floating_point", "is_complex", "__len__", "__hash__", "__dir__", "requires_grad_"}
    | {"register_hook", "register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type"}
    | {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")}
    | {f"new_{kind}" for kind in ("empty", "zeros", "ones", "full")}
)
_PROPERTIES_WITH_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_CASTS = frozenset({"to", "cpu", "contiguous", "float", "double", "half", "bfloat16"})
_IN_PLACE = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})
_CELL = "_stoke_like_cell"


@attrs.frozen(eq=False)
class Recipe:
    """How to get a value: `compute`, called with the values of `inputs`.

    Recipes of the same `origin` give the same value, on any rank.
    """

    origin: str
    compute: Callable[..., Any]
    inputs: tuple["Recipe", ...] = ()

    def run(self, known: "dict[Recipe, Any] | None" = None) -> Any:
        """Compute the value. `known` keeps all results, for recipes that have steps in common."""
        if known is not None and self in known:
            return known[self]
        value = self.compute(*(recipe.run(known) for recipe in self.inputs))
        if known is not None:
            known[self] = value
        return value

    def elements(self, part: slice) -> Tensor:
        """A part of the flattened value. Only that part is converted to another type."""
        if isinstance(self.compute, _Cast):
            return self.compute(self.inputs[0].elements(part))
        value: Tensor = self.run()
        return value.reshape(-1)[part]

    def sources(self) -> "frozenset[Recipe]":
        """The recipes without inputs that this one starts from."""
        return frozenset().union(*(recipe.sources() for recipe in self.inputs)) or frozenset([self])

    def uncast(self) -> "Recipe":
        """The recipe whose value this one only converts to another type, or else this one."""
        return self.inputs[0] if isinstance(self.compute, _Cast) else self

    def then(self, step: str, compute: Callable[..., Any], *others: "Recipe") -> "Recipe":
        """The recipe that passes this one's value, and those of `others`, to `compute`."""
        inputs = (self, *others)
        text = repr([step, *(recipe.origin for recipe in inputs)])
        return Recipe(hashlib.sha256(text.encode()).hexdigest()[:32], compute, inputs)


@attrs.frozen
class _Cast:
    """The step of a recipe that changes the type."""

    dtype: torch.dtype

    def __call__(self, value: Tensor) -> Tensor:
        return value.to(self.dtype)


@attrs.define
class _Cell:
    """What a pending tensor and its aliases share. It hangs on their common storage."""

    recipe: Recipe
    shape: torch.Size
    value: Tensor | None = None


class Pending(Tensor):
    """A CPU tensor that takes no memory until it is used, and then becomes an ordinary one.

    Until then it is one NaN, expanded to its shape. Its casts and deep copies are pending too.
    """

    @staticmethod
    def of(recipe: Recipe, like: Tensor) -> Tensor:
        """The result of `recipe`, which has the shape and type of `like`."""
        blank = torch.nan if like.is_floating_point() else 0
        one = torch.full((), blank, dtype=like.dtype, device="cpu")
        setattr(one.untyped_storage(), _CELL, _Cell(recipe, like.shape))
        return Tensor._make_subclass(Pending, one.expand(like.shape))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = _without_reading(func, args, kwargs or {})
        if result is not NotImplemented:
            return result
        for tensor in _pending_in((args, kwargs)):
            fill(tensor)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if (recipe := recipe_of(self)) is None:
            return copy.deepcopy(fill(self), memo)
        twin = Pending.of(recipe, self).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return fill(self).__reduce_ex__(protocol)


def recipe_of(tensor: Tensor) -> Recipe | None:
    """The recipe of a tensor whose values nothing has read yet, and else None."""
    cell = _cell_of(tensor)
    return cell.recipe if cell is not None and cell.value is None else None


def value_of(tensor: Tensor) -> Tensor:
    """The values of any tensor, without keeping them. They may be a mapping of a file."""
    if (cell := _cell_of(tensor)) is None:
        return tensor
    return cell.recipe.run().contiguous() if cell.value is None else cell.value


def elements_of(tensor: Tensor, part: slice) -> Tensor:
    """Like `value_of`, for a part of the flattened tensor."""
    recipe = recipe_of(tensor)
    return recipe.elements(part) if recipe else value_of(tensor).reshape(-1)[part]


def fill(tensor: Tensor) -> Tensor:
    """Give a pending tensor its values, in memory of its own, and return it."""
    if (cell := _cell_of(tensor)) is not None:
        with torch.inference_mode(False), torch.no_grad():
            if cell.value is None:
                cell.value = value_of(tensor).clone()
            tensor.data = cell.value
    return tensor


def is_pending(tensor: Tensor) -> bool:
    """Whether `tensor` is still without its values."""
    return _cell_of(tensor) is not None


def is_blank(tensor: Tensor) -> bool:
    """Whether `tensor` is all NaN, as a copy is that has bypassed the reading of a pending one."""
    is_plain = type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_meta or is_pending(tensor):
        return False
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    # The first element spares almost every tensor the look at all of them.
    return bool(tensor.detach()[(0,) * tensor.ndim].isnan() and tensor.isnan().all())


def _cell_of(tensor: Tensor) -> _Cell | None:
    # By the storage and not the class: `plain.data = pending` does not pass through `Pending`.
    if type(tensor) not in (Pending, nn.Parameter, Tensor):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
            return None
        cell: _Cell | None = getattr(tensor.untyped_storage(), _CELL, None)
        return cell if cell is not None and cell.shape == tensor.shape else None


def _pending_in(nest: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(nest) if isinstance(tensor, Pending)]


class _Recording:
    """Whether operations on pending tensors are put off. transformers does them in threads."""

    on = False
    lock = threading.RLock()


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """A context in which what is computed from pending tensors is pending too.

    This is how a library's own code can rename, fuse and split weights that nobody has read. It is
    no general mode, because a view that is made in it does not share its base's memory.
    """
    with _Recording.lock, torch.no_grad():
        before, _Recording.on = _Recording.on, True
        try:
            yield
        finally:
            _Recording.on = before


def _without_reading(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a call if the tensors can stay pending, and else `NotImplemented`."""
    name, first = getattr(func, "__name__", ""), args[0] if args else None
    if name == "__set__":
        func(*args)
        if isinstance(first, Pending) and not is_pending(first):
            first.__class__ = nn.Parameter if vars(first).pop("_is_param", False) else Tensor  # type: ignore[assignment]
        return None
    if name in _WITHOUT_VALUES or (
        name == "__get__" and getattr(func.__self__, "__name__", "") not in _PROPERTIES_WITH_VALUES
    ):
        return func(*args, **kwargs)
    if name == "equal":
        return func(*map_tensors(value_of, args), **map_tensors(value_of, kwargs))
    if name == "detach" and isinstance(first, Pending):
        return Tensor._make_subclass(Pending, func(first))
    if not all(map(recipe_of, _pending_in((args, kwargs)))):
        return NotImplemented
    if name == "is_contiguous" and len(args) == 1 and not kwargs:
        return True
    if name in _CASTS and isinstance(first, Pending) and "memory_format" not in kwargs:
        return _cast(first, lambda tensor: func(tensor, *args[1:], **kwargs))
    in_place = name in _IN_PLACE or "out" in kwargs or (name[-1:] == "_" and name[-2:] != "__")
    return _put_off(func, args, kwargs) if _Recording.on and not in_place else NotImplemented


def _cast(tensor: Tensor, cast: Callable[[Tensor], Tensor]) -> Any:
    """A copy or a change of type, as `model.float()` makes, tried out on an empty tensor."""
    empty = tensor.new_empty(0)
    if (result := cast(empty)) is empty:
        return tensor
    if not result.is_cpu or (tensor.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    recipe, dtype = recipe_of(tensor), result.dtype
    assert recipe is not None
    like = torch.empty(tensor.shape, dtype=dtype, device="meta")
    return Pending.of(recipe.then(str(dtype), _Cast(dtype)), like)


def _put_off(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Pending results for any call whose shapes the meta device can work out."""
    name, call = getattr(func, "__name__", ""), (args, kwargs)
    if name == "__getitem__" and args[1] is Ellipsis:
        return args[0]
    on_meta = map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), call)
    try:
        results = func(*on_meta[0], **on_meta[1])
    except (RuntimeError, TypeError):
        return NotImplemented
    recipes = [recipe for recipe in map(recipe_of, _pending_in(call)) if recipe]
    if not recipes or not (count := len(list(tensors_in(results)))):
        return NotImplemented

    # Copies, which nothing can fill before `compute` runs.
    call = map_tensors(lambda t: copy.deepcopy(t) if isinstance(t, Pending) else t, call)

    def compute(*values: Tensor) -> list[Tensor]:
        # The list is emptied, because the lambda lives on until the next garbage collection.
        supply = list(reversed(values))
        real = map_tensors(lambda t: supply.pop() if isinstance(t, Pending) else t, call)
        return list(tensors_in(func(*real[0], **real[1])))

    # Nothing says that an ordinary tensor is the same on another rank.
    known = len(recipes) == len(list(tensors_in(call)))
    step = repr((name, map_tensors(lambda _: None, call))) if known else uuid.uuid4().hex
    whole = recipes[0].then(step, compute, *recipes[1:])
    parts = (whole.then(str(index), operator.itemgetter(index)) for index in range(count))
    return map_tensors(lambda result: Pending.of(next(parts), result), results)
