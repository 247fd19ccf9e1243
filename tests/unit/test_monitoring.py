"""The progress bar and the log."""

import contextlib
import json
import math
import pty
import re
import sys
import threading

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from stoke_like import Stoke, StokeError

DATA = TensorDataset(torch.ones(20, 2), torch.zeros(20, 1))


@pytest.fixture
def s():
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.01)

    with Stoke(nn.Linear(2, 1), sgd, nn.MSELoss(), 4, verbose=False) as stoke:
        yield stoke


def train(s, batch):
    loss = s.loss(s.model(batch[0]), batch[1])
    s.backward(loss)
    s.step()
    return loss


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Kept:
    def __init__(self):
        self.calls, self.written = [], threading.Event()

    def write(self, step, values):
        self.calls.append((step, values))
        self.written.set()

    def close(self):
        self.calls.append("closed")


def test_lines_show_loss_rate_speed_and_time_left(s, capsys):
    for batch in s.progress(s.DataLoader(DATA), every=0):
        train(s, batch)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 5
    figures = r"loss \S+, lr 0.01, [\d.,]+ samples/s, \d:\d\d:\d\d"
    assert re.fullmatch(rf"epoch 1: 1/5 batches, {figures} left", lines[0])
    assert re.fullmatch(rf"epoch 1: 5/5 batches, {figures} spent", lines[-1])
    assert f"loss {s.ema_loss:.4g}," in lines[-1]


def test_an_evaluation_shows_no_training_loss_and_any_iterable_will_do(s, capsys):
    train(s, DATA[:4])
    assert list(s.progress((n for n in range(3)), "test")) == [0, 1, 2]
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("test: 3 batches, ")
    assert "loss" not in line


def test_a_resumed_pass_counts_from_where_it_was(s, capsys):
    loader = s.DataLoader(DATA)
    for number, batch in enumerate(s.progress(loader), 1):
        train(s, batch)
        if number == 2:
            state = loader.state_dict()
            break
    assert "epoch 1: 2/5 " in capsys.readouterr().err
    loader.load_state_dict(state)
    watched = s.progress(loader, every=0)
    assert (len(watched), sum(1 for _ in watched)) == (5, 3)
    assert re.findall(r"(\d)/5", capsys.readouterr().err) == ["3", "4", "5"]


def test_a_terminal_gets_a_bar_and_a_pipe_keeps_what_is_printed(s, capsys, monkeypatch):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        patch.setenv("TERM", "xterm")
        patch.setenv("COLUMNS", "120")
        for batch in s.progress(s.DataLoader(DATA), "[train]"):
            train(s, batch)
            print("printed")
    # The kernel passes the text on in its own time. At the end Linux raises, where others give b"".
    chunks = []
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
        while chunk := reader.read(2**16):
            chunks.append(chunk)
    shown = b"".join(chunks).decode()
    assert re.search(r"\[train\].*━.*5/5  loss ", shown)
    assert capsys.readouterr().out == "printed\n" * 5


def test_the_loop_reads_no_value_from_the_device(s, monkeypatch):
    # Take the branches that an accelerator takes.
    monkeypatch.setattr("stoke_like.runtime.transfers.is_read_without_a_wait", lambda tensor: False)

    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func.__name__ in ("item", "tolist", "__float__", "__bool__", "cpu")
            return func(*args, **(kwargs or {}))

    train(s, DATA[:4])  # The first backward agrees on a weight, which is read on the host.
    s.log_to(sink := Kept())
    with Reads() as reads:
        for batch in s.progress([DATA[:4]] * 5):
            loss = train(s, batch)
            s.log({"loss": loss})
            during = reads.count
    s.close()
    assert during == 0
    assert len(sink.calls) == 6


def test_files_get_every_record_and_are_appended_to(s, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 0}\n')
    s.log_to(tmp_path, tensorboard=True)
    loss = train(s, DATA[:4]).detach()
    s.log({"loss": loss, "count": np.int64(3)})
    value = loss.item()
    loss.zero_()
    s.log({"loss": math.nan}, step=7)
    s.close()
    _, first, second = records(tmp_path / "metrics.jsonl")
    assert first == {"step": 1, "wall_time": first["wall_time"], "count": 3, "loss": value}
    assert (second["step"], second["loss"]) == (7, None)
    event = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")[0]
    assert (event.step, event.value) == (1, value)


def test_a_value_named_step_is_the_step(s, tmp_path):
    s.log_to(tmp_path / "log.jsonl")
    s.log({"step": 7, "a": 1})
    s.close()
    record = json.loads((tmp_path / "log.jsonl").read_text())
    assert (record["step"], record["a"]) == (7, 1)


def test_a_sink_is_written_to_without_another_call(s):
    s.log_to(sink := Kept())
    s.log({"a": 2})
    assert sink.written.wait(30)
    s.close()
    assert sink.calls == [(0, {"a": 2.0}), "closed"]


def test_without_a_sink_values_are_printed(s, capsys):
    s.log({"a": 0.5})
    s.close()
    assert capsys.readouterr().out == "Stoke -- step 0: a 0.5\n"


def test_a_failing_sink_is_reported_and_spares_the_others(s):
    broken, sound = Kept(), Kept()
    broken.write = lambda step, values: 1 / 0
    s.log_to(broken)
    s.log_to(sound)
    s.log({"a": 1})
    with pytest.raises(StokeError, match="ZeroDivisionError"):
        s.close()
    assert sound.calls == [(0, {"a": 1.0}), "closed"]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda s: s.log(0.5), TypeError, "takes a dict"),
        (lambda s: s.log({"a": torch.ones(2)}), TypeError, r"'a' has the shape \(2,\)"),
        (lambda s: s.log({"a": "high"}), TypeError, "'a' is 'high'"),
        (lambda s: s.log({1: 1}), TypeError, "strings"),
        (lambda s: s.log({"step": 1}, step=2), ValueError, "Pass step="),
        (lambda s: s.log_to("memory://runs"), ValueError, "is a URL"),
        (lambda s: s.log_to(sys.stdout), TypeError, "write"),
        (lambda s: s.progress([], every=-1), ValueError, "every"),
    ],
)
def test_refusals(s, call, error, text):
    with pytest.raises(error, match=text):
        call(s)


def test_the_profiler_shows_our_calls_around_their_operators(s, tmp_path):
    with torch.profiler.profile() as profile:
        train(s, DATA[:4])
        with contextlib.suppress(RuntimeError):
            s.model(torch.ones(1, 5))
        s.save(tmp_path)
    ours = [event for event in profile.events() if event.name.startswith("Stoke.")]
    names = ["model", "loss", "backward", "step", "model", "save"]
    assert [event.name for event in ours] == [f"Stoke.{name}" for name in names]
    assert all(event.cpu_parent is None for event in ours)
    assert [child.name for child in ours[0].cpu_children] == ["aten::linear"]
