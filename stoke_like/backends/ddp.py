"""torch's DistributedDataParallel."""

import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stoke_like.backends.base import Setup, has_sparse_gradient
from stoke_like.backends.ordered_reducer import agreed_order
from stoke_like.backends.replicated import Replicated
from stoke_like.errors import StokeError
from stoke_like.runtime.autograd import requiring_grad
from stoke_like.runtime.torch_internals import without_hooks
from stoke_like.training.reducer import BackwardCall


class ParametersOnlyModule(nn.Module):
    """A model's parameters without its forward, which hands its argument back.

    DDP decides during its forward whether the next backward reduces, and may communicate there.
    Wrapping this instead lets us arm it just before the backward, however often and by whatever
    route the real model was called.
    """

    def __init__(self, module: nn.Module, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        # DDP knows a sparse gradient only by its module.
        self.sparse = nn.ModuleList(m for m in module.modules() if has_sparse_gradient(m))
        self.dense = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


def _refuse_sparse_gradients_over_nccl(setup: Setup) -> None:
    for name, layer in setup.module.named_modules() if setup.mesh.gradient.uses_nccl else ():
        if has_sparse_gradient(layer):
            raise StokeError(
                f"{repr(name) if name else 'The model'} has sparse gradients, which NCCL cannot "
                f'reduce. Build it with sparse=False, or pass DDPConfig(backend="gloo") in configs.'
            )


class _FireGradientHooks(torch.autograd.Function):
    """A function whose backward adds nothing to the parameters, but runs DDP's hooks on them."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class DDP(Replicated):
    """Averages gradients with DDP's buckets, once a window and during its last backward.

    DDP expects a gradient for every parameter in every backward that reduces. Where there is none,
    or the backward is already over, we fire its hooks ourselves.
    """

    sparse_gradients = True

    def __init__(self, setup: Setup) -> None:
        _refuse_sparse_gradients_over_nccl(setup)
        super().__init__(setup)
        self._config = config = self.status.ddp_config
        self.shares_buffers = config.broadcast_buffers
        self._sparse = [m.weight for m in self.module.modules() if has_sparse_gradient(m)]
        # DDP never forms its buckets anew when it looks for unused parameters.
        self._has_buckets = config.find_unused_parameters or config.static_graph
        with warnings.catch_warnings():
            # The new name is not in every torch that we support.
            warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
            self.ddp = DistributedDataParallel(
                ParametersOnlyModule(self.module, self.leaves),
                process_group=self.communicator.group,
                init_sync=False,
                broadcast_buffers=config.broadcast_buffers,
                bucket_cap_mb=config.bucket_cap_mb,
                find_unused_parameters=config.find_unused_parameters,
                gradient_as_bucket_view=config.gradient_as_bucket_view,
                static_graph=config.static_graph,
            )
        # Private, and known for torch 2.11 to 2.14. DDP has no public way to let go of a model.
        self.undo.callback(vars(self.ddp).clear)  # Its reducer holds the process group.
        self.undo.callback(self.ddp._remove_autograd_hooks)

    def backward(self, call: BackwardCall) -> None:
        if self._config.static_graph:
            # It counts the hooks of its first backward, so it has to see every backward.
            with self.communicator.call("backward()"):
                self._run_backward(call._replace(loss=self.ddp(call.loss)))
            self._reduced = True
        else:
            reduces = call.closes_window or not (self._config.no_sync or call.keep_graph)
            super().backward(call._replace(closes_window=reduces))

    def _backward_and_reduce(self, call: BackwardCall) -> None:
        if self._sparse or not self._has_buckets:
            self._run_backward(call)
            self._reduce()
            return
        self.tracker.forbid_second_arrival()
        self._run_backward(call._replace(loss=self.ddp(call.loss)))
        if not self._config.find_unused_parameters and (missing := self.tracker.missing()):
            self._fire_hooks([self.leaves[index] for index in missing], arm=False)

    def _reduce(self) -> None:
        for weight in self._sparse:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight).to_sparse(1)
        if not self._has_buckets:
            self._form_buckets()
        self._fire_hooks(self.leaves, arm=True)

    def _form_buckets(self) -> None:
        """Give DDP an empty backward in the agreed order, since its first shapes its buckets."""
        self._has_buckets = True
        dense = [leaf for leaf in self.leaves if leaf.grad is not None and not leaf.grad.is_sparse]
        gradients = [cast(Tensor, leaf.grad) for leaf in dense]
        # These all share one tensor's memory. DDP would fill an empty `.grad` with a whole copy.
        size = max((gradient.nbytes for gradient in gradients), default=0)
        zeros = torch.zeros(-(-size // 16) * 16, dtype=torch.uint8, device=self.communicator.device)
        for leaf, gradient in zip(dense, gradients, strict=True):
            strides = torch.empty_like(leaf, device="meta").stride()
            leaf.grad = zeros.view(gradient.dtype).as_strided(leaf.shape, strides)
        for number, index in enumerate(agreed_order(self.tracker, self.communicator)):
            self._fire_hooks([self.leaves[index]], arm=number == 0)
        for leaf, gradient in zip(dense, gradients, strict=True):
            leaf.grad = gradient

    @torch.enable_grad()
    def _fire_hooks(self, parameters: list[Tensor], *, arm: bool) -> None:
        """Run DDP's hooks on `parameters`. `arm` first tells DDP that a reduction starts."""
        # The user's own hooks would be called without a gradient.
        with requiring_grad(parameters, True), without_hooks(parameters), self.tracker.paused():
            touch = _FireGradientHooks.apply(*parameters)  # type: ignore[no-untyped-call]
            (self.ddp(touch) if arm else touch).backward()
