"""Ranks with a short time-out, which note their process ids and train until a file appears.

Usage: paused.py FOLDER
"""

import os
import sys
from pathlib import Path

import torch

from stoke_like import Stoke

folder, optimizer = Path(sys.argv[1]), {"optimizer": torch.optim.SGD}
s = Stoke(torch.nn.Linear(1, 1), optimizer, None, 1, verbose=False, timeout=4)
while not s.all_reduce(int((folder / "finish").exists()), "max"):
    s.backward(s.model(torch.ones(1, 1)).mean())
    s.step()
    if s.optimizer_steps == 5:
        (folder / f"{s.rank}.pids").write_text(str(os.getpid()))
s.save(folder)
