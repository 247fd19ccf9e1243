"""Find out which torch this interpreter has, and whether its Horovod works with it."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass

from stoke_like.installers.pip_runner import InstallError, last_lines

_MARK = "probe:"

# Runs in a new process: a Horovod built for another torch can crash on import, and an extension
# module cannot be loaded a second time after it is replaced.
_SCRIPT = f"""
import json, pathlib, sys

def report(**facts):
    print("\\n{_MARK}" + json.dumps(facts), flush=True)

sys.path = [entry for entry in sys.path if entry]
import torch
cuda = torch.version.cuda is not None
report(torch_version=torch.__version__, torch_cuda=cuda, gpu=cuda and torch.cuda.is_available())

import horovod
import horovod.torch as hvd
metadata = json.loads(pathlib.Path(horovod.__file__).with_name("metadata.json").read_text())
if metadata.get("pytorch") != torch.__version__:
    sys.exit("Horovod was built for torch %s" % metadata.get("pytorch"))
report(features=[name for name in ("gloo", "mpi", "nccl") if getattr(hvd, name + "_built")()])
"""


@dataclass(frozen=True)
class Probe:
    """What a new process of this interpreter finds."""

    torch_version: str
    torch_cuda: bool
    gpu: bool
    features: frozenset[str]
    """Which of gloo, mpi and nccl Horovod has. Empty when it is absent or does not work."""
    errors: str = ""


def probe() -> Probe:
    """Import torch and Horovod in a new process, and report on both."""
    result = subprocess.run(
        [sys.executable, "-c", _SCRIPT],
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    facts = {}
    for line in result.stdout.splitlines():
        if line.startswith(_MARK):
            facts.update(json.loads(line.removeprefix(_MARK)))
    if not facts:
        raise InstallError(
            "Horovod is built against torch, which does not import here. Install torch first.\n"
            + last_lines(result.stderr, 3)
        )
    features = frozenset(facts.pop("features", ()))
    return Probe(**facts, features=features, errors=result.stderr)
