"""`chunked_loss=True`: a language model's head gives deferred logits when there are labels.

The head's layers are each called once, as without it. So the hooks by which a backend gathers their
parameters run the same way on all ranks, however many chunks each rank has.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.model.deferred_logits import DeferredLogits, uncompiled
from stoke_like.model.logit_chunks import Divide, saving_as_usual
from stoke_like.pretrained.heads import labels_reader, language_models, output_layers
from stoke_like.runtime.nests import map_tensors
from stoke_like.runtime.patching import replace
from stoke_like.status import StokeStatus

_WAY_OUT = "Pass chunked_loss=False."


def chunk_losses(
    module: nn.Module, status: StokeStatus, undo: ExitStack, divide: Divide | None = None
) -> None:
    """Make each language model in `module` compute its loss in chunks, until `undo` is closed.

    With `divide`, the ranks that share a batch each take some of its tokens.
    """
    found = dict(language_models(module))
    if not found:
        raise StokeError(
            f"chunked_loss=True needs a language model whose get_output_embeddings() returns its "
            f"head, as in transformers, and {type(module).__name__} has none. {_WAY_OUT}"
        )
    if (status.compile or {}).get("fullgraph"):
        raise StokeError(
            f"chunked_loss=True runs outside the compiled graph. Leave out fullgraph. {_WAY_OUT}"
        )
    for model, head in found.items():
        call = _LabelledCall(model, head)
        replace(model, "forward", call, undo)
        for layer in _checked_output_layers(head):
            deferring = _DeferringLinear(layer, call, status.shards_parameters, divide)
            replace(layer, "forward", deferring, undo)
        if any(head.children()):
            replace(head, "forward", _NotRecomputed(head.forward, call), undo)


def _checked_output_layers(head: nn.Module) -> list[nn.Linear]:
    layers = output_layers(head)
    if {getattr(layer.forward, "__func__", None) for layer in layers} != {nn.Linear.forward}:
        raise StokeError(
            f"chunked_loss=True needs a head of torch.nn.Linear layers with their own forward, "
            f"which this model's {type(head).__name__} is not. {_WAY_OUT}"
        )
    return layers


class _LabelledCall:
    """A language model's forward, during which the head defers its logits if there are labels."""

    def __init__(self, model: nn.Module, head: nn.Module) -> None:
        self.__wrapped__ = model.forward
        self._head = type(head).__name__
        if (reader := labels_reader(model)) is None:
            raise StokeError(
                f"chunked_loss=True needs a forward that computes its loss from `labels`, which "
                f"that of {type(model).__name__} does not take. {_WAY_OUT}"
            )
        self._labels_in = reader
        self.is_running = self.has_deferred = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._labels_in(args, kwargs) is None or self.is_running:
            return self.__wrapped__(*args, **kwargs)
        self.is_running, self.has_deferred = True, False
        try:
            output = self.__wrapped__(*args, **kwargs)
        finally:
            self.is_running = False
        if not self.has_deferred:
            raise StokeError(
                f"The model computed its loss without calling the linear layers of its head, a "
                f"{self._head}, so chunked_loss=True cannot keep it from holding all logits. "
                f"{_WAY_OUT}"
            )
        return _without_logits(output)


@uncompiled
def _without_logits(output: Any) -> Any:
    return map_tensors(lambda t: None if isinstance(t, DeferredLogits) else t, output)


class _DeferringLinear:
    """The forward of a head's layer. With `copies` it copies the weight, which may be freed."""

    def __init__(
        self, layer: nn.Linear, call: _LabelledCall, copies: bool, divide: Divide | None
    ) -> None:
        self.__wrapped__ = layer.forward
        self._layer, self._call, self._copies, self._divide = layer, call, copies, divide

    def __call__(self, input: Tensor) -> Tensor:
        return self._defer(input) if self._call.is_running else self.__wrapped__(input)

    @uncompiled
    def _defer(self, input: Tensor) -> Tensor:
        self._call.has_deferred = True
        weight, bias, device = self._layer.weight, self._layer.bias, input.device.type
        dtype = torch.promote_types(input.dtype, weight.dtype)
        if torch.is_autocast_enabled(device) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
        return DeferredLogits.of_linear(
            input.to(dtype),
            weight.to(dtype, copy=self._copies),
            None if bias is None else bias.to(dtype, copy=True),
            self._divide,
        )


class _NotRecomputed:
    """The forward of a head with adapters. A checkpoint's second pass would not defer."""

    def __init__(self, forward: Callable[..., Any], call: _LabelledCall) -> None:
        self.__wrapped__ = forward
        self._call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._call.is_running:
            return self.__wrapped__(*args, **kwargs)
        with saving_as_usual():
            return self.__wrapped__(*args, **kwargs)
