"""The cut of a model's sequences."""

from contextlib import ExitStack

from torch import nn

from stoke_like.cutting.base import Cut
from stoke_like.parallel.mesh import Mesh
from stoke_like.status import StokeStatus


class ContextCut(Cut):
    """Makes the model's blocks run on this rank's positions."""

    def __init__(self, module: nn.Module, status: StokeStatus, mesh: Mesh, undo: ExitStack) -> None:
        self._ranks = mesh.context
