"""Following a script's edits of the weights, under backends that shard the parameters.

There the script sees only passing copies: those that the library gathers, and loans. Each rank
writes its own part of an edited copy to its masters, before the copy is freed.
"""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from stoke_like.parallel.parameters import ParameterEntry
from stoke_like.training.update import NO_SIGNALS, Signal
from stoke_like.weights.edits import EDITED, Homes, WatchedEdits
from stoke_like.weights.loans import Loans
from stoke_like.weights.masters import widened
from stoke_like.weights.watch import CopyWatch


class Gatherer(Protocol):
    """What a sharding backend tells of its library's copies."""

    def gathered_copy(self, entry: ParameterEntry) -> Tensor | None:
        """The whole values that the next forward would read, if they are gathered now."""

    def master_written(self, entry: ParameterEntry) -> None:
        """Make later gathers bring the values that were just written to this rank's master."""


class ShardedEdits(WatchedEdits):
    """Edits where a rank holds only a part of each parameter."""

    def __init__(self, homes: Homes, gatherer: Gatherer) -> None:
        super().__init__(homes)
        self._gatherer = gatherer
        self._copies: dict[str, CopyWatch] = {}
        #: Inside `unsharded`, the parameters that this rank has edited there.
        self._unsharded: set[str] | None = None
        #: There, the 16-bit memory of the copies that were widened.
        self._narrow: dict[str, Tensor] = {}
        self.loans = Loans(
            self._table,
            homes.mesh.shard,
            gatherer.gathered_copy,
            self.write_back,
            self._keep_changes,
        )
        #: The trained parameters that were given an earlier `.data`, since the last forward.
        self.restored: list[str] = []
        homes.undo.callback(self._copies.clear)

    def watch_copy(self, entry: ParameterEntry, tensor: Tensor) -> CopyWatch:
        """Watch the tensor in which the library shows a gathered parameter."""
        watch = self._copies.get(entry.name)
        if watch is None or watch.tensor is not tensor:
            watch = self._copies[entry.name] = CopyWatch(entry.name, tensor)
        return watch

    def settle_copies(self, watches: Iterable[CopyWatch] | None = None) -> None:
        """Write these gathered copies back, or all, if they were edited."""
        watches = self._copies.values() if watches is None else watches
        with torch._C.DisableTorchFunctionSubclass():
            edited = list(filter(CopyWatch.take, watches))
        for watch in edited:
            entry = self._table[watch.name]
            if self._unsharded is not None:
                self._unsharded.add(entry.name)
            elif (copy := self._gatherer.gathered_copy(entry)) is not None:
                self.write_back(entry, copy)

    def settle_copy(self, entry: ParameterEntry) -> None:
        """Write one parameter's gathered copy back, if it was edited."""
        if entry.name in self._copies:
            self.settle_copies([self._copies[entry.name]])

    def write_back(self, entry: ParameterEntry, whole: Tensor) -> None:
        self._write_whole(entry, whole)
        self._edited.add(entry.name)
        self._check.record(entry.name, whole)

    def lend(self, entry: ParameterEntry) -> Tensor:
        """A parameter's whole values, for a script to read or edit outside a forward."""
        self.settle_copy(entry)
        loan = self.loans.lend(entry)
        loan.on_restore = self.note_restored
        return loan.lend(requires_grad=entry.parameter.requires_grad)

    def note_restored(self, name: str) -> None:
        """Record that the script has assigned an earlier `.data` to this parameter."""
        if self._table[name].parameter.requires_grad:
            self.restored.append(name)

    def shard_edited(self, entry: ParameterEntry, numbers: Tensor) -> None:
        """Take note of an element-wise edit of this rank's master, made with these `numbers`."""
        self._edited.add(entry.name)
        self._check.record(entry.name, numbers)
        self._gatherer.master_written(entry)

    @contextlib.contextmanager
    def unsharded(self, *, widen: bool) -> Iterator[None]:
        """A context for while all parameters are gathered. Edits are written back at its end.

        With `widen`, a 16-bit copy becomes fp32 when its `.data` is used. So an adapter that is
        merged and unmerged leaves no rounding behind.
        """
        self._unsharded = set()
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_unsharded", None)
            for watch in self._copies.values() if widen else ():
                watch.before_access = partial(self._widen, watch, stack)
                stack.callback(setattr, watch, "before_access", None)
            try:
                yield
            except Exception:
                # The other ranks may not be here. The next comparison sees if their edits differ.
                self.settle_copies()
                for name in self._unsharded or ():
                    self.write_back(self._table[name], self._copies[name].tensor)
                raise
            with self._ranks.call("the end of unsharded()"):
                self.settle_together()

    def overwrite(self, entry: ParameterEntry, whole: Tensor) -> None:
        super().overwrite(entry, whole)
        if self._unsharded is not None:
            self._unsharded.discard(entry.name)

    def take_edited_loans(self) -> dict[str, Tensor]:
        return self.loans.take_edited()

    def masters_replaced(self) -> None:
        super().masters_replaced()
        self.loans.renew(self._union(self.loans.outdated()))

    def signals(self) -> frozenset[Signal]:
        # A loan that this rank has taken alone may need the others to be renewed.
        return super().signals() or (EDITED if self.loans.are_held() else NO_SIGNALS)

    def before_step(self) -> None:
        super().before_step()
        self.loans.masters_are_changing = True

    def after_step(self) -> None:
        self.loans.settle()
        self.loans.masters_are_changing = False
        super().after_step()

    def _follow_update(self, signals: frozenset[Signal]) -> None:
        all_know = self.loans.were_gathered or Signal.WEIGHTS_EDITED in signals
        waiting = self.loans.outdated()
        if all_know:
            with self._ranks.call("the renewal of parameters that the script holds"):
                self.loans.renew(self._union(waiting))
        self._forget_writes()

    def _settle_model(self) -> None:
        self.settle_copies()
        self.loans.settle()

    @torch.no_grad()
    def _keep_changes(self, entry: ParameterEntry, loan: Tensor, before: Tensor) -> None:
        """Write the elements of a loan that differ from `before`, without asking if any do."""
        master, part = entry.shard.master.data, entry.shard.part_of(loan)
        master.copy_(torch.where(part == before, master.to(part.device), part))
        if (copy := self._gatherer.gathered_copy(entry)) is not None and not self.in_step:
            copy.data.copy_(loan.view(copy.shape))
        self._gatherer.master_written(entry)

    def _count(self, names: list[str]) -> bool:
        # One rank may have made the edit, and broadcast it to the others.
        for name in set(names) - self._edited:
            if (loan := self.loans.values_of(name)) is not None:
                self._check.record(name, loan)
        return super()._count(names)

    def _excuse(self, name: str) -> None:
        if name in self._copies:
            self._copies[name].take()

    def _settle_unsharded(self) -> None:
        if (own := self._unsharded) is None:
            return
        names = self._union(own)
        self._unsharded = set()
        if not names:
            return
        # Where only some ranks have edited, they must have undone it, as with a merged adapter.
        by_some = self._union(set(names) - own)
        self._check.compare({name: self._without_widening(name) for name in by_some}, exactly=True)
        copies = {name: self._copies[name].tensor for name in names if name not in by_some}
        self._check.compare(copies)
        for name, copy in copies.items():
            self._write_whole(self._table[name], copy)

    def _without_widening(self, name: str) -> Tensor:
        """A gathered copy as edited, less what only this rank knows of its exact values."""
        copy, narrow = self._copies[name].tensor.data, self._narrow.get(name)
        return copy if narrow is None else copy - widened(self._table[name], narrow) + narrow

    def _compare_replicas(self) -> None:
        masters = {name: entry.shard.master for name, entry in self._table.items()}
        self._check.compare(masters, self._homes.mesh.replicate, exactly=True)

    def _whole(self, entry: ParameterEntry) -> Tensor:
        with self._ranks.call(f"the gather of {entry.name!r}"):
            return self._table.gather_everywhere(entry, self._homes.mesh.shard)

    def _write_whole(self, entry: ParameterEntry, whole: Tensor) -> None:
        copy = self._gatherer.gathered_copy(entry)
        self._writer.write(entry, whole)
        if copy is not None and copy.data_ptr() != whole.data_ptr():
            copy.data.copy_(whole.data.view(copy.shape))
        self.loans.follow(entry, whole)
        self._gatherer.master_written(entry)

    def _widen(self, watch: CopyWatch, stack: contextlib.ExitStack) -> None:
        entry, narrow = self._table[watch.name], watch.tensor.data
        watch.before_access = None
        self.settle_copies([watch])
        if narrow.dtype != entry.shard.master.dtype and entry.name not in (self._unsharded or ()):
            watch.swap_memory(widened(entry, narrow))
            self._narrow[entry.name] = narrow
            stack.callback(lambda: watch.swap_memory(self._narrow.pop(entry.name)))
