"""Selective checkpointing: a block's second pass reuses the first one's products and attention.

Outside a compiled graph, torch's own contexts for this raise when a kept result is edited in place,
when a graph is used twice, and when autocast's cache spares one pass a cast. They also leave the
random stream behind after a kept attention with dropout. So these are our own.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from stoke_like.runtime.torch_internals import backward_id

# By name, because which kernels exist depends on the version of torch.
_KERNELS = (
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "_scaled_mm", "_grouped_mm", "convolution"),
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)
_KEPT = {getattr(torch.ops.aten, n).default for n in _KERNELS if hasattr(torch.ops.aten, n)}

Context = AbstractContextManager[Any]
#: For each call that is kept: its result, and what moves the random stream past it.
_Results = dict[Hashable, tuple[Any, Callable[[], None] | None]]


def keeping_products() -> tuple[Context, Callable[[], Context]]:
    """The context of a block's first pass, and what makes one for each later pass."""
    results: _Results = {}
    return _FirstPass(results), partial(_LaterPass, results)


def contexts_in_graph() -> tuple[Context, Context]:
    """The contexts under `torch.compile`, whose partitioner follows the marks that torch's make."""
    if get_proxy_mode() is not None:
        contexts: tuple[Context, Context] = create_selective_checkpoint_contexts(list(_KEPT))
        return contexts
    first, later = keeping_products()
    return first, later()


class _Pass(TorchDispatchMode):
    """One run of a block, in which each call of a kept kernel has a key that all runs share."""

    supports_higher_order_operators = True

    def __init__(self, results: _Results) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._results = results
        self._calls: Counter[Hashable] = Counter()
        self._backward = -1

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let a compiled layer inside the block stay compiled."""
        return True

    def __enter__(self) -> Any:
        self._calls.clear()
        self._backward = backward_id()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def _key(self, kernel: Any, args: Any) -> Hashable | None:
        """None for a call that runs in every pass.

        A product that takes no gradient may fill a cache, and a backward inside the block
        recomputes it. Either would be counted by one pass only, and a later call get its result.
        """
        if kernel not in _KEPT or backward_id() != self._backward or _is_under_no_grad():
            return None
        tensors = [item for item in args if isinstance(item, Tensor)]
        if not any(tensor.requires_grad for tensor in tensors):
            return None
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
            return None
        forms = [(*map(str, tensor.shape), tensor.dtype) for tensor in tensors]
        kind = kernel, torch.is_grad_enabled(), *forms
        self._calls[kind] += 1
        return kind, self._calls[kind]


class _FirstPass(_Pass):
    """Keeps a copy of each result. A fused kernel may overwrite the original without a trace."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (key := self._key(func, args)) is not None:
            draws = torch.Tag.nondeterministic_seeded in func.tags and not is_fake(args[0])
            self._results[key] = _copy(result), _way_back_here(args[0].device) if draws else None
        return result


class _LaterPass(_Pass):
    """Hands each kept result out once, and so frees it. A further backward computes it anew."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (kept := self._results.pop(self._key(func, args), None)) is None:
            return func(*args, **(kwargs or {}))
        result, skip_draws = kept
        if skip_draws is not None:
            skip_draws()
        return result


def _is_under_no_grad() -> bool:
    """A custom function's forward does not count. It has forward-mode gradients off as well."""
    if torch.is_grad_enabled():
        return False
    return torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()


def _copy(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_copy, result))
    return result.clone() if isinstance(result, Tensor) else result


def _way_back_here(device: torch.device) -> Callable[[], None]:
    """What gives the device's random stream its present state."""
    if device.type == "cuda":
        return partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
    return partial(torch.set_rng_state, torch.get_rng_state())
