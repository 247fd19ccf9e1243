"""Noticing that a script has written to a parameter, by any of torch's means.

An in-place operation raises the tensor's version. One on `.data` does not, and neither does an
assignment to `.data`, so that attribute is replaced by a property, from the first watch on. It
behaves as usual for every tensor that is not watched.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.runtime.callers import called_by_a_library
from stoke_like.runtime.torch_internals import memory_id, storage_users
from stoke_like.weights.reading import with_whole_values
from stoke_like.weights.refusals import other_form_error, overwritten_error, tied_error

_DATA: Any = vars(torch._C.TensorBase)["data"]
_watches: "weakref.WeakValueDictionary[int, WriteWatch]" = weakref.WeakValueDictionary()
# By the id of what `.data` has returned for any watched tensor.
_aliases: "weakref.WeakValueDictionary[int, _Alias]" = weakref.WeakValueDictionary()
_backups: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
_ALIASES_KEPT = 16
_LENT_BY = "_lent_by"


class WriteWatch:
    """Tells whether `tensor`, which shows the parameter `name`, has been written to.

    With `pinned` its memory must stay where it is, because a library has views of it. An
    assignment to `.data` then holds until the next `take`, which copies the values home. Copying
    at once would overwrite what autograd has saved, if the script swaps the old memory back in.
    """

    def __init__(self, name: str, tensor: Tensor, *, pinned: bool) -> None:
        self.name = name
        self.tensor = tensor
        #: Called before the script gets `.data` or assigns it.
        self.before_access: Callable[[], None] | None = None
        #: Called before a library gives the tensor other memory, with the new value.
        self.before_move: Callable[[Tensor], None] | None = None
        #: Called when the script assigns an earlier `.data`, after its memory was overwritten.
        self.on_restore: Callable[[str], None] | None = None
        self._pinned = pinned
        #: The pinned memory, while the tensor has other.
        self._home: Tensor | None = None
        self._version = tensor._version
        self._written = self._was_assigned = False
        self._aliases: list[_Alias] = []
        if type(tensor) is Tensor:
            tensor.__class__ = _WatchedTensor
        if "data" not in vars(nn.Parameter):
            nn.Parameter.data = _WATCHED_DATA  # type: ignore[assignment]
            nn.Parameter.set_ = _set  # type: ignore[assignment,method-assign]
        _watches[id(tensor)] = self

    def take(self) -> bool:
        """Whether it was written to since the last call."""
        if self._home is not None:
            self._return_home(self._home)
        if self._aliases:
            self._check_aliases()
        version = self.tensor._version
        written, self._written = self._written or version != self._version, False
        self._version = version
        return written

    def is_referred_to(self) -> bool:
        """Whether any tensor other than the watched one still shares its memory."""
        return storage_users(self.tensor) > 1 + len(self._aliases)

    def lend(self, *, requires_grad: bool) -> Tensor:
        """Another tensor of the same memory, whose writes this watch notices too."""
        lent = self.tensor.detach().requires_grad_(requires_grad)
        vars(lent)[_LENT_BY] = self
        return lent

    def swap_memory(self, value: Tensor) -> None:
        """Give the tensor other memory, which does not count as a write."""
        self._check_aliases()
        self._aliases.clear()
        self._home = None
        _DATA.__set__(self.tensor, value)

    def count_as_written(self) -> None:
        """Make the next `take` true, after a write that leaves no trace."""
        self._written = True

    def close(self) -> None:
        """Stop watching."""
        if _watches.get(id(self.tensor)) is self:
            del _watches[id(self.tensor)]

    def read_data(self) -> Tensor:
        """What the script gets for `tensor.data`."""
        if self.before_access:
            self.before_access()
        if len(self._aliases) >= _ALIASES_KEPT:
            self._check_aliases()
        counter = _DATA.__get__(self.tensor)
        given: Tensor = counter.detach()
        self._aliases.append(_Alias(counter, given, self.name))
        return given

    def assign_data(self, value: Tensor) -> None:
        """Do for the script what `tensor.data = value` does."""
        if self.before_access:
            self.before_access()
        home = _DATA.__get__(self.tensor) if self._home is None else self._home
        if not (self._pinned and isinstance(value, Tensor) and form_of(value) == form_of(home)):
            self._replace_memory(value)
            return
        other = _aliases.get(id(value))
        if other is not None and other.given() is value and other.name != self.name:
            raise tied_error(self.name, other.name)
        if self.on_restore and is_backup(value):
            self.on_restore(self.name)
        is_home = type(value) in _PLAIN and value.is_set_to(home)
        if is_home:
            self._refuse_if_overwritten(value)
        _DATA.__set__(self.tensor, value)
        self._home = None if is_home else home

    def _replace_memory(self, value: Tensor) -> None:
        old = _DATA.__get__(self.tensor)
        is_alike = type(value) in _PLAIN and form_of(value) == form_of(old)
        # DDP scrambles a gradient once the strides change, as they do with a factor of linalg.qr.
        if is_alike and value.layout == old.layout and value.stride() != old.stride():
            value = torch.empty_like(old).copy_(value.detach())
        _DATA.__set__(self.tensor, value)
        self._written = True

    @torch.no_grad()
    def _return_home(self, home: Tensor) -> None:
        value, self._home = _DATA.__get__(self.tensor), None
        _DATA.__set__(self.tensor, home)
        # A library may have freed it since, after a checkpoint's second forward.
        if home.untyped_storage().nbytes() < home.nbytes:
            return
        if memory_id(value) == memory_id(home):
            value = value.clone()
        # In plain torch an earlier `.data` keeps the old values, and scripts restore from it.
        for alias in self._aliases:
            if (given := alias.given()) is not None:
                is_earlier = given.is_set_to(home)
                _DATA.__set__(given, home.clone() if is_earlier else home)
                if is_earlier:
                    mark_as_backup(given)
        self._aliases = [a for a in self._aliases if not is_backup(a.given())]
        home.copy_(value)
        self._written = self._was_assigned = True

    def _refuse_if_overwritten(self, value: Tensor) -> None:
        """Refuse to restore from a `detach()`, which an assignment in between has overwritten."""
        is_known = value is self.tensor or any(a.given() is value for a in self._aliases)
        if self._was_assigned and not is_known:
            raise overwritten_error(self.name)

    def _check_aliases(self) -> None:
        for alias in self._aliases:
            self._written |= alias.take()
        # The last one stays, since a `detach()` of it may live on.
        self._aliases[:-1] = [alias for alias in self._aliases[:-1] if alias.given() is not None]


class CopyWatch(WriteWatch):
    """A watch on a passing copy of a parameter, which cannot take another shape, type or device."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        super().__init__(name, tensor, pinned=True)

    def _replace_memory(self, value: Tensor) -> None:
        raise other_form_error(self.name)


def mark_as_backup(alias: Tensor) -> None:
    """Record that a `.data` was given a copy of its values, before an assignment overwrote them."""
    _backups[id(alias)] = alias


def is_backup(tensor: Tensor | None) -> bool:
    """Whether `mark_as_backup` was given this tensor."""
    return id(tensor) in _backups


def watch_of(tensor: Tensor) -> WriteWatch | None:
    """The watch that is on this tensor, or that has lent it."""
    return _watches.get(id(tensor)) or lender_of(tensor)


def lender_of(tensor: Tensor) -> WriteWatch | None:
    """The watch that has lent this tensor, if one has."""
    return vars(tensor).get(_LENT_BY)


def form_of(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    """A tensor's shape, type and device."""
    return tensor.shape, tensor.dtype, tensor.device


class _Alias:
    """One result of `.data`. `counter` shares its version, and outlives it."""

    __slots__ = ("__weakref__", "_counter", "_version", "given", "name")

    def __init__(self, counter: Tensor, given: Tensor, name: str) -> None:
        self._counter, self._version = counter, _version_of(counter)
        self.given = weakref.ref(given)
        self.name = name
        _aliases[id(given)] = self

    def take(self) -> bool:
        before, self._version = self._version, _version_of(self._counter)
        return before != self._version


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _read_data(tensor: Tensor) -> Any:
    watch = _watches.get(id(tensor))
    if watch is None or called_by_a_library():
        return _DATA.__get__(tensor)
    return watch.read_data()


def _assign_data(tensor: Tensor, value: Tensor) -> None:
    watch = _watches.get(id(tensor))
    if not called_by_a_library():
        value = with_whole_values(value)
        if watch is not None:
            watch.assign_data(value)
            return
    if watch is not None and watch.before_move:
        watch.before_move(value)
        watch.swap_memory(value)
    else:
        _DATA.__set__(tensor, value)


def _set(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`set_`, with which a parametrized weight is assigned. torch's would cut off DDP's hooks."""
    watch = _watches.get(id(tensor))
    is_assignment = len(args) == 1 and isinstance(args[0], Tensor) and not kwargs
    if watch is None or not is_assignment or called_by_a_library():
        return Tensor.set_(tensor, *args, **kwargs)
    watch.assign_data(args[0].detach())
    return tensor


_WATCHED_DATA = property(_read_data, _assign_data)


class _WatchedTensor(Tensor):
    """A tensor that stands where a parameter stood. Only its `.data` differs from a plain one's."""

    __slots__ = ()
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    data = _WATCHED_DATA


_PLAIN = (Tensor, nn.Parameter, _WatchedTensor)
