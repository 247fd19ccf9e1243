"""The forwards of layers that hold pieces."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoke_like.cutting.base import Cut
from stoke_like.cutting.randomness import OwnStream
from stoke_like.cutting.tensor.exchange import Exchange
from stoke_like.cutting.tensor.layers import Layer
from stoke_like.cutting.tensor.styles import Kind, width_of
from stoke_like.errors import StokeError
from stoke_like.model.deferred_logits import uncompiled
from stoke_like.pretrained.tensor_plans import is_conv1d
from stoke_like.runtime.patching import replace, replaced
from stoke_like.runtime.torch_internals import in_any_backward


class Region:
    """What the layers of one block share while it runs.

    While it is *open*, each rank keeps its own features between the column-wise layers and the
    row-wise ones. Otherwise, as when a script calls one layer directly, each is whole by itself.
    """

    def __init__(self, cut: Cut, exchange: Exchange) -> None:
        self.cut, self.exchange = cut, exchange
        self.stream = OwnStream(exchange.rank)
        self.in_forward = self.in_backward = False
        #: The block and those of its layers whose forwards are running, outermost first.
        self.running: list[nn.Module] = []
        #: Gives the context in which each of those runs.
        self.context_for: Callable[[nn.Module], AbstractContextManager[Any]] = nullcontext
        self._shared: list[tuple[Tensor, int, Tensor]] = []

    @property
    def is_open(self) -> bool:
        """Whether the block's forward is running, or a checkpoint may be repeating a part of it."""
        return self.in_forward or (self.in_backward and in_any_backward())

    def share(self, x: Tensor) -> Tensor:
        """`Exchange.share`, with one sum for all layers that read `x`, such as q, k and v."""
        if not (self.in_forward and x.requires_grad and torch.is_grad_enabled()):
            return self.exchange.share(x)
        with torch._C.DisableTorchFunctionSubclass():
            version = x._version
        for original, known_version, shared in self._shared:
            if original is x and known_version == version:
                return shared
        self._shared.append((x, version, self.exchange.share(x)))
        return self._shared[-1][2]

    def close(self) -> None:
        """End the block's forward."""
        self.in_forward = False
        self._shared.clear()
        self.stream.leave()


class CutForward:
    """The forward of a block or of one of its layers, which stands down while the cut does."""

    def __init__(self, module: nn.Module, region: Region, undo: ExitStack) -> None:
        self._module, self._region = module, region
        self._own: Callable[..., Any] | None = vars(module).get("forward")
        replace(module, "forward", self, undo)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        # Looked up at each call, since FSDP2 gives the module another class.
        return self._own or type(self._module).forward.__get__(self._module)

    @uncompiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        region = self._region
        if not region.cut.is_active:
            return self.__wrapped__(*args, **kwargs)
        region.running.append(self._module)
        try:
            with region.context_for(self._module):
                return self._run(*args, **kwargs)
        finally:
            region.running.pop()

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def cut_forwards(
    layer: Layer, region: Region, undo: ExitStack, at: Callable[[nn.Module], nn.Module]
) -> None:
    """Make a layer compute with pieces. `at` gives the module that stands for each of its own."""
    if layer.key is not None:
        _WithParameters(at(layer.module), region, undo, layer, [layer.key])
    elif layer.kind is Kind.SUMMED:
        for holder in map(at, layer.module.modules()):
            if keys := [key for key, p in holder._parameters.items() if p is not None]:
                _WithParameters(holder, region, undo, layer, keys)
    else:
        for leaf in map(at, layer.leaves):
            rows = _Tokens if isinstance(leaf, nn.Embedding) else _Rows
            (_Columns if layer.kind is Kind.COLUMNS else rows)(leaf, region, undo, layer)
        if not layer.alone:
            _SwitchingStreams(at(layer.module), region, undo, layer)


class _LayerForward(CutForward):
    """The forward of one planned layer. Its input may come by keyword."""

    def __init__(self, module: nn.Module, region: Region, undo: ExitStack, layer: Layer) -> None:
        super().__init__(module, region, undo)
        self._layer, self._exchange = layer, region.exchange
        self._width = width_of(layer.shares[region.exchange.rank]) if layer.shares else 0

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            return self._compute(*args, **kwargs)
        return self._compute(kwargs.pop(next(iter(kwargs))), **kwargs)

    def _compute(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _Columns(_LayerForward):
    """Computes this rank's features of the output."""

    def __init__(self, module: nn.Module, region: Region, undo: ExitStack, layer: Layer) -> None:
        super().__init__(module, region, undo, layer)
        self._is_conv1d = is_conv1d(module)

    def _compute(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        x = self._region.share(x)
        if self._is_conv1d:
            with replaced(self._module, "nf", self._width):
                y = self.__wrapped__(x, *args, **kwargs)
        else:
            y = self.__wrapped__(x, *args, **kwargs)
        return y if self._region.is_open else self._exchange.gather(y, self._layer.shares)


class _Rows(_LayerForward):
    """Multiplies this rank's features of the input, and adds the bias once, after the sum."""

    def _compute(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module
        if x.shape[-1] == sum(self._layer.sections):
            x = self._exchange.split(x, self._layer.shares)
        elif not self._region.is_open:
            raise StokeError(
                f"{self._layer.name!r} takes {sum(self._layer.sections)} features, and was given "
                f"{x.shape[-1]}."
            )
        if (bias := module.bias) is None:
            return self._exchange.sum(self.__wrapped__(x, *args, **kwargs))
        if self._own is None and type(module).forward is nn.Linear.forward:
            y = F.linear(x, module.weight)
        else:
            with replaced(module, "bias", torch.zeros_like(bias)):
                y = self.__wrapped__(x, *args, **kwargs)
        return self._exchange.sum(y) + bias.to(y.dtype)


class _Tokens(_LayerForward):
    """Looks up the tokens whose rows this rank has, and gives zeros for the others."""

    def _compute(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        start, size = self._layer.shares[self._exchange.rank][0]
        known = (x >= 0) & (x < sum(self._layer.sections))
        # An unknown token stays out of range, so that every rank raises torch's own error.
        elsewhere = known & ((x < start) | (x >= start + size))
        with replaced(self._module, "padding_idx", self._own_padding(start, size)):
            y = self.__wrapped__((x - start).masked_fill(elsewhere, 0), *args, **kwargs)
        return self._exchange.sum(y.masked_fill(elsewhere.unsqueeze(-1), 0))

    def _own_padding(self, start: int, size: int) -> int | None:
        padding: int | None = vars(self._module)["padding_idx"]
        return padding - start if padding is not None and 0 <= padding - start < size else None


class _SwitchingStreams(_LayerForward):
    """Draws from this rank's own stream after a column-wise layer, until a row-wise one has run.

    It stands around a layer's adapters, whose dropout then sees the stream that suits its input.
    """

    def _compute(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        stream, is_rows = self._region.stream, self._layer.kind is Kind.ROWS
        if not self._region.is_open:
            return self.__wrapped__(x, *args, **kwargs)
        if is_rows and x.shape[-1] == self._width:
            stream.enter(x.device)
        elif self._layer.leaves[0] is not self._layer.module:
            stream.leave()
        y = self.__wrapped__(x, *args, **kwargs)
        if is_rows:
            stream.leave()
        else:
            stream.enter(x.device)
        return y


class _WithParameters(_LayerForward):
    """Shows a module its parameters as the region needs them.

    A replicated one has the gradient of this use summed. Summing `.grad` would count earlier
    micro-batches again. A cut one is gathered while the region is not open.
    """

    def __init__(
        self, module: nn.Module, region: Region, undo: ExitStack, layer: Layer, keys: list[str]
    ) -> None:
        super().__init__(module, region, undo, layer)
        self._keys = keys

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for key in self._keys:
                value = getattr(self._module, key)
                if self._layer.kind is Kind.SUMMED and self._region.is_open:
                    replace(self._module, key, self._region.share(value), stack)
                elif self._layer.kind is not Kind.SUMMED and not self._region.is_open:
                    whole = self._exchange.gather(value, self._layer.shares)
                    replace(self._module, key, whole, stack)
            return self.__wrapped__(*args, **kwargs)
