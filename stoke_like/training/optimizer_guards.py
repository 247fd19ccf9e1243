"""Guards on the optimizer's methods, against habits from plain torch and from other facades.

Each habit would act differently on each backend. Here it is made right, or refused.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stoke_like.errors import StokeError
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.runtime.patching import replace
from stoke_like.training.combined_optimizer import members_of
from stoke_like.training.optimizer_binding import BoundOptimizer
from stoke_like.training.optimizer_parts import Group, distinct, keeping_containers, optimizers_in
from stoke_like.training.optimizer_pieces import for_this_rank, marked_state_dict
from stoke_like.training.window import AWAITING_STEP, STEPPING, Window


def guard_optimizer(
    bound: BoundOptimizer,
    shown: Optimizer,
    window: Window,
    before_adding: Callable[[Optimizer, Group, list[str]], None],
    undo: ExitStack,
) -> None:
    """Guard the user's optimizers, and `shown`, the one that a backend may have put around them.

    `before_adding` gets each new group with its parameters' names, and may change their shards.
    """
    table = bound.table

    def refuse_direct_step(*_: object) -> None:
        if window.phase is not STEPPING:
            raise StokeError(
                "optimizer.step() was called directly, on gradients that are not yet weighted or "
                "shared with the other ranks. Call s.step()."
            )

    def zero_grad(*_: object, **__: object) -> None:
        """Do nothing after `step()`, which has cleared the gradients or still needs them."""
        window.refuse_if_failed()
        if window.phase is AWAITING_STEP:
            raise StokeError(
                "optimizer.zero_grad() was called between backward() and step(). To drop the "
                "window's gradients call s.zero_grads(); s.step() clears them by itself."
            )

    def add_param_group(optimizer: Optimizer, group: Group) -> None:
        names = _names(group["params"], table)
        if twice := set(names).intersection(name for names in bound.groups for name in names):
            raise ValueError(
                f"Parameter {min(twice)!r} is in one of the optimizer's groups already."
            )
        before_adding(optimizer, group, names)
        held = [(n, table[n].shard.master) for n in names if table[n].shard.size]
        own: Group = {"params": [master for _, master in held]}
        if "param_names" in optimizer.param_groups[0]:
            # torch takes a group without parameters for one without names.
            own = {"params": held, "param_names": []}
        type(optimizer).add_param_group(optimizer, group | own)
        bound.groups.append(names)
        if optimizer is not bound.optimizer:
            bound.optimizer.param_groups.append(optimizer.param_groups[-1])

    def load_state_dict(optimizer: Optimizer, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if table.joins_pieces and optimizer in members:
            state_dict = for_this_rank(bound, optimizer, state_dict)
        with keeping_containers(optimizer):
            return type(optimizer).load_state_dict(optimizer, state_dict, *args, **kwargs)

    # A wrapper's own `step` may run no hooks.
    for optimizer in optimizers_in(bound.optimizer):
        undo.enter_context(optimizer.register_step_pre_hook(refuse_direct_step))
    members = members_of(bound.optimizer)
    for optimizer in distinct([bound.optimizer, *members]):
        for guarded in distinct(
            [optimizer, shown] if optimizer is bound.optimizer else [optimizer]
        ):
            replace(guarded, "zero_grad", zero_grad, undo)
            replace(guarded, "load_state_dict", partial(load_state_dict, optimizer), undo)
            if table.joins_pieces and optimizer in members:
                replace(guarded, "state_dict", partial(marked_state_dict, bound, optimizer), undo)
            adding = add_param_group if optimizer in members else type(optimizer).add_param_group
            replace(guarded, "add_param_group", partial(adding, optimizer), undo)


def _names(given: Tensor | Iterable[Any], table: ParameterTable) -> list[str]:
    known = {id(entry.parameter): name for name, entry in table.items()}
    items = [given] if isinstance(given, Tensor) else given
    names = [known.get(id(item[1] if isinstance(item, tuple) else item)) for item in items]
    if None in names:
        raise StokeError(
            "The new group has a tensor that is not in the model. Take its parameters from "
            "s.model_access, and put every trained tensor into the model before Stoke(...)."
        )
    return [name for name in names if name]
