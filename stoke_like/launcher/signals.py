"""The signals that the launcher takes on behalf of its ranks."""

import contextlib
import signal
import threading
from collections.abc import Iterator

import attrs

_NOTICES = (signal.SIGUSR1, signal.SIGUSR2)


@attrs.frozen
class Signals:
    """The signals that have arrived, in their order."""

    #: Those that ask the run to end.
    stops: list[int] = attrs.Factory(list)
    #: Those that are only passed on, such as a scheduler's notice of a time limit.
    notices: list[int] = attrs.Factory(list)


@contextlib.contextmanager
def recorded_signals() -> Iterator[Signals]:
    """Collect signals for the length of the block, if this is the main thread."""
    signals = Signals()
    if threading.current_thread() is not threading.main_thread():
        yield signals
        return

    def record(number: int, _: object) -> None:
        (signals.notices if number in _NOTICES else signals.stops).append(number)

    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    numbers += [number for number in _NOTICES if signal.getsignal(number) is signal.SIG_DFL]
    previous = {number: signal.signal(number, record) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
