"""A scheduler's `step` may edit the weights, as one for weight decay or pruning does."""

import warnings

import torch

from contract.cases_precision import scale_of
from contract.job import distance
from contract.registry import case, only
from stoke_like import StokeWarning


class Shrinking(torch.optim.lr_scheduler.StepLR):
    edit = None

    def __init__(self, optimizer):
        super().__init__(optimizer, 1, 0.9)

    def step(self):
        super().step()
        if self.edit:
            self.edit()


def edit_of(model):
    """One edit by way of the parameter, and one by way of a tensor that is held all along."""
    held = model.head.bias.data
    return lambda: (model.head.weight.data.mul_(0.9), held.add_(0.01))


@case(cuda=True)
def a_scheduler_that_edits_the_weights(job):
    own, plain, windows = job.model(), job.model().to(job.device), job.windows([1] * 3)
    s = job.stoke(own, scheduler=Shrinking)
    s.scheduler.edit = edit_of(own)
    for window in windows:
        # What this gathers is out of date after the update.
        own.head.weight.norm()
        job.train(s, [window])

    def scheduler(optimizer):
        made = Shrinking(optimizer)
        made.edit = edit_of(plain)
        return made

    job.plain(plain, windows, scheduler=scheduler)
    job.same_weights(s, plain)


@case(applies=only("deepspeed-zero2"))
def a_scheduler_that_edits_a_half_model(job):
    own, precision = job.model(), "deepspeed_fp16"
    s = job.stoke(own, scheduler=Shrinking, precision=precision, configs=scale_of(precision, 4))
    s.scheduler.edit = own.head.weight.data.zero_
    with warnings.catch_warnings(action="ignore", category=StokeWarning):
        assert all(job.train(s, job.windows([1])))
        weights = job.weights(s)
    assert distance({"w": weights["head.weight"]}, {"w": torch.zeros(3, 7)}) < 1e-7
