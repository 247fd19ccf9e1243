"""`stoke-like verify`: its usage, and its judgement on made-up records."""

import math

import pytest
import torch
from harness.commands import PROGRAMS
from torch.testing import assert_close

from stoke_like.catalog import BACKENDS, BackendInfo
from stoke_like.cli import main
from stoke_like.parallel.regions import Piece, Region, Span
from stoke_like.tools.verify.records import History, Record, Snapshot, Task
from stoke_like.tools.verify.sketches import sketch, sketch_of_piece
from stoke_like.tools.verify.verification import Verification

SCRIPT = str(PROGRAMS / "verified.py")


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ([], "name the script"),
        (["absent.py"], "no such script"),
        (["--backends", "ddp,fsdp", SCRIPT], 'did you mean "fsdp2"?'),
        (["--steps", "0", SCRIPT], "1 or more"),
        (["--backends", "fsdp2", "--precision", "apex_O1", SCRIPT], "cannot run on fsdp2"),
        (["--gpu", "-n", "999", SCRIPT], "a device for each rank"),
    ],
)
def test_bad_usage(words, text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["verify", *words])
    assert text in capsys.readouterr().err


def test_a_backend_without_an_install_hint_names_its_library(monkeypatch, capsys):
    monkeypatch.setitem(
        BACKENDS, "made-up", BackendInfo("only-in-this-test", "ddp", library="no_such_library")
    )
    with pytest.raises(SystemExit, match="2"):
        main(["verify", "--backends", "made-up", SCRIPT])
    assert "Run: pip install no_such_library" in capsys.readouterr().err


def test_sketches_of_shards_add_up_and_keep_lengths():
    whole = torch.randn(700_001, generator=torch.Generator().manual_seed(0))
    cuts = [(0, 5), (5, 600_000), (600_000, len(whole))]
    parts = sum(sketch(whole[a:b], a, len(whole)) for a, b in cuts)
    assert_close(parts, sketch(whole, 0, len(whole)))
    assert float(parts.norm()) == pytest.approx(float(whole.norm()), rel=0.1)
    assert sketch(torch.ones(1), 654_321, len(whole)).norm() >= 0.75


@pytest.mark.parametrize("dim", [0, 1])
def test_sketches_of_sharded_pieces_add_up_to_the_uncut_parameters(dim):
    whole = torch.randn(1301, 1301, generator=torch.Generator().manual_seed(0))
    total = 0
    # Two fused sections, of an odd width.
    for kept in [(Span(0, 326), Span(651, 325)), (Span(326, 325), Span(976, 325))]:
        piece = Piece(tuple(whole.shape), dim, kept)
        size = piece.own_shape.numel()
        for region in (Region(0, 777).within(piece), Region(777, size - 777).within(piece)):
            total += sketch_of_piece(region.read(whole), region, whole.numel())
    assert_close(total, sketch(whole, 0, whole.numel()))


def record(step=1.0, *, traits=(), rate=0.1, data=1.0, noisy=0, updates=2):
    """A weight of 100 elements, of which the first moves by `step` and the others by 1."""
    move = torch.ones(100, dtype=torch.float64)
    move[0] = step
    snapshots = [
        Snapshot(
            weights={"w": {(0, 100): move * update if update else torch.zeros_like(move)}},
            noisy={"w": {(0, 100): noisy if update else 0}},
            data=torch.tensor([1.0, data, data]),
            rates=[rate],
        )
        for update in range(updates + 1)
    ]
    history = History(
        model="Net", precision="fp32", sizes={"w": 100}, snapshots=snapshots, traits=set(traits)
    )
    return Record(histories=[history])


def judged(**records):
    task = Task(command=[], module=False, steps=2, ranks=2, precision=None, gpu=False, timeout=1)
    report = Verification(task, lambda task: records[task.backend], None).run(list(records))
    return " ".join(row.status for row in report.rows)


DROPOUT = {"traits": ["dropout"]}


@pytest.mark.parametrize(
    ("single", "ddp", "fsdp2", "horovod", "statuses"),
    [
        (record(), record(2), record(), record(), "reference differs agrees agrees"),
        (record(2), record(), record(), record(), "reference differs differs differs"),
        (record(), record(), record(), record(updates=1), "reference agrees agrees differs"),
        (record(), record(math.nan), record(), record(), "reference differs agrees agrees"),
        (
            record(),
            record(-1, noisy=1),
            record(9, noisy=1),
            record(),
            "reference agrees differs agrees",
        ),
        (
            record(3, **DROPOUT),
            record(2, **DROPOUT),
            record(**DROPOUT),
            record(**DROPOUT),
            "expected differs reference agrees",
        ),
        (record(2, data=2.0), record(), record(), record(), "expected reference agrees agrees"),
        (record(2, rate=0.2), record(), record(), record(), "expected reference agrees agrees"),
        (record(), record(2, rate=0.2), record(), record(), "reference differs agrees agrees"),
        (
            record(),
            record(),
            record(),
            record(2, traits=["compression"]),
            "reference agrees agrees expected",
        ),
        (Record(error="lost"), record(), record(), record(), "crashed reference agrees agrees"),
    ],
)
def test_the_blame_falls_where_it_belongs(single, ddp, fsdp2, horovod, statuses):
    assert judged(single=single, ddp=ddp, fsdp2=fsdp2, horovod=horovod) == statuses
