"""The cut of a model's matrices."""

from collections.abc import Hashable
from contextlib import ExitStack

from torch import nn

from stoke_like.cutting.base import Cut
from stoke_like.cutting.tensor.blocks import cut_block
from stoke_like.cutting.tensor.check import SelfCheck, kind_of
from stoke_like.cutting.tensor.exchange import Exchange
from stoke_like.cutting.tensor.fits import Fit
from stoke_like.cutting.tensor.forwards import Region
from stoke_like.cutting.tensor.plan import Block, pieces_of, plan_blocks
from stoke_like.cutting.tensor.stray_reads import WatchedForward
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.regions import Piece
from stoke_like.pretrained.tensor_plans import is_conv1d
from stoke_like.runtime.patching import do_nothing, replace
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
        regions = {block: Region(self, exchange) for block in blocks}
        for block, region in regions.items():
            find_fit = checks[block].find_fit if block in checks else None
            cut_block(block, region, find_fit, undo)
        WatchedForward(module, self, regions, undo)
        _avoid_fused_encoders(module, blocks, undo)


def _has_own_code(block: Block) -> bool:
    """Whether it is more than one of torch's layers, whose cut is right and whose twin is large."""
    layer = block.module
    is_standard = type(layer).forward in (nn.Linear.forward, nn.Embedding.forward) or (
        is_conv1d(layer) and type(layer).__module__.startswith("transformers.")
    )
    return not is_standard or "forward" in vars(layer)


def _avoid_fused_encoders(module: nn.Module, blocks: list[Block], undo: ExitStack) -> None:
    """In evaluation torch's encoder reads its layers' weights itself, unless they have hooks."""
    cut = {layer.module for block in blocks for layer in block.layers}
    for part in module.modules():
        if isinstance(part, nn.TransformerEncoderLayer) and not cut.isdisjoint(part.modules()):
            undo.enter_context(part.register_forward_pre_hook(do_nothing))
        elif isinstance(part, nn.TransformerEncoder) and not cut.isdisjoint(part.modules()):
            replace(part, "use_nested_tensor", False, undo)
