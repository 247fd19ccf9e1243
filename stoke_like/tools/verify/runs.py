"""Starting one run, and putting its ranks' records together."""

from functools import partial
from pathlib import Path

from stoke_like import launcher
from stoke_like.catalog import CUT_VARIABLES
from stoke_like.launcher.calls import Outcome, call_on_ranks
from stoke_like.tools.verify.records import Record, Task
from stoke_like.tools.verify.watched_script import watch_script

# The frames that are left out of the script's stack.
_OUR_FRAMES = ("<frozen runpy>", str(Path(__file__).parent), str(Path(launcher.__file__).parent))


def run_task(task: Task) -> Record:
    """Run the script on the task's ranks, and return one record for all of them."""
    environment = {"STOKE_BACKEND": task.backend, "STOKE_GPU": str(int(task.gpu))}
    environment |= {"STOKE_PRECISION": task.precision} if task.precision else {}
    sizes = {variable: getattr(task, name) for name, variable in CUT_VARIABLES.items()}
    environment |= {variable: str(size) for variable, size in sizes.items() if size}
    # A vocabulary built from a set would otherwise have another order in each process.
    environment["PYTHONHASHSEED"] = "0"
    call = partial(watch_script, task=task)
    outcome = call_on_ranks(call, task.processes, environment, timeout=task.timeout)
    records: dict[int, Record] = outcome.results()
    # The exit status does not decide: a library may abort on seeing that a finished rank is gone.
    if len(records) < task.processes or any(record.error for record in records.values()):
        return _failed(task, records, outcome)
    whole = records.pop(0)
    for record in records.values():
        whole.absorb(record)
    whole.output = outcome.outputs[0]
    if not whole.histories:
        whole.error = "The script made no Stoke."
    elif not any(history.updates for history in whole.histories):
        whole.error = "The script ended without an update."
    return whole


def _failed(task: Task, records: dict[int, Record], outcome: Outcome) -> Record:
    """Return a failed run's record, with the error and the output of the rank that caused it."""
    outputs, failure = outcome.outputs, outcome.failure
    if late := outcome.timed_out_output:
        error = f"Not finished after {task.timeout:g} s. Raise --timeout if it is only slow."
        # The main thread's stack is the last, and starts with the innermost call.
        _, *frames = late.rpartition("(most recent call first):")[2].splitlines()
        stack = [line for line in reversed(frames) if not any(part in line for part in _OUR_FRAMES)]
        return Record(error=error, output="\n".join(["Most recent call last:", *stack]))
    causes = [rank for rank, record in records.items() if record.error and not record.follows]
    silent = [rank for rank in range(task.processes) if rank not in records]
    if causes:
        # The launcher knows which rank was first.
        rank = next((rank for rank in causes if failure.startswith(f"rank {rank} ")), causes[0])
        return Record(
            error=records[rank].error, refused=records[rank].refused, output=outputs[rank]
        )
    error = failure or "The script left its process before it had finished."
    return Record(error=error, output=outputs[silent[0] if silent else 0])
