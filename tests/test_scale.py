"""Set-up at sizes that no test machine has, by simulation."""

import json
import sys

import pytest
from launching import TESTS, run


def test_a_7b_model_under_fsdp2_on_64_and_1024_ranks():
    done = run([sys.executable, TESTS / "programs" / "simulated_scale.py"], timeout=400)
    report = {int(size): row for size, row in json.loads(done.stdout.splitlines()[-1]).items()}
    print(report)
    for size, row in report.items():
        assert row["parameters"] > 7e9
        assert row["bytes"] == pytest.approx(12 * row["parameters"] / size, rel=0.01)
    # No worse than the number of ranks, whose shards FSDP2 cuts one by one.
    assert report[1024]["seconds"] < 16 * report[64]["seconds"]
