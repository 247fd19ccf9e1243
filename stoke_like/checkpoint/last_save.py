"""The save of a job that has been told to end. Nothing about its extras may cost the checkpoint."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from stoke_like.checkpoint.collective_steps import run_on_main
from stoke_like.checkpoint.values import encode
from stoke_like.errors import CheckpointError, StokeWarning
from stoke_like.parallel.communicator import Communicator
from stoke_like.runtime.randomness import random_state, set_random_state
from stoke_like.weights.reading import with_whole_values


class LastSave:
    """Saves with what the script's `extras` function gives, or with as much of it as can be stored.

    `save` takes the extras, and `wait` waits for a save in the background. All ranks call each
    method together.
    """

    def __init__(
        self,
        save: Callable[[Any], object],
        wait: Callable[[], None],
        extras: Callable[[], Any] | None,
        world: Communicator,
    ) -> None:
        self._save = save
        self._wait = wait
        self._extras = extras
        self._world = world

    def try_extras(self) -> str | None:
        """Raise if the extras cannot be stored. Returns the function's own error, if it raises one.

        That need not be a fault: it may name a variable that the loop has yet to set.
        """
        if self._extras is None:
            return None
        value, failure, state = None, None, random_state(self._world.device)
        try:
            value = with_whole_values(self._extras())
        except Exception as error:
            failure = repr(error)
        set_random_state(state, self._world.device)

        def check() -> str | None:
            _check(value, "extras")
            return failure

        return run_on_main(self._world, "Trying the extras of save_on_sigterm", check)

    def __call__(self) -> list[str]:
        """Save, and return what the user must be told."""
        notes: list[str] = []
        try:
            self._wait()
        except CheckpointError as error:
            notes.append(f"An earlier save in the background has failed. {error}")
        extras = None
        try:
            if self._extras is not None:
                extras = _storable(with_whole_values(self._extras()), "extras", notes)
        except Exception as error:
            notes.append(f"The checkpoint has no extras, because of {error!r}.")
        try:
            self._save(extras)
        except CheckpointError as error:
            if self._extras is None:
                raise
            self._save(None)
            notes.append(f"The checkpoint has no extras. {error}")
        return notes if self._world.rank == 0 else []


def warn(message: str) -> None:
    """Give a warning that no filter turns into an error, since the exit status must hold."""
    try:
        warnings.warn(message, StokeWarning, stacklevel=2)
    except StokeWarning as warning:
        warnings.showwarning(warning, StokeWarning, __file__, 0)


def _check(value: Any, where: str) -> None:
    encode(value, where, store=lambda _: "")


def _storable(value: Any, where: str, notes: list[str]) -> Any:
    """Return `value`, without the entries of its dicts that cannot be stored, which are noted."""
    try:
        _check(value, where)
    except CheckpointError:
        if not isinstance(value, Mapping):
            raise
    else:
        return value
    kept = {}
    for key, item in value.items():
        try:
            _check(key, f"a key of {where}")
            kept[key] = _storable(item, f"{where}[{key!r}]", notes)
        except CheckpointError as error:
            notes.append(f"Left out of the checkpoint: {error}")
    return kept
