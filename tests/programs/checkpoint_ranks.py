"""Usage: checkpoint_ranks.py FOLDER PART... Each part's result goes to FOLDER/PART.RANK.json."""

import gc
import json
import os
import random
import re
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from saved_runs import dataset, relay_stoke, run_leg, stoke
from torch import nn

from stoke_like import CheckpointError, StokeWarning
from stoke_like.checkpoint import writing
from stoke_like.status import BACKENDS

RANK = int(os.environ["RANK"])
DISTRIBUTED = [name for name in BACKENDS if name != "single"]
SHARDED = [name for name in DISTRIBUTED if name not in ("ddp", "horovod", "deepspeed-zero0")]


def relay(folder):
    """Each leg starts from other weights and another seed, so only the checkpoint can help."""
    legs = []
    for seed, backend in enumerate(DISTRIBUTED, 1):
        with relay_stoke(backend, seed) as s:
            seen = s.resume(folder / "relay")["seen"]
            legs.append([backend, len(seen), s._grad_accum_counter])
            run_leg(s, folder / "relay", seen, samples=12)
        gc.freeze()
    return legs


def streams(folder):
    draws = []
    for seed in (1, 2):
        with stoke(seed=seed) as s, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StokeWarning)
            s.resume(folder / "streams")
            draws.append([random.random(), np.random.rand(), torch.rand(()).item()])
    return {"draws": draws, "warnings": [str(warning.message) for warning in caught]}


def unshared(folder):
    """Each rank has its own working directory, so one relative path names different folders."""
    writing._SECONDS_TO_APPEAR = 0.3
    (folder / f"host{RANK}").mkdir()
    os.chdir(folder / f"host{RANK}")

    def error(call, *args):
        try:
            call(*args)
        except CheckpointError as failure:
            return str(failure)

    with stoke() as s:
        errors = {"save": error(s.save, "runs"), "paths": error(s.save, f"runs{RANK}")}
        errors["left"] = [str(path) for path in Path().glob("*/*")]
        for rank in range(s.world_size):
            s.save(folder / f"shared{rank}", "same")
        if s.is_main:
            shutil.copytree(folder / "shared0", "only_here")
        shutil.copytree(folder / f"shared{RANK}", "look_alike")
        return errors | {name: error(s.resume, name) for name in ("only_here", "look_alike")}


def _kilobytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _extra_megabytes(call, *args):
    Path("/proc/self/clear_refs").write_text("5")
    before = _kilobytes("VmRSS")
    call(*args)
    return round((_kilobytes("VmHWM") - before) * 1024 / 1e6, 1)


def memory(folder):
    """For each backend, rows of (state, peak added by a save, peak added by a load), in MB."""
    rows = {}
    for backend in SHARDED:
        for layers in map(int, os.environ.get("MEMORY_LAYERS", "2,12").split(",")):
            module = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))
            state = 12 * sum(parameter.numel() for parameter in module.parameters()) / 1e6
            with stoke(module, backend=backend) as s:
                s.backward(s.model(torch.ones(1, 1024)).mean())
                s.step()
                peaks = [_extra_megabytes(call, folder / "memory") for call in (s.save, s.load)]
                s.barrier()
            rows.setdefault(backend, []).append([round(state), *peaks])
            if RANK == 0:
                shutil.rmtree(folder / "memory")
            del s, module
            gc.collect()
    return rows


def format_1(folder):
    """How tests/fixtures/format-1 was made. It stays as it is, whatever this would write now."""
    with relay_stoke("fsdp2") as s:
        initial, seen = s.full_state_dict(), []
        for ids, x, y in s.DataLoader(dataset(), shuffle=True):
            seen += s.gather(ids).tolist()
            s.backward(s.loss(s.model(x), y))
            s.step()
            if len(seen) == 36:
                extras = {"initial": dict(initial), "seen": seen, "best": (0.25, float("inf"))}
                extras |= {"large": torch.arange(2100), 7: np.eye(2), "raw": {b"\0"}}
                s.save(folder / "format-1", "fixture", extras=extras)
                return


if __name__ == "__main__":
    warnings.filterwarnings("error", category=StokeWarning)
    warnings.filterwarnings("ignore", ".*The world size was", StokeWarning)
    folder = Path(sys.argv[1])
    for part in sys.argv[2:]:
        (folder / f"{part}.{RANK}.json").write_text(json.dumps(globals()[part](folder)))
