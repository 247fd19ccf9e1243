"""What lets Fairscale's FSDP run without CUDA.

It orders its work with streams, which the CPU does not need. While one of the methods below
runs, its module sees a `torch.cuda` that does nothing. torch itself is not changed.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from fairscale.nn.data_parallel import fully_sharded_data_parallel as source
from torch.overrides import TorchFunctionMode

_USE_STREAMS = (
    "_lazy_init",
    "_rebuild_full_params",
    "_free_full_params",
    "_free_fp16_param_shard",
    "_post_backward_hook",
    "_wait_for_post_backward",
)
_STREAM = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)


class _TorchWithoutStreams:
    cuda = SimpleNamespace(
        is_available=lambda: True,
        Stream=lambda: _STREAM,
        current_stream=lambda: _STREAM,
        stream=lambda _: contextlib.nullcontext(),
    )

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


class _SkipCudaMethods(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.record_stream, torch.Tensor.pin_memory):
            return args[0]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _without_streams() -> Iterator[None]:
    if source.torch is not torch:
        yield
        return
    source.torch = _TorchWithoutStreams()
    try:
        with _SkipCudaMethods():
            yield
    finally:
        source.torch = torch


def run_on_cpu(fsdp: Any) -> None:
    """Adapt this one wrapper."""
    for name in _USE_STREAMS:
        method: Callable[..., Any] = getattr(fsdp, name)
        setattr(fsdp, name, _without_streams()(method))
