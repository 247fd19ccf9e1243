"""From a plan to the cut of a model: its layers, the blocks that they form, and each rank's pieces.

Nothing here changes the model, reads a weight or needs a process group.
"""

from collections.abc import Mapping

import attrs
from torch import nn

from stoke_like.cutting.tensor.heads import check_heads
from stoke_like.cutting.tensor.layers import Layer, cut_layer
from stoke_like.cutting.tensor.patterns import HOW_TO_PLAN, Match, match_plan
from stoke_like.cutting.tensor.styles import Kind
from stoke_like.errors import StokeError
from stoke_like.parallel.regions import Piece
from stoke_like.pretrained.heads import language_models


@attrs.frozen(eq=False)
class Block:
    """The smallest module around some column-wise layers and their row-wise partners.

    Its inputs and outputs are whole. A layer that is alone is a block by itself.
    """

    name: str
    module: nn.Module
    layers: tuple[Layer, ...]

    @property
    def label(self) -> str:
        """How a message names it."""
        return f"{repr(self.name) if self.name else 'the model'} ({type(self.module).__name__})"


def plan_pieces(
    module: nn.Module,
    plan: Mapping[str, str] | None,
    size: int,
    rank: int = 0,
    *,
    chunked_loss: bool = False,
) -> dict[str, Piece]:
    """One of `size` ranks' piece of each cut parameter, by name. None takes the model's own plan.

    Raises the `StokeError` that the set-up would raise.
    """
    return pieces_of(module, plan_blocks(module, plan, size, chunked_loss=chunked_loss), rank)


def pieces_of(module: nn.Module, blocks: list[Block], rank: int) -> dict[str, Piece]:
    """A rank's piece of each cut parameter, by its first name in the model."""
    by_id = {
        id(leaf._parameters[key]): piece
        for block in blocks
        for layer in block.layers
        for leaf, key, piece in layer.pieces(rank)
    }
    return {name: by_id[id(p)] for name, p in module.named_parameters() if id(p) in by_id}


def plan_blocks(
    module: nn.Module, plan: Mapping[str, str] | None, size: int, *, chunked_loss: bool
) -> list[Block]:
    """The blocks that the plan makes of the model, with `size` ranks to share each."""
    # The chunked loss computes with the head's weight itself, and holds few logits as it is.
    heads = [head for _, head in language_models(module)] if chunked_loss else []
    kept_whole = {id(parameter) for head in heads for parameter in head.parameters()}
    layers = [
        layer
        for layer in _layers(module, match_plan(module, plan), size)
        if not any(id(leaf._parameters[key]) in kept_whole for leaf, key, _ in layer.places())
    ]
    layers = _with_consistent_ties(module, layers)
    ends: set[nn.Module] = {end for end in module.modules() if isinstance(end, nn.Embedding)}
    ends.update(head for _, head in language_models(module))
    if not any(x.leaves and not (x.is_optional and x.module in ends) for x in layers):
        whose = "its own plan" if plan is None else "the plan"
        raise StokeError(
            f"tensor_parallel={size} needs a plan, and {type(module).__name__} has none, or "
            f"{whose} cuts none of its blocks. Name the layers to cut, as in {HOW_TO_PLAN}."
        )
    blocks = _group(module, layers)
    for block in blocks:
        if not block.layers[0].alone:
            check_heads(block.label, block.module, block.layers, size)
    return blocks


def _layers(module: nn.Module, matches: list[Match], size: int) -> list[Layer]:
    """The layers to cut. Where a library's plan cannot be followed, a part of it is left out."""
    layers: dict[tuple[nn.Module, str | None], Layer] = {}
    left_out = [match.name.rpartition(".")[0] + "." for match in matches if match.style is None]
    for match in matches:
        if match.name.startswith(tuple(left_out)) or match.style is None:
            continue
        try:
            layer = cut_layer(match, size)
        except StokeError:
            is_experts = match.key is not None and match.layer.get_parameter(match.key).ndim > 2
            if not match.is_optional or not (match.style.alone or is_experts):
                raise
            continue
        parent = module.get_submodule(layer.name.rpartition(".")[0])
        if isinstance(parent, nn.MultiheadAttention) and layer.leaves:
            raise StokeError(
                f"tensor_parallel cannot cut {layer.name!r}, because torch's MultiheadAttention "
                f"reads its weight without calling it. Leave it out of the plan."
            )
        layers[layer.module, layer.key] = layer
    return [layer for layer in layers.values() if layer.kind is not Kind.UNCUT]


def _with_consistent_ties(module: nn.Module, layers: list[Layer]) -> list[Layer]:
    """All layers that share a parameter must cut it alike. Optional ones are left whole if not."""
    cuts = {(leaf, key): (x, piece) for x in layers for leaf, key, piece in x.pieces(0)}
    holders: dict[int, dict[str, tuple[Layer | None, Piece | None]]] = {}
    for name, holder in module.named_modules():
        for key, parameter in holder._parameters.items():
            if parameter is not None:
                found = cuts.get((holder, key), (None, None))
                holders.setdefault(id(parameter), {})[f"{name}.{key}".lstrip(".")] = found
    for shared in holders.values():
        if len({piece for _, piece in shared.values()}) == 1:
            continue
        tied = [layer for layer, _ in shared.values() if layer is not None]
        if not all(layer.is_optional and layer.alone for layer in tied):
            raise StokeError(
                f"{' and '.join(map(repr, shared))} are one tied parameter, which the "
                f"tensor-parallel plan cuts in different ways, or in one place only. Leave all of "
                f"them out, or cut them alike: 'embedding_rowwise' suits a head with "
                f"'colwise_gather_output'."
            )
        return _with_consistent_ties(module, [layer for layer in layers if layer not in tied])
    return layers


def _group(module: nn.Module, layers: list[Layer]) -> list[Block]:
    """Pair the layers up, from the innermost modules outwards. What is left over is alone."""
    waiting: dict[nn.Module, list[Layer]] = {}
    for layer in layers:
        if not layer.alone:
            waiting.setdefault(layer.module, []).append(layer)
    blocks = []

    def unpaired(name: str, parent: nn.Module) -> list[Layer]:
        found = waiting.pop(parent, [])
        for key, child in parent.named_children():
            found += unpaired(f"{name}.{key}".lstrip("."), child)
        kinds = {layer.kind for layer in found if layer.key is None}
        if {Kind.COLUMNS, Kind.ROWS} <= kinds and type(parent).forward is not nn.Module.forward:
            blocks.append(Block(name, parent, tuple(found)))
            return []
        return found

    for layer in unpaired("", module):
        if layer.key is not None and layer.leaves:
            raise StokeError(
                f"The tensor-parallel plan cuts {layer.name!r}, which is not between a 'colwise' "
                f"and a 'rowwise' layer. Leave it out of the plan."
            )
        # Outside a block every rank sees all features, so there is no gradient to sum.
        layer.alone = layer.kind is not Kind.SUMMED
    return blocks + [Block(x.name, x.module, (x,)) for x in layers if x.alone]
