import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.commands import PROGRAMS, run

from stoke_like import StokeError, launch


@pytest.fixture(scope="module")
def notebook():
    return run([sys.executable, PROGRAMS / "notebook_cells.py"], check=False, timeout=240)


def test_a_cells_function_trains_after_autograd_has_run(notebook):
    assert "results are right" in notebook.stdout, notebook.stderr


def test_a_ranks_exception_comes_back_once(notebook):
    assert notebook.returncode == 0, notebook.stderr
    remote = notebook.stdout.partition("Raised on rank 1:\n")[2]
    assert remote.splitlines()[1].endswith("in train")
    assert remote.rstrip().endswith("Diverged: the cell's own message")
    assert "Traceback" not in notebook.stderr
    assert notebook.stderr.count("stoke_like: rank 0 stops") == 1


def test_a_rank_that_dies_is_named_also_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool, pytest.raises(StokeError, match="0 exited with code 3"):
        pool.submit(launch, sys.exit, 1, args=[3]).result(timeout=120)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"fn": None}, TypeError, "takes a function"),
        ({"n": 0}, ValueError, "1 or more"),
        ({"n": 1.5}, TypeError, "integer"),
        ({"gpu": "yes"}, TypeError, "True or False"),
        ({"backend": "FSDP"}, ValueError, 'did you mean "fsdp2"'),
        ({"backend": "single"}, ValueError, "2 separate models"),
        ({"tensor_parallel": 0}, ValueError, "tensor_parallel must"),
        ({"tensor_parallel": 2, "context_parallel": 2}, ValueError, "Pass n=4"),
        ({"args": [threading.Lock()]}, StokeError, "inside the function"),
    ],
)
def test_bad_request_starts_nothing(arguments, kind, message):
    with pytest.raises(kind, match=message):
        launch(**{"fn": print, "n": 2} | arguments)
