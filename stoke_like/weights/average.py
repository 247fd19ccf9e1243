"""Running averages of the weights: EMA, SWA and momentum teachers.

An average has a tensor beside each of this rank's masters. So it is sharded as they are, and its
update needs no other rank.
"""

import numbers
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.runtime.warning import warn_the_script
from stoke_like.training.update import Signal, StepResult, UpdateHook
from stoke_like.weights.edits import WeightEdits
from stoke_like.weights.swap import WeightSwap

#: A number from 0 to 1, or a function from the updates averaged so far to such a number.
Decay = float | Callable[[int], float]
# Looking for edits waits for the device, and a teacher is applied in every micro-batch. So each
# line of a script is checked only this many times.
_BLOCKS_CHECKED = 3


class AveragedShards:
    """This rank's part of one average: for each averaged parameter, a tensor like its master."""

    def __init__(self, entries: Iterable[ParameterEntry]) -> None:
        self.start_from(entries)

    @torch.inference_mode(False)
    def start_from(self, entries: Iterable[ParameterEntry]) -> None:
        """Begin anew, as a copy of these parameters' masters."""
        self.values: dict[ParameterEntry, Tensor] = {}
        for entry in entries:
            master = entry.shard.master.data
            wide = torch.promote_types(master.dtype, torch.float32)
            self.values[entry] = master.to(wide, copy=True)
        #: How many updates have been averaged.
        self.updates = 0

    def copy_masters(self, entries: Iterable[ParameterEntry]) -> None:
        """Give these parameters their masters' present values."""
        for entry in entries:
            self.values[entry].copy_(entry.shard.master.data)

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """Move towards the masters, in one batched operation."""
        own = list(self.values.values())
        # Only a frozen parameter, which a checkpoint has averaged, may have a 16-bit master.
        masters = [entry.shard.master.to(values.dtype) for entry, values in self.values.items()]
        if own:
            torch._foreach_lerp_(own, masters, 1 - decay)
        self.updates += 1


class Average:
    """A running average of a Stoke's weights, as `Stoke.add_average` returns it."""

    def __init__(self, swap: WeightSwap, shards: AveragedShards) -> None:
        self._swap = swap
        self._shards = shards
        self._blocks_by_line: Counter[tuple[str, int]] = Counter()

    @property
    def updates(self) -> int:
        """How many updates have been averaged, with those before a resume."""
        return self._shards.updates

    def applied(self) -> AbstractContextManager[None]:
        """A context in which the model has the averaged weights. All ranks enter it together.

        `s.model` computes no gradients there. Afterwards the trained weights are back, bit for bit,
        and the window is as it was.
        """
        caller = sys._getframe(1)
        line = caller.f_code.co_filename, caller.f_lineno
        self._blocks_by_line[line] += 1
        is_new = self._blocks_by_line[line] <= _BLOCKS_CHECKED
        return self._swap.applied(self._shards.values, warn_of_edits=is_new)


class Averages(UpdateHook):
    """A run's averages. It joins the update's `hooks` only once there is an average, or a load."""

    def __init__(
        self,
        table: ParameterTable,
        world: Communicator,
        edits: WeightEdits,
        swap: WeightSwap,
        hooks: list[UpdateHook],
    ) -> None:
        #: The table by whose entries the averages know their tensors.
        self.table = table
        self._world, self._edits, self._swap = world, edits, swap
        self._hooks = hooks
        #: The script's averages, in the order in which it has added them.
        self.added: list[AveragedShards] = []
        #: Those of the last checkpoint that the script may still add, until the next update.
        self.unclaimed: list[AveragedShards] = []
        self._decays: dict[AveragedShards, Decay] = {}
        #: Those that lack the last update. Only an error in a decay function leaves any here.
        self._behind: list[AveragedShards] = []
        self._just_resumed = False

    def add(self, decay: Decay) -> Average:
        """Start an average, or take over the next of a checkpoint. All ranks call it together."""
        decay = decay if callable(decay) else _checked(decay, "decay must be a function, or")
        self._swap.refuse("add_average()")
        with self._world.call(f"add_average({'a function' if callable(decay) else decay})"):
            self._edits.settle_together()
        if self._just_resumed and not self.unclaimed:
            self._warn(missing_average(len(self.added)))
        shards = self.unclaimed.pop(0) if self.unclaimed else AveragedShards(self.table.trainable)
        self.added.append(shards)
        self._decays[shards] = decay
        self._follow_updates()
        return Average(self._swap, shards)

    def loaded(self, unclaimed: list[AveragedShards], *, resumed: bool) -> None:
        """Record a load. `resumed` says that it was of a whole run, and not of weights alone."""
        self.unclaimed, self._just_resumed = unclaimed, resumed
        self._behind.clear()
        self._follow_updates()

    def before_update(self, signals: frozenset[Signal]) -> None:
        self._swap.refuse("An update")
        self._catch_up()
        unclaimed, self.unclaimed, self._just_resumed = self.unclaimed, [], False
        if unclaimed:
            self._warn(
                f"The checkpoint has {len(self.added) + len(unclaimed)} weight average(s) and the "
                f"script has added {len(self.added)}, so the rest is dropped. To keep it, call "
                f"s.add_average(...) before the first update.",
            )

    def after_update(self, result: StepResult, signals: frozenset[Signal]) -> None:
        if result:
            self._behind = list(self.added)
            self._catch_up()

    def _catch_up(self) -> None:
        while self._behind:
            shards = self._behind[0]
            decay = self._decays[shards]
            value = decay(shards.updates) if callable(decay) else decay
            shards.update(_checked(value, "The decay function must return"))
            del self._behind[0]

    def _follow_updates(self) -> None:
        if self not in self._hooks:
            # First, since a later hook may save the run.
            self._hooks.insert(0, self)

    def _warn(self, message: str) -> None:
        if self._world.rank == 0:
            warn_the_script(message)


def missing_average(index: int) -> str:
    """The warning for an average that a load has not found."""
    return f"No weight average {index} was saved, so it starts anew from the loaded weights."


def _checked(decay: Any, what: str) -> float:
    if isinstance(decay, Tensor) and decay.numel() == 1:
        decay = decay.item()
    if isinstance(decay, bool) or not isinstance(decay, numbers.Real):
        raise TypeError(f"{what} a number from 0 to 1, such as 0.999, not {decay!r}.")
    if not 0 <= float(decay) <= 1:
        raise ValueError(f"{what} a number from 0 to 1, such as 0.999, not {decay!r}.")
    return float(decay)
