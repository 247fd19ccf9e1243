"""Recording what a model returns when it is evaluated.

A call is known by a digest of its arguments, and each of its samples by a digest of that sample's
rows. So it does not matter which rank makes the call, how often, or with which other samples.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoke_like.runtime.nests import tensors_in
from stoke_like.tools.verify.records import Evaluation
from stoke_like.tools.verify.sketches import is_dense, values_of

THE_MODEL, THE_AVERAGE = "the model", "the averaged model"
# What is kept of one call, and how deep its objects are searched for tensors.
_SAMPLES, _OUTPUTS, _DEPTH = 256, 16, 7
_PLAIN = (str, bytes, int, float, type(None))


def _leaves(item: Any, around: tuple[int, ...] = (), *, with_caches: bool = True) -> Iterator[Any]:
    """The tensors and plain values in anything, be it a key-value cache or a distribution.

    `around` has the ids of the objects that hold `item`.
    """
    if isinstance(item, _PLAIN) or (isinstance(item, Tensor) and is_dense(item)):
        yield item
    elif len(around) < _DEPTH and id(item) not in around and (with_caches or not _is_cache(item)):
        for part in _parts(item):
            yield from _leaves(part, (*around, id(item)), with_caches=with_caches)


def _is_cache(item: Any) -> bool:
    """Whether this is one of transformers' key-value caches."""
    return any(kind.__name__ == "Cache" for kind in type(item).__mro__)


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, Tensor):
        if item.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
            sparse = item.detach().to_sparse().coalesce()
            return sparse.indices(), sparse.values()
        return item.unbind() if item.is_nested else ()
    if isinstance(item, Mapping):
        return chain.from_iterable(item.items())
    if isinstance(item, (list, tuple)):
        return item
    if hasattr(type(item), "__array_interface__"):
        return [np.asarray(item).tobytes()]
    if not hasattr(item, "__dict__"):
        return tensors_in(item)  # It knows the classes with slots.
    return () if isinstance(item, (nn.Module, type)) else vars(item).values()


def _bytes(tensor: Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return repr((tensor.dtype, tensor.shape)).encode() + flat.view(torch.uint8).numpy().tobytes()


def _digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=16).digest()


def before_call(of: str, layer: nn.Module, arguments: Any) -> Evaluation:
    """Describe a call by its arguments, which it may go on to change."""
    leaves = list(_leaves(arguments))
    size = next((len(t) for t in leaves if isinstance(t, Tensor) and t.ndim), 0)
    common, batched = [repr((of, layer.training)).encode()], []
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            common.append(repr(leaf).encode())
        elif leaf.ndim and len(leaf) == size:
            batched.append(leaf.detach().cpu())
        else:
            common.append(_bytes(leaf))
    shared = _digest(*common)
    rows = range(min(size, _SAMPLES))
    samples = [_digest(shared, *(_bytes(t[row]) for t in batched)) for row in rows]
    key = _digest(shared, *map(_bytes, batched))
    return Evaluation(of=of, key=key, size=size, samples=samples)


def after_call(evaluation: Evaluation, output: Any, *, with_caches: bool = True) -> None:
    """Add what the call has returned. Under a cut, a cache has only this rank's heads."""
    leaves = _leaves(output, with_caches=with_caches)
    for tensor in islice((t for t in leaves if isinstance(t, Tensor)), _OUTPUTS):
        by_sample = tensor.ndim > 0 and len(tensor) == evaluation.size > 0
        evaluation.outputs.append(values_of(tensor, by_sample=by_sample))


@contextlib.contextmanager
def watching_layers(
    module: nn.Module,
    enter: Callable[[str, nn.Module, Any], None],
    leave: Callable[[Any], None],
) -> Iterator[None]:
    """A context in which every call of a layer is announced, with its arguments and its output."""

    def before(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            enter(name, layer, (args, kwargs))

    def after(layer: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            leave(output)

    with contextlib.ExitStack() as hooks:
        for name, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                first = partial(before, repr(name) if name else THE_MODEL)
                for hook in (
                    layer.register_forward_pre_hook(first, prepend=True, with_kwargs=True),
                    layer.register_forward_hook(after, always_call=True),
                ):
                    hooks.enter_context(hook)
        yield
