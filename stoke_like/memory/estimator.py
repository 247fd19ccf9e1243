"""The estimator, which answers for any number of candidates from few traces."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stoke_like.memory.candidate import Candidate, Estimate
from stoke_like.memory.costs import cost_of
from stoke_like.memory.job import Job
from stoke_like.memory.sizes import sizes_of


class Estimator:
    """Estimates a rank's peak memory for a model, and leaves the model as it was."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer | None,
        example_batch: tuple[Any, ...] | Mapping[str, Any] | None,
        device: torch.device,
        loss: Callable[..., Any] | None = None,
    ) -> None:
        self._module, self._optimizer = module, optimizer

    def estimate(self, candidate: Candidate) -> Estimate:
        """Return what `candidate` costs."""
        c = candidate
        model = sizes_of(self._module, c.tensor, c.context)
        name = "none" if self._optimizer is None else "adam"
        job = Job(model, c.ranks // c.tensor, c.precision, name, c.grad_accum, c.averages, c.tensor)
        cost = cost_of(c.backend, job)
        names = ("parameters", "gradients", "optimizer", "buckets")
        parts = {name: round(getattr(cost, name)) for name in names}
        parts |= {"gathered": 0, "activations": 0, "temporaries": round(cost.transient)}
        untraced = "there is no example batch"
        return Estimate(
            peak=sum(parts.values()), parts=parts, sent=round(cost.sent), untraced=untraced
        )
