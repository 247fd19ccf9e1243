"""The sizes of tensor and context parallelism, as an argument, a flag or a file asks for them."""

from typing import Any, Self

import attrs

from stoke_like.catalog import CUT_VARIABLES
from stoke_like.validation.request import Request


def largest_divisor(number: int, most: int) -> int:
    """The largest divisor of `number` that is not above `most`."""
    return next(n for n in range(min(number, most), 0, -1) if number % n == 0)


@attrs.frozen
class CutSize:
    """What was said about one of the two sizes. An argument of 1, the default, says nothing."""

    #: The argument's name.
    name: str
    argument: int
    launcher: int | None
    #: Whether a config file supplied `argument`.
    is_from_file: bool

    @classmethod
    def of(cls, request: Request, name: str) -> Self:
        """What `request` says about the argument `name`."""
        launcher = getattr(request, f"launcher_{name}")
        return cls(name, getattr(request, name), launcher, name in request.from_file)

    @property
    def asked(self) -> int:
        """The size that is meant, which is the launcher's if it has one."""
        return self.launcher or self.argument

    @property
    def disagrees(self) -> bool:
        """Whether the argument and the launcher name different sizes."""
        return self.argument not in (1, self.asked)

    @property
    def flag(self) -> str:
        """The launcher's option."""
        return f"--{self.name.replace('_', '-')}"

    @property
    def shown(self) -> str:
        """The strongest choice in words, for a message."""
        if self.launcher:
            return f"the launcher's {self.flag} {self.launcher} ({CUT_VARIABLES[self.name]})"
        return f"{self.name}={self.argument}"

    def changed_to(self, size: int) -> tuple[list[str], dict[str, Any]]:
        """The steps after which `size` is the one size asked for, in words and as changes."""
        steps: list[str] = []
        changes: dict[str, Any] = {}
        # An argument of 1 would not override a file.
        by_launcher = self.launcher or self.is_from_file
        if by_launcher and size != self.asked:
            also = f" (or set {self.name} to {size} in the file)" if self.is_from_file else ""
            steps.append(f"launch with {self.flag} {size}{also}")
            changes[CUT_VARIABLES[self.name]] = str(size)
        if self.launcher and self.argument not in (1, size):
            steps.append(f"drop {self.name}={self.argument}")
            changes[self.name] = 1
        if not by_launcher and size != self.asked:
            steps.append(f"pass {self.name}={size}")
            changes[self.name] = size
        return steps, changes
