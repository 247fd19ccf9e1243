"""Logits that record what is done to them, and are computed only when they become a loss.

The model's own code for its loss runs on them. So a cap or a scale is repeated on each chunk as the
model has written it, and an operation that cannot be repeated is refused, whatever the values are.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from stoke_like.errors import StokeError
from stoke_like.model.logit_chunks import Divide, Formula, Product, reduce_in_chunks
from stoke_like.runtime.nests import map_tensors, tensors_in

_Function = TypeVar("_Function", bound=Callable[..., Any])
#: `torch.compiler.disable`, but its import waits for the first call. Known for torch 2.11 to 2.14.
uncompiled: Callable[[_Function], _Function] = torch._disable_dynamo  # type: ignore[assignment]

# By the names under which `__torch_function__` is given them, without their underscores.
_ELEMENT_WISE = {
    *("add", "radd", "sub", "rsub", "mul", "rmul", "div", "rdiv", "truediv", "rtruediv", "neg"),
    *("iadd", "isub", "imul", "idiv", "itruediv", "pow", "tanh", "sigmoid", "clamp", "clip"),
    *("clamp_min", "clamp_max", "masked_fill", "clone"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"),
}
_IN_PLACE_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
_OF_FORM = {
    *("shape", "size", "ndim", "dim", "numel", "len", "dtype", "is_floating_point", "layout"),
    *("device", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_contiguous"),
    *("requires_grad", "grad_fn", "base", "version", "untyped_storage", "has_storage", "hash"),
}


@attrs.define(eq=False)
class _Record:
    """All that is known of deferred logits."""

    formula: Formula
    #: The logits of no tokens, for their type, device and number of classes.
    sample: Tensor
    #: The shape without the classes.
    tokens: torch.Size
    #: Each token's row in the products, or None if they are all there and in order.
    rows: Tensor | None = None
    with_gradients: bool = attrs.field(factory=torch.is_grad_enabled)
    #: Whether plain logits would share their memory with a view.
    is_shared: bool = False

    def picked(self) -> Formula:
        """The formula with a row for each of these tokens, and for no other."""
        if self.rows is None:
            return self.formula
        rows, products = self.rows.flatten(), self.formula.products
        picked = {key: p._replace(inputs=p.inputs[rows]) for key, p in products.items()}
        return attrs.evolve(self.formula, products=picked)


class DeferredLogits(Tensor):
    """A tensor without memory, whose last dimension is the classes."""

    _record: _Record

    def __new__(cls, record: _Record) -> Self:
        sample = record.sample
        logits: Self = Tensor._make_wrapper_subclass(
            cls, (*record.tokens, sample.shape[1]), dtype=sample.dtype, device=sample.device
        )
        logits._record = record
        return logits

    @classmethod
    def of_linear(
        cls, inputs: Tensor, weight: Tensor, bias: Tensor | None, divide: Divide | None = None
    ) -> Self:
        """What `F.linear` would give for these, which have one type."""
        key = object()
        product = Product(inputs.reshape(-1, inputs.shape[-1]), weight, bias, divide)
        formula = Formula(operator.itemgetter(key), {key: product}, {})
        return cls(_Record(formula, weight.new_empty(0, len(weight)), inputs.shape[:-1]))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred logits of shape {tuple(self.shape)}"

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        spelt = getattr(func, "__name__", repr(func))
        spelt = func.__self__.__name__ if spelt == "__get__" else spelt
        name = spelt.strip("_")
        with torch._C.DisableTorchFunctionSubclass():
            if name in _OF_FORM:
                return func(*args, **kwargs)
            logits = next(t for t in tensors_in((args, kwargs)) if isinstance(t, cls))
            if logits._record.with_gradients != torch.is_grad_enabled():
                _refuse(f"{name} without gradients, or in an autograd function,")
            if name == "type_as" or (name == "to" and args[0] is not logits):
                args = (args[0], *_with_samples(args[1:]))
                if args[0] is not logits:
                    return func(*args, **kwargs)
            if name in _ELEMENT_WISE and "out" not in kwargs:
                writes = spelt in _IN_PLACE_OPERATORS or spelt == f"{name}_"
                return _element_wise(logits, func, args, kwargs, name, writes)
            if func is F.cross_entropy:
                return _cross_entropy(*args, **kwargs)
            if name == "logsumexp":
                return _log_sum_exp(*args, **kwargs)
            if name in _RESHAPES and spelt == name:
                return _reshaped(logits, func, args, kwargs, name)
            if name == "getitem" and args[0] is logits:
                return _indexed(logits, args[1])
        _refuse(name)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        _refuse(str(func))


def _refuse(what: str) -> NoReturn:
    raise StokeError(
        f"The model applies {what} to its logits, which chunked_loss=True cannot do a few tokens "
        f"at a time. Pass chunked_loss=False, or call the model without labels and compute the "
        f"loss from its logits."
    )


def _with_samples(nest: Any) -> Any:
    return map_tensors(lambda t: t._record.sample if isinstance(t, DeferredLogits) else t, nest)


def _with_present_autocast(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """Make `function` run under the autocast that is set now, whenever it is called."""
    dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    return torch.autocast(device, dtype)(function) if enabled else function


class _Argument:
    """What stands for a tensor among an operation's recorded arguments."""

    def __init__(self, compute: Callable[[Mapping[object, Tensor]], Tensor]) -> None:
        self.compute = compute


def _element_wise(
    logits: DeferredLogits, func: Any, args: Any, kwargs: Any, name: str, writes: bool
) -> Any:
    record = logits._record
    products: dict[object, Product] = {}
    operands: dict[object, Tensor] = {}
    if writes and (args[0] is not logits or record.is_shared):
        _refuse(f"{name} in place, on a view or on another tensor,")

    def recorded(tensor: Tensor) -> _Argument:
        if isinstance(tensor, DeferredLogits):
            other = tensor._record
            if tensor.shape != logits.shape or other.rows is not record.rows:
                _refuse(f"{name} of different tokens")
            products.update(other.formula.products)
            operands.update(other.formula.operands)
            return _Argument(other.formula.compute)
        if tensor.shape[:-1].numel() != 1 or tensor.ndim > logits.ndim:
            _refuse(f"{name} with a tensor that differs by token")
        # A copy, since a backend may free a parameter before the loss is computed.
        operands[key := object()] = tensor.reshape(tensor.shape[-1:]).clone()
        return _Argument(operator.itemgetter(key))

    template = map_tensors(recorded, (args, kwargs))
    repeat = _with_present_autocast(func, logits.device.type)

    def compute(values: Mapping[object, Tensor]) -> Any:
        own, named = map_tensors(
            lambda t: t, template, lambda a: a.compute(values) if type(a) is _Argument else a
        )
        return repeat(own[0].clone(), *own[1:], **named) if writes else repeat(*own, **named)

    samples = {key: p.weight.new_empty(0, len(p.weight)) for key, p in products.items()}
    with torch.no_grad():
        if name in ("to", "type", "type_as", "float", "contiguous"):
            converted = func(*_with_samples(args), **kwargs)
            if converted is record.sample or not isinstance(converted, Tensor):
                return logits if converted is record.sample else converted
        sample = compute(samples | operands)
    if sample.device != logits.device or not sample.is_floating_point():
        _refuse(f"a conversion to {sample.dtype} on {sample.device}")
    formula = Formula(compute, products, operands)
    if writes:
        record.formula = formula
        return logits
    return DeferredLogits(_Record(formula, sample, record.tokens, record.rows))


def _view(logits: DeferredLogits, tokens: torch.Size, rows: Tensor | None) -> DeferredLogits:
    logits._record.is_shared = True
    return DeferredLogits(attrs.evolve(logits._record, tokens=tokens, rows=rows))


def _reshaped(logits: DeferredLogits, func: Any, args: Any, kwargs: Any, name: str) -> Tensor:
    form = torch.empty(logits.shape, dtype=logits.dtype, device="meta")
    args, kwargs = map_tensors(lambda t: form if t is logits else t, (args, kwargs))
    result, rows = func(*args, **kwargs), logits._record.rows
    if result.shape[-1:] != form.shape[-1:] or result.dtype != form.dtype:
        _refuse(f"a {name} that mixes tokens and classes")
    tokens = result.shape[:-1]
    return _view(logits, tokens, None if rows is None else rows.reshape(tokens))


def _indexed(logits: DeferredLogits, index: Any) -> Tensor:
    items = list(index) if isinstance(index, tuple) else [index]
    masks = [i for i in items if isinstance(i, Tensor) and i.dtype == torch.bool]
    named = sum(i is not None and i is not ... for i in items) + sum(m.ndim - 1 for m in masks)
    if items and items[-1] is not ... and (named == logits.ndim or any(i is ... for i in items)):
        classes = items.pop()
        if not isinstance(classes, slice):
            _refuse("an index of single classes")
        if classes != slice(None):
            logits._record.is_shared = True
            logits = _element_wise(logits, lambda t: t[:, classes], (logits,), {}, "slice", False)
    tokens, rows = logits._record.tokens, logits._record.rows
    if rows is None:
        rows = torch.arange(tokens.numel(), device=logits.device).view(tokens)
    rows = rows[tuple(items)]
    return _view(logits, rows.shape, rows)


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy`, under its names for the arguments."""
    if not isinstance(input, DeferredLogits) or input.ndim != 2 or target.is_floating_point():
        _refuse("a cross_entropy with soft targets, or with other than two dimensions,")
    if (size_average, reduce) != (None, None) or reduction not in ("mean", "sum", "none"):
        _refuse("a cross_entropy with an unknown reduction")
    if target.shape != input.shape[:1]:
        raise ValueError(
            f"Expected input batch_size ({len(input)}) to match target batch_size "
            f"({target.numel()})."
        )
    labels, record = target.clone(), input._record

    def per_token(logits: Tensor, rows: slice) -> Tensor:
        return F.cross_entropy(
            logits, labels[rows], weight, None, ignore_index, None, "none", label_smoothing
        )

    dtype = per_token(record.sample, slice(0)).dtype
    repeat = _with_present_autocast(per_token, input.device.type)
    loss = reduce_in_chunks(record.picked(), repeat, summed=reduction != "none")
    counted = labels != ignore_index
    if reduction != "none":
        # A mean of no tokens sends back an infinite gradient, which torch's turns into zeros.
        loss = torch.where(counted.any(), loss, 0)
    if reduction == "mean":
        weights = counted if weight is None else weight[labels * counted] * counted
        loss = loss / weights.sum()
    return loss.to(dtype)


def _log_sum_exp(input: DeferredLogits, dim: Any, keepdim: bool = False) -> Tensor:
    """`torch.logsumexp` over the classes, which a z-loss takes."""
    if dim not in (-1, input.ndim - 1):
        _refuse("logsumexp over tokens")
    record = input._record
    repeat = _with_present_autocast(lambda logits, _: logits.logsumexp(-1), input.device.type)
    sums = reduce_in_chunks(record.picked(), repeat, summed=False).view(record.tokens)
    return (sums.unsqueeze(-1) if keepdim else sums).to(record.sample.logsumexp(-1).dtype)
