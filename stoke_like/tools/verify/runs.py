"""Starting one run, and putting its ranks' records together."""

import pickle
import tempfile
from pathlib import Path

from stoke_like.tools.ranks import output_of, run_ranks, timed_out
from stoke_like.tools.verify.records import Record, Task


def run_task(task: Task) -> Record:
    environment = {"STOKE_BACKEND": task.backend, "STOKE_GPU": str(int(task.gpu))}
    environment |= {"STOKE_PRECISION": task.precision} if task.precision else {}
    # A vocabulary built from a set would otherwise have another order in each process.
    environment["PYTHONHASHSEED"] = "0"
    with tempfile.TemporaryDirectory(prefix="stoke-like-verify-") as name:
        folder = Path(name)
        (folder / "task").write_bytes(pickle.dumps(task))
        failure = run_ranks(f"{__package__}.rank", task.processes, folder, environment)
        paths = [folder / f"{rank}.record" for rank in range(task.processes)]
        records = {r: pickle.loads(p.read_bytes()) for r, p in enumerate(paths) if p.exists()}
        outputs = [output_of(folder, rank) for rank in range(task.processes)]
    # The exit status does not decide: a library may abort on seeing that a finished rank is gone.
    if len(records) < task.processes or any(record.error for record in records.values()):
        return _failed(task, records, outputs, failure)
    whole: Record = records.pop(0)
    for record in records.values():
        whole.absorb(record)
    whole.output = outputs[0]
    if not whole.histories:
        whole.error = "The script made no Stoke."
    elif not any(history.updates for history in whole.histories):
        whole.error = "The script ended without an update."
    return whole


def _failed(task: Task, records: dict[int, Record], outputs: list[str], failure: str) -> Record:
    if late := next(filter(timed_out, outputs), None):
        error = f"Not finished after {task.timeout:g} s. Raise --timeout if it is only slow."
        # The main thread's stack is the last, and starts with the innermost call.
        _, *frames = late.rpartition("(most recent call first):")[2].splitlines()
        ours = ("<frozen runpy>", str(Path(__file__).parent))
        stack = [line for line in reversed(frames) if not any(part in line for part in ours)]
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
