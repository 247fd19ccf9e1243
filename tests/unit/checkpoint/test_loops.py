"""Saving and loading at the places where real loops do it."""

import os
import signal

import pytest
import torch
from torch import nn

from stoke_like import Stoke, StokeWarning

DATA = torch.arange(8.0)[:, None]


def stoke(model=None, **options):
    optimizer = {"optimizer": torch.optim.SGD}
    return Stoke(model or nn.Linear(1, 1), optimizer, None, 2, verbose=False, seed=0, **options)


def learn(s, x):
    s.backward(s.model(x * 1).mean())
    s.step()


def test_a_loader_that_is_only_looked_at_leaves_the_position(tmp_path):
    s = stoke()
    loader = s.DataLoader(DATA)
    for x in loader:
        learn(s, x)
    s.save(tmp_path)
    resumed = stoke()
    resumed.resume(tmp_path)
    next(iter(resumed.DataLoader(DATA)))
    assert resumed.DataLoader(DATA).epoch == 1


def test_a_load_in_the_middle_of_a_pass_rolls_it_back(tmp_path):
    s, seen = stoke(), []
    loader = s.DataLoader(DATA)
    for x in loader:
        learn(s, x)
        seen.append(int(x[0]))
        if seen == [0]:
            s.save(tmp_path)
        elif seen == [0, 2, 4]:
            s.load(tmp_path)
    assert (seen, loader.epoch, s.optimizer_steps) == ([0, 2, 4, 2, 4, 6], 1, 4)


def test_what_a_resume_would_get_wrong_is_reported(tmp_path):
    s = stoke()
    torch.optim.lr_scheduler.StepLR(s.optimizer, 1)
    s.backward(s.model(DATA).mean())
    s.save(tmp_path)
    with pytest.warns(StokeWarning) as given:
        stoke().resume(tmp_path)
    scheduler, window = (str(warning.message) for warning in given)
    assert "scheduler=" in scheduler and "s.step()" in window


def test_keep_does_not_count_one_that_was_found_damaged(tmp_path):
    s = stoke()
    (_, good), (_, bad) = s.save(tmp_path), s.save(tmp_path)
    next((tmp_path / bad).glob("*.safetensors")).write_bytes(b"")
    with pytest.warns(StokeWarning, match="damaged"):
        s.resume(tmp_path)
    s.save(tmp_path, keep=2)
    assert (tmp_path / good / "manifest.json").exists()


def test_after_sigterm_two_stokes_have_seen_the_same_batches(tmp_path):
    with stoke() as first, stoke() as second, pytest.raises(SystemExit):
        for name, s in (("second", second), ("first", first)):
            s.save_on_sigterm(tmp_path / name)
        for number, x in enumerate(first.DataLoader(DATA)):
            if number == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            learn(first, x)
            learn(second, x)
    assert [path.name[-4:] for path in tmp_path.glob("*/*")] == ["2.pt", "2.pt"]


def test_sigterm_is_still_handled_while_close_waits_for_a_save(tmp_path, monkeypatch):
    s, handlers = stoke(), []
    wait = s._run.checkpoints.wait

    def note_and_wait():
        handlers.append(signal.getsignal(signal.SIGTERM))
        wait()

    monkeypatch.setattr(s._run.checkpoints, "wait", note_and_wait)
    s.save_on_sigterm(tmp_path)
    ours = signal.getsignal(signal.SIGTERM)
    s.save(tmp_path, blocking=False)
    handlers.clear()
    s.close()
    assert handlers == [ours]
