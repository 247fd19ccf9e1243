"""The scheduler's part of a checkpoint, and the settings that a script changes between two runs.

The learning rate moves during a run, so its stored value cannot tell whether the script has been
changed. A checkpoint therefore also has the settings with which its run began.
"""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoke_like.checkpoint.parts.base import Loading, Saved, listed
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.training.optimizer_parts import Group, optimizers_in
from stoke_like.training.optimizer_state import options_of
from stoke_like.training.window import Window

#: A setting's place, such as "group 0/lr" or "scheduler/T_max", and its value as text.
Settings = dict[str, str]

#: What a scheduler puts into the groups when it is built, and then leaves as it is.
SET_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")
# What a scheduler changes at each step: in the groups, and in its own state.
_SCHEDULED = ("lr", "momentum", "betas")
_PROGRESS = ("last_epoch", "_step_count", "_last_lr", "T_cur", "T_i")


class SavedSchedule(Saved):
    """Stores the scheduler, and sees to it that no load overrides a new setting in silence.

    It follows `SavedOptimizer` among the parts, since it corrects the groups that that has loaded.
    """

    def __init__(self, optimizer: Optimizer, scheduler: LRScheduler | None, window: Window) -> None:
        self._optimizer, self._scheduler, self._window = optimizer, scheduler, window
        self._first_groups = _copied(optimizer.param_groups)
        self._first_schedule = _state_of(scheduler)
        #: Those of the script, and those that the run goes by, which after a load may be others.
        self._scripts = self._in_effect = _settings(self._first_groups, self._first_schedule)
        # On their way from one step of a load to the next.
        self._groups_before: list[Group] = []
        self._changed: dict[str, tuple[str, str]] = {}

    def collect(self, snapshot: RankSnapshot) -> None:
        if snapshot.rank == 0:
            scheduler = self._scheduler
            snapshot.common["settings"] = self._in_effect
            snapshot.common["scheduler"] = scheduler and {
                "class": type(scheduler).__name__,
                "state": snapshot.encode(scheduler.state_dict(), "the scheduler's state"),
            }

    def check(self, loading: Loading) -> None:
        if not loading.optimizer_fits:
            return
        value, state = loading.source.value, loading.state
        stored = _settings(
            [value(group["options"]) for group in state["optimizer"]["groups"]],
            value(state["scheduler"]["state"]) if state.get("scheduler") else {},
        )
        now = _settings(self._optimizer.param_groups, {})
        then = state.get("settings") or self._guessed_settings(stored)
        changed = {k: (then[k], new) for k, new in self._scripts.items() if then.get(k, new) != new}
        # Between Stoke(...) and the load, the script may have set options or built a scheduler.
        arguments, is_new = self._arguments(), self._window.optimizer_steps == 0
        for place in now.keys() & stored.keys() if is_new else ():
            group, _, key = place.partition("/")
            is_scheduled = key in _SCHEDULED and f"{group}/initial_lr" in now
            is_set = key in SET_BY_SCHEDULERS or (key in arguments and not is_scheduled)
            if is_set and self._in_effect.get(place) != now[place] != stored[place]:
                changed[place] = stored[place], now[place]
        self._changed = dict(sorted(changed.items()))
        self._groups_before = _copied(self._optimizer.param_groups)
        if is_new:
            self._first_groups = self._groups_before

    def finish(self, loading: Loading) -> None:
        if not loading.optimizer_fits:
            return
        self._load_scheduler(loading)
        self._in_effect = loading.state.get("settings", self._scripts)
        if self._changed and loading.options.keep_settings:
            self._keep_changes(loading.state["counters"]["optimizer_steps"])
        elif self._changed:
            self._in_effect = self._in_effect | {k: old for k, (old, _) in self._changed.items()}
            changes = [
                f"{_in_words(place)} is {old} there and {new} here"
                for place, (old, new) in self._changed.items()
            ]
            loading.notes.append(
                f"Its settings replace those of this script: {listed(changes)}. To go on with the "
                f"script's, pass keep_settings=True."
            )

    def _load_scheduler(self, loading: Loading) -> None:
        scheduler, saved = self._scheduler, loading.state.get("scheduler") or {}
        here, there = scheduler and type(scheduler).__name__, saved.get("class")
        if scheduler is not None and here == there:
            scheduler.load_state_dict(loading.source.value(saved["state"]))
        elif scheduler is not None and loading.options.keep_settings:
            self._changed["scheduler/class"] = str(there), str(here)
        elif here != there:
            way_out = " keep_settings=True advances this one to the same step." if here else ""
            loading.notes.append(
                f"The scheduler's state was not loaded: the checkpoint has {there or 'none'}, and "
                f"this run {here or 'none'}.{way_out}"
            )
        elif loading.extras is None and any(
            "initial_lr" in g for g in self._optimizer.param_groups
        ):
            loading.notes.append(
                "The optimizer has a scheduler that Stoke was not given, and whose state is not "
                "saved. Pass scheduler=... to Stoke, or keep its state_dict() in extras."
            )

    def _keep_changes(self, steps: int) -> None:
        """Put the changed settings back, with the schedule as it would stand after `steps`."""
        self._in_effect = self._scripts
        pairs = list(zip(self._optimizer.param_groups, self._scripts_groups(), strict=True))
        keys = {place.partition("/")[2] for place in self._changed if place.startswith("group")}
        moves_rate = any(place.startswith("scheduler") for place in self._changed)
        if self._scheduler is not None and (moves_rate or keys & {*_SCHEDULED, *SET_BY_SCHEDULERS}):
            for group, first in pairs:
                group.update({k: first[k] for k in (*_SCHEDULED, *SET_BY_SCHEDULERS) if k in first})
            self._replay(self._scheduler, steps)
            keys -= {*_SCHEDULED, *SET_BY_SCHEDULERS}
        for number, (group, first) in enumerate(pairs):
            own = {key for key in keys if f"group {number}/{key}" in self._changed}
            if own & {"lr", "initial_lr"} and group.get("initial_lr"):
                # The script's own scheduler has brought the rate to some share of the initial one.
                initial = first.get("initial_lr", first["lr"])
                group["lr"] = group["lr"] * initial / group["initial_lr"]
                group["initial_lr"], own = initial, own - {"lr", "initial_lr"}
            group.update({key: first[key] for key in own})

    def _scripts_groups(self) -> list[Group]:
        """The groups' options as the script has set them, with those that it has added since."""
        return _copied(self._first_groups + self._groups_before[len(self._first_groups) :])

    def _replay(self, scheduler: LRScheduler, steps: int) -> None:
        scheduler.load_state_dict(copy.deepcopy(self._first_schedule))
        with warnings.catch_warnings():
            # That the optimizer has not stepped yet.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps):
                scheduler.step()

    def _guessed_settings(self, stored: Settings) -> Settings:
        """For a checkpoint without its first settings: those stored values that do not move."""
        arguments = self._arguments()
        guessed = {}
        for place, value in stored.items():
            owner, _, key = place.partition("/")
            is_scheduled = key in _SCHEDULED and f"{owner}/initial_lr" in stored
            if is_scheduled and (key == "lr" or f"{owner}/max_momentum" in stored):
                continue
            if key in SET_BY_SCHEDULERS or key in arguments:
                guessed[place] = value
        return guessed

    def _arguments(self) -> set[str]:
        """The names that the constructors take, which tell a setting from a counter."""
        objects = [*optimizers_in(self._optimizer), self._scheduler]
        kinds = {kind for each in objects if each is not None for kind in type(each).__mro__}
        constructors = [vars(kind).get("__init__") for kind in kinds]
        signatures = map(inspect.signature, filter(inspect.isfunction, constructors))
        return {"lr"}.union(*(signature.parameters for signature in signatures))


def _copied(groups: list[Group]) -> list[Group]:
    """The groups' options. A rate that is a tensor is changed in place, so it is cloned."""
    return [
        {k: v.clone() if isinstance(v, Tensor) else v for k, v in options_of(group).items()}
        for group in groups
    ]


def _state_of(scheduler: LRScheduler | None) -> dict[str, Any]:
    """A copy of a scheduler's state. One that has none still trains, and is refused at a save."""
    try:
        return {} if scheduler is None else copy.deepcopy(scheduler.state_dict())
    except Exception:
        return {}


def _settings(groups: list[Group], schedule: Mapping[str, Any]) -> Settings:
    places = {f"group {number}": options_of(group) for number, group in enumerate(groups)}
    return dict(_simple_values(places | {"scheduler": schedule}, ()))


def _simple_values(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each number, string or short collection of those within `value`, by its path."""
    if (text := _text_of(value)) is not None:
        yield "/".join(path), text
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if key not in _PROGRESS:
                yield from _simple_values(item, (*path, str(key)))


def _text_of(value: Any) -> str | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, (int, float)):
        return f"{value:.12g}"
    # MultiStepLR keeps its milestones in a Counter.
    if isinstance(value, (list, tuple)) or hasattr(value, "most_common"):
        items = [_text_of(item) for item in value]
        return None if None in items else f"({', '.join(map(str, items))})"
    return None


def _in_words(place: str) -> str:
    owner, _, key = place.partition("/")
    return f"the scheduler's {key}" if owner == "scheduler" else f"{key} of {owner}"
