"""What `verify` changes in the script's process.

It intercepts only public calls, and does so on the class, so that it does not matter how the script
imports or subclasses `Stoke`. Updates and batches reach it through hooks.
"""

import contextlib
import hashlib
import os
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoke_like.data import Batch, current_batch
from stoke_like.data.in_hand import IN_HAND
from stoke_like.runtime.patching import intercept
from stoke_like.stoke import Stoke
from stoke_like.tools.verify.ending import Ending
from stoke_like.tools.verify.evaluations import THE_AVERAGE, THE_MODEL, watching_layers
from stoke_like.tools.verify.observer import Clock, Observer, random_mark
from stoke_like.tools.verify.records import Record
from stoke_like.tools.verify.sketches import moments
from stoke_like.utils import seed_everything

# How far one Stoke may run ahead, as a multiple of the steps, for another that lags or idles.
_PATIENCE = 10
_BATCHES_KEPT = 256


def pin_randomness() -> None:
    """Seed what the script leaves unseeded, alike on all ranks. Its own seeds come later."""
    seed_everything(0)
    entropy = random.Random(0)

    def seeded(original: Any, seed: Any = None, *args: Any, **kwargs: Any) -> Any:
        chosen = kwargs.pop("a", seed)  # Python's name for it
        return original(entropy.getrandbits(32) if chosen is None else chosen, *args, **kwargs)

    for owner, name in [(np.random, "default_rng"), (np.random, "seed"), (random, "seed")]:
        intercept(owner, name, seeded)
    intercept(torch, "seed", lambda _: torch.manual_seed(entropy.getrandbits(32)).initial_seed())


def withhold_files(record: Record, scratch: Path) -> None:
    """Keep the run from the user's checkpoints and logs."""

    def instead(name: str, result: Callable[..., Any]) -> None:
        def withheld(_: Any, stoke: Stoke, *args: Any, **kwargs: Any) -> Any:
            record.withheld.add(f"s.{name}()")
            return result(*args, **kwargs)

        intercept(Stoke, name, withheld)

    instead("save", lambda path, *_, **__: (path, "not-saved"))
    # A script reads its epoch or its step from the extras, and both are 0.
    instead("load", lambda *_, **__: defaultdict(int))
    for name in ("resume", "save_on_sigterm", "log_to"):
        instead(name, lambda *_, **__: None)

    def stand_in(f: Any) -> Path:
        return scratch / hashlib.sha256(os.fsencode(os.path.abspath(f))).hexdigest()

    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        # Before there is a Stoke, it is a cache of data and no checkpoint.
        if record.histories and isinstance(f, (str, os.PathLike)):
            record.withheld.add("torch.save()")
            f = stand_in(f)
        return original(obj, f, *args, **kwargs)

    def load(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        moved = isinstance(f, (str, os.PathLike)) and stand_in(f).exists()
        return original(stand_in(f) if moved else f, *args, **kwargs)

    intercept(torch, "save", save)
    intercept(torch, "load", load)


class Watch:
    """Gives each Stoke an observer, and begins the `ending` when all have made their updates."""

    def __init__(self, record: Record, steps: int, ending: Ending) -> None:
        self._record = record
        self._steps = steps
        self._ending = ending
        self._clock = Clock()
        self._observers: dict[object, Observer] = {}
        self._batches: dict[Batch | None, Tensor] = {}
        self._inputs: dict[object, Tensor] = {}
        #: The random state when the micro-batch began.
        self._mark: int | None = None

    def install(self) -> None:
        """Start watching all Stokes that the process makes from now on."""
        intercept(Stoke, "__init__", self._construct)
        intercept(Stoke, "model", self._forward)
        intercept(Stoke, "backward", self._backward)
        intercept(Stoke, "unsharded", self._unsharded)
        intercept(Stoke, "gather", self._gather)
        intercept(Stoke, "close", self._close)
        IN_HAND.on_new_batch.append(self._note_batch)

    def _construct(self, original: Any, stoke: Stoke, *args: Any, **kwargs: Any) -> None:
        self._finish_if_ending()
        original(stoke, *args, **kwargs)
        with self._clock.stopped():
            is_cut = self._record.group_size > 1
            observer = Observer(stoke, self._clock, self._steps, self._end_if_done, is_cut=is_cut)
        self._observers[stoke._run] = observer
        self._record.histories.append(observer.history)

    def _note_batch(self, batch: Batch, data: Any) -> None:
        with self._clock.stopped():
            self._batches[batch] = moments(() if batch.filler else data)
            if len(self._batches) > _BATCHES_KEPT:
                del self._batches[next(iter(self._batches))]
            self._mark = random_mark()

    def _forward(self, original: Any, stoke: Stoke, /, *args: Any, **kwargs: Any) -> Any:
        module, observer = stoke._run.module, self._observers[stoke._run]
        is_averaged = bool(stoke._run.swap.set_aside)
        if is_averaged and torch.is_grad_enabled():
            return original(stoke, *args, **kwargs)  # It comes back here, without gradients.
        if torch.is_grad_enabled() and module.training:
            self._finish_if_ending()
        if torch.is_grad_enabled() and current_batch() is None:
            with self._clock.stopped():
                earlier = self._inputs.get(stoke._run, 0)
                self._inputs[stoke._run] = moments((args, kwargs)) + earlier
                self._mark = self._mark or random_mark()
        output = None
        observer.enter_call(THE_AVERAGE if is_averaged else THE_MODEL, module, (args, kwargs))
        try:
            output = original(stoke, *args, **kwargs)
        finally:
            self._leave_call(observer, output)
        return output

    def _leave_call(self, observer: Observer, output: Any) -> None:
        with self._ending.lock:
            observer.leave_call(output)

    @contextlib.contextmanager
    def _unsharded(self, original: Any, stoke: Stoke, *args: Any, **kwargs: Any) -> Iterator[Any]:
        observer = self._observers[stoke._run]
        with (
            original(stoke, *args, **kwargs) as module,
            watching_layers(module, observer.enter_call, partial(self._leave_call, observer)),
        ):
            yield module

    def _gather(self, original: Any, stoke: Stoke, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("grad") and torch.is_grad_enabled():
            self._observers[stoke._run].history.traits.add("gather")
        return original(stoke, *args, **kwargs)

    def _close(self, original: Any, stoke: Stoke) -> None:
        # An exception that is on its way out has to reach the record.
        if sys.exception() is None:
            self._finish_if_ending()
        original(stoke)

    def _backward(self, original: Any, stoke: Stoke, *args: Any, **kwargs: Any) -> None:
        self._finish_if_ending()
        with self._clock.stopped():
            # The loader's batch where there is one: what the script makes of it is under test.
            inputs = self._inputs.pop(stoke._run, moments(()))
            data = self._batches.get(stoke._run.batches.for_backward(), inputs)
            drew = self._mark not in (None, random_mark())
            self._observers[stoke._run].note_data(data, drew_numbers=drew)
            if current_batch() is None:
                self._mark = None
        original(stoke, *args, **kwargs)

    def _finish_if_ending(self) -> None:
        if self._ending.has_begun:
            self._ending.finish()

    def _end_if_done(self) -> None:
        counts = [observer.updates for observer in self._observers.values() if observer.is_open]
        if min(counts) >= self._steps or max(counts) >= _PATIENCE * self._steps:
            self._ending.begin()
