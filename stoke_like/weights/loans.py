"""Whole copies of sharded parameters, lent to a script that uses one outside a forward."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.weights.masters import widened
from stoke_like.weights.watch import CopyWatch

# The latest loans are kept up to this size, so that a few uses in a row cost one gather.
_BYTES_KEPT = 2**28


class Loans:
    """Lends whole master weights, and keeps them up to date for as long as the script has them.

    `at_hand` gives a parameter's gathered copy if there is one, which saves the communication.
    `on_edit` takes a loan that was written to. A collective or NumPy writes without a trace, so
    `on_use` takes any other that was used, with what this rank's part of it was before.
    """

    def __init__(
        self,
        table: ParameterTable,
        ranks: Communicator,
        at_hand: Callable[[ParameterEntry], Tensor | None],
        on_edit: Callable[[ParameterEntry, Tensor], None],
        on_use: Callable[[ParameterEntry, Tensor, Tensor], None],
    ) -> None:
        self._table, self._ranks = table, ranks
        self._at_hand, self._on_edit, self._on_use = at_hand, on_edit, on_use
        self._before_use: dict[str, Tensor] = {}
        self._loans: dict[str, CopyWatch] = {}
        # Oldest first. It decides whether to gather, so it must not depend on what a rank holds.
        self._kept: dict[str, int] = {}
        #: Since room was last made.
        self._lent_bytes = 0
        #: Whether some rank may hold a loan that the ranks have gathered. All ranks know this.
        self.were_gathered = False
        #: True during the optimizer's step, whose hooks must not be given an earlier copy.
        self.masters_are_changing = False

    def are_held(self) -> bool:
        """Whether the script still refers to any loan."""
        return any(loan.is_referred_to() for loan in self._loans.values())

    @torch.inference_mode(False)
    def lend(self, entry: ParameterEntry) -> CopyWatch:
        """The loan of a parameter. All ranks call it together, unless a copy is at hand."""
        name, copy = entry.name, None if self.masters_are_changing else self._at_hand(entry)
        if copy is None and (name not in self._kept or self.masters_are_changing):
            self._make_room()
            self._settle(name)
            self._kept[name] = self._fill(entry, self._gather(entry)).nbytes
        elif copy is not None and name not in self._loans:
            self._make_room()
            self._fill(entry, widened(entry, copy))
        if name not in self._before_use:
            self._before_use[name] = entry.shard.part_of(self._loans[name].tensor).clone()
        return self._loans[name]

    def values_of(self, name: str) -> Tensor | None:
        """The loan of a parameter, if there is one."""
        return self._loans[name].tensor if name in self._loans else None

    def settle(self) -> None:
        """Pass on the loans that were written to."""
        for name in self._loans:
            self._settle(name)

    def take_edited(self) -> dict[str, Tensor]:
        """The loans that were written to, which `settle` then does not pass on."""
        return {name: loan.tensor for name, loan in self._loans.items() if loan.take()}

    def follow(self, entry: ParameterEntry, whole: Tensor) -> None:
        """Bring a loan up to date with an edit of another copy."""
        if (loan := self._loans.get(entry.name)) is not None and loan.tensor is not whole:
            loan.tensor.data.copy_(widened(entry, whole))

    def outdated(self) -> list[str]:
        """After the masters have changed, drop or renew the loans. Returns those to `renew`."""
        self._kept.clear()
        self._before_use.clear()
        self.were_gathered = False
        self._loans = {name: loan for name, loan in self._loans.items() if loan.is_referred_to()}
        waiting = []
        for name in self._loans:
            if (copy := self._at_hand(self._table[name])) is None:
                waiting.append(name)
            else:
                self.follow(self._table[name], copy)
        return waiting

    def renew(self, names: Collection[str]) -> None:
        """Gather the parameters of which some rank holds a loan. All ranks call it together."""
        for name in names:
            whole = self._gather(self._table[name])
            if name in self._loans:
                self._fill(self._table[name], whole)

    def _gather(self, entry: ParameterEntry) -> Tensor:
        self.were_gathered = True
        with self._ranks.call(f"a use of the sharded parameter {entry.name!r}"):
            return self._table.gather_everywhere(entry, self._ranks)

    def _fill(self, entry: ParameterEntry, whole: Tensor) -> Tensor:
        if entry.name in self._loans:
            self._loans[entry.name].tensor.data.copy_(whole)
        else:
            self._loans[entry.name] = CopyWatch(entry.name, whole)
            self._lent_bytes += whole.nbytes
        return whole

    def _settle(self, name: str) -> None:
        loan, before = self._loans.get(name), self._before_use.pop(name, None)
        if loan is not None and loan.take():
            self._on_edit(self._table[name], loan.tensor)
        elif loan is not None and before is not None:
            self._on_use(self._table[name], loan.tensor, before)

    def _make_room(self) -> None:
        if self._lent_bytes <= _BYTES_KEPT and sum(self._kept.values()) <= _BYTES_KEPT:
            return
        while sum(self._kept.values()) > _BYTES_KEPT:
            del self._kept[next(iter(self._kept))]
        self.settle()
        self._lent_bytes = 0
        self._loans = {
            n: x for n, x in self._loans.items() if n in self._kept or x.is_referred_to()
        }
