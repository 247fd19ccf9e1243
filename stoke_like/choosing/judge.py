"""What is known of a set-up without running it, made the same on all ranks."""

from typing import Any

import attrs
from torch import nn
from torch.optim import Optimizer

from stoke_like.choosing import refusals
from stoke_like.choosing.candidates import candidate_for
from stoke_like.choosing.consensus import first_found, largest
from stoke_like.choosing.speed import Speed
from stoke_like.errors import StokeError
from stoke_like.memory.candidate import Candidate, Estimate
from stoke_like.memory.estimator import Estimator
from stoke_like.parallel.communicator import Communicator
from stoke_like.status import StatusError, StokeStatus
from stoke_like.status.stoke_status import with_resolution
from stoke_like.training.combined_optimizer import members_of
from stoke_like.validation.open_choices import Selection, stand_in
from stoke_like.validation.resolution import Resolution

#: Of an estimate, what counts at its largest over the ranks, and what counts if any rank has it.
_FIGURES = ("peak", "sent", "flops", "operations", "moved")
_FINDINGS = ("is_loose", "untraced", "has_guessed", "written_buffers", "changed_again")


class Refused(StokeError):
    """Raised on all ranks alike for a set-up that cannot run, so a search may go on after it."""


@attrs.frozen
class Option:
    """A set-up with its estimate, which is the largest over the ranks, and its predicted time."""

    selection: Selection
    estimate: Estimate
    seconds: float

    @property
    def peak(self) -> int:
        """The estimated bytes of the fullest rank, without a margin."""
        return self.estimate.peak


class Judge:
    """Answers the search's questions. All ranks ask the same ones in the same order."""

    def __init__(
        self,
        status: StokeStatus,
        module: nn.Module,
        optimizer: Optimizer,
        estimator: Estimator,
        world: Communicator,
    ) -> None:
        self.module = module
        self._status, self._optimizer, self._world = status, optimizer, world
        self._estimator = estimator
        self._speed = Speed.of(module, world.device.type, trains=bool(members_of(optimizer)))
        self._estimates: dict[Candidate, Estimate] = {}
        self._refusals: dict[str, str | None] = {}

    def option(self, asked: Resolution, selection: Selection) -> Option:
        """The figures of one set-up.

        Raises:
            Refused: On all ranks, if the model rejects the set-up or an example batch on any.
        """
        candidate = candidate_for(selection.applied_to(asked))
        if candidate not in self._estimates:
            self._estimates[candidate] = self._agreed_estimate(candidate)
        estimate = self._estimates[candidate]
        return Option(selection, estimate, self._speed.seconds(candidate, estimate))

    def _agreed_estimate(self, candidate: Candidate) -> Estimate:
        world, failure = self._world, None
        try:
            own = self._estimator.estimate(candidate)
        except StokeError as error:
            own, failure = Estimate(peak=0, parts={}, sent=0), error
        figures = [getattr(own, name) for name in _FIGURES]
        flags = [bool(getattr(own, name)) for name in _FINDINGS]
        fails, *most = largest(world, [failure is not None, *figures, *flags])
        if fails:
            raise Refused(first_found(world, failure and str(failure))) from failure
        agreed: dict[str, Any] = dict(zip(_FIGURES + _FINDINGS, map(int, most), strict=True))
        for name in _FINDINGS:
            if agreed.pop(name):
                agreed[name] = first_found(world, getattr(own, name) or None)
        return attrs.evolve(own, **agreed)

    def against_settings(self, asked: Resolution, backend: str) -> str | None:
        """Why the request rules out a backend, on any rank."""
        reason: str | None
        try:
            usual = with_resolution(self._status, stand_in(asked))
            reason = refusals.by_settings(self._status_on(asked, backend), usual)
        except StatusError as error:
            reason = error.problems[0].reason
        except ImportError as error:
            reason = f"Its library cannot be imported: {error}."
        return first_found(self._world, reason)

    def against_objects(self, asked: Resolution, backend: str) -> str | None:
        """Why a backend that the request allows would refuse the model or the optimizer."""
        if backend not in self._refusals:
            status = self._status_on(asked, backend)
            own = refusals.by_objects(status, self.module, self._optimizer, self._world)
            self._refusals[backend] = first_found(self._world, own)
        return self._refusals[backend]

    def _status_on(self, asked: Resolution, backend: str) -> StokeStatus:
        return with_resolution(self._status, Selection.of(asked, backend).applied_to(asked))
