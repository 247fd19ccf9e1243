"""A save that is written while training goes on."""

import concurrent.futures.thread
import os
import sys
import threading
import weakref
from collections.abc import Callable

from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.mesh import Mesh

# Those with an error to report at the exit, even if the script has dropped their Stoke.
_failed: set["BackgroundSaves"] = set()
_LOST_A_RANK = (
    "A save with blocking=False has lost touch with another rank. If that rank only writes slowly, "
    "pass a larger timeout to Stoke. In this run, save with blocking=True from now on."
)


class BackgroundSaves:
    """Runs the saves with `blocking=False` on a thread, one at a time.

    They have a process group of their own, so that their collectives do not mix with the
    training's. The process waits for the last one before it exits.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._thread_communicator: Communicator | None = None
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def failed(self) -> bool:
        """Whether a save has raised an error that `wait` has not yet passed on."""
        return self._error is not None

    def start(self, write: Callable[[Communicator], None]) -> None:
        """Run `write` on a new thread, with the thread's communicator.

        All ranks call it together, after `wait`.
        """
        if self._thread_communicator is None:
            self._thread_communicator = self._mesh.world_for_a_thread()
            # Not atexit: by then thread pools, which storage clients need too, refuse work. These
            # hooks run last first, and the pools' own was registered by the import above.
            assert concurrent.futures.thread
            threading._register_atexit(_wait_at_exit, weakref.ref(self))  # type: ignore[attr-defined]
        self._thread = threading.Thread(target=self._write, args=(write,), name="stoke-save")
        self._thread.start()

    def wait(self) -> None:
        """Wait for the save under way, if any, and raise its error once."""
        if self._thread is not None:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        _failed.discard(self)
        if error is not None:
            raise error

    def _write(self, write: Callable[[Communicator], None]) -> None:
        assert self._thread_communicator is not None
        try:
            write(self._thread_communicator)
        except BaseException as error:
            if isinstance(error, RuntimeError) and not isinstance(error, StokeError):
                error.add_note(_LOST_A_RANK)
            self._error = error
            _failed.add(self)


def _wait_at_exit(reference: weakref.ref[BackgroundSaves]) -> None:
    """The reference is weak, because this hook cannot be taken back when the run is closed."""
    try:
        if (saves := reference()) is not None:
            saves.wait()
    except Exception as error:
        print(f"stoke_like: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        # Too late for an exception to set the exit code.
        os._exit(1)
