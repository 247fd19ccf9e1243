"""The contract suite's launches run beside the other tests, and its results are read last."""

import pytest
import torch
from contract.running import Outcomes


def _contract(item):
    return getattr(getattr(item, "callspec", None), "params", {}).get("contract")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _contract(item) is not None)


@pytest.fixture(scope="session", autouse=True)
def outcomes(request, tmp_path_factory):
    selected = filter(None, map(_contract, request.session.items))
    possible = [item for item in selected if not item[3] or torch.cuda.is_available()]
    outcomes = Outcomes(possible, tmp_path_factory.mktemp("contract"))
    yield outcomes
    outcomes.close()
