"""Each language model is exact or refused under tensor parallelism, and under context parallelism.

A cell is as in test_zoo.py, on two ranks under ddp that share each batch. To run one:

    python -m pytest -m zoo "tests/zoo/test_cuts.py::test_cell[context-llama]"
"""

import pytest

from zoo import cell
from zoo.cell import Refusal
from zoo.from_transformers import LANGUAGE_MODELS, WITH_TWO_KEY_HEADS
from zoo.refusals import CUT_REFUSALS
from zoo.report import share_seed
from zoo.test_zoo import PERIOD, RANKS, new_ranks

pytestmark = pytest.mark.zoo

BACKEND = "ddp"
CELLS = [(kind, name) for kind in ("tensor", "context") for name in LANGUAGE_MODELS]


def parameters():
    chosen = CELLS[share_seed() % PERIOD :: PERIOD]
    for key in CELLS:
        marks = [] if key in chosen else [pytest.mark.exhaustive]
        yield pytest.param(*key, id="-".join(key), marks=marks)


@pytest.fixture(scope="module")
def ranks(request):
    tests = [item for item in request.session.items if getattr(item, "function", 0) is test_cell]
    with new_ranks(BACKEND, [item.callspec.params["name"] for item in tests]) as started:
        yield started


@pytest.mark.parametrize(("kind", "name"), list(parameters()))
def test_cell(kind, name, ranks, tmp_path, record_property):
    mesh = {f"{kind}_parallel": RANKS}
    variant = f"{name} with two key heads"
    model = variant if kind == "tensor" and variant in WITH_TWO_KEY_HEADS else name
    outcomes = ranks.call(cell.on_a_backend, model, BACKEND, tmp_path / "saved", [], mesh)
    messages = [outcome.message for outcome in outcomes if isinstance(outcome, Refusal)]
    if messages:
        # The ranks may be out of step, so the next call starts new ones.
        ranks.close()
    if words := CUT_REFUSALS.get((kind, name)):
        assert len(messages) == RANKS, "CUT_REFUSALS lists it, but a rank was not refused."
        assert all(word in message for word in words for message in messages), messages
        record_property("outcome", "refused")
    elif messages:
        pytest.fail(f"CUT_REFUSALS does not list this refusal: {messages[0]}", pytrace=False)
    else:
        cell.require_the_same(outcomes, RANKS * cell.in_plain_torch(model, 1))


def test_each_listed_refusal_is_a_cell_and_has_words():
    assert CUT_REFUSALS.keys() <= set(CELLS) and all(CUT_REFUSALS.values())
