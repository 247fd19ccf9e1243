"""Save and load beside torch.distributed.checkpoint, both synced to disk. Run on several ranks."""

import json
import shutil
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from common import Row, peak_memory, race
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from stoke_like import Stoke

WIDTH = 1024


def layers(count: int) -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))


def measure(count: int, folder: Path) -> Iterator[Row]:
    own = layers(count)
    s = Stoke(own, torch.optim.AdamW(own.parameters()), None, 1, backend="fsdp2", verbose=False)
    x, size = torch.ones(1, WIDTH, device=s.device), 12 * s.num_model_parameters
    s.backward(s.model(x).mean())
    s.step()
    model = layers(count).to(s.device)
    mesh = torch.distributed.init_device_mesh(s.device.type, (s.world_size,))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(x).mean().backward()
    optimizer.step()

    def state() -> dict[str, object]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def save_by_hand() -> None:
        dcp.save(state(), storage_writer=dcp.FileSystemWriter(folder / "dcp", sync_files=True))

    def load_by_hand() -> None:
        dcp.load(loaded := state(), checkpoint_id=folder / "dcp")
        weights, moments = loaded.values()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    pairs = {
        "Save": (save_by_hand, partial(s.save, folder / "ours", "same")),
        "Load": (load_by_hand, partial(s.load, folder / "ours")),
    }
    for label, (by_hand, ours) in pairs.items():
        by_hand()
        extra = s.all_reduce(peak_memory(ours, torch.device("cpu")), "max") * s.world_size / size
        row = race({"by hand": by_hand, "stoke_like": ours}, 7, s.device, s.barrier)
        label += f" {size / 1e6:.0f} MB"
        yield row | {"label": label, "target": 1.2}
        yield {"label": f"{label}: extra memory", "text": f"{extra:.2f} of a rank's shard"}
    s.barrier()
    if s.is_main:
        shutil.rmtree(folder)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    for depth in (8, 80):
        for result in measure(depth, Path(sys.argv[1], str(depth))):
            if torch.distributed.get_rank() == 0:
                print(json.dumps(result), flush=True)
