"""`stoke-like plan`, against the ZeRO paper. system/test_plan.py holds it to real runs."""

import json
import sys

import pytest

from stoke_like.catalog import BACKENDS, BackendInfo
from stoke_like.cli import main

FIGURE_1 = ["--parameters", "7.5e9", "--world-size", "64"]


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def as_json(*words):
        assert main(["plan", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return as_json


def test_ideal_bytes_are_the_zero_papers_figure_1(plan):
    rows = plan(*FIGURE_1)
    assert rows.keys() == BACKENDS.keys()
    for name, row in rows.items():
        assert round(row["ideal_bytes"] / 1e9, 1) == [120, 31.4, 16.6, 1.9][BACKENDS[name].stage]


@pytest.mark.parametrize(
    ("memory", "backend"),
    [("200GB", "ddp"), ("80GB", "deepspeed-zero1"), ("32GiB", "deepspeed-zero2"), ("8G", "fsdp2")],
)
def test_the_least_sharded_that_fits_is_recommended(plan, memory, backend):
    rows = plan(*FIGURE_1, "--memory", memory)
    assert [name for name, row in rows.items() if row["recommended"]] == [backend]


@pytest.mark.parametrize(
    ("stage", "like"), list(enumerate(["horovod", "deepspeed-zero1", "deepspeed-zero2", "fsdp2"]))
)
def test_a_backend_without_a_cost_function_gets_that_of_its_stage(plan, monkeypatch, stage, like):
    before = plan(*FIGURE_1, "--memory", "200GB")
    monkeypatch.setitem(BACKENDS, "made-up", BackendInfo("only-in-this-test", "ddp", stage))
    rows = plan(*FIGURE_1, "--memory", "200GB")
    stages = [row["stage"] for row in rows.values()]
    assert stages == sorted(stages)
    assert rows.pop("made-up") == {k: v for k, v in before[like].items() if k != "keep"}
    assert list(rows.items()) == list(before.items())


def test_fit_goes_by_the_peak(plan):
    row = plan(*FIGURE_1, "--memory", "8GB")["fairscale-fsdp"]
    assert row["bytes"] < 8e9 < row["peak_bytes"]
    assert row["fits"] is False


def test_sharded_weights_cost_traffic_for_each_micro_batch(plan):
    words = ["--parameters", "1M", "-n", "4", "--precision", "fp32", "--grad-accum-steps", "3"]
    sent = {name: row["communicated_bytes"] for name, row in plan(*words).items()}
    ring = 4e6 * 3 / 4
    assert (sent["single"], sent["ddp"], sent["fsdp2"]) == (0, 2 * ring, 3 * 3 * ring)


@pytest.mark.parametrize(("memory", "advice"), [("80GB", "Recommended: "), ("1GB", "No backend")])
def test_the_table_is_plain_in_a_pipe(capsys, memory, advice):
    assert main(["plan", *FIGURE_1, "--memory", memory]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("31.4 GB", "Activations are not counted", advice))
    assert output.isascii()
    assert "\x1b" not in output


def test_a_factory_is_built_without_memory_and_ties_count_once(plan, tmp_path, monkeypatch):
    (tmp_path / "huge_model.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    print('building')\n"
        "    a, b = (nn.Linear(10**6, 10**6, bias=False) for _ in range(2))\n"
        "    b.weight = a.weight\n"
        "    return nn.Sequential(a, b)\n"
    )
    monkeypatch.chdir(tmp_path)
    assert plan("huge_model:build")["single"]["bytes"] == 16e12


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ([], "required"),
        (["7B"], "goes after --parameters"),
        (["--parameters", "nan"], "expected a size"),
        (["--parameters", "1B", "--memory", "80 apples"], "expected a size"),
        (["--parameters", "1B", "--optimizer", "adan"], 'did you mean "adam"?'),
        (["--parameters", "1B", "--sequence-length", "8"], "give MODEL"),
        (["no_such_module:build"], "cannot import"),
        (["torch.nn:Linear"], "without arguments"),
        (["torch.nn:ReLU"], "no trainable"),
        (["builtins:dict"], "not a torch.nn.Module"),
    ],
)
def test_bad_usage(plan, capsys, words, text):
    with pytest.raises(SystemExit, match="2"):
        plan(*words)
    assert text in capsys.readouterr().err


CUT_MODEL = """
from torch import nn

def unplanned():
    return nn.Sequential(nn.Linear(8, 31), nn.GELU(), nn.Linear(31, 8))

def build():
    model = unplanned()
    model.tp_plan = {"0": "colwise", "2": "rowwise"}
    return model
"""


@pytest.fixture
def cut_model(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "cut_model", raising=False)
    (path := tmp_path / "cut_model.py").write_text(CUT_MODEL)
    return path


def test_a_tensor_cut_leaves_the_largest_piece_to_the_other_ranks(plan, cut_model):
    rows = plan(f"{cut_model}:build", "-n", "6", "--tensor-parallel", "2", "--precision", "fp32")
    piece = 16 * 8 + 16 + 8 * 16 + 8
    assert set(rows) == {name for name, info in BACKENDS.items() if info.cuts_tensors}
    assert (rows["single"]["ranks"], rows["single"]["bytes"]) == (2, 16 * piece)
    assert (rows["fsdp2"]["ranks"], rows["fsdp2"]["bytes"]) == (6, round(16 * piece / 3))
    assert rows["ddp"]["communicated_bytes"] == round(2 * 2 / 3 * 4 * piece)
    # A sum of eight features in the forward, and one in the backward.
    assert rows["ddp"]["cut_bytes_per_token"] == 2 * 8 * 4


def test_a_count_is_cut_evenly(plan, capsys):
    cut = [*FIGURE_1, "--memory", "80GB", "--tensor-parallel", "4"]
    smaller = plan("--parameters", "1.875e9", "-n", "16", "--memory", "80GB")
    rows = plan(*cut)
    assert all(row["peak_bytes"] == smaller[name]["peak_bytes"] for name, row in rows.items())
    assert rows["ddp"]["recommended"] and rows["ddp"]["cut_bytes_per_token"] is None
    assert main(["plan", *cut]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "7,500,000,000 parameters on 64 ranks" in text
    assert "data 16 x context 1 x tensor 4" in text


def test_a_context_cut_saves_none_of_the_models_state(plan):
    rows, uncut = plan(*FIGURE_1, "--context-parallel", "2"), plan(*FIGURE_1)
    del uncut["single"]
    assert rows == {name: row | {"cut_bytes_per_token": None} for name, row in uncut.items()}


@pytest.mark.parametrize(("size", "message"), [("3", "groups of 3 ranks"), ("2", "tp_plan")])
def test_a_cut_that_cannot_run_is_bad_usage(cut_model, monkeypatch, capsys, size, message):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(SystemExit, match="2"):
        main(["plan", f"{cut_model}:unplanned", "--tensor-parallel", size])
    assert message in capsys.readouterr().err


TRACED_MODEL = """
import torch
from torch import nn

def build():
    blocks = (nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(8))
    return nn.Sequential(nn.Embedding(10, 64), *blocks)

def tokens():
    print("making a batch")
    return (torch.zeros(2, 512, dtype=torch.long),)

def floats():
    return (torch.zeros(2, 512, dtype=torch.long), 1.0)
"""


@pytest.fixture
def traced(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "traced_model", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "traced_model.py").write_text(TRACED_MODEL)
    return ["traced_model:build", "--precision", "fp32", "--grad-accum-steps", "2"]


def test_a_batch_adds_its_activations_and_what_checkpointing_saves(plan, traced, capsys):
    batch = ["--sequence-length", "512", "--batch-size", "4"]
    rows, without = plan(*traced, *batch), plan(*traced)
    assert rows == plan(*traced, "--example-batch", "traced_model:tokens", "--batch-size", "4")
    # Each block keeps its input and two hidden tensors.
    activations = 4 * 512 * 8 * (64 + 2 * 256) * 4
    for name, row in rows.items():
        assert row["traced"] and row["bytes"] == without[name]["bytes"]
        assert row["peak_parts"]["activations"] == pytest.approx(activations, rel=0.1)
        selective, full = (row["checkpointing"][k]["peak_bytes"] for k in ("selective", "full"))
        assert row["peak_bytes"] > selective > full
    memory = str(rows["ddp"]["checkpointing"]["selective"]["peak_bytes"])
    assert main(["plan", *traced, *batch, "--memory", memory]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert 'With activation_checkpointing="selective", ddp does' in text
    assert "keep=gradients" in text and "Activations are not counted" not in text


def test_a_failed_trace_gives_the_formula_and_says_why(plan, traced, capsys):
    words = [*traced, "--example-batch", "traced_model:floats"]
    row = plan(*words)["ddp"]
    assert not row["traced"] and "TypeError" in row["untraced_because"]
    assert row["peak_bytes"] == plan(*traced)["ddp"]["peak_bytes"]
    assert main(["plan", *words]) == 0
    assert "could not be traced, because" in " ".join(capsys.readouterr().out.split())


def test_what_fsdp2_keeps_is_sent_once(plan):
    words = ["--parameters", "1M", "-n", "4", "--precision", "fp32", "--grad-accum-steps", "3"]
    row, ring = plan(*words)["fsdp2"], 4e6 * 3 / 4
    weights, gradients = row["keep"]["weights"], row["keep"]["gradients"]
    assert (weights["communicated_bytes"], gradients["communicated_bytes"]) == (4 * ring, 2 * ring)
    assert row["peak_bytes"] < weights["peak_bytes"] < gradients["peak_bytes"]


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["--batch-size", "2"], "need --sequence-length"),
        (["--example-batch", "tokens"], "expected package.module:function"),
        (["--example-batch", "builtins:list"], "as a tuple or a dict"),
        (["--sequence-length", "8", "--chunked-loss"], "needs a language model"),
    ],
)
def test_bad_usage_with_a_batch(plan, traced, capsys, words, text):
    with pytest.raises(SystemExit, match="2"):
        plan(*traced, *words)
    assert text in capsys.readouterr().err
