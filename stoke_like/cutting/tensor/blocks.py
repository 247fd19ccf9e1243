"""The forward of a block whose layers hold pieces."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from stoke_like.cutting.tensor.fits import Fit
from stoke_like.cutting.tensor.forwards import CutForward, Region, cut_forwards
from stoke_like.cutting.tensor.hooks import HookWatch
from stoke_like.cutting.tensor.plan import Block
from stoke_like.cutting.tensor.views import NarrowedViews
from stoke_like.model.forwards import OutsideCheckpoints
from stoke_like.pretrained.tensor_plans import discards_attention_weights
from stoke_like.runtime.nests import tensors_in
from stoke_like.runtime.patching import replace
from stoke_like.runtime.torch_internals import in_any_backward

#: Gives the fit for a call's arguments and keywords, or raises `StokeError`.
FitFinder = Callable[[tuple[Any, ...], dict[str, Any]], Fit]


def cut_block(
    block: Block,
    region: Region,
    find_fit: FitFinder | None,
    undo: ExitStack,
    at: Callable[[nn.Module], nn.Module] = lambda module: module,
) -> None:
    """Make a block compute with pieces. `at` gives the module that stands for each of its own."""
    for layer in block.layers:
        cut_forwards(layer, region, undo, at)
    if find_fit is not None:
        _BlockForward(at(block.module), region, undo, find_fit, block)


class _BlockForward(CutForward):
    """Opens the region and adapts the attributes, for one call only.

    So the script, a copy of the model and a suspended cut all see the attributes of the uncut one.
    """

    def __init__(
        self, module: nn.Module, region: Region, undo: ExitStack, find_fit: FitFinder, block: Block
    ) -> None:
        super().__init__(module, region, undo)
        self._find_fit, self._is_twin = find_fit, module is not block.module
        self._hooks = None if self._is_twin else HookWatch(block)
        self._adapted_in_backward = ExitStack()
        undo.callback(self._end_backward)
        self._narrows_views = False
        if isinstance(self._own, OutsideCheckpoints):
            # A checkpoint will lie inside that wrapper, and repeat the forward without this one.
            inner = self._own.__wrapped__
            with_views = update_wrapper(partial(self._with_views, inner), inner, (), ())
            replace(self._own, "__wrapped__", with_views, undo)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        region, module = self._region, self._module
        if region.in_forward:
            return self.__wrapped__(*args, **kwargs)
        if region.in_backward and not in_any_backward():
            self._end_backward()  # That backward has failed.
        fit = self._find_fit(args, kwargs)
        if not fit.opens_region:
            return self.__wrapped__(*args, **kwargs)
        if self._hooks is not None:
            self._hooks.look()
        args, kwargs = fit.split_inputs((args, kwargs), region.exchange)
        with ExitStack() as stack:
            stack.callback(region.close)
            region.in_forward = True
            self._adapt(fit, stack)
            output = self._with_views(self.__wrapped__, *args, **kwargs)
        if fit.partial_outputs:
            drop = not self._is_twin and discards_attention_weights(module, args, kwargs)
            output = fit.gather_outputs(output, region.exchange, drop)
        with torch._C.DisableTorchFunctionSubclass():
            for node in [x.grad_fn for x in tensors_in(output) if x.grad_fn is not None]:
                node.register_prehook(lambda _: self._begin_backward(fit))
        return output

    def _adapt(self, fit: Fit, undo: ExitStack) -> None:
        fit.adapt(self._module, undo)
        replace(self, "_narrows_views", fit.narrows_views, undo)

    def _with_views(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with NarrowedViews(self._region.exchange.size) if self._narrows_views else nullcontext():
            return forward(*args, **kwargs)

    def _begin_backward(self, fit: Fit) -> None:
        """A checkpoint inside the block repeats a part of its forward without calling it."""
        if not self._region.in_backward:
            self._region.in_backward = True
            self._adapt(fit, self._adapted_in_backward)
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self._end_backward)

    def _end_backward(self) -> None:
        self._region.in_backward = False
        self._adapted_in_backward.close()
