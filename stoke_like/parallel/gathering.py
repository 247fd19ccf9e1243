"""What `gather` joins in a nest, and how the ranks' nests are matched.

Each rank describes its nest in an outline, which has the shapes of its tensors and the contents of
its lists. All decisions are taken from the outlines of all ranks, so they fall alike everywhere.
"""

import hashlib
import pickle
import warnings
from collections import UserList
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoke_like.errors import StokeError, StokeWarning
from stoke_like.parallel.joining import Form, GatherOptions, whole_form
from stoke_like.runtime.nests import parts_of, tensors_in, with_parts

#: The collective for one tensor. It also takes all ranks' forms, and the tensor's path.
Join = Callable[[Tensor, list[Form], str], Tensor]
_NUMBERS = (int, float, np.ndarray, np.number)
_LISTS = (list, tuple, UserList)
_PICKLE_ERRORS = (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError)


class _Part(NamedTuple):
    """One rank's description of one place in its nest."""

    #: "tensor", "container", "list" (of objects), "value", or "refused".
    kind: str
    #: In that order: a `Form`, the parts by key, the pickled items, a digest, or a message.
    content: Any
    left_out: bool = False
    #: For a list, the size of the batch that it belongs to, if that is known.
    rows: int | None = None
    #: Whether that list is a tuple.
    is_tuple: bool = False


class Contribution:
    """This rank's nest in one `gather`. Without `sent`, there is no other rank to pickle for."""

    def __init__(
        self,
        nest: Any,
        options: GatherOptions,
        leave_out: bool | Callable[[Any], bool],
        rows: int | None,
        *,
        sent: bool,
    ) -> None:
        self._nest = nest
        self._pad = options.pad
        self._keeps_graph = options.grad and torch.is_grad_enabled()
        self._leave_out = leave_out if callable(leave_out) else lambda _: leave_out
        self._sent = sent
        self._rows = next((len(tensor) for tensor in tensors_in(nest) if tensor.ndim), rows)
        self._own_only: list[str] = []
        self.outline = self._describe(nest, "x", in_object=False)

    def joined(self, outlines: list[_Part], join: Join) -> Any:
        """Return the nest with all ranks' rows."""
        _check(outlines, "x", self._pad)
        result = self._merge(self._nest, outlines, "x", join)
        if self._own_only:
            warnings.warn(
                f"gather cannot join {', '.join(self._own_only)}, which is neither a tensor nor a "
                f"list and may differ between the ranks, so each rank gets its own back. Put it in "
                f"a list, or leave it out.",
                StokeWarning,
                stacklevel=4,
            )
        return result

    def _describe(self, item: Any, path: str, *, in_object: bool) -> _Part:
        if isinstance(item, Tensor):
            left_out = self._leave_out(item)
            rows, *rest = item.shape or (1,)
            requires_grad = self._keeps_graph and item.requires_grad
            form = Form((0 if left_out else rows, *rest), item.dtype, item.is_cpu, requires_grad)
            return _Part("tensor", form, left_out)
        is_list = isinstance(item, _LISTS) and not hasattr(item, "_make")
        if is_list and next(tensors_in(item), None) is None and not _is_record(item):
            return self._describe_list(item, path, in_object=in_object)
        parts = parts_of(item)
        if parts is None:
            if isinstance(item, _NUMBERS) and not in_object:
                return _no_numbers(path)
            return _Part("value", _digest(item) if self._sent else "")
        in_object = in_object or not isinstance(item, (*_LISTS, dict))
        described = {
            key: self._describe(part, _path(path, item, key), in_object=in_object)
            for key, part in parts.items()
        }
        return _Part("container", described)

    def _describe_list(self, items: Any, path: str, *, in_object: bool) -> _Part:
        if items and not in_object and all(isinstance(item, _NUMBERS) for item in items):
            return _no_numbers(path)
        try:
            content = pickle.dumps(list(items)) if self._sent else list(items)
        except _PICKLE_ERRORS as error:
            return _Part("refused", f"gather cannot send {path} ({error}). Pass plain values.")
        return _Part("list", content, self._leave_out(items), self._rows, isinstance(items, tuple))

    def _merge(self, item: Any, parts: list[_Part], path: str, join: Join) -> Any:
        kind, content = parts[0][:2]
        if kind == "tensor":
            return join(torch.atleast_1d(item), [part.content for part in parts], path)
        if kind == "list":
            lists = [pickle.loads(p.content) if self._sent else p.content for p in parts]
            return type(item)(_joined_lists(lists, parts))
        if kind == "value":
            if content is None or any(part.content != content for part in parts):
                self._own_only.append(path)
            return item
        own = parts_of(item) or {}
        # In rank 0's order, so that ranks which filled a dict in different orders still pair up.
        merged = {
            key: self._merge(
                own[key], [p.content[key] for p in parts], _path(path, item, key), join
            )
            for key in content
        }
        return with_parts(item, {key: merged[key] for key in own})


def _is_record(items: Any) -> bool:
    """Whether `items` has a list beside something else, as in `gather((names, metadata))`.

    Only a tuple is taken so: in a list, that is one sample's answer beside another's None.
    """
    lists = sum(isinstance(item, (list, tuple)) for item in items)
    return isinstance(items, tuple) and 0 < lists < len(items)


def _joined_lists(lists: list[list[Any]], parts: list[_Part]) -> list[Any]:
    """Join the ranks' lists end to end, or item by item if each item is a column of the batch."""
    kept = [items for items, part in zip(lists, parts, strict=True) if not part.left_out]
    if not _hold_columns(lists, parts):
        return [item for items in kept for item in items]
    return [
        type(column)([value for items in kept for value in items[index]])
        for index, column in enumerate(lists[0])
    ]


def _hold_columns(lists: list[list[Any]], parts: list[_Part]) -> bool:
    """Whether each rank's list has an item for each field, and not one for each sample.

    `gather((names, texts))` is of that kind, and so is what torch's default collate function makes
    of samples that have several strings. The size of the batch tells, and failing that the types.
    """
    if len({len(items) for items in lists}) > 1 or not lists[0]:
        return False
    if any(type(item) not in (list, tuple) for items in lists for item in items):
        return False
    widths = [{len(item) for item in items} for items in lists]
    as_columns = all(width == {part.rows} for width, part in zip(widths, parts, strict=True))
    as_rows = all(len(lists[0]) == part.rows for part in parts)
    if as_columns != as_rows:
        return as_columns
    return parts[0].is_tuple or (as_columns and type(lists[0][0]) is tuple)


def _check(parts: list[_Part], path: str, pad: float | None) -> None:
    """Raise if the ranks' nests cannot be joined at `path`, before any tensor is sent."""
    for part in parts:
        if part.kind == "refused":
            raise TypeError(part.content)
    shapes = [(p.kind, set(p.content) if p.kind == "container" else None) for p in parts]
    if any(shape != shapes[0] for shape in shapes):
        found = [f"a {kind}" + (f" of {len(keys)}" if keys else "") for kind, keys in shapes]
        raise StokeError(
            f"gather needs the same number of tensors on every rank, under the same keys, but "
            f"{path} is {found}. Join each rank's list of tensors with torch.cat first."
        )
    if parts[0].kind == "container":
        for key in parts[0].content:
            _check([part.content[key] for part in parts], f"{path}[{key!r}]", pad)
    elif parts[0].kind == "tensor":
        whole_form([part.content for part in parts], pad, path)


def _no_numbers(path: str) -> _Part:
    return _Part(
        "refused", f"gather joins tensors. Wrap numbers and arrays in torch.as_tensor(): {path}."
    )


def _digest(value: Any) -> str | None:
    """Return what is equal on all ranks if `value` is, or None if that cannot be told."""
    try:
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    except _PICKLE_ERRORS:
        return None


def _path(path: str, container: Any, key: Any) -> str:
    return f"{path}[{key!r}]" if isinstance(container, (*_LISTS, Mapping)) else f"{path}.{key}"
