"""Running operators without memory for their results, while small inputs keep their values.

What follows from the example batch alone, such as a mask or positions, is really computed, so a
model takes the branches that it takes in training. What follows from a weight is a fake tensor.

This is the one module that uses torch's `FakeTensorMode`, which is private. Known for torch 2.11
to 2.14.
"""

import contextlib
import logging
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
#: The most bytes of real tensors at a time. A table that the model puts into a global cache has to
#: be real, or training would find a fake there.
_ROOM = 2**27
#: Bytes. A result of this size is computed without a look at the room.
SMALL = 2**16
_MOST_GUESSES = 10_000
_SELECTIONS = (aten.topk, aten.sort, aten.argmax, aten.argmin)


class Untraceable(Exception):
    """The model does something that cannot be followed without values. The text is a clause."""


class Fakes:
    """Runs each operator on real tensors or on fake ones, and answers for values that are unknown.

    A question about such a value gets `answer`. A mask of them selects everything, and a choice
    among them, such as that of a router, is spread evenly.
    """

    def __init__(self, answer: bool = False) -> None:
        self._mode = FakeTensorMode(allow_fallback_kernels=False)
        self._answer = answer
        #: The real memory that operators have made here. No other may be written to.
        self._own: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        #: The real memory to which unknown values would have been written.
        self._stale: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        #: All memory that an operator has written to in place.
        self.written: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        #: How often `answer` was given.
        self.guesses = 0
        #: How often an operator would have drawn from a generator that was passed to it.
        self.own_draws = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A new fake tensor."""
        with _disable_current_modes(), self._mode:
            return torch.empty(shape, dtype=dtype, device=device)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of an operator. Call it from a dispatch mode."""
        if "c10d" in func.namespace:
            raise Untraceable("it communicates with other ranks")
        tensors = tensors_among((args, kwargs))
        if func is aten.lift_fresh.default and self._is_known(args[0]):
            return self._keep(func(*args))
        if func.is_view or func.namespace == "profiler" or _is_on_meta(tensors, kwargs):
            return func(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random and _arguments(func, args, kwargs).get("generator") is not None:
            self.own_draws += 1
        written = _written(func, args, kwargs)
        self.written.update(t.untyped_storage() for t in written if t.layout == torch.strided)
        if not is_random and all(map(self._is_known, tensors)):
            is_ours = all(tensor.untyped_storage() in self._own for tensor in written)
            if is_ours and (written or self._has_room_for(func, args, kwargs)):
                return self._keep(func(*args, **kwargs))
        reshapes = torch.Tag.inplace_view in func.tags
        if reshapes and args[0].untyped_storage() in self._own:
            return func(*args, **kwargs)
        if written and not reshapes and _returns_its_input(func):
            # Only values change, and fake kernels are slow.
            result = written[0] if func._schema.returns else None
        else:
            result = self._without_values(func, args, kwargs)
        self._stale.update(t.untyped_storage() for t in written if not isinstance(t, FakeTensor))
        is_written = written and isinstance(result, Tensor) and func._schema.returns[0].is_write
        return written[0] if is_written else result

    def _is_known(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and tensor.untyped_storage() not in self._stale

    def _has_room_for(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if func is aten.index.Tensor:
            args = (args[0], self._without_masks(args[1]))
        elif {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags):
            return True
        return self._fits(self._faked(func, args, kwargs))

    def _fits(self, result: Any) -> bool:
        size = sum(tensor.nbytes for tensor in tensors_among(result))
        return size <= SMALL or size + sum(storage.nbytes() for storage in self._own) <= _ROOM

    def _keep(self, result: Any) -> Any:
        self._own.update(tensor.untyped_storage() for tensor in tensors_among(result))
        return result

    def _faked(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket.__name__ == "_grouped_mm":
            return self._grouped_product(*_arguments(func, args, kwargs).values())
        with self._mode:
            args, kwargs = tree_map_only(Tensor, _as_fake, (args, kwargs))
            return func(*args, **kwargs)

    def _grouped_product(self, a: Tensor, b: Tensor, ends: Any, _: Any, dtype: Any) -> Tensor:
        """The result of all experts' products. torch's fake kernel takes only bf16."""
        groups = [] if a.ndim != b.ndim else [len(a if a.ndim == 3 else ends)]
        return self.empty([*groups, a.shape[-2], b.shape[-1]], dtype or a.dtype, a.device)

    def _without_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operator of which an input is unknown, or the result too large."""
        kind, first = func.overloadpacket, args[0] if args else None
        if kind in (aten.equal, aten.allclose):
            return self._guess()
        if kind is aten._local_scalar_dense:
            if args[0].dtype == torch.bool:
                return self._guess()
            if args[0].is_floating_point():
                return 1e4 if self._guess() else 1e-4
            raise Untraceable("it reads an integer that depends on its weights or on chance")
        if isinstance(first, Tensor) and kind is aten.nonzero:
            return self.empty((first.numel(), first.ndim), torch.long, first.device)
        if isinstance(first, Tensor) and kind is aten.masked_select:
            shape = torch.broadcast_shapes(first.shape, args[1].shape)
            return self.empty((shape.numel(),), first.dtype, first.device)
        if kind is aten._ctc_loss:
            steps, samples, _ = args[0].shape
            shapes = (samples,), (samples, steps, 2 * int(max(args[3])) + 1)
            return tuple(self.empty(shape, args[0].dtype, args[0].device) for shape in shapes)
        if kind is aten._ctc_loss_backward:
            return self.empty(args[1].shape, args[1].dtype, args[1].device)
        if kind is aten.index:
            args = (first, self._without_masks(args[1]))
        elif torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None:
            raise Untraceable(f"the size of its {kind.__name__} depends on values")
        result = self._faked(func, args, kwargs)
        if kind in _SELECTIONS or func in (aten.max.dim, aten.min.dim):
            return self._spread(func, args, kwargs, result)
        return result

    def _guess(self) -> bool:
        self.guesses += 1
        if self.guesses > _MOST_GUESSES:
            raise Untraceable("it loops until values are reached that depend on its weights")
        return self._answer

    def _without_masks(self, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The same index, with fake positions for each mask."""
        plain: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                plain.append(index)
                continue
            count = int(index.count_nonzero()) if self._is_known(index) else index.numel()
            plain += [self.empty((count,), torch.long, index.device)] * index.ndim
        return plain

    def _spread(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """`result` with real indices, which name each of the choices in turn."""
        indices = result if isinstance(result, Tensor) else result[1]
        if not self._fits(indices) or not args[0].ndim:
            return result
        dim = _arguments(func, args, kwargs)["dim"]
        choices = args[0].numel() if dim is None else args[0].shape[dim]
        turns = torch.arange(indices.numel(), device=indices.device) % max(choices, 1)
        spread = self._keep(turns.view(indices.shape))
        return spread if isinstance(result, Tensor) else (result[0], spread)


def tensors_among(arguments: Any) -> list[Tensor]:
    """The tensors among an operator's arguments or results."""
    if isinstance(arguments, Tensor):
        return [arguments]
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def without_logs() -> Iterator[None]:
    """A context in which torch does not log the error of a fake operator before it raises it."""
    logger = logging.getLogger(FakeTensor.__module__)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _as_fake(tensor: Tensor) -> Tensor:
    if isinstance(tensor, FakeTensor):
        return tensor
    shape, strides = tensor.shape, tensor.stride()
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)


def _is_on_meta(tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
    """Whether the model itself computes on the meta device, as the chunked loss does."""
    if (device := kwargs.get("device")) is not None:
        return bool(device.type == "meta")
    return any(not isinstance(tensor, FakeTensor) and tensor.is_meta for tensor in tensors)


def _arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of an operator's arguments, by name."""
    defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not func._schema.is_mutable:
        return []
    given = _arguments(func, args, kwargs)
    return tensors_among([given[a.name] for a in func._schema.arguments if a.is_write])


def _returns_its_input(func: Any) -> bool:
    returns = func._schema.returns
    is_in_place = func.namespace == "aten" and func.overloadpacket.__name__.endswith("_")
    return bool(is_in_place and (not returns or (len(returns) == 1 and returns[0].is_write)))
