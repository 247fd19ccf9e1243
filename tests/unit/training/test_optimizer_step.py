"""The step that leaves out torch's profiler range does all else that `optimizer.step()` does."""

import warnings

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from stoke_like.training.optimizer_step import step_optimizer


class Scaled(torch.optim.SGD):
    def step(self, closure=None, times=1):
        for _ in range(times):
            super().step(closure)


def optimizer_of(kind=torch.optim.SGD):
    weight = torch.nn.Parameter(torch.zeros(()))
    weight.grad = torch.ones(())
    return weight, kind([weight], lr=1.0)


def test_no_range_is_opened_without_a_profiler(monkeypatch):
    weight, optimizer = optimizer_of()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    monkeypatch.setattr(torch.autograd.profiler, "record_function", None)
    step_optimizer(optimizer)
    assert weight.item() == -1


def test_a_profiler_sees_the_step():
    _, optimizer = optimizer_of()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step_optimizer(optimizer)
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.events()}


@pytest.mark.parametrize("with_global_hook", [False, True])
def test_hooks_run_as_in_plain_torch(with_global_hook):
    def history(step):
        (weight, optimizer), seen = optimizer_of(Scaled), []

        def note(name):
            return lambda _, args, kwargs: seen.append((name, len(args), kwargs, weight.item()))

        optimizer.register_step_pre_hook(
            lambda _, args, kwargs: None if seen else (args, {"times": 2})
        )
        optimizer.register_step_pre_hook(note("before"))
        optimizer.register_step_post_hook(note("after"))
        with register_optimizer_step_post_hook(note("global")) as handle:
            if not with_global_hook:
                handle.remove()
            step(optimizer)
        return seen

    assert history(step_optimizer) == history(lambda optimizer: optimizer.step())
    assert history(step_optimizer)[-1][-1] == -2


def test_a_scheduler_knows_that_the_optimizer_has_stepped():
    _, optimizer = optimizer_of()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    step_optimizer(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    assert scheduler.get_last_lr() == [0.5]


@pytest.mark.parametrize("with_scheduler", [False, True])
def test_a_step_that_the_script_has_replaced_is_called(with_scheduler):
    weight, optimizer = optimizer_of()
    inner = optimizer.step
    optimizer.step = (lambda _: (inner(), inner())).__get__(optimizer)
    if with_scheduler:
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step_optimizer(optimizer)
    assert weight.item() == -2
