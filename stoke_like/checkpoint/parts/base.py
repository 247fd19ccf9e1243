"""The interface of everything that is saved, and the context of a load."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from stoke_like.checkpoint.reading import Source
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.model.precompiled import uncompiled_name
from stoke_like.parallel.regions import Region


@attrs.frozen
class LoadOptions:
    """The arguments of `Stoke.load` that say how to load."""

    strict: bool = True
    #: Whether hyperparameters that the script has changed since the save keep their new values.
    keep_settings: bool = False


@attrs.define(eq=False)
class Loading:
    """One load from `source`, as the parts see it."""

    source: Source
    options: LoadOptions
    extras: Any
    #: Warnings for the user, about what does not carry over.
    notes: list[str] = attrs.Factory(list)
    #: Whether the stored optimizer is this run's, so that its state and schedule are loaded.
    optimizer_fits: bool = False
    _wanted: list[tuple[str, Region, Tensor]] = attrs.Factory(list)
    _afterwards: list[Callable[[], object]] = attrs.Factory(list)

    @property
    def state(self) -> dict[str, Any]:
        """The content of `state.json`. A file of another format has only some of its keys."""
        return self.source.state

    @functools.cached_property
    def _stored_names(self) -> dict[str, str]:
        # A hook may have given a parameter another key, or none.
        own = [key[6:] for key in self.state["tensors"] if key.startswith("model/")]
        return {uncompiled_name(name): name for name in (*self.state["model"], *own)}

    def stored_name(self, name: str) -> str:
        """The source's name for a parameter or a state-dict key of this model.

        The two differ where only one of the models was compiled, in whole or in part.
        """
        return self._stored_names.get(uncompiled_name(name), name)

    def want(self, key: str, region: Region, destination: Tensor) -> None:
        """Ask for a region of a stored tensor. All are read together, each file once."""
        self._wanted.append((key, region, destination))

    def after_reading(self, action: Callable[[], object]) -> None:
        """Ask for something to be done on this rank once the tensors are there."""
        self._afterwards.append(action)

    @torch.no_grad()
    def read(self) -> None:
        """Fill the tensors that were asked for."""
        wanted, self._wanted = self._wanted, []
        # Each is the tensor itself, unless that has another memory format, such as channels-last.
        stages = [tensor.data.contiguous() for _, _, tensor in wanted]
        self.source.fill_regions(
            [(key, region, stage) for (key, region, _), stage in zip(wanted, stages, strict=True)]
        )
        for (_, _, tensor), stage in zip(wanted, stages, strict=True):
            if not tensor.is_contiguous():
                tensor.data.copy_(stage)
        for action in self._afterwards:
            action()


class Saved(abc.ABC):
    """One part of a run's state, and how it goes into a checkpoint and comes back.

    A save or a load calls each of its methods on all parts before it goes on to the next. Those
    that may communicate say so. An error in any other is raised on all ranks.
    """

    def prepare(self, snapshot: RankSnapshot) -> None:
        """Saving, step 1: settle with the other ranks what there is to write."""

    @abc.abstractmethod
    def collect(self, snapshot: RankSnapshot) -> None:
        """Saving, step 2: add what this rank writes."""

    def check(self, loading: Loading) -> None:
        """Loading, step 1: raise if the checkpoint does not fit. Nothing may change yet."""

    def attempt(self, loading: Loading, doing: str) -> None:
        """Loading, after all checks: run code of the user's that may yet refuse the checkpoint.

        It may communicate. It then undoes its changes and raises on all ranks, naming `doing`.
        """

    def clear(self) -> None:
        """Loading, step 2: drop what is under way. It may communicate."""

    def request(self, loading: Loading) -> None:
        """Loading, step 3: say which tensors this rank wants, and where they go."""

    def finish(self, loading: Loading) -> None:
        """Loading, step 4: restore the rest, now that the tensors are read. It may communicate."""


def listed(names: list[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
