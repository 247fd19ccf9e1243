"""`stoke-like plan`, against the ZeRO paper and against real runs."""

import json
import sys

import pytest
import torch
from launching import TESTS, run, run_ranks
from programs import held_tensors

import stoke_like
from stoke_like.backends.deepspeed.settings import LARGEST_BUCKET
from stoke_like.cli import main
from stoke_like.status import BACKENDS, PRECISIONS
from stoke_like.tools import catalog
from stoke_like.tools.plan import choice, costs
from stoke_like.tools.plan.factory import sizes_of
from stoke_like.tools.plan.job import Job

FIGURE_1 = ["--parameters", "7.5e9", "--world-size", "64"]
DISTRIBUTED = [name for name in BACKENDS if name != "single"]
REAL_RUNS = {
    2: [
        *(f"{name}:fp32:adam:plain" for name in DISTRIBUTED),
        *(f"{name}:fp32:momentum:half_frozen" for name in ("ddp", "fsdp2", "deepspeed-zero3")),
        *(f"fairscale-{name}:fp32:adam:uneven" for name in ("oss", "sddp")),
        *(f"deepspeed-zero{stage}:deepspeed_fp16:adam:plain" for stage in range(4)),
        "ddp:apex_O2:sgd:plain",
    ],
    4: [f"{name}:bf16:adam:plain" for name in DISTRIBUTED],
}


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


@pytest.mark.parametrize("ranks", REAL_RUNS)
def test_bytes_are_what_a_rank_holds(ranks, tmp_path):
    script = TESTS / "programs" / "held_tensors.py"
    run_ranks(script, ranks, tmp_path, *REAL_RUNS[ranks], timeout=500)
    measured = json.loads((tmp_path / "held.json").read_text())
    planned = {}
    for case in REAL_RUNS[ranks]:
        backend, precision, optimizer, factory = case.split(":")
        with torch.device("meta"):
            model = sizes_of(held_tensors.FACTORIES[factory]())
        planned[case] = choice.plan(Job(model, ranks, precision, optimizer), None)[backend]
    held = {case: figures[0] for case, figures in measured.items()}
    assert {case: row["bytes"] for case, row in planned.items()} == pytest.approx(held, rel=0.1)
    # The measured peak has the optimizer's temporaries too, which are large for a large tensor.
    peaks = {case: figures[1] for case, figures in measured.items() if "uneven" not in case}
    assert {case: planned[case]["peak_bytes"] for case in peaks} == pytest.approx(peaks, rel=0.3)


@pytest.mark.parametrize(
    ("memory", "backend"),
    [("200GB", "ddp"), ("80GB", "deepspeed-zero1"), ("32GiB", "deepspeed-zero2"), ("8G", "fsdp2")],
)
def test_the_least_sharded_that_fits_is_recommended(plan, memory, backend):
    rows = plan(*FIGURE_1, "--memory", memory)
    assert [name for name, row in rows.items() if row["recommended"]] == [backend]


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
        (["--parameters", "1B", "--optimizer", "adan"], "Did you mean adam?"),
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


def test_the_tables_that_spare_torch_match_the_real_ones():
    assert {name: info.stage for name, info in BACKENDS.items()} == catalog.STAGES
    assert tuple(PRECISIONS) == catalog.PRECISIONS
    assert costs._ZERO_BUCKET == LARGEST_BUCKET
    for backend in BACKENDS.values():
        for precision in PRECISIONS.values():
            assert catalog.combines(backend.name, precision.name) == precision.runs_on(backend)


def test_help_and_a_plan_start_without_torch():
    code = """if True:
        import contextlib, sys
        from stoke_like.cli import main
        for words in ["-h", "verify -h", "doctor -h", "plan --parameters 1B"]:
            with contextlib.suppress(SystemExit):
                main(words.split())
        print("loaded:", sorted({"torch", "numpy", "rich"} & sys.modules.keys()))
    """
    assert run([sys.executable, "-c", code]).stdout.endswith("loaded: []\n")


def test_every_export_and_module_is_reached_by_its_name():
    assert set(stoke_like.__all__) <= set(dir(stoke_like))
    for name in [*stoke_like.__all__, "configs", "status", "data", "utils", "stoke"]:
        assert stoke_like.__getattr__(name).__name__.endswith(name)
    assert not hasattr(stoke_like, "stok")
