"""The cut of a model's matrices."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import nn

from stoke_like.cutting.base import Cut
from stoke_like.cutting.tensor.blocks import cut_block
from stoke_like.cutting.tensor.check import SelfCheck, kind_of
from stoke_like.cutting.tensor.encoders import avoid_fused_encoders
from stoke_like.cutting.tensor.exchange import Exchange
from stoke_like.cutting.tensor.fits import Fit
from stoke_like.cutting.tensor.forwards import Region
from stoke_like.cutting.tensor.plan import Block, pieces_of, plan_blocks
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.regions import Piece
from stoke_like.pretrained.tensor_plans import is_conv1d
from stoke_like.status import StokeStatus


class TensorCut(Cut):
    """Makes the planned layers compute with pieces. The caller cuts the parameters themselves."""

    def __init__(self, module: nn.Module, status: StokeStatus, mesh: Mesh, undo: ExitStack) -> None:
        ranks, plan = mesh.tensor, status.tensor_parallel_config.plan
        blocks = plan_blocks(module, plan, ranks.size, chunked_loss=status.chunked_loss)
        #: This rank's piece of each cut parameter, by its first name in the model.
        self.pieces: dict[str, Piece] = pieces_of(module, blocks, ranks.rank)
        exchange = Exchange(ranks)
        fits: dict[Hashable, dict[Hashable, Fit]] = {}
        checks = {
            block: SelfCheck(block, exchange, ranks.device, fits.setdefault(kind_of(block), {}))
            for block in blocks
            if _has_own_code(block)
        }
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        self._homes: dict[str, list[tuple[nn.Module, Region]]] = {n: [] for n in self.pieces}
        for block in blocks:
            region = Region(self, exchange)
            cut_block(block, region, checks[block].find_fit if block in checks else None, undo)
            for leaf, key, _ in (place for layer in block.layers for place in layer.places()):
                self._homes[names[id(leaf._parameters[key])]].append((leaf, region))
        avoid_fused_encoders(module, blocks, undo)

    def run_layers_in(self, context: Callable[[nn.Module], AbstractContextManager[Any]]) -> None:
        """From now on, run the forward of each cut layer or block inside `context(module)`."""
        for homes in self._homes.values():
            for _, region in homes:
                region.context_for = context

    def layer_runs(self, name: str) -> bool:
        """Whether the forward of a layer that has this cut parameter is running."""
        return any(leaf in region.running for leaf, region in self._homes[name])

    def block_runs(self, name: str) -> bool:
        """Whether the code of the block around such a layer may be running."""
        return any(region.running or region.is_open for _, region in self._homes[name])


def _has_own_code(block: Block) -> bool:
    """Whether it is more than one of torch's layers, whose cut is right and whose twin is large."""
    layer = block.module
    is_standard = type(layer).forward in (nn.Linear.forward, nn.Embedding.forward) or (
        is_conv1d(layer) and type(layer).__module__.startswith("transformers.")
    )
    return not is_standard or "forward" in vars(layer)
