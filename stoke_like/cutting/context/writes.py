"""Noticing a write to a copy that one process would have made to the tensor itself.

A slice across positions is a view of a gathered copy, and a block's hidden states are a copy of
this rank's positions. The attribute `_version` is known for torch 2.11 to 2.14.
"""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage


def counting_writes(make: Callable[[], Tensor]) -> Tensor:
    """The copy that `make` returns. In inference mode torch would keep no count of its writes."""
    if not torch.is_inference_mode_enabled():
        return make()
    with torch.inference_mode(False), torch.no_grad():
        return make()


class WriteCount:
    """Tells whether a tensor or a view of it was written to, without keeping its memory."""

    def __init__(self, tensor: Tensor) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            self._alias = counting_writes(tensor.detach)
            self._alias.data = counting_writes(lambda: tensor.new_empty(0))
        self._at_first = self._alias._version
        self._base = weakref.ref(_base_of(tensor))

    def counts(self, tensor: Tensor) -> bool:
        """Whether `tensor` is the one that is watched, or a view of it."""
        return _base_of(tensor) is self._base()

    @property
    def has_grown(self) -> bool:
        """Whether there was a write since this was made."""
        return self._alias._version != self._at_first


class GatheredViews:
    """The views that were handed out of gathered copies, by the memory that each stands for."""

    def __init__(self) -> None:
        self._counts = weakref.WeakKeyDictionary[UntypedStorage, list[WriteCount]]()

    def note(self, own: Tensor, gathered: Tensor, results: Iterable[Tensor]) -> None:
        """Watch `gathered`, the whole of `own`, if an operation's results have a view of it."""
        if any(_base_of(result) is _base_of(gathered) for result in results):
            self._counts.setdefault(own.untyped_storage(), []).append(WriteCount(gathered))

    def forget(self, own: Tensor, view: Tensor) -> None:
        """Stop watching `view`, which is being assigned to `own`, as in `x[:, 0] += 1`."""
        if counts := self._of(own):
            counts[:] = [count for count in counts if not count.counts(view)]

    def has_missed_a_write(self, own: Tensor) -> bool:
        """Whether a view that stands for `own`'s memory was written to."""
        return any(count.has_grown for count in self._of(own))

    def _of(self, own: Tensor) -> list[WriteCount]:
        return self._counts.get(own.untyped_storage(), []) if self._counts else []


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
