"""The rules for operations that reshape, transpose, index or expand a part.

Each runs first on a *probe*, a tensor of the whole shape without values. So torch reads the
arguments, raises what it would raise in one process, and shows where the positions end up.
"""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from stoke_like.cutting.context.layout import Layout
from stoke_like.cutting.context.part import Operation, Part, positions_of, shape_of


def broadcasts(tensor: Tensor, layout: Layout, from_end: int) -> bool:
    """Whether `tensor` broadcasts against the positions, which are that far from the end."""
    return tensor.ndim < -from_end or shape_of(tensor)[from_end] in (1, layout.size)


def broadcast_positions(tensor: Tensor, layout: Layout, from_end: int) -> Tensor:
    """This rank's positions of such a tensor, or all of it if it is the same for each."""
    has_them = tensor.ndim >= -from_end and shape_of(tensor)[from_end] != 1
    return positions_of(tensor, layout.at(tensor.ndim + from_end) if has_them else None)


def _probe(tensor: Tensor) -> Tensor:
    """A probe that can be viewed in any shape."""
    return torch.empty((), device="meta").expand(shape_of(tensor))


def _marked_probe(part: Part) -> Tensor:
    """A probe in which only the cut dimension has a stride."""
    layout = part.layout_
    strides = [int(dim == layout.dim) for dim in range(part.ndim)]
    return torch.empty(layout.size, device="meta").as_strided(shape_of(part), strides)


def _marked_layout(view: Tensor, layout: Layout) -> Layout | None:
    """Where a view of a marked probe has the positions, if it has them all and in order."""
    dims = list(zip(view.shape, view.stride(), strict=True))
    return layout.at(dims.index((layout.size, 1))) if (layout.size, 1) in dims else None


def _reshape(op: Operation) -> Any:
    if op.tensors[0] is not op.lead:
        # It only takes the part's shape.
        return op.run(lambda t: _probe(t) if isinstance(t, Part) else t)
    if op.writes or any(isinstance(v, torch.dtype) for v in (*op.args, *op.kwargs.values())):
        return op.on_whole()
    shape = op.run(lambda t: _probe(t) if t.ndim else t).shape
    layout = op.layout
    before = op.lead.shape[: layout.dim].numel() * layout.outer
    for dim, size in enumerate(shape):
        outer, rest = divmod(before, shape[:dim].numel() or 1)
        if outer and not rest and size % (outer * layout.length) == 0:
            inner = size // (outer * layout.length)
            layout = attrs.evolve(layout, dim=dim, outer=outer, inner=inner)
            return op.as_parts(op.lead.reshape(layout.own_shape(shape)), layout)
    return op.on_whole()


def _transpose(op: Operation) -> Any:
    layout = _marked_layout(op.run(lambda _: _marked_probe(op.lead)), op.layout)
    return op.on_whole() if layout is None else op.as_parts(op.run(), layout)


def _index(op: Operation) -> Any:
    """Slices, numbers, None and an ellipsis. Tensors as indices are a router's or a table's."""
    indexed, index = op.args[:2]
    items = index if isinstance(index, tuple) else (index,)
    is_basic = all(type(item) in (int, slice, type(None), type(...)) for item in items)
    if indexed is not op.lead or not is_basic:
        return op.on_whole()
    layout = _marked_layout(view := _marked_probe(op.lead)[index], op.layout)
    if layout is None:
        return op.on_whole(mixes=True)
    if op.name == "getitem":
        return op.as_parts(op.run(), layout)
    value, from_end = op.args[2], layout.dim - view.ndim
    if isinstance(value, Tensor):
        if not broadcasts(value, layout, from_end):
            return op.on_whole()
        value = broadcast_positions(value, layout, from_end)
    return op.call(indexed, index, value)


def _expand(op: Operation) -> Any:
    if op.tensors[0] is not op.lead:
        return _reshape(op)
    shape = op.run(lambda t: _probe(t) if t.ndim else t).shape
    layout = op.layout.at(op.layout.dim + len(shape) - op.lead.ndim)
    if shape[layout.dim] != layout.size:
        return op.on_whole()
    own = op.run() if op.name in ("repeat", "tile") else op.lead.expand(layout.own_shape(shape))
    return op.as_parts(own, layout)


_RESHAPES = "view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze"
_TRANSPOSES = "transpose swapaxes swapdims permute movedim moveaxis t T mT"
RULES: dict[str, Callable[[Operation], Any]] = {
    **dict.fromkeys(_RESHAPES.split(), _reshape),
    **dict.fromkeys(_TRANSPOSES.split(), _transpose),
    **dict.fromkeys(["getitem", "setitem"], _index),
    **dict.fromkeys(["expand", "expand_as", "broadcast_to", "repeat", "tile"], _expand),
}
