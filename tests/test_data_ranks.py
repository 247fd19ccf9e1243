"""The loader in real processes. The cases are in programs/data_ranks.py."""

import json

import pytest
from launching import run_ranks
from programs import data_ranks


@pytest.mark.parametrize("world_size", [2, 3])
def test_every_case(world_size, tmp_path):
    report = tmp_path / "passed.json"
    run_ranks(data_ranks.__file__, world_size, report, timeout=240)
    assert json.loads(report.read_text()) == [case.__name__ for case in data_ranks.CASES]
