"""What only three ranks to a gradient can show: sums whose rounding depends on their order."""

import pytest

from contract.running import run_case
from contract.test_contract import folder, ranks_for  # noqa: F401 (fixtures)
from stoke_like.status import BACKENDS

CUTTING = [name for name, info in BACKENDS.items() if info.distributed and info.cuts_tensors]


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", CUTTING)
def test_uneven_pieces_on_three_data_ranks(backend, ranks_for, folder):  # noqa: F811
    name = "uncut_parameters_keep_the_same_bits_beside_uneven_pieces"
    ranks_for("cpu", backend, 6).call(run_case, backend, name, folder, "tensor2")
