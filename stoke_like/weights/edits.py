"""Following a script's edits of the weights.

A weight may have three homes: the parameter that the forward reads, a separate master that the
optimizer updates, and the other ranks' replicas. An edit of one has to reach the others.
"""

import abc
import contextlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.training.update import NO_SIGNALS, Signal, StepResult, UpdateHook
from stoke_like.weights.masters import MasterWriter
from stoke_like.weights.replicas import Repeats, ReplicaCheck, differing_error
from stoke_like.weights.row_norms import RowNorms
from stoke_like.weights.watch import WriteWatch

EDITED = frozenset({Signal.WEIGHTS_EDITED})
# Ranks compare all their weights after the first update, and then once in so many.
_UPDATES_BETWEEN_COMPARISONS = 100


@attrs.frozen
class Homes:
    """Where a run's weights are."""

    module: nn.Module
    table: ParameterTable
    mesh: Mesh
    #: Brings the module up to date with the masters. It may communicate.
    copy_masters_to_model: Callable[[], None]
    #: Whether a rank may see the others' weights rounded to 16 bits.
    rounded: bool
    undo: ExitStack


class Uncut(Protocol):
    """The whole parameters that `unsharded` shows in place of those that are cut."""

    def settle_together(self) -> None:
        """Carry their edits to the pieces. All ranks call it together."""

    def renew(self) -> None:
        """Give them the masters' values. All ranks call it together."""

    def excuse(self, name: str) -> None:
        """Ignore the writes to this one so far."""

    def hidden(self) -> AbstractContextManager[Any]:
        """A context in which the layers have their pieces again, for a library that looks there."""


class WeightEdits(UpdateHook):
    """What the facade calls so that edits of the weights hold.

    This class does nothing, which is right where each weight has one home.
    """

    #: Inside `unsharded(write=True)`, what gives all ranks rank 0's edits so far.
    share_rewritten: Callable[[], None] | None = None
    #: Whether the model may show weights rounded to 16 bits, even in a wider type.
    shows_rounded = False
    #: It is there inside `unsharded`, under tensor parallelism.
    uncut: Uncut | None = None

    def settle(self) -> None:
        """Carry the edits so far to this rank's other copies of the weights."""

    def settle_for_forward(self) -> None:
        """Like `settle`, but only as far as the next forward needs it."""

    def settle_together(self) -> None:
        """Like `settle`, before the masters are read. All ranks call it together."""
        if self.share_rewritten is not None:
            self.share_rewritten()
        if self.uncut is not None:
            self.uncut.settle_together()

    def overwrite(self, entry: ParameterEntry, whole: Tensor) -> None:
        """Give the other homes the values that the model shows, which all ranks have in common."""

    def take_uncut_edit(self, name: str, whole: Tensor) -> None:
        """Give a cut parameter its piece of a whole copy that all ranks have edited."""

    def take_edited_loans(self) -> dict[str, Tensor]:
        """The lent copies that were written to, by name. The caller passes their values on."""
        return {}

    def publish(self, cause: str) -> None:
        """Give the model the masters' values. All ranks call it together."""

    def compare(self) -> None:
        """Raise if the ranks' weights differ. All ranks call it together."""

    @contextlib.contextmanager
    def replacing_masters(self) -> Iterator[None]:
        """A context for a load, which writes to all homes. All ranks enter it together."""
        self.settle()
        try:
            yield
        finally:
            self._forget_writes()
        self.masters_replaced()

    def masters_replaced(self) -> None:
        """Record that all homes have the masters' values. All ranks call it together."""
        self._forget_writes()
        if self.uncut is not None:
            self.uncut.renew()

    def _forget_writes(self) -> None:
        """Take the writes so far for the package's own."""


class WatchedEdits(WeightEdits, abc.ABC):
    """Edits where a weight has several homes. Subclasses add how the model shows its weights."""

    def __init__(self, homes: Homes) -> None:
        mesh = homes.mesh
        self._homes, self._table, self._ranks = homes, homes.table, mesh.world
        self._cut = {name for name, entry in self._table.items() if entry.piece is not None}
        repeats = Repeats(self._table.keys() - self._cut, mesh.tensor, mesh.world)
        self._check = ReplicaCheck(
            mesh.gradient, rounded=homes.rounded, repeats=repeats if mesh.tensor.size > 1 else None
        )
        self._writer, self.shows_rounded = MasterWriter(), homes.rounded
        self._row_norms = RowNorms(
            homes.module, homes.table, self._ranks, self._settle_model, self._excuse, homes.undo
        )
        #: The parameters that this rank has edited since the last update.
        self._edited: set[str] = set()
        self._updates = 0
        #: Whether `_follow_update` has run for the update that is under way.
        self._has_followed = False
        #: Whether the optimizer's step is running.
        self.in_step = False
        self._keep_own_hooks_last: list[Callable[[], None]] = []
        #: What else each `settle` calls, to refuse an edit that cannot be carried over.
        self.checks: list[Callable[[], None]] = []
        separate = [e for e in self._table.trainable if e.shard.master is not e.parameter]
        self._masters = [self._watch_master(entry) for entry in separate if entry.shard.size]
        #: Whether, on any rank, the optimizer holds something else than the model's parameters.
        self.has_separate_masters = bool(separate) or homes.mesh.shard.size > 1

    def settle_for_forward(self) -> None:
        if self.has_separate_masters:
            self.settle()

    def settle(self) -> None:
        for check in self.checks:
            check()
        self._settle_model()
        if self.take_master_edits():
            self.publish("an edit of the optimizer's parameters")

    def settle_together(self) -> None:
        super().settle_together()
        self.settle()
        self._settle_unsharded()
        self._share_row_norms()

    def overwrite(self, entry: ParameterEntry, whole: Tensor) -> None:
        entry = self._table[entry.name]
        if entry.piece is not None and self.uncut is not None:
            self.uncut.excuse(entry.name)
            whole = entry.piece.read(whole)
        self._write_whole(entry, whole)
        self._excuse(entry.name)

    def take_uncut_edit(self, name: str, whole: Tensor) -> None:
        entry = self._table[name]
        assert entry.piece is not None
        self.write_back(entry, entry.piece.read(whole))

    def take_master_edits(self) -> bool:
        """Whether this rank's masters were edited since the last call."""
        return bool(sum(map(WriteWatch.take, self._masters)))

    def take_optimizers_edits(self) -> bool:
        """Like `take_master_edits`, right after a method of the optimizer."""
        return self.take_master_edits()

    def publish(self, cause: str) -> None:
        with self._ranks.call(cause):
            self._homes.copy_masters_to_model()
            self.masters_replaced()

    def _forget_writes(self) -> None:
        self.take_optimizers_edits()

    def compare(self) -> None:
        self._count(self._union(self._edited))
        self._check.compare_records()
        self._compare_replicas()
        self._writer.warn_if_rounded()

    def signals(self) -> frozenset[Signal]:
        self.settle()
        return EDITED if self._edited else NO_SIGNALS

    def before_update(self, signals: frozenset[Signal]) -> None:
        self.settle_together()
        if Signal.WEIGHTS_EDITED in signals and self._count(self._union(self._edited)):
            self._check.compare_records()

    def follow_step_hooks(self, optimizer: Optimizer) -> None:
        """Settle what the script's hooks on the optimizer have edited, before it steps."""
        handle = optimizer.register_step_pre_hook(lambda *_: self._settle_model())
        self._homes.undo.enter_context(handle)
        hooks: Any = optimizer._optimizer_step_pre_hooks
        self._keep_own_hooks_last.append(partial(hooks.move_to_end, handle.id))

    def before_step(self) -> None:
        self.in_step = True
        for move_to_end in self._keep_own_hooks_last:
            move_to_end()

    def after_step(self) -> None:
        self.in_step = False

    def before_scheduler(self, signals: frozenset[Signal]) -> None:
        self._follow_update(signals)
        self._has_followed = True

    def after_update(self, result: StepResult, signals: frozenset[Signal]) -> None:
        if self._has_followed:
            # Any write since then is the scheduler's.
            self._settle_model()
        else:
            self._follow_update(signals)
        self._has_followed = False
        self._updates += 1
        if self._ranks.size > 1 and self._updates % _UPDATES_BETWEEN_COMPARISONS == 1:
            with self._ranks.call("the comparison of replicas"):
                self.compare()

    @abc.abstractmethod
    def _follow_update(self, signals: frozenset[Signal]) -> None:
        """Take the update's writes for the package's own, and renew what they have outdated."""

    @abc.abstractmethod
    def _settle_model(self) -> None:
        """Write the edits of the model's own tensors to the masters, and add them to `_edited`."""

    @abc.abstractmethod
    def _excuse(self, name: str) -> None:
        """Ignore the writes to this parameter since the model was last settled."""

    @abc.abstractmethod
    def _compare_replicas(self) -> None:
        """Compare what the ranks hold in common."""

    @abc.abstractmethod
    def _whole(self, entry: ParameterEntry) -> Tensor:
        """A parameter's whole values, in a tensor that `_write_whole` takes. It may communicate."""

    @abc.abstractmethod
    def _write_whole(self, entry: ParameterEntry, whole: Tensor) -> None:
        """Make `whole`, which is the same on all ranks, the parameter's value."""

    @abc.abstractmethod
    def write_back(self, entry: ParameterEntry, whole: Tensor) -> None:
        """Take a copy that the script has edited for the parameter's value."""

    def _settle_unsharded(self) -> None:
        """Write back the edits of a model that is gathered for now. All ranks call it together."""

    def _count(self, names: list[str]) -> bool:
        """Close the record of the edits that some rank has made. Returns whether to compare it."""
        # The pieces cannot be compared, but an edit of one alone is no edit of the parameter.
        cut = self._cut.intersection(names)
        by_some = self._union(cut - self._edited) if cut else []
        self._edited.clear()
        if by_some:
            raise differing_error(by_some)
        return self._check.count(names)

    def _union(self, names: Collection[str]) -> list[str]:
        """The names that any rank passes, in the model's order."""
        return union(self._ranks, self._table, names)

    def _share_row_norms(self) -> None:
        for entry, renormalize in self._row_norms.take():
            whole = self._whole(entry)
            renormalize(whole)
            self._write_whole(entry, whole)

    def _watch_master(self, entry: ParameterEntry) -> WriteWatch:
        # Optimizers choose their batched kernels by the exact class, and accept this one.
        if type(entry.shard.master) is Tensor:
            entry.shard.master.__class__ = nn.Parameter
        return self._watch(entry.name, entry.shard.master, pinned=True)

    def _watch(self, name: str, tensor: Tensor, *, pinned: bool) -> WriteWatch:
        watch = WriteWatch(name, tensor, pinned=pinned)
        self._homes.undo.callback(watch.close)
        return watch


def union(ranks: Communicator, among: Collection[str], names: Collection[str]) -> list[str]:
    """Those of `among` that any rank passes in `names`. All ranks call it together."""
    flags = torch.tensor([name in names for name in among], device="cpu").int()
    with ranks.call("an exchange of edited parameters"):
        ranks.sum_on_host(flags)
    return [name for name, flag in zip(among, flags.tolist(), strict=True) if flag]
