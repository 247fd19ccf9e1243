"""`stoke-like verify` on real runs of an awkward script."""

import json

import pytest
from harness.commands import PROGRAMS, ROOT

from stoke_like.cli import main

SCRIPT = str(PROGRAMS / "verified.py")


@pytest.fixture
def verify(tmp_path, capsys):
    def command(options, arguments=""):
        words = ["verify", "--timeout", "200", *options.split(), SCRIPT, str(tmp_path)]
        return main([*words, *arguments.split()]), capsys.readouterr().out

    return command


def test_a_fault_on_one_backend_is_named_and_the_users_files_are_left_alone(verify, tmp_path):
    (tmp_path / "model.pt").write_text("precious")
    status, output = verify("--backends ddp,fsdp2 --steps 9 --json", "--wrong-on fsdp2")
    report = json.loads(output)
    rows = report["backends"]
    assert (status, report["reference"]) == (1, "single")
    assert [row["status"] for row in rows.values()] == ["reference", "agrees", "differs"], output
    assert rows["fsdp2"]["first_difference"] == {"stoke": 2, "update": 3, "parameter": "weight"}
    assert rows["ddp"]["updates"] == [4, 4]
    assert rows["ddp"]["seconds_per_update"] > 0
    assert rows["ddp"]["peak_bytes"] > 1e7
    assert "The script ended early: 4 and 4 of 9 updates were compared." in report["notes"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model.pt": "precious"}


def test_stale_weights_in_an_evaluation_after_the_last_update(verify, tmp_path):
    status, output = verify("--backends ddp,fairscale-oss --steps 2", "--stale-on fairscale-oss")
    text = " ".join(output.split())
    assert status == 1, output
    assert "fairscale-oss differs: first after update 2 of Stoke 1 (Sequential), in what" in text
    assert "They were held to ddp's." in text and text.endswith("Failed: fairscale-oss.")
    assert not list(tmp_path.iterdir())


def test_muons_rounding_is_no_fault_and_hides_none(capsys):
    script = str(PROGRAMS / "verified_muon.py")
    status = main(["verify", "--backends", "ddp,fsdp2", "--steps", "6", "--json", script, "ddp"])
    report = json.loads(capsys.readouterr().out)
    rows = report["backends"]
    assert (status, rows["fsdp2"]["status"], rows["ddp"]["status"]) == (1, "agrees", "differs")
    assert rows["fsdp2"]["difference"] < 1e-3
    assert any("It ran in fp32 here" in note for note in report["notes"])


def test_an_example_passes(capsys):
    example = str(ROOT / "examples" / "digits.py")
    assert main(["verify", "--backends", "fairscale-sddp", "--steps", "3", example]) == 0
    assert "agrees" in capsys.readouterr().out


def test_dropout_is_an_expected_cause(verify):
    status, output = verify("--backends single,ddp --steps 2", "--dropout 0.3 --seed-by-rank")
    rows = [line.split()[:3] for line in output.splitlines()[1:4]]
    assert status == 0, output
    assert rows == [
        ["fsdp2", "2", "reference"],
        ["single", "1", "expected"],
        ["ddp", "2", "agrees"],
    ]
    assert "single differs as expected: dropout" in output


def test_a_loop_that_counts_batches_is_played_with_larger_ones(verify):
    status, output = verify("--backends ddp --steps 3", "--decay-per-batch")
    assert status == 0, output
    assert "plays the windows of 2 ranks as larger micro-batches" in output


def test_a_script_that_takes_too_long_is_shown_with_its_own_stack(tmp_path, capsys):
    script = tmp_path / "slow.py"
    script.write_text("import time\ntime.sleep(60)\n")
    assert main(["verify", "--backends", "single", "-n", "1", "--timeout", "2", str(script)]) == 1
    output = capsys.readouterr().out
    assert "Not finished after 2 s" in output
    stack = [line.strip() for line in output.splitlines() if 'File "' in line]
    assert stack == [f'File "{script}", line 2 in <module>']


def test_a_crash_is_shown_with_its_traceback(verify):
    status, output = verify("--backends single -n 1", "--crash")
    assert status == 1
    assert "single crashed: KeyError: 'no such label'" in output
    assert "verified.py" in output
