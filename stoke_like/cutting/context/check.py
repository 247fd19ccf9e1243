"""The self-check of a context cut: a block's twin runs cut and uncut, on the real arguments."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from stoke_like.cutting.context.blocks import Arguments, call_cut, hidden_states, keep_experts_local
from stoke_like.cutting.context.layout import Layout
from stoke_like.cutting.context.part import WAY_OUT, Context, Part, whole
from stoke_like.cutting.context.rules import rule_for
from stoke_like.cutting.twins import (
    TOLERANCE,
    Blueprint,
    apart_from_the_run,
    worst_difference,
)
from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.runtime.autograd import fill_missing_gradient, graph_nodes
from stoke_like.runtime.nests import map_tensors, tensors_in

# Longer sequences are shortened to about this, so that the check needs little memory.
_SHORT = 32
# A check on fewer positions is repeated when more come.
_ENOUGH = 16
_DEPTH_COPIED = 6


@attrs.define
class _Observed:
    """What a twin's operations have shown."""

    #: The names of the layers that are running, the innermost last.
    layers: list[str] = attrs.Factory(list)
    #: For each node that gathers for an operation across positions, the operation and its layer.
    mixers: dict[Any, tuple[str, str]] = attrs.Factory(dict)
    #: For each attention, whether the cut was in its positions.
    attentions: set[bool] = attrs.Factory(set)

    def mixed(self, operation: str, whole: Tensor) -> None:
        self.mixers[whole.grad_fn] = operation, self.layers[-1]

    def attended(self, *, by_position: bool) -> None:
        self.attentions.add(by_position)


class BlockCheck:
    """The check of all blocks that are built alike. It also finds their sequence's dimension."""

    def __init__(self, name: str, block: nn.Module, ranks: Communicator) -> None:
        self._name, self._ranks = name, ranks
        self._label = f"Block {name!r}, a {type(block).__name__},"
        try:
            self._blueprint = Blueprint(block)
        except Exception as error:
            raise StokeError(
                f"{self._label} cannot be copied, which the self-check of context_parallel needs "
                f"({error}). Keep what cannot be copied outside the blocks. Or: {WAY_OUT}"
            ) from error
        self._dim: int | None = None
        self._checked_length = 0
        self._tried: set[torch.Size] = set()

    def sequence_dim(self, arguments: Arguments, shape: torch.Size) -> int | None:
        """Where hidden states of this shape are cut, or None if they are too short for it."""
        is_longer = self._dim is None or self._checked_length < min(shape[self._dim], _ENOUGH)
        if is_longer and shape not in self._tried and max(shape[:2]) >= self._ranks.size:
            device = hidden_states(arguments).device  # type: ignore[union-attr]
            with apart_from_the_run(device):
                self._check(self._blueprint.twin(device), arguments, shape)
            self._tried.add(shape)
        return None if self._dim is None or shape[self._dim] < self._ranks.size else self._dim

    def _check(self, twin: nn.Module, arguments: Arguments, shape: torch.Size) -> None:
        """The sequence is the second dimension, unless attention shows that it is the first."""
        arguments, expected = self._uncut(twin, arguments, shape)
        short = hidden_states(arguments).shape  # type: ignore[union-attr]
        keep_experts_local(twin, ExitStack())
        for dim in (1, 0) if self._dim is None else (self._dim,):
            if short[dim] < self._ranks.size:
                continue
            attentions = self._compare(twin, arguments, expected, dim)
            if self._dim is not None or True in attentions or (dim == 1 and not attentions):
                self._dim, self._checked_length = dim, shape[dim]
                return
        # It attends across something else, such as channels. Either cut is right.
        if min(short[:2]) >= self._ranks.size:
            self._dim, self._checked_length = 1, shape[1]

    def _uncut(
        self, twin: nn.Module, arguments: Arguments, shape: torch.Size
    ) -> tuple[Arguments, dict[str, Tensor]]:
        """The shortest arguments that the twin takes, and what it gives for them."""
        failure = None
        for shortened in _shortenings(arguments, max(shape[:2]), self._ranks.size):
            try:
                return shortened, _results(twin, shortened, lambda a: twin(*a[0], **a[1]))
            except Exception as error:
                failure = error
        raise StokeError(
            f"{self._label} fails without any cut, on a copy with random fp32 weights that the "
            f"self-check of context_parallel runs: {failure!r}. If one process fails too, mend "
            f"that. Or: {WAY_OUT}"
        ) from failure

    def _compare(
        self, twin: nn.Module, arguments: Arguments, expected: dict[str, Tensor], dim: int
    ) -> set[bool]:
        """Raise on all ranks unless the cut twin agrees. Returns what attention has shown."""
        observed = _Observed([self._name])
        context = Context(rule_for, depth=1, observer=observed)
        layout = Layout(self._ranks, hidden_states(arguments).shape[dim], dim)  # type: ignore[union-attr]

        def forward(own: Arguments) -> Any:
            output = call_cut(twin, own, layout, context)
            self._refuse_mixing(output, observed)
            return output

        try:
            with _naming_layers(twin, self._name, observed.layers):
                found = _results(twin, arguments, forward)
        except StokeError:
            raise
        except Exception as error:
            raise StokeError(
                f"{self._label} cannot run on a part of the sequence. In {observed.layers[-1]!r} "
                f"it fails with {error!r}. {WAY_OUT}"
            ) from error
        for name, _ in twin.named_parameters():
            if (key := f"the gradient of {name!r}") in found:
                found[key] = layout.total(found[key]) / self._ranks.size
        what, gap = worst_difference(found, expected)
        gaps = layout.total(torch.tensor([float(not gap <= TOLERANCE)], device="cpu"))
        if gaps:
            raise StokeError(
                f"{self._label} gives another result on a part of the sequence: {what} is off by "
                f"{gap:.2g} of its size. It may read its activations outside torch's operators, "
                f"or write through a view across positions. {WAY_OUT}"
            )
        return observed.attentions

    def _refuse_mixing(self, output: Any, observed: _Observed) -> None:
        """What goes only into a cache or an auxiliary loss is no mixing of the hidden states."""
        main = [tensor for tensor in tensors_in(output) if tensor.ndim >= 3][:1]
        used = set(graph_nodes(main))
        for node, (operation, layer) in observed.mixers.items():
            if node in used:
                raise StokeError(
                    f"Layer {layer!r} mixes positions outside attention, by {operation}, so each "
                    f"rank would need the whole sequence in block {self._name!r}, and "
                    f"context_parallel cannot cut it. {WAY_OUT}"
                )


def _naming_layers(twin: nn.Module, prefix: str, running: list[str]) -> ExitStack:
    """A context in which `running` ends with the name of the layer that is."""

    def enter(name: str, *_: object) -> None:
        running.append(name)

    def leave(*_: object) -> None:
        running.pop()

    hooks = ExitStack()
    for name, layer in twin.named_modules(prefix=prefix):
        if not isinstance(layer, torch.jit.ScriptModule):
            hooks.enter_context(layer.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(layer.register_forward_hook(leave))
    return hooks


def _results(
    twin: nn.Module, arguments: Arguments, forward: Callable[[Arguments], Any]
) -> dict[str, Tensor]:
    """The outputs, and the gradients of inputs and parameters, each under words for it."""
    torch.manual_seed(0)
    own, inputs = _fresh(arguments)
    outputs = [tensor for tensor in tensors_in(forward(own)) if tensor.is_floating_point()]
    results = {f"output {index}": tensor.detach() for index, tensor in enumerate(outputs)}
    leaves = {f"input {index}": tensor for index, tensor in enumerate(inputs)}
    leaves |= {repr(name): p for name, p in twin.named_parameters() if p.requires_grad}
    generator = torch.Generator().manual_seed(1)
    if outputs := [tensor for tensor in outputs if tensor.requires_grad]:
        seeds = [_random_like(tensor, generator) for tensor in outputs]
        gradients = _gradients(outputs, list(leaves.values()), seeds)
        results |= {f"the gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)}
    return results


def _gradients(outputs: list[Tensor], leaves: list[Tensor], seeds: list[Tensor]) -> Any:
    """`backward` may reach tensors of the real model, but a reentrant checkpoint needs it."""
    if all(node.name() != "CheckpointFunctionBackward" for node in graph_nodes(outputs)):
        return torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
    for leaf in leaves:
        leaf.grad = None
    torch.autograd.backward(outputs, seeds)
    return list(map(fill_missing_gradient, leaves))


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    values = torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.to(tensor.device)


def _fresh(arguments: Arguments) -> tuple[Arguments, list[Tensor]]:
    """A copy in fp32 that the twin may write to, with random hidden states, and its leaves."""
    hidden, copies, leaves = hidden_states(arguments), dict[int, Tensor](), []

    def fresh(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            made = whole(tensor).detach().clone()
            if tensor is hidden:
                made = _random_like(made, torch.Generator().manual_seed(2))
            made = made.float() if made.is_floating_point() else made
            if tensor is hidden or tensor.requires_grad:
                leaves.append(made.requires_grad_())
            copies[id(tensor)] = made.clone()
        return copies[id(tensor)]

    return map_tensors(fresh, arguments, partial(_copied, depth=_DEPTH_COPIED)), leaves


def _copied(item: Any, depth: int) -> Any:
    """A copy of an object that a block may write to, such as a cache."""
    if isinstance(item, Tensor):
        return item.detach() if isinstance(item, Part) else item.detach().clone()
    if not depth or callable(item):
        return item
    if type(item) in (list, tuple):
        return type(item)(_copied(value, depth - 1) for value in item)
    if type(item) is dict:
        return {key: _copied(value, depth - 1) for key, value in item.items()}
    if not getattr(item, "__dict__", None) or (made := copy.copy(item)) is item:
        return item
    vars(made).update(_copied(vars(item), depth))
    return made


def _shortenings(arguments: Arguments, length: int, ranks: int) -> Iterator[Arguments]:
    """Guesses at the arguments for fewer positions, and at last the arguments as they are.

    A dimension may have the sequence's size by chance, as the width of a head can.
    """
    short, hidden = -(-_SHORT // ranks) * ranks, hidden_states(arguments)

    def shortened(tensor: Tensor, only_first: bool) -> Tensor:
        dims = [dim for dim, size in enumerate(tensor.shape) if size == length]
        if tensor is hidden:
            dims = [dim for dim in dims if dim < 2]
        elif only_first and tensor.ndim <= 3:
            dims = dims[:1]
        result = tensor.detach()
        for dim in dims:
            result = result.narrow(dim, 0, short)
        return result.requires_grad_() if tensor.requires_grad else result

    for only_first in (False, True) if length > short else ():
        made = {id(t): shortened(t, only_first) for t in tensors_in(arguments)}
        yield map_tensors(lambda tensor, made=made: made[id(tensor)], arguments)  # type: ignore[misc]
    yield arguments
