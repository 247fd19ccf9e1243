"""Giving a model its whole weights back, if the set-up fails after they were cut."""

from torch import Tensor, nn

from stoke_like.facade import ownership
from stoke_like.facade.run import Run
from stoke_like.pretrained.pending import is_pending


class WayBack:
    """Keeps the whole values that the cut parameters came with, until the set-up has succeeded.

    A weight that is not read yet, or on the meta device, has none. And a backend that shards
    parameters is there to free them. Such a model stays cut, and no later Stoke takes it.
    """

    def __init__(self, run: Run, layers: list[nn.Module]) -> None:
        self._layers = layers
        self._cut = [entry for entry in run.table.values() if entry.piece is not None]
        self._wholes: dict[str, Tensor] = {
            entry.name: entry.original.data
            for entry in self._cut
            if not (run.status.shards_parameters or entry.original.is_meta)
            and not is_pending(entry.original)
        }
        run.undo.callback(self._restore)

    def give_up(self) -> None:
        """Free the whole values. The model stays cut, even after its run has closed."""
        self._wholes, self._cut = {}, []
        ownership.mark_sharded(self._layers)

    def _restore(self) -> None:
        for entry in self._cut:
            parameter = entry.original
            if entry.piece is None or parameter.shape == entry.piece.shape:
                continue
            if entry.name in self._wholes:
                parameter.data = self._wholes[entry.name].to(parameter.device, parameter.dtype)
            else:
                ownership.mark_sharded(self._layers)
