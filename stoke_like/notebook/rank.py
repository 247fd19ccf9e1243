"""One rank of `launch`. It takes its call from a folder, and leaves all else there."""

import os
import pickle
import sys
import traceback
from functools import partial
from pathlib import Path
from types import TracebackType

import cloudpickle


def main(folder: Path) -> None:
    stem = folder / os.environ["RANK"]
    for descriptor, suffix in ((1, ".stdout"), (2, ".stderr")):
        with stem.with_suffix(suffix).open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    # A Stoke calls this hook only for the exception that is the cause, and on one rank.
    sys.excepthook = partial(_leave_exception, stem)
    fn, args, kwargs = pickle.loads((folder / "call").read_bytes())
    _write(stem.with_suffix(".result"), fn(*args, **kwargs))


def _leave_exception(
    stem: Path, kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    while trace is not None and trace.tb_frame.f_code.co_filename in ("<frozen runpy>", __file__):
        trace = trace.tb_next
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = b""
    text = "".join(traceback.format_exception(kind, error, trace))
    _write(stem.with_suffix(".error"), (f"{kind.__name__}: {error}", text, pickled))


def _write(path: Path, value: object) -> None:
    """Whole or not at all: the rank may be stopped at any moment."""
    unfinished = path.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        cloudpickle.dump(value, file)
    unfinished.rename(path)


if __name__ == "__main__":
    main(Path(sys.argv.pop(1)))
