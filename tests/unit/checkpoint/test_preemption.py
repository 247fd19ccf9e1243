"""A signal at any place in any loop gives a checkpoint from which the run goes on bit for bit."""

import argparse
import contextlib
import itertools
import os
import signal
import sys

import pytest
import torch
from torch import nn

from stoke_like import CheckpointError, Stoke, StokeWarning
from stoke_like.checkpoint import termination

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")
DATA = torch.linspace(0, 1, 4)[:, None]
UNSAVABLE = object()


def stoke(accumulate=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Stoke(model, optimizer, None, 1, accumulate, verbose=False, seed=0)


def send(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


class Script:
    """A script with state of its own, which it changes after `step` and keeps in its extras."""

    def __init__(self, folder, accumulate, signal_at):
        self.s, self.signal_at = stoke(accumulate), signal_at
        self.loader = self.s.DataLoader(DATA, shuffle=True)
        self.done = (self.s.resume(folder) or {}).get("done", 0)
        self.s.save_on_sigterm(folder, lambda: {"done": self.done})

    def learn(self, x):
        if self.s._run.window.backward_steps == self.signal_at:
            send()
        self.s.backward(self.s.model(x).square().mean())
        return self.s.step()

    def decay(self):
        self.done += 1
        self.s.optimizer.param_groups[0]["lr"] = 0.1 * 0.9**self.done


def after_each_update(script):
    for _ in range(script.loader.epoch, 2):
        for x in script.loader:
            if script.learn(x):
                script.decay()
        if script.s.flush():
            script.decay()


def after_each_epoch(script):
    for _ in range(script.loader.epoch, 2):
        for x in script.loader:
            script.learn(x)
        script.s.flush()
        script.decay()


def with_continue(script):
    for x in script.loader:
        if not script.learn(x):
            continue
        with contextlib.suppress(ZeroDivisionError):
            script.decay()
            _ = 1 / (script.done % 2)


def without_a_loader(script):
    for _ in range(script.done, 5):
        script.learn(torch.randn(1, 1))
        script.decay()


def while_a_counter_is_low(script):
    while script.done < 5:
        script.learn(torch.randn(1, 1))
        script.decay()


def until_a_break(script):
    while True:
        if script.done == 5:
            break
        script.learn(torch.randn(1, 1))
        try:
            script.decay()
        finally:
            script.s.model_access.train()


def over_micro_batches(script):
    for _ in range(script.done, 3):
        for _micro in range(script.s.grad_accum):
            script.learn(torch.randn(1, 1))
        script.decay()


def several_updates_for_a_batch(script):
    for x in script.loader:
        for scale in (1.0, 2.0):
            script.learn(x * scale)
        script.decay()


def in_a_generator(script):
    def results():
        for x in script.loader:
            yield script.learn(x)

    for _ in results():
        script.decay()


def in_a_comprehension(script):
    return [(script.learn(x), script.decay()) for x in script.loader]


def run(loop, folder, accumulate, signal_at=None):
    script = Script(folder, accumulate, signal_at)
    with script.s as s:
        loop(script)
        return (
            s._run.window.backward_steps,
            script.done,
            [p.tolist() for p in s.model_access.parameters()],
        )


LOOPS = [
    after_each_update,
    after_each_epoch,
    with_continue,
    without_a_loader,
    while_a_counter_is_low,
    until_a_break,
    over_micro_batches,
    several_updates_for_a_batch,
    in_a_generator,
    in_a_comprehension,
]


# With three micro-batches to a window, each epoch ends in a flush.
@pytest.mark.parametrize(
    ("loop", "accumulate"),
    [*itertools.product(LOOPS, [1, 2]), (after_each_update, 3), (after_each_epoch, 3)],
)
def test_the_loops_body_is_finished_first(tmp_path, loop, accumulate):
    unbroken, tracer = run(loop, tmp_path, accumulate), sys.gettrace()
    for signal_at in range(unbroken[0]):
        folder = tmp_path / str(signal_at)
        with pytest.raises(SystemExit, match="143"):
            run(loop, folder, accumulate, signal_at)
        (saved,) = folder.iterdir()
        assert int(saved.stem.rpartition("-")[2]) <= signal_at + 2 * accumulate
        assert sys.gettrace() is tracer and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        assert run(loop, folder, accumulate) == unbroken, signal_at


def learn(s):
    s.backward(s.model(DATA).mean())
    s.step()


def preempt(s, number=signal.SIGTERM, at=2):
    with pytest.raises(SystemExit, match="143"):
        for step in range(at + 2):
            if step == at:
                send(number)
            learn(s)


def test_extras_see_the_loops_variables_as_the_body_left_them(tmp_path):
    with stoke() as s, pytest.raises(SystemExit):
        s.save_on_sigterm(tmp_path, lambda: (step, mark))
        for step in range(9):
            mark = "begun"
            if step == 3:
                send()
            learn(s)
            mark = "finished"
    assert stoke().resume(tmp_path) == (3, "finished")


def test_a_signal_after_the_last_update_saves_at_the_close(tmp_path):
    with pytest.raises(SystemExit, match="143"), stoke() as s:
        s.save_on_sigterm(tmp_path, lambda: s.optimizer_steps)
        learn(s)
        send()
    assert stoke().resume(tmp_path) == 1


def test_a_script_that_fails_keeps_its_error(tmp_path):
    with pytest.raises(ZeroDivisionError), stoke() as s:
        s.save_on_sigterm(tmp_path)
        send()
        _ = 1 / 0
    assert not list(tmp_path.iterdir())


def test_a_body_that_never_ends_is_cut_short_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(termination, "_PATIENCE_SECONDS", 0)
    warned = pytest.warns(StokeWarning, match="has not finished its body")
    with stoke() as s, warned, pytest.raises(SystemExit):
        s.save_on_sigterm(tmp_path)
        for x in s.DataLoader(DATA):
            send()
            for _ in itertools.count():
                s.backward(s.model(x).mean())
                s.step()
    assert len(list(tmp_path.iterdir())) == 1


def test_one_slow_update_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(termination, "_PATIENCE_SECONDS", 0)
    with pytest.raises(SystemExit):
        run(over_micro_batches, tmp_path, 2, signal_at=0)
    assert stoke().resume(tmp_path) == {"done": 1}


@pytest.mark.parametrize("signals", ["USR1", signal.SIGUSR1, ["SIGHUP", "SIGUSR1"]])
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_chosen_signal_acts_like_sigterm(tmp_path, signals, number):
    with stoke() as s:
        s.save_on_sigterm(tmp_path, lambda: s.optimizer_steps, signals=signals)
        preempt(s, number)
    assert stoke().resume(tmp_path) == 3
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL


@pytest.mark.parametrize("signals", ["KILL", [signal.SIGSEGV], 0, None, [["USR1"]]])
def test_other_signals_are_refused(tmp_path, signals):
    with stoke() as s:
        with pytest.raises(ValueError, match="among SIGTERM, SIGUSR1"):
            s.save_on_sigterm(tmp_path, signals=signals)
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_unsavable_extras_are_refused_at_once(tmp_path):
    with stoke() as s:
        with pytest.raises(CheckpointError, match="'args'"):
            s.save_on_sigterm(tmp_path, lambda: {"args": argparse.Namespace(device=UNSAVABLE)})
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_trying_the_extras_draws_no_random_number(tmp_path):
    with stoke() as s:
        state = torch.get_rng_state()
        s.save_on_sigterm(tmp_path, lambda: torch.rand(1))
        assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("key", "message"), [("odd", "will leave it out"), ("typo", "KeyError")])
def test_extras_that_need_the_loop_are_tried_at_its_second_update(tmp_path, key, message):
    with stoke() as s:
        values = {}
        s.save_on_sigterm(tmp_path, lambda: values[key])
        learn(s)
        values["odd"] = UNSAVABLE
        with pytest.warns(StokeWarning, match=message):
            learn(s)


def test_extras_that_turn_unsavable_lose_only_that_entry(tmp_path):
    with stoke() as s, pytest.warns(StokeWarning, match=r"extras\['more'\]\['odd'\]"):
        extras = {"epoch": 1}
        s.save_on_sigterm(tmp_path, lambda: extras)
        extras["more"] = {"odd": UNSAVABLE, "best": 0.5}
        preempt(s)
    assert stoke().resume(tmp_path) == {"epoch": 1, "more": {"best": 0.5}}


def test_extras_that_raise_do_not_cost_the_checkpoint(tmp_path):
    with stoke() as s, pytest.warns(StokeWarning, match="no extras.*ZeroDivisionError"):
        s.save_on_sigterm(tmp_path, lambda: 1 / (3 - s.optimizer_steps))
        preempt(s)
    with stoke() as resumed:
        assert resumed.resume(tmp_path) == {} and resumed.optimizer_steps == 3
