"""The self-check of a context cut: a block's twin runs cut and uncut, on the real arguments."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from stoke_like.cutting.context.blocks import Arguments, call_cut, hidden_states, keep_experts_local
from stoke_like.cutting.context.layout import Layout
from stoke_like.cutting.context.part import WAY_OUT, Context
from stoke_like.cutting.context.rules import rule_for
from stoke_like.cutting.context.trial_arguments import fresh_copy, random_like, shortenings
from stoke_like.cutting.twins import (
    TOLERANCE,
    Blueprint,
    apart_from_the_run,
    worst_difference,
)
from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.runtime.autograd import fill_missing_gradient, graph_nodes
from stoke_like.runtime.nests import tensors_in

# A check on fewer positions is repeated when more come.
_ENOUGH = 16
_USE_SDPA = (
    "If its attention is a kernel such as flash or flex attention, use "
    'scaled_dot_product_attention, in transformers by attn_implementation="sdpa".'
)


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
        self._name, self._block, self._ranks = name, block, ranks
        self._label = f"Block {name!r}, a {type(block).__name__},"
        try:
            self._blueprint = Blueprint(block)
        except Exception as error:
            raise StokeError(
                f"{self._label} cannot be copied, which the self-check of context_parallel needs "
                f"({error}). Keep what cannot be copied outside the blocks. Or: {WAY_OUT}"
            ) from error
        self._dim: int | None = None
        # The longest sequence that was checked, in training and in evaluation.
        self._checked = {True: 0, False: 0}
        self._tried: set[tuple[bool, torch.Size]] = set()

    def sequence_dim(self, arguments: Arguments) -> int | None:
        """Where these hidden states are cut, or None if they are too short. It checks if due."""
        hidden, training = hidden_states(arguments), self._block.training
        shape, dim = hidden.shape, self._dim
        is_due = dim is None or self._checked[training] < min(shape[dim], _ENOUGH)
        if is_due and (training, shape) not in self._tried and max(shape[:2]) >= self._ranks.size:
            with apart_from_the_run(hidden.device):
                if (dim := self._check(arguments)) is not None:
                    self._dim, self._checked[training] = dim, shape[dim]
            self._tried.add((training, shape))
        return None if self._dim is None or shape[self._dim] < self._ranks.size else self._dim

    def _check(self, arguments: Arguments) -> int | None:
        """The sequence is the second dimension, unless attention shows that it is the first."""
        hidden = hidden_states(arguments)
        twin = self._blueprint.twin(hidden.device).train(self._block.training)
        for layer in twin.modules():
            layer.training &= not isinstance(layer, nn.Dropout)
        arguments, expected = self._uncut(twin, arguments, hidden.shape)
        if twin.training and _has_drawn(hidden.device):
            arguments, expected = self._uncut(twin.eval(), arguments, hidden.shape)
        long_enough = [size >= self._ranks.size for size in hidden_states(arguments).shape[:2]]
        keep_experts_local(twin, ExitStack())
        for dim in (1, 0) if self._dim is None else (self._dim,):
            if long_enough[dim]:
                attentions = self._compare(twin, arguments, expected, dim)
                if self._dim is not None or True in attentions or (dim == 1 and not attentions):
                    return dim
        # It may attend across something else, such as channels. Then either cut is right.
        return 1 if all(long_enough) else None

    def _uncut(
        self, twin: nn.Module, arguments: Arguments, shape: torch.Size
    ) -> tuple[Arguments, dict[str, Tensor]]:
        """The shortest arguments that the twin takes, and what it gives for them."""
        failure = None
        for shortened in shortenings(arguments, max(shape[:2]), self._ranks.size):
            try:
                return shortened, _results(twin, shortened, lambda a: twin(*a[0], **a[1]))
            except Exception as error:
                failure = error
        raise StokeError(
            f"{self._label} fails without any cut, on a copy with random fp32 weights that the "
            f"self-check of context_parallel runs: {failure!r}. If one process fails too, mend "
            f"that. {_USE_SDPA} Or: {WAY_OUT}"
        ) from failure

    def _compare(
        self, twin: nn.Module, arguments: Arguments, expected: dict[str, Tensor], dim: int
    ) -> set[bool]:
        """Raise on all ranks unless the cut twin agrees. Returns what attention has shown."""
        observed = _Observed([self._name])
        context = Context(rule_for, depth=1, observer=observed)
        layout = Layout(self._ranks, hidden_states(arguments).shape[dim], dim)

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
                f"it fails with {error!r}. {_USE_SDPA} If it calls a function under "
                f"torch.compile or torch.jit.script, use the plain one. Or: {WAY_OUT}"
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
                f"or have a backward of its own that mixes positions. {WAY_OUT}"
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
    own, inputs = fresh_copy(arguments)
    outputs = [tensor for tensor in tensors_in(forward(own)) if tensor.is_floating_point()]
    results = {f"output {index}": tensor.detach() for index, tensor in enumerate(outputs)}
    leaves = {f"input {index}": tensor for index, tensor in enumerate(inputs)}
    leaves |= {repr(name): p for name, p in twin.named_parameters() if p.requires_grad}
    generator = torch.Generator().manual_seed(1)
    if outputs := [tensor for tensor in outputs if tensor.requires_grad]:
        seeds = [random_like(tensor, generator) for tensor in outputs]
        gradients = _gradients(outputs, list(leaves.values()), seeds)
        results |= {f"the gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)}
    return results


def _has_drawn(device: torch.device) -> bool:
    """Whether `_results` has used random numbers, as dropout does that is no layer of its own."""
    now = torch.rand(4, device=device), torch.rand(4, device="cpu")
    torch.manual_seed(0)
    return not all(torch.equal(drawn, torch.rand_like(drawn)) for drawn in now)


def _gradients(outputs: list[Tensor], leaves: list[Tensor], seeds: list[Tensor]) -> Any:
    """`backward` may reach tensors of the real model, but a reentrant checkpoint needs it."""
    if all(node.name() != "CheckpointFunctionBackward" for node in graph_nodes(outputs)):
        return torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
    for leaf in leaves:
        leaf.grad = None
    torch.autograd.backward(outputs, seeds)
    return list(map(fill_missing_gradient, leaves))
