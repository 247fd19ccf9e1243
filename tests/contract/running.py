"""Launching the selected cases, many to a launch, and handing out their outcomes."""

import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launching import run_ranks


class Outcomes:
    """`selected` has (backend, case, ranks, gpu) for every test that will ask."""

    def __init__(self, selected, folder):
        self._folder = folder
        self._closing = False
        # Other tests change the environment while these launches start.
        self._environment = dict(os.environ)
        launches = {}
        for item in selected:
            launches.setdefault(_launch_of(item), []).append(item)
        # Small messages leave the cores idle most of the time, so launches overlap.
        self._pool = ThreadPoolExecutor(1 if any(gpu for *_, gpu in selected) else 2)
        self._errors = {key: self._pool.submit(self._run, todo) for key, todo in launches.items()}

    def error(self, item):
        return self._errors[_launch_of(item)].result()[item]

    def close(self):
        self._closing = True
        self._pool.shutdown(cancel_futures=True)

    def _run(self, todo):
        errors = {}
        while len(errors) < len(todo) and not self._closing:
            errors |= self._launch(todo[len(errors) :])
        return errors

    def _launch(self, todo):
        """The outcomes up to the first failure."""
        folder, (_, _, ranks, gpu) = Path(tempfile.mkdtemp(dir=self._folder)), todo[0]
        (folder / "todo.json").write_text(json.dumps([item[:2] for item in todo]))
        done = run_ranks(
            Path(__file__).with_name("worker.py"),
            ranks,
            folder,
            flags=["--gpu"] if gpu else [],
            env={"TORCH_EXTENSIONS_DIR": str(folder / "extensions"), "OMP_NUM_THREADS": "1"},
            timeout=1200,
            check=False,
            cwd=folder,
            base=self._environment,
        )
        files = [folder / f"rank{rank}.jsonl" for rank in range(ranks)]
        rows = [file.read_text().splitlines() if file.exists() else [] for file in files]
        outcomes = {}
        for index, item in enumerate(todo):
            results = [json.loads(lines[index]) for lines in rows if index < len(lines)]
            errors = [error for error, _ in results if error]
            if len(results) < ranks or (item is todo[-1] and done.returncode):
                errors.append(f"The launch ended with {done.returncode}:\n{done.stderr[-3000:]}")
            outcomes[item] = "\n".join(errors)
            if errors:
                break
        return outcomes


def _launch_of(item):
    """Each start costs seconds, and three ranks run few cases, so there a family shares one."""
    backend, _, ranks, gpu = item
    return backend.startswith("deepspeed") if ranks == 3 else backend, ranks, gpu
