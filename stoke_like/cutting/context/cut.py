"""The cut of a model's sequences."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from stoke_like.cutting.base import Cut
from stoke_like.cutting.context.autograd import BackwardHooks
from stoke_like.cutting.context.blocks import (
    blocks_to_cut,
    call_cut,
    has_sequence,
    hidden_states,
    keep_experts_local,
    with_whole_tensors,
)
from stoke_like.cutting.context.check import BlockCheck
from stoke_like.cutting.context.constructors import gather_for_constructors
from stoke_like.cutting.context.layout import Layout
from stoke_like.cutting.context.outside_gradients import average_gradient, outside_leaves
from stoke_like.cutting.context.part import Context
from stoke_like.cutting.context.rules import rule_for
from stoke_like.errors import StokeError
from stoke_like.model.deferred_logits import uncompiled
from stoke_like.model.forwards import OutsideCheckpoints
from stoke_like.parallel.mesh import Mesh
from stoke_like.runtime.patching import replace
from stoke_like.status import StokeStatus

_NEEDS_BLOCKS = (
    "context_parallel cuts the sequence inside a model's blocks: the modules of an nn.ModuleList, "
    "or the repeated ones of an nn.Sequential, whose first floating-point argument has three "
    "dimensions (batch, sequence, width)."
)


class _Block(NamedTuple):
    """A block whose sequence is cut, with what guards its calls."""

    name: str
    module: nn.Module
    check: BlockCheck
    backward_hooks: BackwardHooks


class ContextCut(Cut):
    """Makes the model's blocks run on this rank's positions."""

    def __init__(self, module: nn.Module, status: StokeStatus, mesh: Mesh, undo: ExitStack) -> None:
        self._ranks, self._context = mesh.context, Context(rule_for)
        self._module, self._has_seen_a_sequence = module, False
        # The first block that was called, if none has had a sequence.
        self._without_sequence = ""
        if not (blocks := blocks_to_cut(module)):
            raise StokeError(
                f"{_NEEDS_BLOCKS} {type(module).__name__} has none. Put its blocks in an "
                f"nn.ModuleList, or pass context_parallel=1."
            )
        checks: dict[Hashable, BlockCheck] = {}
        kinds = {name: _kind_of(name, block) for name, block in blocks.items()}
        for name, kind in kinds.items():
            if kind not in checks:
                checks[kind] = BlockCheck(name, blocks[name], self._ranks)
        undo.callback(setattr, self._context, "is_closed", True)
        gather_for_constructors()
        for name, block in blocks.items():
            keep_experts_local(block, undo)
            cut = _Block(name, block, checks[kinds[name]], BackwardHooks(name, block))
            run = partial(self._run_block, cut)
            replace(block, "forward", _CutForward(block, run), undo)
        replace(module, "forward", _CutForward(module, self._run_model), undo)

    def divide_tokens(self, tokens: int) -> Layout | None:
        """This rank's share of a loss's tokens, or None if it is to take all."""
        is_divided = self.is_active and tokens >= self._ranks.size
        return Layout(self._ranks, tokens) if is_divided else None

    def _run_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        return self._finish(output) if self.is_active else output

    @uncompiled
    def _finish(self, output: Any) -> Any:
        if self._without_sequence and not self._has_seen_a_sequence:
            raise StokeError(
                f"{_NEEDS_BLOCKS} No block was given such a tensor, from "
                f"{self._without_sequence!r} on. Pass context_parallel=1."
            )
        return with_whole_tensors(output)

    @uncompiled
    def _run_block(
        self, block: _Block, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        # A block that another one calls is given parts already.
        if not self.is_active or self._context.depth:
            return forward(*args, **kwargs)
        if not has_sequence((args, kwargs)):
            self._without_sequence = self._without_sequence or block.name
            return forward(*args, **kwargs)
        self._has_seen_a_sequence, hidden = True, hidden_states((args, kwargs))
        # In evaluation, torch's TransformerEncoder packs padded sequences for its fused kernels.
        if hidden.is_nested or not hidden.numel():
            return forward(*args, **kwargs)
        if (dim := block.check.sequence_dim((args, kwargs))) is None:
            return forward(*args, **kwargs)
        layout = Layout(self._ranks, hidden.shape[dim], dim)
        if torch.is_grad_enabled():
            block.backward_hooks.refuse()
        with self._inside_a_block():
            output = call_cut(forward, (args, kwargs), layout, self._context)
        for leaf in outside_leaves(output, block.module, self._module):
            average_gradient(leaf, layout, self._context)
        return output

    @contextlib.contextmanager
    def _inside_a_block(self) -> Iterator[None]:
        self._context.depth += 1
        try:
            yield
        finally:
            self._context.depth -= 1


def _kind_of(name: str, block: nn.Module) -> Hashable:
    """What the blocks of one stack have in common if they run the same code."""

    def form(layer: nn.Module) -> Hashable:
        switches = [item for item in vars(layer).items() if isinstance(item[1], (bool, str))]
        shapes = [parameter.shape for parameter in layer.parameters(recurse=False)]
        return type(layer), *switches, *shapes

    return name.rpartition(".")[0], *map(form, block.modules())


class _CutForward(OutsideCheckpoints):
    """A forward that goes through `run`."""

    def __init__(self, layer: nn.Module, run: Callable[..., Any]) -> None:
        self.__wrapped__ = vars(layer).get("forward") or _ClassForward(layer)
        self._run = run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.__wrapped__, *args, **kwargs)


class _ClassForward:
    """The forward of a layer's present class. FSDP2 gives it another, by which it checkpoints."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    @property
    def __wrapped__(self) -> Any:
        return type(self._layer).forward.__get__(self._layer)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)
