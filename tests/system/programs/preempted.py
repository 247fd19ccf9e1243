"""Trains with a loader's worker, and has another process send a signal, as a scheduler does.

Usage: preempted.py FOLDER SIGNAL (launcher|all) START_METHOD (stoke|early|torch)
"""

import os
import subprocess
import sys
import time

import torch
from torch.utils.data import DataLoader

from stoke_like import Stoke


def main(folder, name, target, method, kind):
    s = Stoke(torch.nn.Linear(1, 1), {"optimizer": torch.optim.SGD}, None, 1, 20, verbose=False)
    make = DataLoader if kind == "torch" else s.DataLoader
    loader = make(torch.ones(10_000, 1), num_workers=1, multiprocessing_context=method)
    # An early worker is older than the rank's handler.
    batches = iter(loader) if kind == "early" else loader
    if kind == "early":
        next(batches)
    s.save_on_sigterm(folder, signals=name)
    for number, x in enumerate(batches):
        if number == 2 and s.is_main:
            pid = os.getppid() if target == "launcher" else -os.getpgrp()
            kill = f"import os, signal; os.kill({pid}, signal.{name})"
            subprocess.run([sys.executable, "-c", kill], start_new_session=True, check=True)
        time.sleep(0.02)
        s.backward(s.model(x).mean())
        s.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
