"""Forwards of a cut model that the script starts without `s.model()`, as `generate` does."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from stoke_like.cutting.context.blocks import blocks_to_cut
from stoke_like.runtime.torch_internals import in_any_backward


class DirectCalls:
    """Gives `check` the arguments of the outermost layer that each call of the model enters.

    That need not be the model itself: PEFT's `generate` calls the one that it wraps.
    """

    def __init__(self, module: nn.Module, check: Callable[[Any], None], undo: ExitStack) -> None:
        self._check = check
        self._outermost: nn.Module | None = None
        for layer in _entrances(module):
            before = layer.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
            undo.enter_context(before)
            undo.enter_context(layer.register_forward_hook(self._after, always_call=True))

    def _before(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or in_any_backward():
            return
        # It is still the outermost if Ctrl-C has ended its last call.
        if self._outermost is None or self._outermost is layer:
            self._outermost = layer
            self._check((args, kwargs))

    def _after(self, layer: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._outermost is layer:
            self._outermost = None


def _entrances(module: nn.Module) -> list[nn.Module]:
    """The model, its embeddings, the first block of each stack, and all that holds such a block."""
    firsts = {name.rpartition(".")[0]: name for name in reversed(blocks_to_cut(module))}
    return [
        layer
        for name, layer in module.named_modules()
        if not isinstance(layer, (torch.jit.RecursiveScriptModule, nn.ModuleList, nn.ModuleDict))
        and (
            layer is module
            or isinstance(layer, nn.Embedding)
            or any(f"{first}.".startswith(f"{name}.") for first in firsts.values())
        )
    ]
