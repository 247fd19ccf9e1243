"""One rank of a launch that runs many cases. It stops at the first failure, since the ranks may
then be out of step, and the test launches the rest anew.
"""

import gc
import json
import os
import sys
import time
import traceback
import warnings
from pathlib import Path

from contract.job import Job
from contract.registry import load_cases
from stoke_like import StokeWarning


def main(folder):
    cases, rank = load_cases(), os.environ["RANK"]
    warnings.simplefilter("error", StokeWarning)
    with open(folder / f"rank{rank}.jsonl", "w") as results:
        for number, (backend, name) in enumerate(json.loads((folder / "todo.json").read_text())):
            start, error = time.monotonic(), None
            try:
                with Job(backend, folder / f"case{number}") as job:
                    cases[name].run(job)
            except BaseException:
                error = f"rank {rank}:\n{traceback.format_exc()}"
            # DeepSpeed collects garbage often, and need not look at the libraries each time.
            if number == 0:
                gc.collect()
                gc.freeze()
            print(json.dumps([error, time.monotonic() - start]), file=results, flush=True)
            if error:
                os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
