"""What the backends that shard parameters have in common."""

import abc
import contextlib
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.backends.base import Backend, Setup
from stoke_like.errors import StokeError
from stoke_like.runtime.nests import tensors_in
from stoke_like.runtime.precision import keep_in_fp32, norm_layers

# DeepSpeed and Fairscale call torch by older names, about which their users can do nothing.
warnings.filterwarnings("ignore", r"`torch.distributed._?(all_gather|reduce_scatter)_\w+` is depr")
warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="fairscale")

# Forwards whose backward may still come, after another backward.
_SPANS_KEPT = 256


class Gathering(Backend):
    """Forwards and backwards gather parameters, so all ranks must run the same ones."""

    divides = "elements"
    #: The way out for a model in which ranks take different routes.
    route_advice = ""

    def __init__(self, setup: Setup) -> None:
        self._norms = norm_layers(setup.module)
        self._whole = False
        self._depth = 0
        #: The autograd sequence numbers of the nodes that each recent forward made.
        self._spans: list[range] = []
        super().__init__(setup)
        self.shard_group = self.communicator.group

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._whole:
            return self.module(*args, **kwargs)
        with self.communicator.call("model()" if torch.is_grad_enabled() else "model(), no_grad"):
            output = self._forward(args, kwargs)
            self._note("the end of the forward")
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._refuse_second_order)
        return output

    def backward(self, loss: Tensor, factor: float, closes_window: bool) -> None:
        self._refuse_use_outside_forward(loss)
        with self.communicator.call("backward()"):
            self._backward(loss, factor)
            self._note("the end of the backward")

    @contextlib.contextmanager
    def unsharded(self) -> Iterator[None]:
        if self._whole:
            yield
            return
        with contextlib.ExitStack() as stack:
            with self.communicator.call("unsharded()"):
                stack.enter_context(self._gathered())
            versions = {name: (t, t._version) for name, t in self._whole_tensors().items()}
            self._whole = True
            try:
                yield
            finally:
                self._whole = False
            for name, (tensor, version) in versions.items():
                if tensor._version != version:
                    raise StokeError(
                        f"Parameter {name!r} was edited inside unsharded(), which shows a copy "
                        f"under {self.status.backend}. Edit weights before Stoke(...)."
                    )

    @abc.abstractmethod
    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def _backward(self, loss: Tensor, factor: float) -> None: ...

    @abc.abstractmethod
    def _gathered(self) -> contextlib.AbstractContextManager[None]: ...

    def _whole_tensors(self) -> dict[str, Tensor]:
        return dict(self.module.named_parameters())

    def _install_precision(self) -> None:
        """After the library's own hooks, which gather what these read."""
        self.precision.install(self.module, self.undo)
        if self.precision.low is not None and not self.precision.half_model:
            keep_in_fp32(self._norms, self.undo)

    def _note(self, what: str) -> None:
        if not self._whole:
            self.communicator.note(what, self.route_advice)

    @contextlib.contextmanager
    def _inside(self, _: object = None) -> Iterator[None]:
        self._depth += 1
        first = torch.autograd._get_sequence_nr()
        try:
            yield
        finally:
            self._depth -= 1
            if torch.is_grad_enabled():
                self._spans.append(range(first, torch.autograd._get_sequence_nr()))

    def _refuse_use_outside_forward(self, loss: Tensor) -> None:
        """Walks only the part of the graph that no forward of ours has made."""
        spans, self._spans = self._spans, self._spans[-_SPANS_KEPT:]
        seen: set[Any] = set()
        waiting: list[Any] = [loss.grad_fn]
        while waiting:
            node = waiting.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if hasattr(node, "variable"):
                self._refuse_if_ours(node.variable)
            elif not any(node._sequence_nr() in span for span in reversed(spans)):
                waiting.extend(child for child, _ in node.next_functions)

    def _refuse_if_ours(self, tensor: Tensor) -> None:
        for name, leaf in zip(self.watch.names, self.leaves, strict=True):
            if leaf is tensor:
                raise StokeError(
                    f"The loss uses parameter {name!r} outside s.model(), where "
                    f"{self.status.backend} has only a shard of it. Compute that term in the "
                    f"model's forward, or for an L2 penalty use the optimizer's weight_decay."
                )

    def _refuse_calls_from_outside(self, layers: Iterable[tuple[str, nn.Module]]) -> None:
        for name, layer in layers:
            hook = partial(self._check_inside, name or type(layer).__name__)
            self.undo.enter_context(layer.register_forward_pre_hook(hook, prepend=True))

    def _check_inside(self, name: str, layer: nn.Module, args: Any) -> None:
        if not (self._depth or self._whole or torch._C._current_graph_task_id() != -1):
            raise StokeError(
                f"{name!r} was called from outside s.model(), but {self.status.backend} gathers "
                f"its parameters only there. To train, route the call through the model's "
                f"forward and s.model(...). For inference, use `with s.unsharded() as module:`."
            )

    def _refuse_second_order(self, _: Tensor) -> None:
        if torch.is_grad_enabled():
            raise StokeError(
                f"create_graph=True differentiates the model twice, but {self.status.backend} "
                f"frees its parameters after the first time. Pass a backend that keeps them "
                f'whole, such as "ddp" or "deepspeed-zero2".'
            )
