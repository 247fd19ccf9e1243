"""Evaluating torch's `TransformerEncoder` without the fused kernels, which read whole weights."""

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.cutting.tensor.plan import Block
from stoke_like.runtime.patching import do_nothing, replace

_ARGUMENTS = inspect.signature(nn.TransformerEncoder.forward)


def avoid_fused_encoders(module: nn.Module, blocks: list[Block], undo: ExitStack) -> None:
    """Make the encoders that have cut layers call them, as they do in training."""
    cut = {layer.module for block in blocks for layer in block.layers}
    for part in module.modules():
        is_layer = isinstance(part, nn.TransformerEncoderLayer)
        packs = isinstance(part, nn.TransformerEncoder) and vars(part).get("use_nested_tensor")
        if not (is_layer or packs) or cut.isdisjoint(part.modules()):
            continue
        if isinstance(part, nn.TransformerEncoder):
            _ZeroPadding(part, undo)
        else:
            # A layer with a hook does not use its fused kernel.
            undo.enter_context(part.register_forward_pre_hook(do_nothing))


class _ZeroPadding:
    """Keeps an encoder from packing a padded batch, and gives the zeros that unpacking leaves."""

    def __init__(self, encoder: nn.TransformerEncoder, undo: ExitStack) -> None:
        self._padding: Tensor | None = None
        replace(encoder, "use_nested_tensor", False, undo)
        if type(encoder).forward is nn.TransformerEncoder.forward:
            undo.enter_context(encoder.register_forward_pre_hook(self._note, with_kwargs=True))
            undo.enter_context(encoder.layers[-1].register_forward_hook(self._clear))

    def _note(self, encoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        given = _ARGUMENTS.bind(encoder, *args, **kwargs).arguments
        source, padding = given["src"], given.get("src_key_padding_mask")
        self._padding = None
        if padding is not None and given.get("mask") is None and _would_pack(encoder, source):
            padding = padding.bool()
            is_at_the_end = not (padding[:, :-1] & ~padding[:, 1:]).any()
            self._padding = padding if is_at_the_end else None

    def _clear(self, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        padding, self._padding = self._padding, None
        return output if padding is None else output.masked_fill(padding.unsqueeze(-1), 0)


def _would_pack(encoder: nn.TransformerEncoder, source: Tensor) -> bool:
    """torch's conditions, apart from those on the masks."""
    first = encoder.layers[0]
    if first.training or source.ndim != 3 or torch.is_autocast_enabled():
        return False
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (source, *first.parameters()))
    return torch.backends.mha.get_fastpath_enabled() and not trains
