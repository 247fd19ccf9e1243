"""Jobs save, resume, go back, are killed and are copied, in an order that hypothesis draws.

The test keeps the true history: every state with its parent, numbered in the order of time.
"""

import contextlib
import datetime
import itertools
import os
import shutil
import tempfile
import types
import warnings
from pathlib import Path

import attrs
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from samples.folders import as_released, job, step

from stoke_like.checkpoint import inventory, writing
from stoke_like.checkpoint.reading import Stored
from stoke_like.checkpoint.storage import Folder

PLACES = st.sampled_from(["home", "home", "scratch"])
CHOICE = st.integers(0, 50)
#: A `{}` is for the number of steps.
NAMES = st.sampled_from([None, "run", "epoch{}", "lr1e-3", "lr1e-4"])
HOURS_OFF = st.sampled_from([0, 0, -5, 5])


class Killed(BaseException):
    """The process is gone, so no handler may do anything."""


@attrs.define(eq=False)
class State:
    number: int
    parent: "State | None"
    #: The number of the load, or of the start, since which its job has run.
    leg: int
    name: str | None
    #: Whether someone went back from it on purpose.
    given_up: bool = False
    #: `name` with its number filled in.
    saved_as: str | None = None
    released: bool = False

    def line(self):
        return [self, *(self.parent.line() if self.parent else [])]


@attrs.define(eq=False)
class Job:
    s: object
    name: str | None
    leg: int
    hours_off: int = 0
    state: State | None = None
    #: Up to this state, a warning has promised that nothing is deleted.
    spared: int = 0


@contextlib.contextmanager
def killed_at(operation):
    """Let so many changes to the disk happen, and then no more. A write may be cut short."""
    count, write = itertools.count(), Folder.write

    def dying(call):
        def counted(*args, **kwargs):
            if next(count) >= operation:
                raise Killed
            return call(*args, **kwargs)

        return counted

    def in_two_steps(folder, name, data):
        dying(write)(folder, name, b"")
        dying(write)(folder, name, data)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("mkdir", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, dying(getattr(os, name)))
        patch.setattr(Folder, "write", in_two_steps)
        yield


@contextlib.contextmanager
def clock(hours_off):
    now = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=hours_off)
    module = types.SimpleNamespace(UTC=None, datetime=types.SimpleNamespace(now=lambda _: now))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "datetime", module)
        yield


@contextlib.contextmanager
def doubts():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "Passed over: .* is torn")
        warnings.filterwarnings("always", ".* in doubt")
        yield said


class LifeOfAFolder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.numbers = itertools.count(1)
        self.states, self.jobs, self.ever_in_doubt = {}, [], False

    def teardown(self):
        for one in self.jobs:
            one.s.close()
        shutil.rmtree(self.root)

    def whole(self, place):
        """Each state that is there with all its bytes, and its path."""
        found, root = {}, Folder(str(self.root / place))
        for entry in inventory.survey(root):
            assert entry.condition in ("whole", "unfinished"), entry.problem
            if entry.manifest:
                stored = Stored(root / entry.tag, entry.manifest)
                stored.verify(list(entry.manifest.files))
                found[self.states[stored.state["extras"]]] = self.root / place / entry.tag
        return found

    def new_job(self, name, hours_off=0):
        if len(self.jobs) == 3:
            self.jobs.pop(0).s.close()
        self.jobs.append(Job(job(), name, next(self.numbers), hours_off))
        return self.jobs[-1]

    def write(self, one, place, keep, steps=1):
        step(one.s, steps)
        state = State(next(self.numbers), one.state, one.leg, one.name)
        self.states[state.number] = state
        one.s.model_access.weight.data.fill_(state.number)
        name = state.saved_as = one.name and one.name.format(one.s.optimizer_steps)
        # The extension keeps two jobs from one tag, which would be a request to replace it.
        with clock(one.hours_off):
            _, tag = one.s.save(
                self.root / place, name, str(one.leg), True, state.number, keep=keep
            )
        one.state = state
        return self.root / place / tag

    def go_on(self, one, state, beside):
        assert one.s.model_access.weight.item() == state.number
        for other in beside:
            later = other.line()[: other.line().index(state)] if state in other.line() else []
            # Its job went on after `state`, or it is this job's own.
            if later and (later[-1].leg == state.leg or other in (one.state or state).line()):
                other.given_up = True
        one.state, one.leg = state, next(self.numbers)

    @initialize(names=st.sampled_from([[], ["epoch{}"], ["fold1", "fold2"], [None]]))
    def the_release_has_saved(self, names):
        for name in names:
            one = self.new_job(name)
            for _ in range(2):
                as_released(self.write(one, "home", None))
                one.state.released = True
            self.jobs.pop().s.close()
        self.new_job("epoch{}")

    @rule(name=NAMES, hours_off=HOURS_OFF)
    def start_afresh(self, name, hours_off):
        self.new_job(name, hours_off)

    @precondition(lambda self: self.jobs)
    @rule(
        which=CHOICE,
        place=PLACES,
        keep=st.sampled_from([1, 1, 2, None]),
        steps=st.lists(st.integers(0, 2), min_size=1, max_size=3),
        kill=st.none() | st.integers(0, 27),
    )
    def save(self, which, place, keep, steps, kill):
        one = self.jobs[-1 - which % len(self.jobs)]
        for left, count in zip(reversed(range(len(steps))), steps, strict=True):
            before, last = self.whole(place), one.state
            ending = contextlib.nullcontext() if left or kill is None else killed_at(kill)
            with doubts() as said, ending:
                self.write(one, place, keep, count)
            after, new = self.whole(place), self.states[max(self.states)]
            for state in before.keys() - after.keys():
                assert new in after
                if before[state] != after[new]:
                    assert keep and not said and state.number > one.spared
                    assert state in new.line() or state.given_up
            if one.state is last:
                self.ever_in_doubt = True  # It had no time to say so.
                self.jobs.remove(one)
                one.s.close()
                if new not in after:
                    del self.states[new.number]
                return
            self.ever_in_doubt |= bool(said)
            if keep and not self.ever_in_doubt:
                own = [old for old in new.line() if old in after and old.name == new.name]
                if any(old.saved_as == new.saved_as for old in before):
                    # The number has not counted up, so the release's "epoch1" might be a "fold1".
                    own = [old for old in own if not old.released or old.saved_as == new.saved_as]
                assert len(own) <= keep

    @rule(place=PLACES, hours_off=HOURS_OFF)
    def resume(self, place, hours_off):
        there, one = self.whole(place), self.new_job(None, hours_off)
        with doubts() as said:
            number = one.s.resume(self.root / place)
        assert (number is None) == (not there)
        if there:
            newest = max(state.number for state in there)
            assert said or number == newest
            assert not any(self.states[number] in state.line()[1:] for state in there)
            one.name, one.spared = self.states[number].name, newest if said else 0
            self.ever_in_doubt |= bool(said)
            self.go_on(one, self.states[number], there)

    @rule(place=PLACES, which=CHOICE, name=st.just("as before") | NAMES, same_job=st.booleans())
    def go_back_or_branch_off(self, place, which, name, same_job):
        if there := self.whole(place):
            state = sorted(there, key=lambda state: state.number)[which % len(there)]
            one = self.jobs[-1] if same_job and self.jobs else self.new_job(None)
            one.name, one.spared = state.name if name == "as before" else name, 0
            with doubts() as said:
                assert one.s.load(there[state]) == state.number and not said
            self.go_on(one, state, there)

    @rule(home=st.booleans(), move=st.booleans())
    def copy_without_times(self, home, move):
        source, target = (self.root / p for p in ("scratch", "home")[:: 1 if home else -1])
        for state, path in self.whole(source.name).items():
            there = {path.name: other for other, path in self.whole(target.name).items()}
            if there.get(path.name, state).number <= state.number:
                shutil.rmtree(target / path.name, ignore_errors=True)
                shutil.copytree(path, target / path.name, copy_function=shutil.copyfile)
        if move:
            shutil.rmtree(source, ignore_errors=True)

    @invariant()
    def the_newest_state_of_every_run_is_there(self):
        there = self.whole("home") | self.whole("scratch")
        parents = {state.parent for state in self.states.values()}
        for state in self.states.values():
            assert state in there or state in parents or state.given_up, state


@pytest.mark.parametrize("examples", [20, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_the_newest_whole_state_of_every_run_is_always_there(examples, monkeypatch):
    # No machine fails here, so waiting for the disk would only take time.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    options = dict(deadline=None, database=None, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(
        LifeOfAFolder,
        settings=settings(
            max_examples=examples, stateful_step_count=25, derandomize=True, **options
        ),
    )
