"""Backends in which every rank holds the whole model."""

import abc
from collections.abc import Callable

import torch

from stoke_like.backends.base import Backend, Setup
from stoke_like.model import apex
from stoke_like.parallel.shards import Shard
from stoke_like.training.reducer import BackwardCall


class Replicated(Backend):
    """Gradients add up in each rank's `.grad`, and are averaged once a window.

    A subclass has to supply only `_reduce`. It may also overlap that with the backward.
    """

    keeps_strides = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        setup.weights.place_all()
        self._compile(self.module)
        masters = apex.prepare(self.module, self.status, self.precision, self.undo)
        for name, master in masters.items():
            entry = self.table[name]
            entry.shard = Shard.of(master)
            entry.overwritten_from_master = entry.aliased_by_backend = True
        #: The parameters that are held in 16 bits, each with its master.
        self._copies = [(self.table[name].parameter, master) for name, master in masters.items()]
        self._track_leaves()
        self._reduced = False

    @abc.abstractmethod
    def _reduce(self) -> None:
        """Replace the `.grad` of each of `self.leaves` by its mean over `self.communicator`.

        The leaves have the same order on every rank, and a `communicator.call` is already open.
        A rank may have no gradient for a leaf that another rank has used, so treat None as zeros,
        as `runtime.autograd.fill_missing_gradient` does. The window later drops those that no rank
        has used. Divide before summing: in 16 bits a sum can overflow where the mean does not.
        """

    def _backward_and_reduce(self, call: BackwardCall) -> None:
        """Run the window's last backward and reduce. Override it to do both at the same time."""
        self._run_backward(call)
        self._reduce()

    def _reopen(self) -> None:
        """Make reduced gradients fit to be added to, when a backward follows a reduction.

        Averaging twice changes nothing, so the default does nothing.
        """

    def backward(self, call: BackwardCall) -> None:
        if self._reduced:
            self._reopen()
        self._reduced = call.closes_window
        if not call.closes_window:
            self._run_backward(call)
            return
        with self.communicator.call("backward()"):
            if self._may_overlap(call):
                self._backward_and_reduce(call)
            else:
                self._run_backward(call)
                self._reduce()

    def update(self, apply: Callable[[], None]) -> None:
        if not self._reduced:
            self._reduce()
        for parameter, master in self._copies:
            master.grad = None if parameter.grad is None else parameter.grad.float()
        apply()
        if self._copies:
            self._copy_masters_back(only_trained=True)
        self.clear_gradients()

    def clear_gradients(self) -> None:
        self._reduced = False
        for leaf in self.leaves:
            leaf.grad = None

    def shows_mean_gradients(self) -> bool:
        return self._reduced

    def copy_masters_to_model(self) -> None:
        self._copy_masters_back(only_trained=False)

    @torch.no_grad()
    def _copy_masters_back(self, *, only_trained: bool) -> None:
        for parameter, master in self._copies:
            if master.grad is not None or not only_trained:
                parameter.data.copy_(master)
            master.grad = None


class Single(Replicated):
    """No library, and no gradients to average: one process, or one group that shares tensors."""

    needs_process_group = False
    recovers = True
    sparse_gradients = True

    def _reduce(self) -> None:
        """One rank's gradients are their own mean."""

    def backward(self, call: BackwardCall) -> None:
        self._reduced = True
        self._autograd(call.loss, call.factor, call.keep_graph)
