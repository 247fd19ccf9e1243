"""A backward that runs, because the other ranks' do, but adds nothing."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from stoke_like.parallel.joining import brings_others_gradients
from stoke_like.runtime.autograd import graph_nodes, nodes_behind


@contextlib.contextmanager
def gradients_zeroed(losses: Sequence[Tensor]) -> Iterator[None]:
    """Within this, a backward from `losses` brings only zeros.

    Multiplying the loss by 0 is not enough: the mean of nothing sends NaN down the graph. So
    gradients are replaced where they would land, and where they enter a custom function, which
    may run a backward of its own or talk to other ranks.
    """
    nodes = list(graph_nodes(losses))
    # Other ranks' losses depend on what this rank has gathered for them, and those do count.
    gathers = [node for node in nodes if brings_others_gradients(node)]
    shared = set(nodes_behind(child for node in gathers for child, _ in node.next_functions))
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            if node in shared:
                continue
            if hasattr(node, "variable") or isinstance(node, BackwardCFunction):
                hooks.enter_context(node.register_prehook(_zeros))
            if node not in gathers and any(child in shared for child, _ in node.next_functions):
                hooks.enter_context(node.register_hook(lambda gradients, _: _zeros(gradients)))
        yield


def _zeros(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if g is None else torch.zeros_like(g) for g in gradients)
