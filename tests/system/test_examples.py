"""Each example, run unchanged, and judged by what it learned."""

import re
import socket
import sys

import pytest
import torch
from harness.commands import ROOT, run
from harness.ranks import run_script
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_digits
from torch import nn
from torch.testing import assert_close

EXAMPLES = ROOT / "examples"


def run_example(name, backend, *args):
    return run_script(EXAMPLES / name, 2, *args, backend=backend).out


def figure(label, output):
    (number,) = re.findall(rf"{label}: ([\d.]+)", output)
    return float(number)


def test_demo_trains_digits_to_the_same_weights():
    flags = ["--backends", "fairscale-sddp", "horovod", "--skip", "horovod"]
    output = run([sys.executable, EXAMPLES / "demo.py", *flags], timeout=400).stdout
    rows = re.findall(r"^(\S+) +(\d) +([\d.]+)% +(\S+) +[\d.]+ s$", output, re.MULTILINE)
    assert [row[:2] for row in rows] == [("single", "1"), ("fairscale-sddp", "2")]
    assert all(float(row[2]) >= 95 for row in rows)
    assert all(float(row[3]) < 1e-5 for row in rows[1:])


def test_demo_fails_when_a_run_fails_or_learns_too_little(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    import demo

    weights = {"w": torch.zeros(1)}
    results = {
        "single": {"weights": weights, "accuracy": 0.96},
        "ddp": None,
        "fsdp2": {"weights": weights, "accuracy": 0.94},
    }
    monkeypatch.setattr(demo, "train", lambda backend, *_: results[backend])
    monkeypatch.setattr(sys, "argv", ["demo.py", "--backends", "ddp", "fsdp2"])
    assert demo.main() == 1
    assert "under 95%: ddp, fsdp2" in capsys.readouterr().err


def test_student_learns_from_the_teacher_alone():
    output = run_example("distill.py", "deepspeed-zero3", "--epochs", 3)
    assert figure("teacher accuracy", output) > 0.85
    assert figure("untrained student accuracy", output) < 0.3
    assert figure("distilled student accuracy", output) > 0.85


def test_muon_and_its_average_learn_the_digits():
    output = run_example("muon.py", "fsdp2", "--epochs", 2)
    assert figure("accuracy of the weights", output) > 0.9
    assert figure("accuracy of their average", output) > 0.9


def test_gan_moves_towards_the_real_images():
    output = run_example("gan.py", "fairscale-fsdp", "--epochs", 8)
    assert figure("distance after", output) < 0.75 * figure("distance before", output)


def test_lora_lowers_the_test_loss_and_generates(tmp_path):
    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    sizes = ["--train", 23, "--test", 5, "--max-length", 24, "--new-tokens", 6]
    output = run_example("lora.py", "fsdp2", *sizes, "--out", tmp_path / "adapter.pt")
    assert figure("test loss after", output) < figure("test loss before", output) - 0.03
    assert "trainable parameters: 147.5K" in output
    assert "3 updates" in output
    assert re.search(r"sample: .The return value of a function \w+", output)
    adapter = torch.load(tmp_path / "adapter.pt")
    assert len(adapter) == 12
    assert all("lora_" in name and tensor.any() for name, tensor in adapter.items())


def plain_torch_weights():
    """stoke_idiom.py's training in one process, on the global batch of 64."""
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    for epoch in range(2):
        order = torch.randperm(1536, generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2
    return model.state_dict()


def test_stoke_program_matches_plain_torch_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [EXAMPLES / "stoke_idiom.py", "--out", tmp_path / "weights.pt"]
    output = run([*torchrun, *loopback, *script], timeout=400).stdout
    assert_close(torch.load(tmp_path / "weights.pt"), plain_torch_weights(), atol=1e-5, rtol=0)
    assert "Stoke -- Total Trainable Model Parameters: 2.410 THOUSAND" in output
    assert output.count("Stoke -- Current EMA Loss: ") == 2
    assert output.count("Stoke -- Step Synced Loss: ") == 2
    assert "Stoke -- Rank 1 is done" in output
