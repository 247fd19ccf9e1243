"""Selective checkpointing: a block's second pass reuses the first one's products and attention."""

import functools
from typing import Any

import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

# Names, because which of the kernels exist depends on the version of torch.
_KERNELS = (
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "_scaled_mm", "_grouped_mm", "convolution"),
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)
_KEPT = [
    getattr(torch.ops.aten, name).default for name in _KERNELS if hasattr(torch.ops.aten, name)
]


def keeping_products() -> tuple[Any, Any]:
    """The contexts of a block's first pass, and of its later ones."""
    return create_selective_checkpoint_contexts(_KEPT)


contexts_in_graph = functools.partial(create_selective_checkpoint_contexts, _KEPT)
