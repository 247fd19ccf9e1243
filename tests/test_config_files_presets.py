"""The presets in configs/. Run as a script, this file is the job that trains with them."""

import copy
import sys
import warnings
from pathlib import Path

import pytest
import torch
from launching import run_ranks

from stoke_like import Stoke, load_config
from stoke_like.status import BACKENDS
from stoke_like.status.machine import is_installed

PRESETS = sorted((Path(__file__).parents[1] / "configs").glob("*.yaml"))
RATE = 0.1


def test_every_backend_has_a_preset_in_each_common_precision():
    wanted = {f"{backend}-{p}" for backend in BACKENDS for p in ("fp32", "bf16", "fp16")}
    assert wanted <= {path.stem for path in PRESETS}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", PRESETS, ids=lambda path: path.stem)
def test_a_preset_is_what_its_name_says(path):
    settings = load_config(path)
    offload = "-offload" if "configs" in settings else ""
    assert path.stem == f"{settings['backend']}-{settings['precision']}{offload}"
    assert settings["gpu"] == "auto"


def train(path):
    """Two updates with a preset. On rank 0, they must be those of plain PyTorch."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    plain, x, y = copy.deepcopy(model), torch.randn(8, 4) / 4, torch.randn(8, 2) / 4
    loss = torch.nn.MSELoss()

    def sgd(module):
        return torch.optim.SGD(module.parameters(), lr=RATE)

    with Stoke(model, sgd, loss, 4, verbose=False, config=path) as s:
        mine = slice(s.rank, None, s.world_size)
        for _ in range(20):  # A loss scale may need some tries.
            s.backward(s.loss(s.model(x[mine].to(s.device)).float(), y[mine].to(s.device)))
            s.step()
            if s.optimizer_steps == 2:
                break
        weights, is_main = s.full_state_dict(), s.is_main
    optimizer = sgd(plain)
    for _ in range(2):
        optimizer.zero_grad()
        loss(plain(x), y).backward()
        optimizer.step()
    if is_main:
        atol = 1e-6 if "fp32" in path.stem else 2e-3
        torch.testing.assert_close(weights, plain.state_dict(), atol=atol, rtol=0)
        print(f"trained {path.stem}")


@pytest.mark.parametrize("name", ["single-fp32", "single-bf16", "single-fp16"])
def test_a_preset_for_one_process_trains(name, capsys, monkeypatch):
    monkeypatch.setenv("STOKE_GPU", "0")
    train(PRESETS[0].with_stem(name))
    assert capsys.readouterr().out == f"trained {name}\n"


def test_presets_train_on_two_ranks():
    """In one job. An fp32 or fp16 preset is its bf16 twin, but for the precision."""
    chosen = [path for path in PRESETS if not path.stem.endswith(("-fp32", "-fp16"))]
    backends = {path: BACKENDS[load_config(path)["backend"]] for path in chosen}
    paths = [p for p, b in backends.items() if b.distributed and is_installed(b.library or "torch")]
    output = run_ranks(__file__, 2, *paths, env={"STOKE_GPU": "0"}, timeout=300).stdout
    trained = [line for line in output.splitlines() if line.startswith("trained ")]
    assert trained == [f"trained {path.stem}" for path in paths]


if __name__ == "__main__":
    warnings.filterwarnings("error", message=r".*\.yaml")
    for argument in sys.argv[1:]:
        train(Path(argument))
