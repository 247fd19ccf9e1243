"""Kinds of tensor operations, by the names under which `__torch_function__` is given them."""

import functools
from typing import Any

import torch
from torch import Tensor

from stoke_like.runtime.nests import tensors_in

#: The attributes that depend on a tensor's values. Others, such as `grad`, are the object's own.
OF_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
#: What depends on the length of a dimension.
OF_SIZE = {"shape", "size", "numel", "nelement", "__len__", "stride", "nbytes"}
#: What depends only on the shape and the type.
OF_FORM = {
    *OF_SIZE,
    *("ndim", "dim", "ndimension", "is_contiguous", "dtype", "itemsize", "element_size"),
}
#: Functions that are about the object, and not its values.
OF_THE_OBJECT = {
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("is_floating_point", "is_complex", "is_inference", "is_shared", "is_pinned", "get_device"),
    *("data_ptr", "untyped_storage", "storage", "storage_offset", "share_memory_", "grad"),
    *("backward", "__hash__", "__dir__", "_has_compatible_shallow_copy_type", "__reduce_ex__"),
    *("__deepcopy__", "__repr__"),
}
#: These take only the form of any tensor but their first argument.
BY_EXAMPLE = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
#: Those that may copy a tensor to another type or device.
CONVERSIONS = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "contiguous"}
_WRITING_OPERATORS = {
    *("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"),
    *("__ifloordiv__", "__imod__", "__iand__", "__ior__", "__ixor__"),
}


def name_of(func: Any) -> tuple[str, bool]:
    """An operation's name, and whether that is an attribute which it gets or sets."""
    name = getattr(func, "__name__", "")
    is_attribute = name in ("__get__", "__set__", "__delete__")
    return getattr(func.__self__, "__name__", "") if is_attribute else name, is_attribute


def written_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operation writes to, by torch's convention for names."""
    if name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return list(tensors_in(args[0] if args else kwargs.get("tensor")))
    return list(tensors_in(kwargs.get("out")))


@functools.cache
def is_element_wise(name: str) -> bool:
    """Whether an operation in place gives each element a value of its own, without chance."""
    if name in _WRITING_OPERATORS:
        return name != "__setitem__"
    name = name.removeprefix("_foreach_")
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    pointwise = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return pointwise or name in ("copy_", "zero_", "fill_", "detach_")
