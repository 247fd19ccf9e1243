"""Following a script's edits of the weights, under backends that keep the model whole."""

from torch import Tensor

from stoke_like.errors import StokeError
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.training.update import Signal
from stoke_like.weights.edits import Homes, WatchedEdits
from stoke_like.weights.watch import WriteWatch


class WholeModelEdits(WatchedEdits):
    """Edits where every rank holds the whole model."""

    def __init__(self, homes: Homes) -> None:
        super().__init__(homes)
        self._watches = {
            name: self._watch(
                name, e.parameter, pinned=e.aliased_by_backend or e.overwritten_from_master
            )
            for name, e in self._table.items()
        }
        self._parameters = list(self._watches.values())
        self._overwritten = [e for e in self._table.trainable if e.overwritten_from_master]

    @staticmethod
    def are_needed(table: ParameterTable, mesh: Mesh) -> bool:
        """Whether any weight has a second home."""
        entries = table.values()
        separate = any(e.aliased_by_backend or e.overwritten_from_master for e in entries)
        return separate or mesh.world.size > 1

    def take_optimizers_edits(self) -> bool:
        # A master may be the parameter itself, on the one rank that updates it.
        return bool(self.take_master_edits() + sum(map(WriteWatch.take, self._parameters)))

    def write_back(self, entry: ParameterEntry, whole: Tensor) -> None:
        entry.parameter.data.copy_(whole)
        self._watches[entry.name].count_as_written()
        self._settle_model()

    def after_step(self) -> None:
        super().after_step()
        for entry in self._overwritten:
            if self._watches[entry.name].take():
                raise StokeError(
                    f"Parameter {entry.name!r} was edited during the optimizer's step, when the "
                    f"model does not have the new weights yet. Edit it after s.step()."
                )

    def _follow_update(self, signals: frozenset[Signal]) -> None:
        # The update has written to the trained parameters. Only the script writes to the others.
        for entry in self._table.trainable:
            self._excuse(entry.name)
        self._settle_model()
        self._forget_writes()

    def _settle_model(self) -> None:
        for watch in filter(WriteWatch.take, self._parameters):
            entry = self._table[watch.name]
            if entry.overwritten_from_master:
                self._writer.write(entry, entry.parameter)
            if self._ranks.size > 1:
                self._edited.add(watch.name)

    def _excuse(self, name: str) -> None:
        self._watches[name].take()

    def _count(self, names: list[str]) -> bool:
        # Only now, since one rank may swap other weights in for an evaluation, and out again.
        for name in names:
            self._check.record(name, self._table[name].parameter)
        return super()._count(names)

    def _compare_replicas(self) -> None:
        self._check.compare({name: entry.parameter for name, entry in self._table.items()})

    def _whole(self, entry: ParameterEntry) -> Tensor:
        return entry.parameter.data

    def _write_whole(self, entry: ParameterEntry, whole: Tensor) -> None:
        if entry.piece is not None:
            entry.parameter.data.copy_(whole)
        if entry.overwritten_from_master:
            self._writer.write(entry, whole, quietly=True)
