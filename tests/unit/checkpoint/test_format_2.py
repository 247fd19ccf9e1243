"""The stored sample of format 2 loads whole, and trains on as plain torch does."""

import copy

import pytest
import torch
from harness.commands import TESTS
from samples import format_2
from samples.saved_runs import model, same, stoke

from stoke_like import StokeWarning

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")


def test_the_fixture_resumes():
    ours = model(format_2.build, seed=1)
    s = stoke(ours, format_2.optimizers)
    average = s.add_average(format_2.DECAY)
    with pytest.warns(StokeWarning, match="The world size was 2"):
        extras = s.resume(TESTS / "fixtures" / "format-2")
    initial = extras.pop("initial")
    assert repr(extras) == repr(format_2.extras())
    assert ours.head.calls == len(ours.head.seen) == average.updates == format_2.UPDATES
    assert torch.equal(ours.head.mask.to_dense(), format_2.UPDATES * torch.eye(2))
    for _ in range(3):
        s.backward(format_2.loss(s.model))
        s.step()

    plain, averaged = format_2.build(), copy.deepcopy(initial)
    for name, parameter in plain.named_parameters():
        parameter.data = initial[name]
    optimizers = format_2.optimizers(plain)
    for _ in range(format_2.UPDATES + 3):
        plain.zero_grad()
        format_2.loss(plain).backward()
        for optimizer in optimizers:
            optimizer.step()
        for name, parameter in plain.named_parameters():
            averaged[name].lerp_(parameter.detach(), 1 - format_2.DECAY)
    same(ours.named_parameters(), plain.named_parameters(), 1e-5)
    with average.applied():
        same(ours.named_parameters(), averaged, 1e-5)
