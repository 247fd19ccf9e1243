"""The norm of each parameter's gradient and weights, for `step(norms=True)`."""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.training.update import OVERFLOWED, StepResult


class ParameterNorms:
    """The norms of one update. Each rank measures its masters, and the `model` ranks add up."""

    def __init__(self, table: ParameterTable, model: Communicator) -> None:
        self._names = [entry.name for entry in table.trainable]
        self._masters = [None if e.is_repeat else e.shard.master for e in table.trainable]
        self._model = model
        self._gradients: dict[int, Tensor] = {}
        self._factor = 1.0

    def measure_gradients(self, factor: float) -> None:
        """Measure the masters' gradients, which are the true ones if multiplied by `factor`."""
        gradients = [None if master is None else master.grad for master in self._masters]
        self._gradients, self._factor = _norms(gradients), factor

    def add_to(self, result: StepResult) -> StepResult:
        """Measure the weights, and return `result` with all norms. The caller opens the `call`."""
        count = len(self._names)
        own = self._gradients | {count + i: norm for i, norm in _norms(self._masters).items()}
        squares = torch.zeros(2 * count, dtype=torch.float64, device="cpu")
        for device in {norm.device for norm in own.values()}:
            places = [place for place, norm in own.items() if norm.device == device]
            squares[places] = torch.stack([own[place] for place in places]).cpu().double().square()
        self._model.sum_on_host(squares)
        norms = squares.sqrt().tolist()
        # A library that finds an overflow by itself does not show where it was.
        gradients = [math.inf if result is OVERFLOWED else n * self._factor for n in norms[:count]]
        return attrs.evolve(
            result,
            grad_norms=dict(zip(self._names, gradients, strict=True)),
            weight_norms=dict(zip(self._names, norms[count:], strict=True)),
        )


@torch.no_grad()
def _norms(tensors: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """The 2-norms, by index, of those tensors that have elements. It does not wait for them."""
    values = {
        index: _summable(tensor)
        for index, tensor in enumerate(tensors)
        if tensor is not None and tensor.numel()
    }
    norms = torch._foreach_norm(list(values.values())) if values else ()
    return dict(zip(values, norms, strict=True))


def _summable(tensor: Tensor) -> Tensor:
    """The tensor's values as dense, real numbers of at least 32 bits."""
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values if values.element_size() >= 4 else values.float()
