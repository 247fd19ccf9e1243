"""An optimizer's `state_dict()`, taken apart into what belongs to each parameter and the rest.

torch numbers the parameters that an optimizer holds, so its state dict fits no other rank or
backend. Wrappers and hooks then nest and rename that dict as they like. `split` finds the lists of
groups and the containers of per-parameter state wherever they are, and `join` fills them in again
for whichever parameters a rank holds.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor
from torch.optim import Optimizer

from stoke_like.runtime.nests import tensors_in
from stoke_like.training.optimizer_parts import MEMBERS, Group, groups_in

#: The keys that lead to a container within a state dict.
Path = tuple[Any, ...]

#: Options of a group that belong to a device or a backend, and not to the training.
_OF_THE_DEVICE = ("fused", "foreach", "capturable", "differentiable")
#: For the length of `state_dict()`, each group has its number under this key.
_NUMBER = "stoke_like_group"
#: Under a tensor cut, a state dict says under this key which rank's pieces it is of.
HELD = "stoke_like_pieces"


@attrs.frozen
class Entry:
    """What one container of a state dict has for one parameter."""

    path: Path
    #: How the container knows the parameter: a key of `_Held.keys`, or "position" in a list.
    keyed_by: str
    value: Any


@attrs.frozen
class SplitState:
    """A state dict that no longer depends on which parameters a rank holds."""

    #: Without the entries. Each group has its number in `groups_in` as its "params".
    rest: Any
    #: Where the lists of groups are, each with how its groups name their parameters.
    group_lists: dict[Path, str]
    #: By the parameter's name.
    entries: dict[str, list[Entry]]


@attrs.frozen
class _Held:
    """A tensor that the optimizer holds, with the number that one list of groups gives it."""

    name: str
    tensor: Tensor
    index: int

    def keys(self) -> dict[str, Any]:
        """Each key by which a dict may know it."""
        index, tensor = self.index, self.tensor
        return {
            "index": index,
            "text": str(index),
            "name": self.name,
            "id": id(tensor),
            "tensor": tensor,
        }


def options_of(group: Group) -> Group:
    """The options of a group that a checkpoint stores."""
    return {k: v for k, v in group.items() if k not in (*MEMBERS, *_OF_THE_DEVICE, _NUMBER)}


def split(optimizer: Optimizer, names: Mapping[int, str]) -> SplitState:
    """Call `state_dict()`, and take the result apart. `names` has each held tensor's, by `id`."""
    groups = groups_in(optimizer)
    ours = {n: g for n, g in enumerate(groups) if all(id(p) in names for p in g["params"])}
    result = SplitState(None, {}, {})

    def numbers_of(key: Any, value: Any) -> list[int] | None:
        """Which groups `value` describes, if it is a list of them."""
        if not (isinstance(value, list) and value and all(isinstance(g, dict) for g in value)):
            return None
        # Code that rebuilds the groups drops the numbers.
        by_position = key == "param_groups" and len(value) == len(optimizer.param_groups)
        numbers = [g.get(_NUMBER, n if by_position else None) for n, g in enumerate(value)]
        fits = all(n in ours and "params" in g for n, g in zip(numbers, value, strict=True))
        return numbers if fits else None

    def take(path: Path, held: _Held, keyed_by: str, value: Any) -> None:
        result.entries.setdefault(held.name, []).append(Entry(path, keyed_by, value))

    def walk(value: Any, path: Path, order: list[_Held], beside_groups: bool) -> Any:
        if type(value) in (list, tuple):
            if order and len(value) == len(order) and all(map(_is_like, value, order)):
                for item, held in zip(value, order, strict=True):
                    take(path, held, "position", item)
                return type(value)()
            return type(value)(walk(x, (*path, i), order, False) for i, x in enumerate(value))
        if not isinstance(value, dict):
            return value
        lists = {k: numbers for k, v in value.items() if (numbers := numbers_of(k, v))}
        if lists:
            order = _order([groups[number] for number in next(iter(lists.values()))], names)
        known = {_hashed(key): (held, how) for held in order for how, key in held.keys().items()}
        rest = copy.copy(value)
        for key, item in value.items():
            owner, how = known.get(_hashed(key)) or (None, "")
            if key in lists:
                has_tensors = any(isinstance(p, Tensor) for g in item for p in g["params"])
                is_live = has_tensors or any(
                    g is groups[n] for g, n in zip(item, lists[key], strict=True)
                )
                result.group_lists[(*path, key)] = "tensor" if is_live else "index"
                rest[key] = [
                    options_of(g) | {"params": n} for g, n in zip(item, lists[key], strict=True)
                ]
            elif owner is not None and (
                # A small number could as well be a group's, or a step's.
                how not in ("index", "text")
                or (beside_groups and isinstance(item, dict))
                or _is_like(item, owner)
            ):
                take(path, owner, how, rest.pop(key))
            else:
                rest[key] = walk(item, (*path, key), order, bool(lists))
        rest.pop(_NUMBER, None)
        rest.pop(HELD, None)
        return rest

    for number, group in ours.items():
        group[_NUMBER] = number
    try:
        rest = walk(optimizer.state_dict(), (), _order(optimizer.param_groups, names), False)
    finally:
        for group in ours.values():
            del group[_NUMBER]
    return attrs.evolve(result, rest=rest)


def join(state: SplitState, optimizer: Optimizer, names: Mapping[int, str]) -> Any:
    """The argument for `load_state_dict` on this rank, from what `split` gave on any."""
    groups = groups_in(optimizer)
    at: dict[Path, dict[str, Entry]] = {}
    for name, entries in state.entries.items():
        for entry in entries:
            at.setdefault(entry.path, {})[name] = entry

    def packed(stored: list[Group], keyed_by: str) -> list[Group]:
        lives = [groups[group["params"]] for group in stored]
        keys = iter([held.keys()[keyed_by] for held in _order(lives, names)])
        return [
            group
            | {key: live[key] for key in (*MEMBERS, *_OF_THE_DEVICE) if key in live}
            | {"params": [next(keys) for _ in live["params"]]}
            for group, live in zip(stored, lives, strict=True)
        ]

    def build(value: Any, path: Path, order: list[_Held]) -> Any:
        if isinstance(value, dict):
            lists = [key for key in value if (*path, key) in state.group_lists]
            if lists:
                order = _order([groups[group["params"]] for group in value[lists[0]]], names)
        found = at.get(path, {})
        here = [(held, found[held.name]) for held in order if held.name in found] if found else []
        if type(value) in (list, tuple):
            built = [build(item, (*path, i), order) for i, item in enumerate(value)]
            return type(value)(built + [entry.value for _, entry in here])
        if not isinstance(value, dict):
            return value
        whole = copy.copy(value)
        for key, item in value.items():
            how = state.group_lists.get((*path, key))
            whole[key] = packed(item, how) if how else build(item, (*path, key), order)
        for held, entry in here:
            whole[held.keys()[entry.keyed_by]] = entry.value
        return whole

    return build(state.rest, (), _order(optimizer.param_groups, names))


def _order(groups: Sequence[Group], names: Mapping[int, str]) -> list[_Held]:
    """The tensors of these groups, numbered as torch numbers them."""
    tensors = [tensor for group in groups for tensor in group["params"]]
    return [_Held(names[id(tensor)], tensor, index) for index, tensor in enumerate(tensors)]


def _hashed(key: Any) -> Any:
    """A tensor hashes like its `id`, and cannot be compared with that."""
    return (Tensor, id(key)) if isinstance(key, Tensor) else key


def _is_like(value: Any, held: _Held) -> bool:
    """Whether `value` is, or directly has, a tensor with the shape of that parameter."""
    if isinstance(value, dict):
        value = [item for item in value.values() if isinstance(item, Tensor)]
    elif not isinstance(value, Tensor):
        return False
    return any(tensor.shape == held.tensor.shape for tensor in tensors_in(value))
