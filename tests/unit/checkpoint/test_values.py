"""Extras come back as their own type, or are refused with a way out."""

import argparse
import collections
import dataclasses
import enum
import functools
import json
import pathlib
import sys
import types
import typing

import numpy as np
import pytest
import torch
from samples.folders import job, rewrite_file

from stoke_like import CheckpointError, StokeWarning

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")
CALLS = []


class Phase(enum.Enum):
    WARM_UP = object()


class Level(enum.IntEnum):
    LOW = 1


class Split(enum.StrEnum):
    TRAIN = "train"


class Use(enum.Flag):
    READ, WRITE = 1, 2


class Best(typing.NamedTuple):
    loss: float
    step: int = 0


@dataclasses.dataclass
class Config:
    @dataclasses.dataclass(frozen=True, slots=True)
    class Inner:
        width: int

    rate: float
    inner: Inner = Inner(3)

    def __post_init__(self):
        CALLS.append(self)
        self.half = self.rate / 2


@dataclasses.dataclass
class Output(collections.OrderedDict):
    loss: float = 0.0


@pytest.fixture(scope="module")
def s():
    with job() as s:
        yield s


def version_of(folder):
    (file,) = folder.glob("*/manifest.json")
    return json.loads(file.read_text())["format_version"]


@pytest.mark.parametrize(
    "value",
    [
        collections.defaultdict(list, loss=[1.0]),
        collections.defaultdict(collections.Counter),
        collections.defaultdict(None, {1: 2}),
        collections.deque([1, (2,)], maxlen=3),
        argparse.Namespace(lr=0.1, out=pathlib.Path("a"), **{"$": 1}),
        types.SimpleNamespace(a=[Level.LOW]),
        torch.__version__,
        pathlib.PurePosixPath("a/b"),
        pathlib.PureWindowsPath("c:/a"),
        torch.nn.Parameter(torch.ones(5000)),
        Phase.WARM_UP,
        Level.LOW,
        Split.TRAIN,
        Use.READ | Use.WRITE,
        Use(0),
        Best(0.5, 7),
        Config(0.1),
        {Config.Inner(4): {Split.TRAIN}},
    ],
    ids=lambda value: type(value).__name__,
)
def test_ordinary_values_come_back_as_their_type(s, tmp_path, value):
    s.save(tmp_path, extras={"value": value})
    CALLS.clear()
    back = s.resume(tmp_path)["value"]
    assert (type(back), repr(back)) == (type(value), repr(value))
    assert getattr(back, "__dict__", None) == getattr(value, "__dict__", None)
    assert version_of(tmp_path) == 2 and not CALLS


def test_values_of_the_release_keep_its_format(s, tmp_path):
    s.save(tmp_path, extras=[pathlib.Path("a"), collections.Counter("a"), np.float32(1), (1j,)])
    assert version_of(tmp_path) == 1


def test_a_state_dict_keeps_its_layers_versions(s, tmp_path):
    state = torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2)).state_dict()
    back = s.load(*s.save(tmp_path, extras={"teacher": state}))["teacher"]
    assert back._metadata == state._metadata and version_of(tmp_path) == 1


def subclass(base, *args):
    return type("Mine", (base,), {})(*args)


@pytest.mark.parametrize(
    ("value", "way_out"),
    [
        (collections.defaultdict(lambda: 1), "save dict"),
        (dataclasses.make_dataclass("Local", ["a"])(1), "top level .* dataclasses.asdict"),
        (enum.Enum("Local", "A").A, "top level .* x.name"),
        (collections.namedtuple("Local", "a")(1), "top level .* x._asdict"),
        (Output(), "Save dict"),
        *[(subclass(base), f"Save {base.__name__}") for base in (dict, list, tuple, str, int, set)],
        (subclass(collections.defaultdict), "Save dict"),
        (subclass(np.float32, 1), "pickle"),
        (subclass(argparse.Namespace), "vars"),
        (subclass(pathlib.PosixPath, "a"), "str"),
        (np.ma.array([1]), "pickle"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_rest_is_refused_with_a_way_out(s, tmp_path, value, way_out):
    with pytest.raises(TypeError, match=rf"extras\.a\[0\] is a {type(value).__name__}.*{way_out}"):
        s.save(tmp_path, extras=argparse.Namespace(a=[value]))
    assert not list(tmp_path.iterdir())


def holding_itself(value, put):
    put(value)
    return value


def nested(levels, width=1):
    return functools.reduce(lambda inner, _: [inner] * width, range(levels), 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: holding_itself([], lambda v: v.append(v)), "list that holds itself"),
        (lambda: holding_itself({}, lambda v: v.update(a=(v,))), "holds itself"),
        (lambda: holding_itself(Config(1), lambda v: setattr(v, "me", v)), "holds itself"),
        (lambda: holding_itself(argparse.Namespace(), lambda v: setattr(v, "me", v)), "itself"),
        (lambda: nested(101), "limit of 100 levels"),
        (lambda: nested(2000), "limit of 100 levels"),
        (lambda: nested(60, width=2), "more items than the limit"),
    ],
)
def test_extras_beyond_the_limits_are_refused(s, tmp_path, make, message):
    with pytest.raises(CheckpointError, match=f"extras .*{message}"):
        s.save(tmp_path, extras=make())
    assert not list(tmp_path.iterdir())


def test_extras_at_the_limit_load(s, tmp_path):
    value = functools.reduce(lambda inner, _: {1: inner}, range(100), 0)
    assert s.load(*s.save(tmp_path, extras=value)) == value


def test_a_defaultdict_that_the_release_saved_is_a_dict(s, tmp_path):
    checkpoint = tmp_path / s.save(tmp_path, extras="here")[1]
    stored = b'{"$":"dict","items":[["loss",[1.0]]]}'
    rewrite_file(checkpoint, "*.state.json", lambda data: data.replace(b'"here"', stored))
    assert s.load(checkpoint) == {"loss": [1.0]}


@pytest.mark.parametrize("tag", ["dataclass", "enum", "named_tuple"])
@pytest.mark.parametrize(
    "name", ["not_imported:Config", "lazy:Config", "builtins:print", "builtins:dict"]
)
def test_a_load_imports_and_calls_nothing_that_a_file_names(s, tmp_path, monkeypatch, tag, name):
    (tmp_path / "not_imported.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    asked, lazy = [], types.ModuleType("lazy")
    checkpoint = tmp_path / s.save(tmp_path, extras="here")[1]
    stored = json.dumps({"$": tag, "class": name, "fields": [["name", "a"]]}).encode()
    rewrite_file(checkpoint, "*.state.json", lambda data: data.replace(b'"here"', stored))
    lazy.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    with pytest.raises(CheckpointError, match="no imported module defines"):
        s.load(checkpoint)
    assert "not_imported" not in sys.modules and "Config" not in asked


def test_a_class_that_is_gone_needs_strict_false(s, tmp_path, monkeypatch):
    s.save(tmp_path, extras=[Config(0.5), Best(1.0), Level.LOW])
    for name in ("Config", "Best", "Level"):
        monkeypatch.delitem(globals(), name)
    with pytest.raises(CheckpointError, match="Config.Inner, but .* strict=False"):
        s.resume(tmp_path)
    with pytest.warns(StokeWarning, match="comes back as a"):
        config, *rest = s.load(tmp_path, strict=False)
    assert (config.rate, config.inner.width, rest) == (0.5, 3, [(1.0, 0), "LOW"])


def test_a_class_may_gain_fields_that_have_defaults(s, tmp_path, monkeypatch):
    s.save(tmp_path, extras=Best(1.0, 2))
    fields = "step loss epoch"
    monkeypatch.setitem(globals(), "Best", collections.namedtuple("Best", fields, defaults=[9]))
    assert s.resume(tmp_path) == (2, 1.0, 9)
    monkeypatch.setitem(globals(), "Best", collections.namedtuple("Best", fields))
    with pytest.raises(CheckpointError, match="new field epoch"):
        s.resume(tmp_path)
    s.save(tmp_path, extras=Config(0.5, None))
    fields = ["rate", ("seeds", list, dataclasses.field(default_factory=list)), ("size", int, 4)]
    monkeypatch.setitem(globals(), "Config", dataclasses.make_dataclass("Config", fields))
    assert s.resume(tmp_path) == Config(0.5, [], 4)
