"""Dropping the references that a closed run still has to destroyed process groups.

A Gloo group keeps its threads and sockets until its last reference is gone, even once it is
destroyed. A script may well keep a closed Stoke or its model, and each library has put the group in
places of its own, down to the parameters. So they are searched for, and not listed.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor, nn

from stoke_like.errors import StokeError

# The packages whose objects are searched, and the types that lead from one to the next. The
# script's own objects and its data are left alone.
_SEARCHED = ("stoke_like.", "torch.distributed.", "deepspeed.", "fairscale.")
_LEFT_ALONE = ("stoke_like.data.", "stoke_like.parallel.session")
_LINKS = (dict, list, tuple, Tensor, nn.Module, FunctionType, MethodType, CellType)

# Closed runs whose groups another Stoke, or the script, was still using.
_waiting: weakref.WeakSet[Any] = weakref.WeakSet()


class _EndedGroup:
    """What takes a destroyed group's place. None would not do, since it means the default group."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise StokeError(
            "This needs a process group that close() has ended. Use a sharded model before its "
            "Stoke is closed, or take s.full_state_dict() then and load it into a plain model."
        )


_ENDED = _EndedGroup()


def drop_destroyed_groups(run: object) -> None:
    """Put a stand-in in the place of each destroyed group that a closed `run` leads to.

    Runs that were closed earlier are searched again once the default group has ended.
    """
    runs = [run]
    if dist.is_initialized():
        _waiting.add(run)
    else:
        runs += _waiting
        _waiting.clear()
    for holder in _holders(runs):
        if isinstance(holder, dict):
            holder.update({key: _ENDED for key, value in holder.items() if _is_destroyed(value)})
        elif isinstance(holder, list):
            holder[:] = [_ENDED if _is_destroyed(item) else item for item in holder]
        else:
            _drop_from_attributes(holder)


def _is_destroyed(value: object) -> bool:
    return type(value) is dist.ProcessGroup and value not in dist.distributed_c10d._world.pg_map


def _holders(roots: list[object]) -> Iterator[object]:
    """Yield the objects that refer to a destroyed group, among those that `roots` lead to."""
    seen, pending = {id(root): root for root in roots}, list(roots)
    is_searched: dict[type, bool] = {}
    while pending:
        holder = pending.pop()
        # Of a function only the closure, since its globals lead to the whole process.
        values = holder.__closure__ if type(holder) is FunctionType else gc.get_referents(holder)
        for value in values or ():
            if (kind := type(value)) not in is_searched:
                is_searched[kind] = _is_searched(kind)
            if _is_destroyed(value):
                yield holder
            elif is_searched[kind] and id(value) not in seen:
                seen[id(value)] = value
                pending.append(value)


def _is_searched(kind: type) -> bool:
    if issubclass(kind, type):
        return False
    if issubclass(kind, _LINKS):
        return True
    module = str(kind.__module__)
    return module.startswith(_SEARCHED) and not module.startswith(_LEFT_ALONE)


def _drop_from_attributes(holder: object) -> None:
    slots = [name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ())]
    for name in [*getattr(holder, "__dict__", ()), *slots]:
        with contextlib.suppress(AttributeError):
            if _is_destroyed(object.__getattribute__(holder, name)):
                object.__setattr__(holder, name, _ENDED)
