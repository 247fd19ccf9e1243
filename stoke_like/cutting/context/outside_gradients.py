"""The gradients of tensors that a block uses, and that are neither arguments nor the model's.

A steering vector that a hook adds is one. Each rank finds only its own positions' share of the
gradient, and no backend averages it.
"""

from collections.abc import Iterator
from typing import Any

import attrs
from torch import Tensor, nn

from stoke_like.cutting.context.layout import Layout, is_entry
from stoke_like.cutting.context.part import Context
from stoke_like.runtime.nests import tensors_in


@attrs.frozen
class _Mean:
    """A hook that averages a gradient over the ranks. Averaging it twice changes nothing."""

    layout: Layout
    context: Context
    # torch.save would warn that it leaves the hook out.
    __torch_unserializable__ = True

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or self.context.is_closed:
            return None
        return self.layout.total(gradient / self.layout.ranks.size)


def average_gradient(whole: Tensor, layout: Layout, context: Context) -> None:
    """Give `whole` the mean of the ranks' gradients, however it is reached."""
    hooks = (whole._backward_hooks or {}).values()
    if not any(isinstance(hook, _Mean) and hook.context is context for hook in hooks):
        whole.register_hook(_Mean(layout, context))


def outside_leaves(output: Any, block: nn.Module, model: nn.Module) -> list[Tensor]:
    """The tensors that get a gradient through a block, other than by its arguments or the model."""
    # Subclasses are parts, or a backend's, as Fairscale's flat parameters are.
    leaves = [leaf for leaf in _leaves(output) if type(leaf) in (Tensor, nn.Parameter)]
    # A backend that shards has other parameters in the layers while they run.
    for module in (block, model):
        if leaves:
            own = set(map(id, module.parameters()))
            leaves = [leaf for leaf in leaves if id(leaf) not in own]
    return leaves


def _leaves(output: Any) -> Iterator[Tensor]:
    waiting, seen = [tensor.grad_fn for tensor in tensors_in(output)], set()
    while waiting:
        node: Any = waiting.pop()
        if node is None or node in seen or is_entry(node):
            continue
        seen.add(node)
        if following := node.next_functions:
            waiting += [other for other, _ in following]
        elif hasattr(node, "variable"):
            yield node.variable
