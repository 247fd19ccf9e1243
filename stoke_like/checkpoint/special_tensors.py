"""Sparse and quantized tensors, taken apart into values that a checkpoint can hold."""

from typing import Any

import torch
from torch import Tensor

from stoke_like.errors import CheckpointError
from stoke_like.runtime.nests import map_tensors, tensors_in

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_LAYOUTS = {str(x): x for x in (*_BY_ROW, torch.sparse_csc, torch.sparse_bsc)}
_INTEGERS = (torch.qint8, torch.quint8, torch.qint32)
_MARK = "__special_tensor__"


def is_special(tensor: Tensor) -> bool:
    """Whether a tensor is anything but a dense array of numbers."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return is_wrapper or odd or tensor.layout != torch.strided


def take_apart(tensor: Tensor, key: str) -> dict[str, Any]:
    """The dense parts of a special tensor. It raises for a kind that cannot be stored."""
    tensor, shape = tensor.detach(), list(tensor.shape if not tensor.is_nested else ())
    if tensor.is_sparse:
        parts = [tensor._indices().clone(), tensor._values().clone()]
        return {"kind": "coo", "parts": parts, "shape": shape, "coalesced": tensor.is_coalesced()}
    if str(tensor.layout) in _LAYOUTS:
        if tensor.layout in _BY_ROW:
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        else:
            parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        return {"kind": str(tensor.layout), "parts": [p.clone() for p in parts], "shape": shape}
    if tensor.dtype in _INTEGERS and tensor.qscheme() == torch.per_tensor_affine:
        scale = [tensor.q_scale(), tensor.q_zero_point()]
        return {"kind": "per_tensor", "parts": [tensor.int_repr(), *scale]}
    if tensor.dtype in _INTEGERS:
        scales = [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
        return {
            "kind": "per_channel",
            "parts": [tensor.int_repr(), *scales, tensor.q_per_channel_axis()],
        }
    kind = "nested" if tensor.is_nested else "meta" if tensor.is_meta else type(tensor).__name__
    raise CheckpointError(
        f"{key} of the model's state dict is a {kind} tensor of {tensor.dtype}, which cannot be "
        f"stored. Give it to the state dict as plain tensors, by get_extra_state() or a hook, or "
        f"register the buffer with persistent=False."
    )


def put_together(record: dict[str, Any]) -> Tensor:
    """The tensor that `take_apart` was given, on the CPU."""
    kind, parts = record["kind"], record["parts"]
    if kind == "per_tensor":
        return torch._make_per_tensor_quantized_tensor(*parts)
    if kind == "per_channel":
        return torch._make_per_channel_quantized_tensor(*parts)
    if kind == "coo":
        return torch.sparse_coo_tensor(
            parts[0],
            parts[1],
            record["shape"],
            is_coalesced=record["coalesced"],
            check_invariants=True,
        )
    return torch.sparse_compressed_tensor(
        parts[0], parts[1], parts[2], record["shape"], layout=_LAYOUTS[kind], check_invariants=True
    )


def has_special(value: Any) -> bool:
    """Whether there is a special tensor in a value, as in a quantized layer's packed weights."""
    return any(map(is_special, tensors_in(value)))


def packed(value: Any, key: str) -> Any:
    """A value with a marked record in place of each special tensor in it."""
    if not has_special(value):
        return value
    return map_tensors(lambda t: {_MARK: take_apart(t, key)} if is_special(t) else t, value)


def unpacked(value: Any) -> Any:
    """The value that `packed` was given. Dicts and lists are changed in place."""
    if type(value) is tuple:
        return tuple(map(unpacked, value))
    if isinstance(value, dict):
        if _MARK in value:
            return put_together(value[_MARK])
        for key in value:
            value[key] = unpacked(value[key])
    elif isinstance(value, list):
        value[:] = map(unpacked, value)
    return value
