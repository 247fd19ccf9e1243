"""Finding the experts of a mixture, by the conventions of transformers."""

import inspect
from collections.abc import Iterator

from torch import nn


def fused_experts(module: nn.Module) -> Iterator[nn.Module]:
    """The layers that hold all experts' matrices, and take each token with its chosen experts.

    They have no capacity, so a token's result does not depend on the other tokens.
    """
    for layer in module.modules():
        kind = type(layer)
        if kind.__module__.startswith("transformers.") and kind.__name__.endswith("Experts"):
            is_fused = any(parameter.ndim == 3 for parameter in layer.parameters(recurse=False))
            if is_fused and len(inspect.signature(layer.forward).parameters) == 3:
                yield layer
