"""Horovod's all-reduce, issued from gradient hooks while the backward runs."""

import itertools

import horovod.torch as hvd
import torch
from torch import Tensor

from stoke_like.backends.base import Setup
from stoke_like.backends.horovod import start
from stoke_like.backends.in_order import InOrder
from stoke_like.backends.replicated import Replicated
from stoke_like.errors import StokeError

_instances = itertools.count()


class Horovod(Replicated):
    """Not its DistributedOptimizer, which loses the optimizer's state and decays unused weights."""

    open_store = staticmethod(start.open_store)

    def __init__(self, setup: Setup) -> None:
        self._config = setup.status.horovod_config
        if self._config.op == "Adasum" and not hvd.mpi_built():
            raise StokeError(
                "Adasum needs a Horovod that was built with MPI. Run `stoke-like install-horovod "
                '--mpi --force` and start with `horovodrun --mpi`, or pass op="Average".'
            )
        start.start(setup.status, setup.communicator)
        if self._config.op == "Adasum" and not hvd.mpi_enabled():
            raise StokeError("Adasum needs MPI: start with `horovodrun --mpi`.")
        super().__init__(setup)
        # Horovod pairs tensors by name, and two Stoke objects may have the same parameter names.
        self._prefix = f"stoke_like/{next(_instances)}/"
        self._order = InOrder(self.leaves, self._send, self.watch, self.communicator)
        self._in_flight: list[tuple[int, Tensor, Tensor]] = []
        self.watch.listener = self._order.advance

    def _backward_and_reduce(self, loss: Tensor) -> None:
        self._order.begin(overlap=True)
        loss.backward()
        self._reduce()

    @torch.no_grad()
    def _reduce(self) -> None:
        self._order.finish()
        for handle, message, gradient in self._in_flight:
            hvd.synchronize(handle)
            if message is not gradient:
                gradient.copy_(message)
        self._in_flight.clear()
        self._order.learn()

    def _send(self, index: int) -> None:
        gradient, config = self.leaves[index].grad, self._config
        assert gradient is not None
        wire = torch.float32 if gradient.dtype == torch.bfloat16 else gradient.dtype
        message = gradient.to(torch.float16 if config.compression else wire).contiguous()
        op, before = getattr(hvd, config.op), 1 / config.gradient_predivide_factor
        after = 1 / before
        if config.op == "Average" and message.dtype == torch.float16 and before == 1:
            # Its Average sums first, which overflows 16 bits where the mean would not.
            op, before = hvd.Sum, 1 / hvd.size()
        handle = hvd.allreduce_async_(
            message,
            name=self._prefix + self.watch.names[index],
            op=op,
            prescale_factor=before,
            postscale_factor=after,
        )
        self._in_flight.append((handle, message, gradient))

    def _reopen(self) -> None:
        if self._config.op == "Sum":
            for leaf in self.leaves:
                if leaf.grad is not None:
                    leaf.grad /= hvd.size()
