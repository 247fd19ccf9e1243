"""The private parts of torch's autograd that the backends rely on. Known for torch 2.11 to 2.14.

The contract suite runs each of these, also on the oldest and the newest torch.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def in_any_backward() -> bool:
    """Whether this thread is inside a backward, as a checkpoint's second forward is."""
    return backward_id() != -1


def backward_id() -> int:
    """A number that tells the running backward from any other."""
    return int(torch._C._current_graph_task_id())


def next_node_number() -> int:
    """The number that this thread's next autograd node will get. They count up."""
    return int(torch.autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    """The number of an autograd node."""
    return int(node._sequence_nr())


def run_hooks_of(parameters: Iterable[Tensor], gradient: Tensor) -> Tensor:
    """Pass a gradient through the user's hooks on `parameters`, for which a copy has stood in."""
    for parameter in parameters:
        for hook in list((parameter._backward_hooks or {}).values()):
            changed = hook(gradient)
            gradient = gradient if changed is None else changed
    return gradient


@contextlib.contextmanager
def without_hooks(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Take the gradient hooks off these parameters for the length of the block."""
    tables = [t for p in parameters for t in (p._backward_hooks, p._post_accumulate_grad_hooks)]
    hooks = [(table, dict(table)) for table in tables if table]
    for table, _ in hooks:
        table.clear()
    try:
        yield
    finally:
        for table, own in hooks:
            table.update(own)


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange two tensors' memory and autograd state, but not their classes and attributes."""
    # It refuses a tensor that autocast's cache refers to.
    torch.clear_autocast_cache()
    torch._C._swap_tensor_impl(first, second)


def storage_users(tensor: Tensor) -> int:
    """How many tensors share this one's memory, itself included."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1


def memory_id(tensor: Tensor) -> int:
    """A number that tensors have in common if, and only if, they share their memory."""
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else id(tensor)
