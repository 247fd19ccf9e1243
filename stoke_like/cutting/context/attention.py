"""The rule for `scaled_dot_product_attention` on parts.

Without a mask the ranks trade positions for heads, as in DeepSpeed-Ulysses, and the kernel keeps
its causal path. With one they gather the keys and values, and each needs only its rows of the mask.
"""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from stoke_like.cutting.context.layout import Layout
from stoke_like.cutting.context.part import Operation, Part, shape_of, whole
from stoke_like.cutting.context.shapes import broadcast_positions, broadcasts

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HEADS, _POSITIONS = -3, -2


def attention(op: Operation) -> Any:
    """This rank's positions of the attention's result."""
    options = dict(zip(_NAMES, op.args, strict=False)) | op.kwargs
    query, key, value = (options.pop(name) for name in _NAMES[:3])
    mask, observer = options.pop("attn_mask", None), op.context.observer
    if query is not op.lead or (from_end := op.layout.dim - query.ndim) > _POSITIONS:
        return op.on_whole()
    layout, has_dropout = op.layout, bool(options.get("dropout_p"))
    if observer:
        observer.attended(by_position=from_end == _POSITIONS)
    # Where the cut is in the batch, the keys have it too.
    alike = [mask] if from_end == _POSITIONS else [mask, key, value]
    if (observer and has_dropout) or not all(
        broadcasts(tensor, layout, from_end) for tensor in alike if tensor is not None
    ):
        return op.on_whole()
    mask = None if mask is None else broadcast_positions(mask, layout, from_end)

    def attend(*tensors: Tensor | None) -> Any:
        with op.own_stream() if has_dropout else contextlib.nullcontext():
            return op.call(*tensors, **options)

    if from_end < _POSITIONS:
        own = attend(query, *(broadcast_positions(t, layout, from_end) for t in (key, value)), mask)
    elif mask is None and _can_trade(query, key, value):
        layout.agree("attention")
        heads = Layout(layout.ranks, query.shape[_HEADS], query.ndim + _HEADS)
        traded = [_for_heads(tensor, heads) for tensor in (query, key, value)]
        own = heads.traded_for(layout, attend(*traded))
    else:
        if options.pop("is_causal", False):
            mask = _with_causal_rows(mask, query, key)
        own = attend(query, whole(key), whole(value), mask)
    return op.as_parts(own, layout.at(own.ndim + from_end))


def _can_trade(query: Part, key: Tensor, value: Tensor) -> bool:
    """Whether this is self-attention with a head for each rank."""
    layout = query.layout_
    if query.ndim < -_HEADS or layout.size != layout.length:
        return False
    heads = query.shape[_HEADS]
    return heads >= layout.ranks.size and all(
        isinstance(tensor, Part)
        and (tensor.layout_, tensor.ndim) == (layout, query.ndim)
        and heads % tensor.shape[_HEADS] == 0
        for tensor in (key, value)
    )


def _for_heads(part: Part, heads: Layout) -> Tensor:
    """All positions of this rank's heads. Grouped keys are repeated until they divide evenly."""
    count = part.shape[_HEADS]
    needed = math.lcm(count, heads.ranks.size)
    needed = heads.length if heads.length % needed else needed
    own = part if needed == count else part.repeat_interleave(needed // count, _HEADS)
    return part.layout_.traded_for(Layout(heads.ranks, needed, heads.dim), own)


def _with_causal_rows(mask: Tensor | None, query: Part, key: Tensor) -> Tensor:
    """The mask of this rank's queries, for which the kernel would count from the first position."""
    layout = query.layout_.at(0)
    rows = layout.own(torch.arange(layout.size, device=query.device))
    allowed = rows[:, None] >= torch.arange(shape_of(key)[_POSITIONS], device=query.device)
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == torch.bool else mask.where(allowed, -math.inf)
