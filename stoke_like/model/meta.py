"""Values for a model that was built on the meta device, one layer at a time."""

import copy
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.pretrained import adapters
from stoke_like.runtime.heap import Trimmer


class MetaValues:
    """Makes the initial values of a meta model's parameters and buffers, on request.

    It runs the model's own initializers on a meta copy of the model in which one layer at a time
    has real tensors. A layer's values depend on the seed and its name alone, so they are the same
    on every rank and under every backend, in whatever order the layers are asked for.
    """

    def __init__(self, module: nn.Module, seed: int) -> None:
        real = [t for t in (*module.parameters(), *module.buffers()) if not t.is_meta]
        self._meta_copy = copy.deepcopy(
            module, {id(t): _like(t, torch.empty_like(t, device="meta")) for t in real}
        )
        self._seed = seed
        self._first_names = {id(p): name for name, p in self._meta_copy.named_parameters()}
        self._trimmer, self._last_size = Trimmer(), 0
        self._layer: str | None = None
        self._values: dict[str, Tensor] = {}

    def take(self, name: str) -> Tensor:
        """Return the value of the parameter or buffer `name`, on the CPU.

        Only one layer's values are held, so ask for a layer's tensors one after another. Raises
        `StokeError` if no initializer writes the tensor.
        """
        layer, _, attribute = self._source_of(name).rpartition(".")
        if layer != self._layer or attribute not in self._values:
            self._values.clear()
            self._trimmer.freed(self._last_size)
            self._layer, self._values = layer, self._initialize(layer)
            self._last_size = sum(tensor.nbytes for tensor in self._values.values())
        value = self._values.pop(attribute)
        if value.is_meta or _has_blanks(value):
            owner = type(self._meta_copy.get_submodule(layer)).__name__
            raise StokeError(
                f"{name!r} is on the meta device and nothing gives it a value. Set it in a "
                f"reset_parameters() method of {owner}, or create it on the CPU."
            )
        return value

    def _source_of(self, name: str) -> str:
        """The tensor whose values `name` starts with. That is another only for a copy by PEFT."""
        if (original := adapters.original_of(name)) == name:
            return name
        layer, _, attribute = original.rpartition(".")
        tensor = getattr(self._meta_copy.get_submodule(layer), attribute)
        return self._first_names.get(id(tensor), original)

    @torch.no_grad()
    def _initialize(self, name: str) -> dict[str, Tensor]:
        """Give the layer `name` blank tensors, run its initializers, and return the results."""
        layer = self._meta_copy.get_submodule(name)
        originals: dict[str, Tensor] = dict(layer.named_parameters(recurse=False))
        originals |= dict(layer.named_buffers(recurse=False))
        blanks = {key: _like(tensor, _blank(tensor)) for key, tensor in originals.items()}
        # A bool has no value to spare as a blank, so its version counter tells if it was written.
        versions = {key: tensor._version for key, tensor in blanks.items()}
        for key, tensor in blanks.items():
            setattr(layer, key, tensor)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed + zlib.crc32(name.encode()))
            for initialize in self._initializers(name):
                initialize()
        values = {key: getattr(layer, key) for key in originals}
        for key, tensor in originals.items():
            unwritten = values[key] is blanks[key] and blanks[key]._version == versions[key]
            if unwritten and tensor.dtype == torch.bool:
                values[key] = tensor
            setattr(layer, key, tensor)
        return {key: value.detach() for key, value in values.items()}

    def _initializers(self, name: str) -> Iterator[Callable[[], object]]:
        """Yield the initializers of the layer `name` and of the modules around it.

        They come from the layer outwards, as constructors run, since an outer module may redo an
        inner one. An adapter was added after they had run, and has only its own.
        """
        parts = name.split(".") if name else []
        path = [
            self._meta_copy.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1)
        ]
        if (own := adapters.initializers(name, path)) is not None:
            yield from own
            return
        for index, module in enumerate(path):
            for method in ("reset_parameters", "_reset_parameters"):
                if hasattr(module, method):
                    yield getattr(module, method)
            # Hugging Face's and nanoGPT's convention: the model initializes each of its layers.
            if callable(init_weights := getattr(type(module), "_init_weights", None)):
                inner = path[: index + 1]
                if any(hasattr(type(m), "_init_weights") for m in inner[:-1]):
                    continue
                if init_weights.__code__.co_argcount == 1 and not hasattr(module, "config"):
                    yield partial(init_weights, module)
                else:
                    yield from (partial(cast(Any, module)._init_weights, m) for m in inner)


def _like(tensor: Tensor, value: Tensor) -> Tensor:
    """Return `value`, as a parameter if `tensor` is one."""
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(value.detach(), tensor.requires_grad) if is_parameter else value


def _blank(tensor: Tensor) -> Tensor:
    """Return a CPU tensor like `tensor`, filled with a value that marks it as unwritten."""
    blank = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.dtype == torch.bool:
        return blank
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return blank.fill_(torch.nan if inexact else torch.iinfo(tensor.dtype).max)


def _has_blanks(tensor: Tensor) -> bool:
    """Whether `tensor` still shows the filling of `_blank`."""
    if tensor.dtype == torch.bool or not tensor.numel():
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return bool((tensor == torch.iinfo(tensor.dtype).max).all())
