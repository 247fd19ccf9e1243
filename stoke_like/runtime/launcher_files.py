"""What a rank and its launcher tell each other about signals and pauses, through files.

The launcher names a folder of its own in `FOLDER_VARIABLE`. Files work without a process group, and
while the launcher, which serves the store, is stopped.
"""

import contextlib
import os
from pathlib import Path

#: With an underscore, since the names that start with STOKE_ are the user's settings.
FOLDER_VARIABLE = "_STOKE_LAUNCHER_FOLDER"
#: Made by a rank that saves before it ends, so that the launcher gives it time.
SAVES = "saves"
#: There while the ranks are to pause.
PAUSE = "pause"
#: With a process id added: there while that rank would not survive a long pause.
BUSY = "busy."


def launcher_file(name: str) -> Path | None:
    """Return a path in the launcher's folder, or None if our launcher has not started us."""
    folder = os.environ.get(FOLDER_VARIABLE)
    return Path(folder, name) if folder else None


def tell_launcher(name: str, state: bool = True) -> None:
    """Make or remove a file in the launcher's folder, if there is one."""
    if path := launcher_file(name):
        with contextlib.suppress(OSError):
            path.touch() if state else path.unlink()
