"""Finding the blocks whose sequence is cut, and calling one on this rank's positions.

A block takes and returns whole tensors. So the code between blocks, hooks on them and the hidden
states that a model collects are as in one process.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.cutting.context.autograd import saving_parts
from stoke_like.cutting.context.layout import Layout, with_mean_gradient
from stoke_like.cutting.context.outside_gradients import average_gradient
from stoke_like.cutting.context.part import Context, Part, as_part, as_plain, like, whole
from stoke_like.cutting.context.writes import WriteCount, counting_writes
from stoke_like.model.blocks import repeated_blocks
from stoke_like.model.precompiled import unwrapped
from stoke_like.pretrained.experts import fused_experts
from stoke_like.runtime.nests import map_tensors, tensors_in
from stoke_like.runtime.patching import replace

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def blocks_to_cut(module: nn.Module) -> dict[str, nn.Module]:
    """The repeated blocks, and the others of a ModuleList, which may hold one or several kinds."""
    repeated, found = set(repeated_blocks(module).values()), dict[nn.Module, str]()

    def search(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            inner = unwrapped(child)
            is_block = child in repeated or isinstance(parent, nn.ModuleList)
            has_code = type(inner).forward is not nn.Module.forward
            if is_block and has_code and any(_have_parameters(inner.children())):
                found.setdefault(inner, prefix + name)
            else:
                search(child, f"{prefix}{name}.")

    search(module, "")
    return {name: block for block, name in found.items()}


def _have_parameters(layers: Iterator[nn.Module]) -> Iterator[bool]:
    return (next(layer.parameters(), None) is not None for layer in layers)


def has_sequence(arguments: Arguments) -> bool:
    """Whether a block has hidden states, with a batch, a sequence and a width."""
    has_floats = any(map(torch.is_floating_point, tensors_in(arguments)))
    return has_floats and hidden_states(arguments).ndim == 3


def hidden_states(arguments: Arguments) -> Tensor:
    """A block's first floating-point argument."""
    return next(filter(torch.is_floating_point, tensors_in(arguments)))


def call_cut(
    forward: Callable[..., Any], arguments: Arguments, layout: Layout, context: Context
) -> Any:
    """Call a block's forward with its hidden states cut, and return its whole output."""
    hidden = hidden_states(arguments)
    own = counting_writes(partial(layout.take, whole(hidden)))
    writes = WriteCount(own)
    entered: dict[int, Tensor] = {id(hidden): as_part(own, layout, context)}

    def enter_tensor(tensor: Tensor) -> Tensor:
        if id(tensor) not in entered and tensor.requires_grad and not isinstance(tensor, Part):
            entered[id(tensor)] = with_mean_gradient(tensor, layout.ranks)
        return entered.get(id(tensor), tensor)

    def enter(item: Any) -> Any:
        """Lists, dicts and objects stay the caller's own, since a block may write to them."""
        tensors = list(tensors_in(item))
        if isinstance(item, Tensor) or any(tensor is hidden for tensor in tensors):
            return map_tensors(enter_tensor, item)
        for tensor in tensors:
            if type(tensor) is Tensor and tensor.requires_grad:
                average_gradient(tensor, layout, context)
        return item

    args, kwargs = arguments
    with saving_parts():
        named = {name: _through_tuples(enter, item) for name, item in kwargs.items()}
        output = forward(*_through_tuples(enter, args), **named)
    if writes.has_grown:
        hidden.copy_(whole(own, "the input"))
    return with_whole_tensors(output)


def _through_tuples(convert: Callable[[Any], Any], item: Any) -> Any:
    if type(item) is tuple:
        return tuple(_through_tuples(convert, value) for value in item)
    return convert(item)


def with_whole_tensors(nest: Any) -> Any:
    """`nest` with its parts gathered, or itself if it has none."""
    parts = {id(tensor): tensor for tensor in tensors_in(nest) if isinstance(tensor, Part)}
    gathered = {key: whole(part, "an output") for key, part in parts.items()}
    return map_tensors(lambda t: gathered.get(id(t), t), nest) if parts else nest


def keep_experts_local(module: nn.Module, undo: ExitStack) -> None:
    """Let fused experts route this rank's tokens, which their sorting would otherwise gather."""
    for experts in fused_experts(module):
        replace(experts, "forward", _OnOwnTokens(experts.forward), undo)


class _OnOwnTokens:
    """The forward of a layer that takes and returns a row for each token, each on its own."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.__wrapped__ = forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = list(tensors_in((args, kwargs)))
        layouts = {tensor.layout_ if isinstance(tensor, Part) else None for tensor in tensors}
        layout = layouts.pop() if len(layouts) == 1 else None
        if layout is None or layout.dim or all(map(torch.is_floating_point, tensors)):
            return self.__wrapped__(*args, **kwargs)
        args, kwargs = map_tensors(as_plain, (args, kwargs))
        return like(tensors[0], self.__wrapped__(*args, **kwargs))
