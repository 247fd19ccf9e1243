"""What a rank of `Ranks` runs. Under a launcher: python -m harness.rank FOLDER."""

import faulthandler
import gc
import os
import pickle
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Client
from pathlib import Path


def serve(folder, number):
    """Call the functions that arrive, until the test hangs up or sends a last one."""
    for descriptor, kind in ((1, "out"), (2, "err")):
        with open(folder / f"{number}.{kind}", "w") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder / "work")
    faulthandler.register(signal.SIGUSR2)
    connection = Client(str(folder / "socket"))
    connection.send((number, os.getpid()))
    while True:
        try:
            is_last, call = connection.recv()
        except EOFError:
            return
        if is_last:
            pickle.loads(call)()
            return
        # Not `send`, whose pickler would put tensors in shared memory.
        connection.send_bytes(pickle.dumps(_outcome(call)))
        # Or each later collection would go through whatever this call has imported.
        gc.collect()
        gc.freeze()


def _outcome(call):
    """The traceback, if it raised, and else the result."""
    from stoke_like import StokeWarning

    try:
        function = pickle.loads(call)
        warnings.simplefilter("error", StokeWarning)
        return None, function()
    except BaseException:
        return traceback.format_exc(), None
    finally:
        sys.stdout.flush()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(os.environ["RANK"]))
