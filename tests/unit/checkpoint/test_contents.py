"""What a checkpoint holds, and what becomes of it in another run."""

import collections
import json
import pathlib
import pickle
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch
from contract.models import Net
from harness.commands import ROOT, TESTS
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from samples.saved_runs import (
    SAMPLES,
    WINDOW,
    dataset,
    model,
    plain_torch,
    relay_stoke,
    same,
    state_of,
    stoke,
    train,
)

from stoke_like import AMPConfig, CheckpointError, StokeWarning

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")
FORMAT_1 = TESTS / "fixtures" / "format-1"

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.complex128]
TENSORS = st.builds(
    lambda shape, dtype, turn: turn((torch.rand(shape) * 9).to(dtype)),
    # The last is too large to be stored inside the JSON.
    st.sampled_from([(), (1,), (0, 3), (2, 3), (130, 130)]),
    st.sampled_from(DTYPES),
    st.sampled_from([torch.clone, torch.t, torch.conj, lambda t: t.flatten()[::2]]),
)
NUMPY_TYPES = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes()
KEYS = st.none() | st.integers() | st.text() | st.just("$") | st.binary() | st.tuples(st.integers())
LEAVES = st.one_of(
    KEYS,
    st.booleans(),
    st.floats(),
    st.complex_numbers(),
    TENSORS,
    arrays.arrays(NUMPY_TYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.sampled_from([np.float64(0.1), np.int8(-3), np.str_(""), np.bool_(True)]),
    st.sampled_from([*DTYPES, torch.device("cuda:1"), torch.Size([2]), pathlib.Path("a/b")]),
    st.sets(KEYS),
    st.frozensets(KEYS),
    st.text().map(collections.Counter),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(KEYS, inner),
        st.dictionaries(KEYS, inner).map(collections.OrderedDict),
    ),
    max_leaves=12,
)


def described(value):
    """Equal only for the same types and bits."""
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.shape, value.tolist()
    if isinstance(value, np.ndarray):
        return "array", value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [described(item) for item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [described(item) for item in value]
    return type(value), value if isinstance(value, (set, frozenset)) else repr(value)


@pytest.fixture(scope="module")
def s():
    with train(stoke()) as s:
        yield s


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(st.lists(VALUES, min_size=3, max_size=6))
def test_extras_come_back_as_they_were(s, extras):
    assert described(s.load(*s.save("memory://extras", "x", extras=extras))) == described(extras)


@pytest.mark.parametrize(
    "unsafe",
    [
        object(),
        print,
        np.array([None]),
        torch.eye(2).to_sparse(),
        collections.namedtuple("Pair", "a b")(1, 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unsafe_extras_are_refused_by_key(s, tmp_path, unsafe):
    with pytest.raises(CheckpointError, match=r"extras\['run'\]\[3\]\[1\] is a"):
        s.save(tmp_path, extras={"run": {3: [0, unsafe]}})
    assert not list(tmp_path.iterdir())


def test_the_files_are_json_and_safetensors_and_load_without_pickle(s, tmp_path, monkeypatch):
    extras = {"array": np.ones(9000), "wide": torch.ones(9000, dtype=torch.complex128)}
    checkpoint = tmp_path / s.save(tmp_path, extras=extras)[1]
    for file in checkpoint.iterdir():
        assert json.loads(file.read_text()) if file.suffix == ".json" else _tensors(file)
    for owner, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.setattr(owner, name, None)
    assert described(s.load(checkpoint)) == described(extras)


def _tensors(file):
    return safetensors.torch.load_file(file)


@pytest.mark.parametrize(("there", "here"), [("fused", "foreach"), ("foreach", "fused")])
def test_a_devices_tuning_is_not_saved(tmp_path, there, here):
    def adamw(form):
        return lambda net: torch.optim.AdamW(net.parameters(), **{form: True})

    with train(stoke(optimizer=adamw(there))) as first, stoke(optimizer=adamw(here)) as second:
        second.load(*first.save(tmp_path))
        group = second.optimizer.param_groups[0]
        assert group[here] and not group[there]
        same(train(second).full_state_dict(), train(first).full_state_dict(), 1e-6)
    files = b"".join(file.read_bytes() for file in tmp_path.glob("*/*"))
    assert not [word for word in (b"fused", b"foreach", b"capturable") if word in files]


@pytest.mark.parametrize(
    ("there", "here"), [("fp32", "bf16"), ("bf16", "fp16"), ("fp16", "fp32"), ("apex_O2", "fp32")]
)
def test_another_precision_goes_on_in_mid_window(tmp_path, there, here):
    def build(precision, seed=0):
        configs = [AMPConfig(init_scale=256)] if precision == "fp16" else None
        options = dict(precision=precision, configs=configs, grad_accum_steps=2)
        sgd = lambda net: torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)  # noqa: E731
        return stoke(model(seed=seed), sgd, **options)

    with build(there) as first, build(here, seed=1) as second:
        while not first.optimizer_steps:
            train(first)
        train(first).save(tmp_path)
        if here == "fp16":
            with pytest.warns(StokeWarning, match="loss scale starts afresh"):
                second.resume(tmp_path)
        else:
            second.resume(tmp_path)
        same(second.full_state_dict(), first.full_state_dict())
        same(train(second).full_state_dict(), train(first).full_state_dict(), 2e-3)
        assert second.optimizer_steps == first.optimizer_steps == 2


def test_tensors_that_span_files_and_strided_ones_come_back(tmp_path):
    def build():
        wide, conv = torch.nn.Linear(1100, 1100), torch.nn.Conv2d(3, 4, 2)
        return torch.nn.Sequential(wide, conv.to(memory_format=torch.channels_last))

    with stoke(model(build)) as first, stoke(model(build, seed=1)) as second:
        path, tag = first.save(tmp_path)
        assert len(state_of(path / tag)["tensors"]["model/0.weight"]["runs"]) == 3
        second.load(path, tag)
        same(second.full_state_dict(), first.full_state_dict())


def test_another_optimizer_needs_strict_false(s, tmp_path):
    s.save(tmp_path)
    with stoke(model(seed=1), lambda net: torch.optim.SGD(net.parameters())) as other:
        with pytest.raises(CheckpointError, match="state of AdamW, not of SGD"):
            other.load(tmp_path)
        with pytest.warns(StokeWarning, match="start afresh"):
            other.load(tmp_path, strict=False)
        same(other.full_state_dict(), s.full_state_dict())


def test_other_shapes_are_refused_even_without_strict(s, tmp_path):
    s.save(tmp_path)
    with stoke(Net(width=9)) as other, pytest.raises(CheckpointError, match=r"\(7, 5\) there"):
        other.load(tmp_path, strict=False)


def test_a_parameter_that_is_new_to_the_optimizer_is_reported(tmp_path):
    with stoke(optimizer=lambda net: torch.optim.Adam(net.head.parameters())) as first:
        first.save(tmp_path)
    second = stoke(optimizer=lambda net: torch.optim.Adam(net.parameters()))
    with second, pytest.warns(StokeWarning, match="starts afresh for embed.weight"):
        second.load(tmp_path)


FIXTURES = {"format-1": 2, "format-3": 3}


@pytest.mark.parametrize(("fixture", "ranks"), FIXTURES.items())
def test_a_fixture_loads_and_goes_on_as_plain_torch(fixture, ranks):
    """Ranks of FSDP2 wrote it, half-way through the second window. It must never change."""
    with relay_stoke(seed=9) as s:
        with pytest.warns(StokeWarning, match=f"world size was {ranks}"):
            extras = s.resume(FORMAT_1.with_name(fixture))
        initial, seen = extras.pop("initial"), extras.pop("seen")
        assert described(extras) == described(
            {
                "best": (0.25, float("inf")),
                "large": torch.arange(2100),
                7: np.eye(2),
                "raw": {b"\0"},
            }
        )

        def plain(order):
            (net := Net()).load_state_dict(initial)
            return net, plain_torch(net, order)

        net, optimizer = plain(seen[:WINDOW])
        same(s.full_state_dict(), net.state_dict(), 1e-6)
        same(s.optimizer.state_dict()["state"], optimizer.state_dict()["state"], 1e-6)
        assert (s.optimizer_steps, s._backward_steps, s.scheduler.last_epoch) == (1, 18 // ranks, 1)
        assert len(seen) == 36 and s.ema_loss > 0
        for ids, x, y in s.DataLoader(dataset(), shuffle=True):
            seen += ids.tolist()
            s.backward(s.loss(s.model(x), y))
            s.step()
        s.flush()
        assert sorted(seen) == list(range(SAMPLES))
        same(s.full_state_dict(), plain(seen)[0].state_dict(), 1e-5)


@pytest.mark.parametrize("fixture", FIXTURES)
def test_the_format_page_is_enough_to_read_a_checkpoint(fixture):
    page = (ROOT / "docs" / "checkpoint-format.md").read_text()
    exec(page.split("```python\n")[1].split("```")[0], names := {})
    (checkpoint,) = FORMAT_1.with_name(fixture).iterdir()
    with relay_stoke() as s, pytest.warns(StokeWarning, match="world size"):
        s.load(checkpoint)
        same(names["read_weights"](checkpoint), s.full_state_dict())
    manifest = (checkpoint / "manifest.json").read_bytes()
    assert zlib.crc32(manifest.rpartition(b',\n "crc32"')[0]) == json.loads(manifest)["crc32"]
    for key in (*json.loads(manifest), *state_of(checkpoint)):
        assert f"`{key}`" in page
