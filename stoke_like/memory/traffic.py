"""What tensor and context parallelism send within the blocks, in a forward and its backward."""

import math
from collections.abc import Mapping

from torch import nn

from stoke_like.parallel.regions import Piece


def sent_per_token(
    module: nn.Module, pieces: Mapping[str, Piece], tensor: int, context: int
) -> float | None:
    """The elements that a rank sends for a token, or None if the model does not name its heads."""
    traded = _traded(module, tensor, context) if context > 1 else 0
    if traded is None:
        return None
    # Each sum of partial results has its like in the backward, and a ring sends each twice.
    summed = 4 * (tensor - 1) / tensor * _summed_width(module, pieces)
    return (summed + traded) / context


def _summed_width(module: nn.Module, pieces: Mapping[str, Piece]) -> int:
    """The output features of all layers whose input features are cut."""
    total = 0
    for name, layer in module.named_modules():
        piece = pieces.get(f"{name}.weight")
        if piece is not None and len(piece.shape) == 2 and not isinstance(layer, nn.Embedding):
            inputs = 1 if isinstance(layer, nn.Linear) else 0  # A Conv1D is transposed.
            total += piece.shape[1 - inputs] if piece.dim == inputs else 0
    return total


def _traded(module: nn.Module, tensor: int, context: int) -> float | None:
    """For one of a rank's positions, the elements that go to the other ranks of its group."""
    config = getattr(module, "config", None)
    names = ("num_hidden_layers", "num_attention_heads", "hidden_size")
    layers, heads, width = (getattr(config, name, None) for name in names)
    if not (layers and heads and width):
        return None
    size = getattr(config, "head_dim", None) or width // heads
    keys = math.ceil((getattr(config, "num_key_value_heads", None) or heads) / tensor)
    # Grouped keys are repeated until they divide.
    keys = min(math.lcm(keys, context), heads / tensor)
    # Queries and results, keys and values, and the gradient of each.
    for_heads = 4 * (heads / tensor + keys) * size / context
    # A block returns all positions. The gradients of its output and of its input follow.
    return float(layers * (for_heads + 3 * width) * (context - 1))
