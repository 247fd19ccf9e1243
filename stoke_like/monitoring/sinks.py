"""Where logged values go."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

from stoke_like.errors import StokeError
from stoke_like.monitoring.trackers import TRACKERS
from stoke_like.validation.machine import is_installed


@runtime_checkable
class LogSink(Protocol):
    """A destination of `Stoke.log`. Only the main rank calls it, from one thread at a time."""

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Take the means over ranks of one call of `log`."""

    def close(self) -> None:
        """Flush and release what the sink holds. No `write` follows."""


class JsonLines:
    """A sink that writes a line of JSON for each call.

    It appends, so that a resumed run goes on in the same file.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a", encoding="utf-8", buffering=1)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Append the values, with the step and the time of writing."""
        # JSON has no NaN or infinity, and strict readers refuse Python's spelling of them.
        finite = {name: x if math.isfinite(x) else None for name, x in values.items()}
        record = {"step": step, "wall_time": round(time.time(), 3), **finite}
        self._file.write(json.dumps(record) + "\n")

    def close(self) -> None:
        """Close the file."""
        self._file.close()


class TensorBoard:
    """A sink that writes TensorBoard's event files into `folder`."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), flush_secs=10)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Add each value as a scalar at `step`."""
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        """Flush the events and close their file."""
        self._writer.close()


class Printed:
    """A sink that prints. A run that names no destination uses it, so that no value is lost."""

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Print the step and the values on one line."""
        shown = ", ".join(f"{name} {value:.5g}" for name, value in values.items())
        print(f"Stoke -- step {step}: {shown}\n", end="", flush=True)

    def close(self) -> None:
        """Do nothing, since each line is flushed as it is printed."""


def sinks_for(
    target: str | os.PathLike[str] | LogSink, *, tensorboard: bool, writes: bool
) -> Iterator[LogSink]:
    """The sinks that `Stoke.log_to` means. Every rank checks the target, and one `writes`."""
    if not isinstance(target, (str, os.PathLike)):
        if not isinstance(target, LogSink) or hasattr(target, "fileno") or tensorboard:
            raise TypeError(
                f"log_to takes a path, or without tensorboard=True an object with "
                f"write(step, values) and close(); got {target!r}."
            )
        yield from [target] if writes else []
        return
    if "://" in os.fspath(target):
        yield from _tracker(os.fspath(target), tensorboard=tensorboard, writes=writes)
        return
    if tensorboard and not is_installed("tensorboard"):
        raise StokeError('TensorBoard is missing. Run pip install "stoke_like[tensorboard]".')
    if writes:
        path = Path(target).expanduser()
        file = path if path.suffix == ".jsonl" else path / "metrics.jsonl"
        yield JsonLines(file)
        if tensorboard:
            yield TensorBoard(file.parent)


def _tracker(url: str, *, tensorboard: bool, writes: bool) -> Iterator[LogSink]:
    """The sink that `wandb://project/run` or `mlflow://experiment/run` names."""
    scheme, _, names = url.partition("://")
    if scheme not in TRACKERS:
        raise ValueError(
            f'log_to appends to local files, and {url} is a URL. Pass "wandb://project", '
            f'"mlflow://experiment" or a sink.'
        )
    if tensorboard:
        raise ValueError("tensorboard=True needs a folder. Name one in another call of log_to.")
    if not is_installed(scheme):
        raise StokeError(f'{scheme} is missing. Run pip install "stoke_like[{scheme}]".')
    if writes:
        # An experiment's name may be a path, so the run's is what follows the last slash.
        group, run = names.rsplit("/", 1) if "/" in names else (names, "")
        try:
            sink = TRACKERS[scheme](group or None, run or None)
        except Exception as error:
            raise StokeError(f"{url} could not be opened: {error}") from error
        yield sink
