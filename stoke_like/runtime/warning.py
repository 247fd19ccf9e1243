"""Warning at the script's line, however deep in the package the cause is noticed."""

import sys
import warnings
from typing import Any

from stoke_like.errors import StokeWarning

_PASSED_OVER = ("stoke_like.", "torch.", "contextlib.")


def warn_the_script(message: str) -> None:
    """Give a `StokeWarning` that points at the innermost frame outside this package and torch."""
    frame: Any = sys._getframe(1)
    level = 2
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_PASSED_OVER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StokeWarning, stacklevel=level)
