"""Finding a language model's head and its labels, by the conventions of transformers.

`get_output_embeddings()` returns the head, and the forward computes a loss if it has `labels`.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


def language_models(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The outermost modules that have a head, each with it. A script may have wrapped its own."""
    # The wrapper of `torch.compile` answers for the module inside it.
    is_wrapper = "_orig_mod" in module._modules
    head = getattr(module, "get_output_embeddings", lambda: None)()
    if isinstance(head, nn.Module) and not is_wrapper:
        yield module, head
    else:
        for child in module.children():
            yield from language_models(child)


def output_layers(head: nn.Module) -> list[nn.Linear]:
    """The layers that give a number for each class: the head, or a base and PEFT's adapters."""
    linears = [layer for layer in head.modules() if isinstance(layer, nn.Linear)]
    classes = getattr(head, "out_features", linears[-1].out_features if linears else None)
    return [layer for layer in linears if layer.out_features == classes]


def labels_reader(model: nn.Module) -> Callable[[Any, Any], Any] | None:
    """A function from a forward's `args` and `kwargs` to its labels, or None if it takes none."""
    parameters = inspect.signature(model.forward).parameters.values()
    if not any(p.name == "labels" or p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return lambda args, kwargs: (dict(zip(names, args, strict=False)) | kwargs).get("labels")
