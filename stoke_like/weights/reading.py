"""Reading a tensor that a script hands to us, and that may be a sharded parameter.

The package sees such a tensor as it is stored. This module alone sees it as the script does.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from stoke_like.cutting.context.part import Part
from stoke_like.cutting.context.part import whole as with_all_positions
from stoke_like.errors import StokeError
from stoke_like.runtime.library_shards import is_dtensor
from stoke_like.runtime.nests import map_tensors, tensors_in

T = TypeVar("T")
#: The attribute in which a piece of a cut tensor has its `pieces.Mark`.
PIECE_MARK = "_piece_mark"


def as_the_script(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `func`, which then gets what the script's own call would."""
    return func(*args, **kwargs)


def with_whole_values(nest: T, *, for_gradients: bool = False) -> T:
    """`nest`, with a whole tensor in place of each sharded one. That takes all ranks."""
    if all(map(_is_plain, tensors_in(nest))):
        return nest
    whole: T = map_tensors(_whole, nest)
    pairs = zip(tensors_in(nest), tensors_in(whole), strict=True)
    sharded = [own for own, copy in pairs if own is not copy and not isinstance(own, Part)]
    if for_gradients and any(own.requires_grad for own in sharded):
        raise StokeError(
            "gather(grad=True) cannot send a gradient to a sharded parameter. Return it from the "
            "model's forward, and gather that."
        )
    return whole


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def _whole(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Part):
        return with_all_positions(tensor)
    if (mark := vars(tensor).get(PIECE_MARK)) is not None and not mark.holders.is_passing:
        with torch.no_grad():
            whole: Tensor = mark.whole(tensor, "a read")
        return whole
    if not (isinstance(tensor, nn.Parameter) or is_dtensor(tensor)) or _is_plain(tensor):
        return tensor
    values = tensor.detach()
    if is_dtensor(values):
        return torch.empty(values.shape, dtype=values.dtype, device=values.device).copy_(values)
    return values.clone()
