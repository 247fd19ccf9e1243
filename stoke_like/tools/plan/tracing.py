"""The estimator for a job that is given on the command line, where the optimizer is a name."""

from functools import partial

import torch
from torch import nn, optim
from torch.optim import Optimizer

from stoke_like.memory.batches import Batch
from stoke_like.memory.candidate import Candidate, Checkpointing, Estimate
from stoke_like.memory.estimator import Estimator
from stoke_like.memory.job import Job

# Adam and AdamW are fused, as `Stoke` builds them from a `StokeOptimizer`, and need no temporaries.
_CLASSES = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.9),
    "rmsprop": optim.RMSprop,
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
}


class Tracing:
    """Traces for this machine's kind of device, since the kernels decide what autograd keeps."""

    def __init__(
        self, module: nn.Module, batch: Batch, optimizer: str, size: int | None, chunked_loss: bool
    ) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        built: Optimizer | str = optimizer
        if optimizer in _CLASSES:
            built = _CLASSES[optimizer](module.parameters())  # type: ignore[operator]
        self._estimator = Estimator(module, built, batch, self.device)
        self._size, self._chunked_loss = size, chunked_loss

    def __call__(self, backend: str, job: Job, checkpointing: Checkpointing) -> Estimate:
        """Return the estimate for one backend."""
        candidate = Candidate(
            backend=backend,
            ranks=job.world_size,
            precision=job.precision,
            batch_size=self._size,
            grad_accum=job.micro_batches,
            checkpointing=checkpointing,
            chunked_loss=self._chunked_loss,
            tensor=job.tensor,
            context=job.context,
            averages=job.averages,
            keep=job.keep,
        )
        return self._estimator.estimate(candidate)
