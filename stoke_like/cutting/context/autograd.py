"""Where autograd hands a part to other code: hooks, retained gradients and checkpoints.

Autograd's own gradient of a part is this rank's positions times the number of ranks, which the
backend's mean divides by. The private names here are known for torch 2.11 to 2.14.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from stoke_like.cutting.context.part import WAY_OUT, Operation, Part, as_part, as_plain
from stoke_like.errors import StokeError
from stoke_like.runtime.patching import replace
from stoke_like.runtime.torch_internals import in_any_backward

_RELAYS = ("stoke_like.cutting.context.", "torch._", "torch.overrides")
_LIBRARIES = ("stoke_like.", "torch.", "deepspeed.", "fairscale.")


def _is_the_scripts() -> bool:
    """Whether the operation comes from the script or its model, and not from a backend."""
    frame: Any = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")).startswith(_RELAYS):
        frame = frame.f_back
    return not module.startswith(_LIBRARIES)


def register_hook(op: Operation) -> Any:
    """The script's hook gets the whole gradient, as in one process."""
    if not _is_the_scripts():
        return op.run()
    hook, layout = op.argument(1, "hook"), op.layout
    layout.agree("register_hook")

    def on_whole(own: Tensor) -> Tensor | None:
        seen = layout.join(own / layout.ranks.size)
        changed = hook(seen)
        return layout.own(seen if changed is None else changed) * layout.ranks.size

    return op.call(op.lead, on_whole)


class BackwardHooks:
    """The backward hooks of the layers in a block. torch would give them a rank's gradients."""

    def __init__(self, name: str, block: nn.Module) -> None:
        self._tables = [
            (inner, table)
            for inner, layer in block.named_modules(prefix=name)
            for table in (layer._backward_hooks, layer._backward_pre_hooks)
            if layer is not block
        ]

    def refuse(self) -> None:
        """Raise if a layer has one."""
        for name, table in self._tables:
            if table:
                raise StokeError(
                    f"Layer {name!r} has a backward hook, which would see only this rank's "
                    f"positions. Hook the block itself, or call output.register_hook() in a "
                    f"forward hook, on all ranks. Or: {WAY_OUT}"
                )


def gradient(op: Operation) -> Any:
    """The attribute `grad`, which `retain_grad` fills."""
    own = op.run()
    if own is None or not _is_the_scripts():
        return own
    return op.as_parts(own / op.layout.ranks.size, op.layout)


def differentiate(op: Operation) -> Any:
    """A reentrant checkpoint's backward. A gradient that the script asks for would be a rank's."""
    if op.name != "backward" or not in_any_backward():
        raise StokeError(
            f"{op.name}() was given a tensor from inside a block, of which this rank holds only "
            f"some positions. Differentiate by the block's input or output, which are whole. "
            f"Or: {WAY_OUT}"
        )
    # Without gradients the plain tensors would be cut off from the graph.
    with torch.enable_grad():
        return op.call_on_plain(*op.args, **op.kwargs)


def saving_parts() -> ExitStack:
    """A context for a block's forward, in which hooks for saved tensors work with parts.

    Such hooks are given plain tensors, and autograd makes plain ones of what they return. So a
    checkpoint inside the block has to make its inputs parts again.
    """
    stack = ExitStack()
    if (hooks := torch._C._autograd._top_saved_tensors_default_hooks(False)) is None:
        return stack
    pack, unpack = hooks

    def pack_plain(tensor: Tensor) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return pack(as_plain(tensor))

    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack_plain, unpack))
    owner: Any = torch.utils.checkpoint
    reentrant = partial(_checkpoint_with_parts, owner.CheckpointFunction.apply)
    replace(owner, "CheckpointFunction", SimpleNamespace(apply=reentrant), stack)
    name = "_checkpoint_without_reentrant_generator"
    # Since torch 2.14 another function does the work, and takes the arguments as one tuple.
    if (packed := getattr(owner, f"{name}_impl", None)) is not None:
        replace(owner, f"{name}_impl", partial(_packed_checkpoint_with_parts, packed), stack)
    else:
        replace(owner, name, partial(_checkpoint_with_parts, getattr(owner, name)), stack)
    return stack


def _checkpoint_with_parts(
    checkpoint: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return checkpoint(_with_parts(function, args), *args, **kwargs)


def _packed_checkpoint_with_parts(
    checkpoint: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return checkpoint(_with_parts(function, args[0]), *args, **kwargs)


def _with_parts(function: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any]:
    """The tensors among `args` are those that `function` takes by position."""
    marks = [
        (tensor.layout_, tensor.context_) if isinstance(tensor, Part) else None
        for tensor in args
        if isinstance(tensor, Tensor)
    ]

    def with_parts(*own: Any, **named: Any) -> Any:
        tensors = [value for value in own if isinstance(value, Tensor)]
        for tensor, mark in zip(tensors, marks, strict=True):
            if mark:
                as_part(tensor, *mark)
        return function(*own, **named)

    return with_parts
