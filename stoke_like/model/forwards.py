"""Checkpointed and compiled forwards, set in place so that no parameter changes its name."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint

from stoke_like.errors import StokeError
from stoke_like.model.blocks import named_blocks, repeated_blocks
from stoke_like.model.precompiled import Compiler, is_compile_wrapper, unwrapped
from stoke_like.model.selective import contexts_in_graph, keeping_products
from stoke_like.runtime.autograd import requiring_grad
from stoke_like.runtime.patching import replace


class OutsideCheckpoints:
    """A wrapper of a block's forward that shrinks its inputs, so a checkpoint goes inside it."""

    __wrapped__: Callable[..., Any]


def checkpoint_activations(
    module: nn.Module,
    blocks: bool | str | Sequence[type | str],
    device: torch.device,
    undo: ExitStack,
) -> None:
    """Make these blocks, or with True the repeated ones, recompute their activations.

    `blocks` is the status's `activation_checkpointing`. With "selective" the repeated blocks keep
    the results of their matrix products and attention.
    """
    selective = blocks == "selective"
    if selective or isinstance(blocks, bool):
        chosen = repeated_blocks(module)
    else:
        chosen = named_blocks(module, blocks, "activation_checkpointing")
    if not chosen and selective:
        raise StokeError(
            'activation_checkpointing="selective" found no repeated blocks in the model. Hold them '
            "in an nn.ModuleList, or to recompute all of their activations name their classes, as "
            "in activation_checkpointing=[MyBlock]."
        )
    if not chosen:
        raise StokeError(
            "activation_checkpointing=True found no repeated blocks in the model. Name their "
            "classes, as in activation_checkpointing=[MyBlock]."
        )
    native = {b for b in chosen.values() if hasattr(type(unwrapped(b)), "gradient_checkpointing")}
    for block in chosen.values():
        if block not in native:
            holder, name = _place_for_checkpoint(block)
            checkpointed = _Checkpointed(block, getattr(holder, name), device, selective)
            replace(holder, name, checkpointed, undo)
    inner = set(map(unwrapped, native))
    for layer in module.modules() if native else ():
        has_switch = hasattr(layer, "gradient_checkpointing") and not is_compile_wrapper(layer)
        if has_switch and not inner.isdisjoint(layer.modules()):
            run = _Checkpointed(layer, layer.forward, device, selective).run
            _switch_on_in_hugging_face(layer, run, undo)


def _place_for_checkpoint(block: nn.Module) -> tuple[object, str]:
    """The object, and its attribute, that holds the function to checkpoint."""
    forward = vars(block).get("forward")
    while forward is not None and not isinstance(forward, OutsideCheckpoints):
        forward = getattr(forward, "__wrapped__", None)
    return (block, "forward") if forward is None else (forward, "__wrapped__")


def _switch_on_in_hugging_face(layer: nn.Module, run: Callable[..., Any], undo: ExitStack) -> None:
    """Use the model's own switch, without which its key-value cache would be written twice."""
    undo.callback(setattr, layer, "gradient_checkpointing", layer.gradient_checkpointing)
    vars(layer).update(gradient_checkpointing=True, _gradient_checkpointing_func=run)


def compile_forward(module: nn.Module, compiler: Compiler, undo: ExitStack) -> None:
    """Compile the forward alone, so that a backend's hooks stay outside the graph."""
    replace(module, "forward", _Compiled(module.forward, compiler), undo)


class _Compiled:
    """A compiled forward."""

    def __init__(self, forward: Callable[..., Any], compiler: Compiler) -> None:
        self.__wrapped__ = forward
        self._compiled = compiler(forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)


class _Checkpointed:
    """A block's forward that keeps only its inputs, and runs again in the backward."""

    def __init__(
        self, block: nn.Module, forward: Callable[..., Any], device: torch.device, selective: bool
    ) -> None:
        self.__wrapped__ = forward
        self._selective = selective
        # torch replays the random state only of devices on which it finds a positional tensor.
        # The block's own may come by keyword or inside an object.
        self._on_device = torch.empty(0, device=device)
        self._block = block
        self._norms = [layer for layer in block.modules() if isinstance(layer, _NormBase)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.__wrapped__, *args, **kwargs)

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `forward` under a checkpoint."""
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        extra: Any = {}
        if not torch.compiler.is_compiling():
            extra = {"context_fn": self._contexts}
        elif self._selective:
            extra = {"context_fn": contexts_in_graph}
        inputs = (self._on_device, *args)
        return checkpoint(
            lambda _, *own: forward(*own, **kwargs), *inputs, use_reentrant=False, **extra
        )

    def _contexts(self) -> tuple[Any, Any]:
        frozen = [p for p in self._block.parameters() if not p.requires_grad]
        first, later = keeping_products() if self._selective else (nullcontext(), nullcontext)
        return first, _Reusable(lambda: self._like_the_first_pass(frozen, later()))

    @contextlib.contextmanager
    def _like_the_first_pass(self, frozen: list[nn.Parameter], mode: Any) -> Iterator[None]:
        """Give the second pass the first one's frozen parameters, and keep it out of statistics."""
        statistics = [(norm, dict(norm.named_buffers(recurse=False))) for norm in self._norms]
        for norm, buffers in statistics:
            for name, buffer in buffers.items():
                setattr(norm, name, buffer.clone())
        try:
            with requiring_grad(frozen, False), mode:
                yield
        finally:
            for norm, buffers in statistics:
                for name, buffer in buffers.items():
                    setattr(norm, name, buffer)


class _Reusable:
    """A context that can be entered again, as a kept graph is recomputed for each backward."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._context = context
        self._stack = ExitStack()

    def __enter__(self) -> None:
        self._stack.enter_context(self._context())

    def __exit__(self, *error: object) -> None:
        self._stack.close()
