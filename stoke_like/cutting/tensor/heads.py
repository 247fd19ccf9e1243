"""Refusing attention whose heads do not divide among the ranks, from the usual attribute names."""

import re
from collections.abc import Sequence

from torch import nn

from stoke_like.cutting.tensor.layers import Layer
from stoke_like.cutting.tensor.styles import Kind
from stoke_like.errors import StokeError

HEAD_COUNT = re.compile(
    r"((n|num)_?)?((attention|attn|q|query|kv|key_value)_?)?heads|(n|num)_?(kv_)?head(_kv)?|nh"
)
HEAD_SIZE = re.compile(r"(attention_)?head_?(dim|size|width)|(d|dim)_(head|k|kv)")


def named_numbers(owner: object, names: re.Pattern[str]) -> dict[str, int]:
    """The positive integers among an object's attributes that have such names."""
    found = getattr(owner, "__dict__", {}).items()
    return {key: n for key, n in found if type(n) is int and n > 0 and names.fullmatch(key)}


def check_heads(name: str, block: nn.Module, layers: Sequence[Layer], ranks: int) -> None:
    """Raise if a head would be cut in two. The self-check finds those without attributes."""
    counts = [(f"{key}={n}", n) for key, n in named_numbers(block, HEAD_COUNT).items()]
    sizes = set(named_numbers(block, HEAD_SIZE).values())
    # With a second row-wise layer the block holds an MLP too, whose width need not divide.
    if len(sizes) == 1 and sum(layer.kind is Kind.ROWS for layer in layers) == 1:
        (size,) = sizes
        widths = [(layer.name, width) for layer in layers for width in layer.sections]
        if not any(width % size for _, width in widths):
            counts = [(f"{w // size} in {layer!r}", w // size) for layer, w in widths]
    for where, count in counts:
        if count % ranks:
            fitting = [n for n in range(1, count + 1) if not any(c % n for _, c in counts)]
            raise StokeError(
                f"The heads of {name} ({where}) do not divide among tensor_parallel={ranks} ranks. "
                f"Query heads and key-value heads must both divide. Pass tensor_parallel="
                f"{' or '.join(map(str, fitting))}, or a TensorParallelConfig whose plan leaves "
                f"the attention out."
            )
