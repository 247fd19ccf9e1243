"""Guarding the pieces for the script's code within an update: step hooks and the scheduler.

The optimizer steps on plain pieces. A hook that took one's norm would get that of the piece.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim import Optimizer

from stoke_like.runtime.callers import is_a_librarys
from stoke_like.training.optimizer_parts import GLOBAL_STEP_HOOKS, STEP_HOOKS, optimizers_in
from stoke_like.training.update import Signal, StepResult, UpdateHook
from stoke_like.weights.cut_parameters import CutParameters


class ScriptInUpdate(UpdateHook):
    """Hands the pieces to the script for those parts of an update. It is the run's first hook."""

    def __init__(self, pieces: CutParameters, optimizer: Optimizer) -> None:
        self._pieces, self._optimizer = pieces, optimizer
        self._undo = ExitStack()

    def before_step(self) -> None:
        self._undo.close()  # The last step may have failed.
        tables = [vars(o).get(n, {}) for o in optimizers_in(self._optimizer) for n in STEP_HOOKS]
        for table in (*tables, *GLOBAL_STEP_HOOKS):
            for key, hook in list(table.items()):
                if not is_a_librarys(hook):
                    table[key] = partial(self._run, hook)
                    self._undo.callback(_put_back, table, key, hook)

    def after_step(self) -> None:
        self._undo.close()

    def before_scheduler(self, signals: frozenset[Signal]) -> None:
        self._pieces.hand_to_script()

    def after_update(self, result: StepResult, signals: frozenset[Signal]) -> None:
        self._pieces.take_back()

    def _run(self, hook: Callable[..., Any], /, *args: Any) -> Any:
        self._pieces.hand_to_script()
        try:
            return hook(*args)
        finally:
            self._pieces.take_back()


def _put_back(table: dict[int, Any], key: int, hook: Any) -> None:
    """A hook may have removed itself."""
    if key in table:
        table[key] = hook
