"""Saving when the job is told to end.

A signal only sets a flag. The ranks learn of it from the next update's message, and then each waits
for the end of its loop's body, where they save and exit. If no update follows, they save when the
Stoke is closed or the script ends.
"""

import atexit
import concurrent.futures.thread
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

from stoke_like.checkpoint.last_save import LastSave, warn
from stoke_like.data import worker_signals
from stoke_like.data.in_hand import IN_HAND, Batch, Feed
from stoke_like.errors import CheckpointError, StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.session import new_vote
from stoke_like.runtime import loops
from stoke_like.runtime.launcher_files import SAVES, tell_launcher
from stoke_like.training.update import NO_SIGNALS, Signal, StepResult, UpdateHook
from stoke_like.training.window import Window

_TERMINATED = frozenset({Signal.SIGTERM})
_OVERDUE = _TERMINATED | {Signal.SIGTERM_OVERDUE}
# Half of what SLURM and Kubernetes leave between SIGTERM and SIGKILL by default.
_PATIENCE_SECONDS = 15.0


def checked_signals(signals: Iterable[int | str] | int | str) -> list[signal.Signals]:
    """Return SIGTERM and `signals`, which may be numbers or names such as "SIGUSR1" and "USR1"."""
    known: dict[int | str, signal.Signals] = {
        key: each
        for each in worker_signals.SIGNALS
        for key in (each, each.name, each.name.removeprefix("SIG"))
    }
    is_single = isinstance(signals, str) or not isinstance(signals, Iterable)
    given: list[Any] = [signals] if is_single else list(signals)  # type: ignore[arg-type]
    for each in given:
        if not isinstance(each, int | str) or each not in known:
            names = ", ".join(each.name for each in worker_signals.SIGNALS)
            raise ValueError(f"signals must be among {names}, not {each!r}.")
    return [signal.SIGTERM, *(known[each] for each in given)]


class SaveOnSigterm(UpdateHook):
    """One Stoke's request to `save` after any rank has had one of `signals`, and then to exit."""

    has_urgent_signals = True

    def __init__(
        self,
        save: LastSave,
        signals: Sequence[signal.Signals],
        world: Communicator,
        window: Window,
        window_size: int,
        undo: ExitStack,
    ) -> None:
        self.save = save
        self.window_size = window_size
        #: Where its last update was, if there are several requests.
        self.updated_at: loops.Place = ()
        self._window = window
        self._was_short = False
        # By the second update, the loop has set its variables.
        self._updates_until_trial = 2 if save.try_extras() else 0
        self._vote = new_vote(world)
        _handler.add(self, signals)
        undo.callback(_handler.remove, self)

    def signals(self) -> frozenset[Signal]:
        if not _handler.received:
            return NO_SIGNALS
        since = _handler.received.get(signal.SIGTERM)
        return _OVERDUE if since and time.monotonic() - since > _PATIENCE_SECONDS else _TERMINATED

    def before_update(self, signals: frozenset[Signal]) -> None:
        self._was_short = self._window.count < self.window_size

    def after_update(self, result: StepResult, signals: frozenset[Signal]) -> None:
        _handler.exiting = False
        if len(_handler.hooks) > 1:
            self.updated_at = loops.place()
        if Signal.SIGTERM in signals:
            _handler.act(self, short=self._was_short, overdue=Signal.SIGTERM_OVERDUE in signals)
        elif self._updates_until_trial:
            self._updates_until_trial -= 1
            if not self._updates_until_trial:
                self._try_extras_again()

    def before_close(self) -> None:
        error = sys.exception()
        failing = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if not failing and self.is_due_at_the_end():
            _handler.save_and_exit()

    def is_due_at_the_end(self) -> bool:
        """Whether to save for a signal that no update has acted on. It is the same on all ranks."""
        if _handler.exiting or os.getpid() != _handler.pid:
            return False
        due = self._vote(bool(_handler.received))
        if _handler.received and not due:
            warn("Nothing is saved for the signal, because another rank had finished before it.")
        return due

    def _try_extras_again(self) -> None:
        """Warn, and do not raise: a run that is under way should not end over its extras."""
        try:
            if failure := self.save.try_extras():
                warn(
                    f"The extras of save_on_sigterm raise {failure}. As long as they do, a save "
                    f"after a signal will have none."
                )
        except CheckpointError as error:
            warn(f"{error} A save after a signal will leave it out.")


class _Handler:
    """The process's one signal handler, which all Stokes that save on a signal share."""

    def __init__(self) -> None:
        self.hooks: list[SaveOnSigterm] = []
        #: The signals that this process has had, each with the time of the first.
        self.received: dict[int, float] = {}
        #: Whether it has saved, and the script has not trained since.
        self.exiting = False
        self.pid = 0
        self._undo = ExitStack()
        self._drawn_at: weakref.WeakKeyDictionary[Feed, loops.Place] = weakref.WeakKeyDictionary()
        self._waiting: loops.EndOfBody | None = None
        # What has happened at earlier updates since the signal.
        self._passed_a_flush = self._has_waited = self._was_overdue = False

    def __call__(self, number: int, _: object) -> None:
        self.received.setdefault(number, time.monotonic())

    def add(self, hook: SaveOnSigterm, signals: Sequence[signal.Signals]) -> None:
        """Take a Stoke's request, and handle its signals until the last request is dropped."""
        for number in signals:
            previous = signal.signal(number, self)
            self._undo.callback(signal.signal, number, previous or signal.SIG_DFL)
        if not self.hooks:
            worker_signals.protect_torch_loaders(self._undo)
            IN_HAND.on_new_batch.append(self._note_draw)
            self._undo.callback(IN_HAND.on_new_batch.remove, self._note_draw)
        self.hooks.append(hook)
        worker_signals.follow_the_rank()
        tell_launcher(SAVES)
        if self.pid != os.getpid():
            self.pid = os.getpid()
            # Not atexit: see `BackgroundSaves`.
            assert concurrent.futures.thread
            threading._register_atexit(self._save_at_exit)  # type: ignore[attr-defined]

    def remove(self, hook: SaveOnSigterm) -> None:
        """Drop a request. The last one puts the earlier handlers back."""
        self.hooks.remove(hook)
        if not self.hooks:
            self._undo.close()
            self._forget_signals()
            self.exiting = False
            worker_signals.follow_the_rank()

    def act(self, hook: SaveOnSigterm, *, short: bool, overdue: bool) -> None:
        """Arrange the save, after an update at which the ranks have agreed on it."""
        self._stop_waiting()
        if short and not (self._passed_a_flush or overdue):
            # A flush follows an epoch's loop, and the script's counters still name that epoch.
            self._passed_a_flush = True
            return
        around = loops.running_loops()
        if not around:
            self.save_and_exit()
        loop = self._training_loop(around, hook.window_size)
        # One slow update is no reason to hurry, but further ones within the same body are.
        if overdue and self._has_waited:
            if self._was_overdue or loop is not around[0]:
                warn(
                    f"The loop at line {loop.lines.start} has not finished its body "
                    f"{_PATIENCE_SECONDS:g} s after SIGTERM, and is still making updates. The save "
                    f"cannot wait for it, so a resumed run will miss the rest of that body."
                )
            if self._was_overdue:
                self.save_and_exit()
            loop, self._was_overdue = around[0], True
        self._waiting, self._has_waited = loops.EndOfBody(loop, self.save_and_exit), True

    def save_and_exit(self) -> NoReturn:
        """Save, and end the script with the status of SIGTERM."""
        self._save()
        raise SystemExit(128 + signal.SIGTERM)

    def _training_loop(self, around: list[loops.Loop], window_size: int) -> loops.Loop:
        """Choose the innermost loop whose body is a whole step of training.

        That body draws the batches, has the updates of all Stokes, and does not merely count the
        micro-batches of one window. A loop that only seems to count them makes another update,
        which chooses anew.
        """
        places = [hook.updated_at for hook in self.hooks]
        places += [at for feed, at in self._drawn_at.items() if feed.used_at == IN_HAND.backward_at]
        places = [at for at in places if any(loop.contains(at) for loop in around)]
        loop, *outer = [loop for loop in around if all(map(loop.contains, places))] or around
        return outer[0] if outer and loop.counter() == window_size - 1 else loop

    def _note_draw(self, batch: Batch, _: Any) -> None:
        self._drawn_at[batch.feed] = loops.place()

    def _save(self) -> None:
        """Save all Stokes that asked for it, so that a GAN's two checkpoints belong together."""
        self._stop_waiting()
        self.exiting = True
        notes = [note for hook in self.hooks for note in hook.save()]
        self._forget_signals()
        for note in notes:
            warn(note)

    def _save_at_exit(self) -> None:
        failing = hasattr(sys, "last_value")
        try:
            if self.hooks and not failing and self.hooks[0].is_due_at_the_end():
                self._save()
        except StokeError as error:
            print(f"stoke_like: {error}", file=sys.stderr, flush=True)
            atexit._run_exitfuncs()
            # Too late for an exception to set the exit code.
            os._exit(1)

    def _stop_waiting(self) -> None:
        if self._waiting is not None:
            self._waiting.cancel()
            self._waiting = None

    def _forget_signals(self) -> None:
        self._stop_waiting()
        self.received.clear()
        self._passed_a_flush = self._has_waited = self._was_overdue = False


_handler = _Handler()
