"""A resume by a script whose learning rate, schedule or other options have changed."""

import pytest
import torch
from samples.saved_runs import state_of, stoke, train
from torch.optim import lr_scheduler

from stoke_like import StokeWarning

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")


def run(lr=0.01, decay=0.1, length=10, schedule=lr_scheduler.CosineAnnealingLR):
    return stoke(
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr, weight_decay=decay),
        scheduler=schedule and (lambda optimizer: schedule(optimizer, length)),
    )


def one_cycle(optimizer, length):
    return lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=length)


def in_sequence(optimizer, length):
    parts = lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.StepLR(optimizer, length)
    return lr_scheduler.SequentialLR(optimizer, list(parts), [2])


def option(s, key="lr"):
    return s.optimizer.param_groups[0][key]


SCHEDULES = [lr_scheduler.CosineAnnealingLR, one_cycle, in_sequence]


@pytest.mark.parametrize("schedule", [*SCHEDULES, None])
def test_an_unchanged_script_resumes_in_silence(tmp_path, schedule):
    first, second = train(run(schedule=schedule), 4), run(schedule=schedule)
    if schedule is None:
        first.optimizer.param_groups[0]["lr"] /= 2
    first.save(tmp_path)
    second.resume(tmp_path)
    assert option(second) == option(first)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(lr=0.002), "lr of group 0 is 0.01 there and 0.002 here"),
        (dict(decay=0.5), "weight_decay of group 0 is 0.1 there and 0.5 here"),
        (dict(length=40), "the scheduler's T_max is 10 there and 40 here"),
    ],
)
def test_an_override_is_named_at_every_resume(tmp_path, change, words):
    first = train(run(), 4)
    first.save(tmp_path)
    for _ in range(2):
        s = run(**change)
        with pytest.warns(StokeWarning, match=f"{words}.*keep_settings=True"):
            s.resume(tmp_path)
        assert (option(s), option(s, "weight_decay")) == (option(first), 0.1)
        s.save(tmp_path, "again")


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_kept_settings_go_on_as_if_the_run_had_always_had_them(tmp_path, schedule):
    first = train(run(schedule=schedule), 4)
    first.save(tmp_path)
    new = dict(lr=0.002, decay=0.5, length=40, schedule=schedule)
    s, always = run(**new), train(run(**new), 4)
    s.resume(tmp_path, keep_settings=True)
    moments = [[own["exp_avg"] for own in x.optimizer.state.values()] for x in (s, first)]
    torch.testing.assert_close(*moments, atol=0, rtol=0)
    for _ in range(3):
        assert option(train(s)) == pytest.approx(option(train(always)))
    assert option(s, "weight_decay") == 0.5
    s.save(tmp_path)
    run(**new).resume(tmp_path)


def test_keeping_one_option_leaves_a_rate_that_the_run_has_lowered(tmp_path):
    first = run(schedule=None)
    first.optimizer.param_groups[0]["lr"] = 0.001
    train(first).save(tmp_path)
    s = run(decay=0.5, schedule=None)
    s.load(tmp_path, keep_settings=True)
    assert (option(s), option(s, "weight_decay")) == (0.001, 0.5)


def test_a_scheduler_of_the_scripts_own_keeps_its_share_of_a_new_rate(tmp_path):
    def start(lr):
        s = run(lr, schedule=None)
        return s, lr_scheduler.StepLR(s.optimizer, 1, 0.5)

    first, scheduler = start(0.01)
    train(first)
    scheduler.step()
    first.save(tmp_path, extras=scheduler.state_dict())
    s, _ = start(0.002)
    s.resume(tmp_path, keep_settings=True)
    assert option(s) == pytest.approx(0.001)


def test_a_job_that_needs_nothing_new_writes_format_1(tmp_path):
    _, tag = train(run()).save(tmp_path)
    assert '"format_version": 1' in (tmp_path / tag / "manifest.json").read_text()
    assert "state_dict" not in state_of(tmp_path / tag)["optimizer"]
