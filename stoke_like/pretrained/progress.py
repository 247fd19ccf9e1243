"""The progress of a download from the Hub, on a terminal or in a job's log."""

import sys
import time
from typing import Any

_SECONDS_BETWEEN_LINES = 30


def progress_class(model: str) -> Any:
    """What the Hub's client is to use as its `tqdm_class`: its bars, or plain lines without a tty.

    Its own bars are silent in a log. It locks each file, so one rank of a host downloads that file
    and reports it, while the others wait.
    """
    from huggingface_hub.utils import tqdm

    class Lines(tqdm):  # type: ignore[misc]
        """A bar that shows as a line now and then."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._shown, self._next_time = 0, 0.0
            # For several files there are also bars that count files, and bytes on the wire.
            if kwargs.get("unit") == "B" and not str(kwargs.get("name")).endswith(".transfer"):
                kwargs |= {"disable": bool(kwargs.get("disable")), "position": 0, "leave": False}
            else:
                kwargs["disable"] = True
            super().__init__(*args, **kwargs)

        def display(self, *args: Any, **kwargs: Any) -> None:
            if self.n > self._shown and (self.n == self.total or time.time() > self._next_time):
                self._shown, self._next_time = self.n, time.time() + _SECONDS_BETWEEN_LINES
                done, total = (self.format_sizeof(n or 0, "B") for n in (self.n, self.total))
                sys.stderr.write(f"Downloading {model}: {done} of {total}\n")

    return tqdm if sys.stderr.isatty() else Lines
