"""Making the choice for a run, or checking the script's own, and saying what came of it."""

import re
from collections.abc import Mapping
from typing import Any

import attrs
from torch import nn
from torch.optim import Optimizer

from stoke_like import units
from stoke_like.choosing import refusals
from stoke_like.choosing.consensus import first_found, largest
from stoke_like.choosing.example import rejection
from stoke_like.choosing.judge import Judge, Option
from stoke_like.choosing.limit import Limit, device_memory
from stoke_like.choosing.search import Search
from stoke_like.choosing.ways_out import ways_out
from stoke_like.errors import StokeError
from stoke_like.memory.estimator import Estimator
from stoke_like.parallel.communicator import Communicator
from stoke_like.runtime.warning import warn_the_script
from stoke_like.status import StokeStatus
from stoke_like.status.stoke_status import as_asked, with_resolution
from stoke_like.validation import open_choices
from stoke_like.validation.open_choices import Selection


@attrs.frozen
class Work:
    """The script's objects that a choice depends on. None of them is changed."""

    module: nn.Module
    optimizer: Optimizer
    trains: bool
    loss: Any
    example_batch: tuple[Any, ...] | Mapping[str, Any] | None


class Chooser:
    """Fills in what a status leaves to "auto". All ranks use theirs together."""

    def __init__(self, status: StokeStatus, work: Work, world: Communicator) -> None:
        self._status, self._work, self._world = status, work, world
        self._asked = asked = as_asked(status)
        own = asked.request.memory or device_memory(world.device, asked.local_processes)
        negated, lacks_example = largest(world, [-own, work.example_batch is None])
        self._limit = Limit(int(-negated), world.device.type)
        self._has_example = not lacks_example
        optimizer = work.optimizer if work.trains else None
        estimator = Estimator(work.module, optimizer, work.example_batch, world.device, work.loss)
        self._judge = Judge(status, work.module, work.optimizer, estimator, world)

    def settled(self) -> StokeStatus:
        """The status to run with. If nothing is left open, `memory` is only checked.

        Raises:
            StokeError: Nothing fits, or no backend takes the model.
        """
        if open_choices.chooses_batch_size(self._asked) and not self._has_example:
            raise StokeError(
                'batch_size_per_device="auto" needs example_batch on every rank, to count the '
                "activations. Pass the arguments of one s.model call, as in example_batch=(x,), or "
                "a number as batch_size_per_device."
            )
        search = Search(self._asked, self._limit, self._judge)
        if search.untraced:
            self._check_example(search.untraced)
        chosen = search.best() if open_choices.chooses(self._asked) else search.first_choice()
        if chosen is None:
            raise StokeError(self._nothing_fits(search))
        status = with_resolution(
            self._status,
            chosen.selection.applied_to(self._asked),
            self._explanation(search, chosen),
            self._cautions(search, chosen),
        )
        for message in status.warnings if self._world.rank == 0 else ():
            if message not in self._status.warnings:
                warn_the_script(message)
        return status

    def _check_example(self, untraced: str) -> None:
        batch = self._work.example_batch
        own = None if batch is None else rejection(self._work.module, batch, untraced)
        if message := first_found(self._world, own):
            raise StokeError(message)

    def _nothing_fits(self, search: Search) -> str:
        smallest, limit = search.smallest(), self._limit
        needed = limit.needed_for(smallest.estimate)
        text = (
            f"No set-up fits in {units.size(limit.size)} a rank. The smallest, "
            f"{self._words(smallest.selection)}, needs {units.size(needed)} with its margin, "
            f"which is {units.size(needed - limit.size)} too much. {self._remedies(needed)}"
        )
        if search.untraced:
            text += f" Activations come on top: {search.untraced}."
        return " ".join([text, *(f"Passed over {line}" for line in _grouped(search.passed_over))])

    def _remedies(self, needed: int) -> str:
        # Rounded up, so that the figure as it is written is enough.
        shown = units.size(needed + 0.05 * 1000 ** ((len(str(needed)) - 1) // 3))
        ways = ways_out(self._asked, self._limit, self._judge)
        ways.append(f'memory="{shown.replace(" ", "")}", where a rank has that')
        return f"It would fit with {'; or with '.join(ways)}."

    def _cautions(self, search: Search, chosen: Option) -> list[str]:
        found, limit, size = [], self._limit, chosen.selection.batch_size
        if search.untraced and self._has_example:
            found.append(
                f"The estimate of memory is a formula without the activations: {search.untraced}. "
                f"The run may need more than its {units.size(chosen.peak)}, so leave room for them "
                f"with a smaller memory=, or a smaller batch_size_per_device."
            )
        if chosen.peak > limit.size:
            found.append(
                f"This set-up needs about {units.size(chosen.peak)} a rank, which is "
                f"{units.size(chosen.peak - limit.size)} more than memory= allows. "
                f"{self._remedies(limit.needed_for(chosen.estimate))}"
            )
        norm = refusals.batch_norm_in(self._work.module)
        if norm is not None and size < search.batch_sizes[0]:
            found.append(
                f"Batch norm, as in {norm!r}, takes its statistics from one micro-batch, and only "
                f"{size} of a rank's {search.batch_sizes[0]} samples fit into one. So the result "
                f"depends on the memory. Pass batch_size_per_device={size} to fix it."
            )
        return found

    def _explanation(self, search: Search, chosen: Option) -> dict[str, str]:
        """The lines for the printed status."""
        memory = f"about {units.size(chosen.peak)} of {units.size(self._limit.size)} a rank"
        if search.untraced:
            memory += f", by a formula without the activations: {search.untraced}"
        if chosen.estimate.has_guessed:
            memory += ", for the larger way where the model branches on its values"
        if not open_choices.chooses(self._asked):
            return {"MEMORY": memory}
        first, reason = search.first_choice(), "it is predicted to be the fastest, and it fits"
        if first.selection != chosen.selection:
            needed = units.size(self._limit.needed_for(first.estimate))
            reason = (
                f"it is predicted to be the fastest that fits; {self._words(first.selection)} "
                f"would need {needed} with its margin"
            )
        lines = {
            "AUTO CHOSE": self._words(chosen.selection),
            "BECAUSE": reason,
            "MEMORY": memory,
            "TO FIX THE CHOICE, PASS": ", ".join(self._arguments(chosen.selection)),
        }
        if passed_over := _grouped(search.passed_over):
            lines["PASSED OVER"] = "".join(f"\n        {line}" for line in passed_over)
        return lines

    def _words(self, selection: Selection) -> str:
        """A set-up in a few words, as in "fsdp2 with selective checkpointing"."""
        traits = [f'keep="{selection.keep}"'] if selection.keep else []
        if selection.checkpointing:
            traits.append("selective " * (selection.checkpointing == "selective") + "checkpointing")
        if open_choices.chooses_batch_size(self._asked):
            traits.append(f"micro-batches of {selection.batch_size}")
        return f"{selection.backend} with {' and '.join(traits)}" if traits else selection.backend

    def _arguments(self, selection: Selection) -> list[str]:
        """The arguments of `Stoke` that take the place of "auto"."""
        asked = self._asked
        arguments = [f'backend="{selection.backend}"'] if asked.chooses_backend else []
        if selection.keep and asked.request.given_configs:
            arguments.append(f'keep="{selection.keep}" in an FSDP2Config among your configs')
        elif selection.keep:
            arguments.append(f'configs=[FSDP2Config(keep="{selection.keep}")]')
        if open_choices.chooses_checkpointing(asked):
            shown = repr(selection.checkpointing).replace("'", '"')
            arguments.append(f"activation_checkpointing={shown}")
        if open_choices.chooses_batch_size(asked):
            arguments.append(f"batch_size_per_device={selection.batch_size}")
        return arguments


def _grouped(passed_over: Mapping[str, str]) -> list[str]:
    """One line for the backends that were left out for the same reason."""
    groups: dict[str, list[str]] = {}
    for name, reason in passed_over.items():
        if name != "single":
            cause = reason.partition(". ")[0].removesuffix(".")
            groups.setdefault(re.sub(rf"\b{name}\b", "it", cause), []).append(name)
    return [f"{', '.join(names)}: {cause}." for cause, names in groups.items()]
