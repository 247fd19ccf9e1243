"""The cut of a model's matrices."""

from collections.abc import Hashable
from contextlib import ExitStack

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
        self._regions: dict[str, set[Region]] = {name: set() for name in self.pieces}
        for block in blocks:
            region = Region(self, exchange)
            cut_block(block, region, checks[block].find_fit if block in checks else None, undo)
            for leaf, key, _ in (place for layer in block.layers for place in layer.places()):
                self._regions[names[id(leaf._parameters[key])]].add(region)
        avoid_fused_encoders(module, blocks, undo)

    def expects_piece(self, name: str) -> bool:
        """Whether a layer or block that has this cut parameter is running now."""
        return any(region.is_running for region in self._regions[name])


def _has_own_code(block: Block) -> bool:
    """Whether it is more than one of torch's layers, whose cut is right and whose twin is large."""
    layer = block.module
    is_standard = type(layer).forward in (nn.Linear.forward, nn.Embedding.forward) or (
        is_conv1d(layer) and type(layer).__module__.startswith("transformers.")
    )
    return not is_standard or "forward" in vars(layer)
