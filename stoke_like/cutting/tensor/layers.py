"""One layer of a plan: which of its parameters are cut, and where."""

from collections.abc import Iterator

import attrs
from torch import nn

from stoke_like.cutting.tensor.patterns import Match
from stoke_like.cutting.tensor.styles import Kind, Shares, divide
from stoke_like.errors import StokeError
from stoke_like.parallel.regions import Piece
from stoke_like.pretrained.tensor_plans import (
    adapted_layer,
    describe_adapter,
    is_conv1d,
    lora_factors,
)


@attrs.define(eq=False)
class Layer:
    """A layer as the plan cuts it, or with `key` a parameter that belongs to no linear layer."""

    name: str
    module: nn.Module
    key: str | None
    kind: Kind
    #: Whether its input and output are both whole.
    alone: bool
    is_optional: bool
    #: The widths of the sections of the dimension that is cut, and each rank's spans of them.
    sections: tuple[int, ...] = ()
    shares: Shares = ()
    #: The modules that hold what is cut: `module`, or under LoRA its base and one of its factors.
    leaves: tuple[nn.Module, ...] = ()

    def pieces(self, rank: int) -> Iterator[tuple[nn.Module, str, Piece]]:
        """A rank's piece of each parameter that is cut, with its module and its key there."""
        for leaf, key, dim in self.places():
            yield leaf, key, Piece(tuple(getattr(leaf, key).shape), dim, self.shares[rank])

    def places(self) -> Iterator[tuple[nn.Module, str, int]]:
        """The module and the key of each parameter that is cut, and the dimension."""
        for leaf in self.leaves:
            for key, dim in self._cut_dimensions(leaf).items():
                if leaf._parameters.get(key) is not None:
                    yield leaf, key, dim

    def _cut_dimensions(self, leaf: nn.Module) -> dict[str, int]:
        if self.key is not None:
            return {self.key: 0}
        outputs = _output_dimension(leaf)
        return (
            {"weight": outputs, "bias": 0} if self.kind is Kind.COLUMNS else {"weight": 1 - outputs}
        )


def cut_layer(match: Match, ranks: int) -> Layer:
    """Work out the cut of one layer. Raises `StokeError` if its style does not suit it."""
    style, name, module, key = match.style, match.name, match.layer, match.key
    assert style is not None
    if style.kind in (Kind.SUMMED, Kind.UNCUT):
        return Layer(name, module, key, style.kind, False, match.is_optional)
    if key in ("weight", "bias") and _is_matrix_layer(module):
        name, key = name.rpartition(".")[0], None
    if key is None:
        leaves = _leaves(name, module, style.kind)
        dim = _output_dimension(leaves[0])
        width = (
            leaves[0].get_parameter("weight").shape[dim if style.kind is Kind.COLUMNS else 1 - dim]
        )
    elif module.get_parameter(key).ndim == 1 and style.kind is Kind.COLUMNS and not style.alone:
        leaves, width = (module,), len(module.get_parameter(key))
    else:
        raise _unsuited(
            name, "is a parameter outside any linear layer, and no vector for 'colwise'"
        )
    parts = sum(style.sections)
    if any(width * part % parts for part in style.sections):
        raise _unsuited(name, f"has {width} features, which make no sections of {style.sections}")
    sections = tuple(width * part // parts for part in style.sections)
    if min(sections) < ranks:
        raise _unsuited(name, f"has {min(sections)} features, fewer than tensor_parallel={ranks}")
    alone = style.alone or (key is None and isinstance(module, nn.Embedding))
    shares = divide(sections, ranks)
    return Layer(name, module, key, style.kind, alone, match.is_optional, sections, shares, leaves)


def _leaves(name: str, module: nn.Module, kind: Kind) -> tuple[nn.Module, ...]:
    """LoRA's B is cut like a column-wise base and its A like a row-wise one. The other is whole."""
    leaves = [module]
    if (factors := lora_factors(module)) is not None:
        leaves = [module.get_submodule("base_layer"), *factors[kind is Kind.COLUMNS]]
    for leaf in leaves:
        if adapted_layer(leaf) is not leaf:
            raise _unsuited(
                name,
                f"has an adapter ({describe_adapter(leaf)}), and only plain LoRA on a linear layer "
                f"can be cut",
            )
        if not _is_matrix_layer(leaf):
            raise _unsuited(name, f"is a {type(leaf).__name__}, and no Linear, Conv1D or Embedding")
        held = {key for key, _ in leaf.named_parameters()}
        if held - {"bias"} != {"weight"} or not leaf.get_parameter("weight").is_floating_point():
            raise _unsuited(name, f"has no plain weight and bias, but {', '.join(sorted(held))}")
        if isinstance(leaf, nn.Embedding) and (leaf.max_norm or leaf.scale_grad_by_freq):
            raise _unsuited(name, "has max_norm or scale_grad_by_freq, which need the whole table")
    return tuple(leaves)


def _is_matrix_layer(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, nn.Embedding)) or is_conv1d(module)


def _output_dimension(leaf: nn.Module) -> int:
    return 0 if isinstance(leaf, nn.Linear) else 1


def _unsuited(name: str, why: str) -> StokeError:
    return StokeError(
        f"tensor_parallel cannot cut {name!r}, which {why}. Pass a TensorParallelConfig whose plan "
        f"leaves it and its partners out, or tensor_parallel=1."
    )
