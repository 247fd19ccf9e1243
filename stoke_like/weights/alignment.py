"""Keeping the tensor ranks' uncut parameters the same to the last bit, where pieces are uneven.

A gradient's place in a bucket decides the order in which three or more ranks are summed. Uneven
pieces give an uncut parameter another place on each tensor rank, and so another rounding. Its
replicas would then compute other activations, and drift further apart.
"""

from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.training.update import Signal, StepResult, UpdateHook
from stoke_like.weights.edits import WeightEdits


class Alignment(UpdateHook):
    """Gives the `tensor` ranks their first one's uncut parameters after each update."""

    def __init__(
        self, table: ParameterTable, mesh: Mesh, edits: WeightEdits, *, is_sharded: bool
    ) -> None:
        self._entries = [entry for entry in table.trainable if entry.piece is None]
        self._ranks, self._edits, self._is_sharded = mesh.tensor, edits, is_sharded

    def after_update(self, result: StepResult, signals: frozenset[Signal]) -> None:
        with self._ranks.call(name := "the alignment of uncut parameters"):
            if self._is_sharded:
                self._ranks.copy_from_main([entry.shard.master for entry in self._entries])
                self._edits.publish(name)
                return
            # Not the masters: ZeRO's flat partitions divide them differently on each tensor rank.
            self._ranks.copy_from_main([entry.parameter for entry in self._entries])
            for entry in self._entries:
                self._edits.overwrite(entry, entry.parameter.data)
