"""Small tools for autograd: running a backward, walking its graph, and switching it off."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward


class Backward:
    """A faster backward: `backward(loss, factor)` does what `(loss * factor).backward()` does.

    It skips the checks and allocations that `Tensor.backward` repeats, which on a small model are
    a tenth of a step. The entry point is private, and known for torch 2.11 to 2.14.
    """

    def __init__(self) -> None:
        self._seed = torch.ones(())
        self._made_for: tuple[object, ...] = ()

    def __call__(self, loss: Tensor, factor: float, keep_graph: bool = False) -> None:
        if type(loss) is not Tensor:
            (loss * factor).backward(retain_graph=keep_graph)
            return
        wanted = (factor, loss.dtype, loss.device)
        # A custom function may have written to the gradient that it was given.
        if wanted != self._made_for or self._seed._version:
            self._seed = torch.full((), factor, dtype=loss.dtype, device=loss.device)
            self._made_for = wanted
        _engine_run_backward((loss,), (self._seed,), keep_graph, False, (), True, True)


def graph_nodes(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node behind `tensors`, once."""
    return nodes_behind(tensor.grad_fn for tensor in tensors)


def nodes_behind(nodes: Iterable[Any]) -> Iterator[Any]:
    """These nodes and each one behind them, once."""
    seen: set[Any] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        waiting.extend(child for child, _ in node.next_functions)


@contextlib.contextmanager
def requiring_grad(leaves: Iterable[Tensor], required: bool) -> Iterator[None]:
    """Set `requires_grad` of these leaves for the length of the block."""
    changed = [leaf for leaf in leaves if leaf.requires_grad != required]
    for leaf in changed:
        leaf.requires_grad_(required)
    try:
        yield
    finally:
        for leaf in changed:
            leaf.requires_grad_(not required)


def fill_missing_gradient(leaf: Tensor) -> Tensor:
    """The leaf's gradient. If it has none it gets zeros, so that it can be in a reduction."""
    if leaf.grad is None:
        leaf.grad = torch.zeros_like(leaf)
    return leaf.grad
