"""What an optimizer is made of: the optimizers inside it, its groups, and its other attributes.

A wrapper such as Lookahead holds another optimizer, and usually shares its groups. The private
attributes that are named here are known for torch 2.11 to 2.14.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

T = TypeVar("T")
Group = dict[str, Any]

#: The attributes in which torch keeps an optimizer's hooks.
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
#: The tables of the hooks that torch runs for every optimizer.
GLOBAL_STEP_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
_STATE_DICT_HOOKS = tuple(
    f"_optimizer_{method}_{when}_hooks"
    for method in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
)
#: The keys of a group that list its parameters.
MEMBERS = ("params", "param_names")


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """`optimizer`, and then all that it holds, however deep."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            items = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, (dict, list, tuple)) else [value]:
                if isinstance(item, Optimizer) and not any(item is known for known in found):
                    found.append(item)
    return found


def groups_in(optimizer: Optimizer) -> list[Group]:
    """The groups of `optimizer`, and then those that only the optimizers inside it have."""
    return distinct(group for each in optimizers_in(optimizer) for group in each.param_groups)


def distinct(objects: Iterable[T]) -> list[T]:
    """The objects in their order, each once, by identity."""
    return list({id(item): item for item in objects}.values())


def has_own_checkpoint_code(optimizer: Optimizer) -> bool:
    """Whether anything but torch's own code runs in its `state_dict` or `load_state_dict`."""
    kind = type(optimizer)
    return (
        kind.state_dict is not Optimizer.state_dict
        or kind.load_state_dict is not Optimizer.load_state_dict
        or kind.__setstate__.__module__.partition(".")[0] != "torch"
        or any(vars(optimizer).get(hooks) for hooks in _STATE_DICT_HOOKS)
    )


@contextlib.contextmanager
def filling_empty_groups(optimizer: Optimizer, device: torch.device) -> Iterator[None]:
    """A context for `step`, in which each empty group has a small matrix that belongs to no model.

    A rank may hold nothing of a group, which plain torch's optimizers never meet: they take a
    group's first parameter, or pass its list to a batched kernel.
    """
    empty = [group for group in groups_in(optimizer) if not group["params"]]
    lists = distinct(group["params"] for group in empty)
    names = distinct(group["param_names"] for group in empty if "param_names" in group)
    placeholders = [torch.nn.Parameter(torch.eye(4, device=device)) for _ in lists]
    for own, placeholder in zip(lists, placeholders, strict=True):
        placeholder.grad = placeholder.detach().clone()
        own.append(placeholder)
    for own in names:
        own.append("placeholder")
    try:
        yield
    finally:
        for own in lists + names:
            own.clear()
        for each in optimizers_in(optimizer):
            for placeholder in placeholders if isinstance(each.state, dict) else ():
                each.state.pop(placeholder, None)


@contextlib.contextmanager
def keeping_containers(optimizer: Optimizer) -> Iterator[None]:
    """A context for `load_state_dict`, after which the old groups and `state` have the new values.

    torch replaces those objects, and whoever shares them would go on with the old.
    """
    before = [(each, each.param_groups, each.state) for each in optimizers_in(optimizer)]
    yield
    for each, groups, state in reversed(before):
        pairs = [*zip(groups, each.param_groups, strict=True), (state, each.state)]
        for old, new in pairs:
            if old is not new:
                old.clear()
                old.update(new)
        attributes = vars(each)
        attributes |= {
            k: v for k, v in [("param_groups", groups), ("state", state)] if k in attributes
        }
