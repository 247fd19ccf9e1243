"""What a request with "auto" leaves open, and the request once that is filled in."""

from typing import Any, Self

import attrs

from stoke_like.catalog import AUTO
from stoke_like.configs import FSDP2Config
from stoke_like.configs.fields import checked_copy, is_default
from stoke_like.validation.resolution import Resolution
from stoke_like.validation.rules import find_problems


@attrs.frozen
class Selection:
    """A value for each of the settings that "auto" can choose."""

    backend: str
    #: None leaves the `FSDP2Config` as it is.
    keep: str | None
    checkpointing: Any
    batch_size: int

    @classmethod
    def of(cls, asked: Resolution, backend: str) -> Self:
        """This backend, with the other settings as they stand in the request."""
        return cls(backend, None, asked.request.activation_checkpointing, asked.batch_size)

    def applied_to(self, asked: Resolution) -> Resolution:
        """The resolution of a request that names these values, and so leaves nothing open."""
        configs = dict(asked.request.given_configs)
        if self.keep is not None:
            configs[FSDP2Config] = config = checked_copy(asked.config(FSDP2Config))
            config.keep = self.keep
        request = attrs.evolve(
            asked.request,
            backend=self.backend,
            launcher_backend=None,
            activation_checkpointing=self.checkpointing,
            batch_size_per_device=self.batch_size,
            given_configs=configs,
        )
        return Resolution(request, asked.machine)


def chooses(asked: Resolution) -> bool:
    """Whether the request leaves anything to be chosen."""
    return asked.chooses_backend or chooses_batch_size(asked)


def needs_estimate(asked: Resolution) -> bool:
    """Whether the request leaves something to be chosen, or has a `memory` to be checked."""
    return chooses(asked) or asked.request.memory is not None


def has_backends_to_choose_from(asked: Resolution) -> bool:
    """Whether the backend is "auto", and nothing else in the request narrows it to one."""
    return asked.chooses_backend and len(asked.permitted_backends) > 1


def chooses_batch_size(asked: Resolution) -> bool:
    """Whether the micro-batch is to be chosen."""
    return asked.request.batch_size_per_device == AUTO


def chooses_checkpointing(asked: Resolution) -> bool:
    """Whether `activation_checkpointing` is to be chosen: neither script nor file has set it."""
    request = asked.request
    is_set = request.names_checkpointing or "activation_checkpointing" in request.from_file
    return asked.chooses_backend and not is_set


def chooses_keep(asked: Resolution) -> bool:
    """Whether `FSDP2Config.keep` is to be chosen."""
    return asked.chooses_backend and is_default(asked.config(FSDP2Config), "keep")


def summary(asked: Resolution) -> str:
    """What is left open, in words that ranks can compare."""
    parts = {
        " or ".join(asked.permitted_backends): asked.chooses_backend,
        "keep": chooses_keep(asked),
        "checkpointing": chooses_checkpointing(asked),
        "the micro-batch": chooses_batch_size(asked),
        "a check of memory": needs_estimate(asked) and not chooses(asked),
    }
    return ", ".join(part for part, is_open in parts.items() if is_open) or "nothing"


def stand_in(asked: Resolution) -> Resolution:
    """What runs until the choice is made: the first permitted backend that breaks no rule.

    The ranks meet by its settings. If there is none, the request's own problems are the answer.
    """
    if asked.chooses_backend and not asked.named_backend:
        for name in asked.permitted_backends:
            named = Resolution(attrs.evolve(asked.request, backend=name), asked.machine)
            if not find_problems(named):
                return named
    return asked
