"""Which rule each torch function has for parts, and the rules for those that keep their shape."""

import functools
import types
from collections.abc import Callable, Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoke_like.cutting.context import autograd, products, shapes
from stoke_like.cutting.context.attention import attention
from stoke_like.cutting.context.layout import Layout
from stoke_like.cutting.context.part import WAY_OUT, Operation, Part, positions_of, shape_of
from stoke_like.errors import StokeError
from stoke_like.runtime.torch_internals import in_any_backward

Rule = Callable[[Operation], Any]

# Beside those that torch tags as pointwise.
_ELEMENT_WISE = """
    radd rsub rmul rdiv truediv rtruediv floordiv rfloordiv floor_divide mod rmod rpow invert and or
    xor ror rxor iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor multiply divide
    subtract negative absolute greater greater_equal less less_equal not_equal masked_fill copy fill
    zero clone contiguous detach data real imag conj resolve_conj complex polar isclose float double
    half bfloat16 long int bool byte short cfloat cdouble cpu cuda zeros_like ones_like empty_like
    full_like relu relu6 gelu silu mish elu selu celu leaky_relu softplus softsign hardtanh
    hardswish hardsigmoid hardshrink softshrink tanhshrink log_sigmoid threshold special_expit
    special_erf
"""
_RANDOM = """
    dropout alpha_dropout native_dropout rand_like randn_like randint_like bernoulli uniform normal
    exponential rrelu
"""
# They ask about the object or its place in the graph, or only take its type and device.
_OF_THE_OBJECT = """
    dim ndimension is_floating_point is_complex is_contiguous is_inference is_conj is_neg is_signed
    is_pinned element_size get_device hash dir requires_grad retain_grad record_stream
    new_zeros new_ones new_empty new_full result_type is_view has_storage untyped_storage
"""
_MIXING = """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc convolution
    batch_norm instance_norm group_norm local_response_norm lstm gru rnn_tanh rnn_relu interpolate
    unfold fold diff
"""
_MIXING_KINDS = ("pool", "fft")
_RULED_ATTRIBUTES = ("shape", "nbytes", "T", "mT", "H", "mH", "data", "real", "imag", "grad")
#: The place of the argument that names the dimensions which each works along, and its default.
_ALONG: dict[str, tuple[int, Any]] = {
    **dict.fromkeys(["sum", "mean", "prod", "var", "std", "var_mean", "std_mean"], (1, None)),
    **dict.fromkeys(["amax", "amin", "argmax", "argmin", "all", "any", "logsumexp"], (1, None)),
    **dict.fromkeys(["softmax", "log_softmax", "softmin", "max", "min", "median"], (1, None)),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"], (1, None)),
    **dict.fromkeys(["gather", "scatter", "scatter_add", "narrow", "select", "flip"], (1, None)),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm", "roll"], (2, None)),
    **dict.fromkeys(["repeat_interleave", "take_along_dim"], (2, None)),
    **dict.fromkeys(["sort", "argsort", "glu"], (1, -1)),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack", "unbind"], (1, 0)),
    **dict.fromkeys(["split", "split_with_sizes", "chunk", "tensor_split"], (2, 0)),
    "topk": (2, -1),
    "normalize": (2, 1),
    "index_select": (1, None),
}
# Along the positions these only move them about, as a cache or a router does.
_MOVING = "cat concat concatenate split split_with_sizes chunk tensor_split index_select gather"
#: How many of the last dimensions each works on.
_TRAILING: dict[str, Callable[[Operation], int]] = {
    **dict.fromkeys(["linear", "view_as_complex"], lambda _: 1),
    **dict.fromkeys(["one_hot", "view_as_real"], lambda _: 0),
    **dict.fromkeys(
        ["layer_norm", "rms_norm"], lambda op: len(_listed(op.argument(1, "normalized_shape")))
    ),
    "pad": lambda op: max(
        [place // 2 + 1 for place, width in enumerate(op.argument(1, "pad")) if width], default=0
    ),
}


def rule_for(operation: Operation) -> Rule:
    """The function that carries an operation out."""
    func, name = operation.func, operation.name
    if operation.is_attribute:
        is_ruled = name in _RULED_ATTRIBUTES and func.__name__ == "__get__"
        return _by_name(name) if is_ruled else Operation.run
    module = getattr(func, "__module__", None) or ""
    if module.startswith("torch.autograd") or name == "backward":
        return autograd.differentiate
    if module.startswith("torch.distributed"):
        # Inside a block it is a tensor cut's, between ranks with the same positions.
        is_inner = operation.context.depth or in_any_backward()
        return Operation.run if is_inner else Operation.on_whole
    if module.startswith("torch._ops") or operation.kwargs.get("out") is not None:
        return Operation.on_whole
    if getattr(func, "__name__", "") in ("__bool__", "__int__", "__float__"):
        return Operation.on_whole
    return _by_name(name)


@functools.cache
def _by_name(name: str) -> Rule:
    if name in _SPECIAL:
        return _SPECIAL[name]
    kinds: list[tuple[Container[str], Rule]] = [
        (_OF_THE_OBJECT.split(), Operation.run),
        (_ALONG, _along),
        (_TRAILING, _trailing),
        (_RANDOM.split(), _random),
        (_ELEMENT_WISE.split(), element_wise),
    ]
    for names, rule in kinds:
        if name in names:
            return rule
    if name in _MIXING.split() or any(kind in name for kind in _MIXING_KINDS):
        return _mixing
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") and packet else []
    is_pointwise = any(torch.Tag.pointwise in getattr(packet, o).tags for o in overloads)
    return element_wise if is_pointwise and name != "equal" else Operation.on_whole


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _mixing(op: Operation) -> Any:
    return op.on_whole(mixes=True)


def element_wise(op: Operation) -> Any:
    """Each tensor that has the cut dimension, by broadcasting, gives this rank's positions."""
    if op.writes and op.tensors[0] is not op.lead:
        return op.on_whole()
    from_end = op.layout.dim - op.lead.ndim
    if not all(shapes.broadcasts(tensor, op.layout, from_end) for tensor in op.tensors):
        return op.on_whole()
    result = op.run(lambda tensor: shapes.broadcast_positions(tensor, op.layout, from_end))
    return op.as_parts(result, lambda tensor: op.layout.at(tensor.ndim + from_end))


def _random(op: Operation) -> Any:
    if op.name.endswith("dropout") and not (
        op.argument(1, "p") and op.argument(2, "training", "train")
    ):
        return element_wise(op)
    # The self-check compares with one process's draws. A generator of the script's is not cut.
    if op.context.observer or op.kwargs.get("generator"):
        return op.on_whole()
    with op.own_stream():
        return element_wise(op)


def _where(op: Operation) -> Any:
    return element_wise(op) if len(op.args) + len(op.kwargs) == 3 else op.on_whole()


def _conversion(op: Operation) -> Any:
    """Only the first argument's values count."""
    return op.as_parts(op.run(), op.layout) if op.args[0] is op.lead else op.run()


def _along(op: Operation) -> Any:
    """An operation along some dimensions, which may drop them, or in `stack` adds one."""
    place, default = _ALONG[op.name]
    named = op.argument(place, "dim", "dims", "axis", "other", default=default)
    named = op.args[1:] if op.name == "flip" and len(op.args) > 2 else named
    if isinstance(named, Tensor) and op.name in ("max", "min"):
        return element_wise(op)
    layout, ndim, dims = op.layout, op.lead.ndim, _listed(named)
    moves = op.name in _MOVING.split()
    if not dims or not all(type(dim) is int for dim in dims):
        return op.on_whole(mixes=not moves)
    dims = [dim % (ndim + (op.name == "stack")) for dim in dims]
    # An empty cache joins with anything.
    filled = [tensor for tensor in op.tensors if tensor.numel()]
    if layout.dim in dims and op.name != "stack":
        if op.name.startswith(("cat", "concat")) and len(filled) == 1 and op.lead.numel():
            return op.as_parts(op.run(), layout)
        return op.on_whole(mixes=not moves)
    is_first = op.tensors[0] is op.lead
    if op.name in ("index_select", "repeat_interleave"):
        if not is_first or any(isinstance(tensor, Part) for tensor in op.tensors[1:]):
            return op.on_whole()
        return op.as_parts(op.run(), layout)
    fits = all(t.ndim == ndim and shape_of(t)[layout.dim] == layout.size for t in filled)
    if not fits or (op.writes and not is_first):
        return op.on_whole()

    def layout_of(result: Tensor) -> Layout:
        if result.ndim > ndim:
            return layout.at(layout.dim + (dims[0] <= layout.dim))
        dropped = sum(dim < layout.dim for dim in dims) if result.ndim < ndim else 0
        return layout.at(layout.dim - dropped)

    return op.as_parts(op.run(lambda t: positions_of(t, layout) if t.numel() else t), layout_of)


def _trailing(op: Operation) -> Any:
    """An operation on the last dimensions of its first argument. The others are weights."""
    if op.argument(0, "input") is not op.lead or sum(isinstance(t, Part) for t in op.tensors) > 1:
        return op.on_whole()
    if op.layout.dim >= op.lead.ndim - _TRAILING[op.name](op):
        return op.on_whole(mixes=True)
    return op.as_parts(op.run(), op.layout)


def _one_hot(op: Operation) -> Any:
    """Without a number of classes, it goes by the largest value of all positions."""
    return op.on_whole() if op.argument(1, "num_classes", default=-1) < 0 else _trailing(op)


def _of_the_shape(op: Operation) -> Any:
    return op.run(lambda t: torch.empty(shape_of(t), dtype=t.dtype, device="meta"))


def _description(op: Operation) -> str:
    shape, dim = tuple(shape_of(op.lead)), op.layout.dim
    return f"Tensor of shape {shape}, cut among the context ranks along dimension {dim}"


def _address(op: Operation) -> Any:
    raise StokeError(
        f"A block hands the memory of its activations to a kernel of its own, by {op.name}(), but "
        f"this rank holds only some of their positions. Use torch's operators in the blocks, such "
        f"as scaled_dot_product_attention. Or: {WAY_OUT}"
    )


@functools.cache
def _body_of(function: Any) -> Any:
    """A function of `torch.nn.functional` that does not hand itself to `__torch_function__`."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, None, function.__defaults__)


def _composite(op: Operation) -> Any:
    """Its own operations each go by their rules."""
    with torch._C._EnableTorchFunction():
        return _body_of(F.multi_head_attention_forward)(*op.args, **op.kwargs)


_SPECIAL: dict[str, Rule] = {
    **dict.fromkeys(["shape", "size", "numel", "nelement", "len", "nbytes"], _of_the_shape),
    **dict.fromkeys(["to", "type", "type_as"], _conversion),
    **dict.fromkeys(["repr", "format"], _description),
    **shapes.RULES,
    **products.RULES,
    "register_hook": autograd.register_hook,
    "grad": autograd.gradient,
    "data_ptr": _address,
    "where": _where,
    "one_hot": _one_hot,
    "scaled_dot_product_attention": attention,
    "multi_head_attention_forward": _composite,
}
