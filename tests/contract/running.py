"""Launching the selected cases, many to a launch, and handing out their outcomes."""

import json
import os
from pathlib import Path

from launching import run_ranks

from stoke_like.status import BACKENDS


class Outcomes:
    def __init__(self, selected, new_folder):
        """`selected` has (backend, case, ranks, gpu) for every test that will ask."""
        self._selected = selected
        self._new_folder = new_folder
        self._errors = {}

    def error(self, wanted):
        while wanted not in self._errors:
            todo = [
                other
                for other in self._selected
                if other not in self._errors and _launch_of(other) == _launch_of(wanted)
            ]
            self._launch(todo)
        return self._errors[wanted]

    def _launch(self, todo):
        folder, (_, _, ranks, gpu) = self._new_folder(), todo[0]
        (folder / "todo.json").write_text(json.dumps([item[:2] for item in todo]))
        done = run_ranks(
            Path(__file__).with_name("worker.py"),
            ranks,
            folder,
            flags=["--gpu"] if gpu else [],
            env={"TORCH_EXTENSIONS_DIR": str(folder / "extensions"), "OMP_NUM_THREADS": "1"},
            timeout=540,
            check=False,
        )
        files = [folder / f"rank{rank}.jsonl" for rank in range(ranks)]
        rows = [f.read_text().splitlines() if f.exists() else [] for f in files]
        for index, item in enumerate(todo):
            results = [json.loads(lines[index]) for lines in rows if index < len(lines)]
            errors = [error for error, _ in results if error]
            if len(results) < ranks or (item is todo[-1] and done.returncode):
                errors.append(f"The launch ended with {done.returncode}:\n{done.stderr[-3000:]}")
            self._errors[item] = "\n".join(errors)
            if errors:
                return
            if "CONTRACT_TIMES" in os.environ and results[0][1] > 1:
                print(item, round(results[0][1], 1))


def _launch_of(item):
    backend, _, ranks, gpu = item
    # Three ranks run few cases, so one start serves all libraries.
    return BACKENDS[backend].library if ranks == 2 else None, ranks, gpu
