"""Models with and without save and load code of their own, in one process."""

import copy

import pytest
import torch
from contract.models import Net, Normed, Tied, partly_frozen
from safetensors.torch import load_file
from samples.saved_runs import dataset, model, same, state_of, stoke, train
from torch import nn

from stoke_like import CheckpointError
from stoke_like.checkpoint.own_code import OwnCode
from stoke_like.cli import main

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")


def with_hook(module):
    """The same model, which now has load code."""
    module.register_load_state_dict_post_hook(lambda *_: None)
    return module


def repeated():
    net = Normed()
    net.again, net.absent = nn.ModuleList([*net.children(), nn.InstanceNorm1d(2)]), None
    net.register_buffer("none", None)
    net.register_buffer("strided", torch.rand(3, 2).t())
    net.register_buffer("cache", torch.rand(2), persistent=False)
    return net


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("build", [Tied, repeated, partly_frozen])
def test_a_plain_model_gives_the_same_without_deferring(
    build, trainable_only, tmp_path, monkeypatch
):
    def round_trip(first, second, folder):
        with stoke(first) as saving, stoke(second) as loading:
            _, tag = train(saving).save(folder, trainable_only=trainable_only)
            loading.load(folder)
            state = state_of(folder / tag)
            return train(loading).full_state_dict(), [state[k] for k in ("model", "metadata")]

    hooked = [with_hook(model(build, seed)) for seed in (0, 1)]
    expected, described = round_trip(*hooked, tmp_path / "hooked")
    monkeypatch.delattr(OwnCode, "running")
    got, plainly = round_trip(model(build), model(build, 1), tmp_path / "plain")
    same(got, expected)
    assert (list(got), got._metadata, plainly) == (list(expected), expected._metadata, described)


def test_code_that_a_model_gains_after_the_set_up_runs(tmp_path):
    with stoke(own := model()) as s:
        s.save(tmp_path)
        calls = []
        own.head._load_from_state_dict = lambda *_: calls.append("load")
        s.load(tmp_path)
        del own.head._load_from_state_dict
        own.head.register_state_dict_pre_hook(lambda *_: calls.append("save"))
        s.save(tmp_path)
    assert calls == ["load", "save"]


class Remembering(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(()))
        self.register_buffer("cache", None, persistent=False)

    def forward(self, x):
        self.last = x.sum()
        return super().forward(x)


@pytest.mark.parametrize("prepare", [lambda module: module, with_hook], ids=["plain", "hooked"])
def test_a_buffer_from_inference_mode_loads(prepare, tmp_path):
    with stoke(own := prepare(model(Remembering))) as s:
        expected = train(s).full_state_dict()
        s.save(tmp_path)
        with torch.inference_mode():
            s.model(dataset()[:3][1])
        s.load(tmp_path)
        assert own.last == expected["last"]


class Listing(Net):
    """Its load code lists parameters anew, and its forward uses the lists."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(2, 2)
        self.relist()

    def relist(self):
        self.to(self.head.bias.device)
        self.listed = [self.head.bias], {"bias": self.head.bias}
        self.by_index, self.by_name = self.listed
        self.listed = (self.head.bias,)

    def load_state_dict(self, state, strict=True):
        super().load_state_dict(state, strict)
        self.relist()

    def forward(self, x):
        shift = self.rnn(x[:, :2])[0].sum() + self.listed[0]
        return super().forward(x) * self.by_index[0] * self.by_name["bias"] + shift


def test_load_code_that_lists_the_parameters_keeps_them_training(tmp_path):
    with stoke(model(Listing)) as first, stoke(model(Listing, 1)) as second:
        second.load(*train(first).save(tmp_path))
        same(train(second, 2).full_state_dict(), train(first, 2).full_state_dict())


@pytest.mark.parametrize(
    "entry",
    [
        lambda net: net.head.weight.t(),
        lambda net: torch.tensor(net.head.weight.norm().item()),
        lambda net: torch.arange(3),
    ],
    ids=["deferred", "at_once", "unrelated"],
)
def test_an_export_of_an_average_has_no_entry_of_the_trained_weights(entry, tmp_path, capsys):
    own, out = model(), tmp_path / "out.safetensors"
    own.register_state_dict_post_hook(lambda net, state, *_: state.update(added=entry(net)))
    with stoke(own) as s:
        average = s.add_average(0.5)
        train(s, 2).save(tmp_path)
        with average.applied():
            expected = s.full_state_dict()
    status = main(["checkpoint", "export", str(tmp_path), str(out), "--average"])
    if expected["added"].is_floating_point():
        assert status == 1 and "computes with head.weight" in capsys.readouterr().err
        assert not out.exists()
    else:
        same(load_file(out), expected)


def test_an_adapter_of_a_compiled_model_has_no_trace_of_the_wrapper(tmp_path):
    own = model()
    with stoke(torch.compile(own, backend="eager")) as s:
        s.save(tmp_path)
    assert main(["checkpoint", "export", str(tmp_path), str(tmp_path), "--peft"]) == 0
    same(load_file(tmp_path / "adapter_model.safetensors"), own.state_dict())


def test_a_refusal_names_its_cause_though_a_cache_is_from_inference_mode(tmp_path):
    with stoke() as other, stoke(own := model(Remembering)) as s:
        with torch.inference_mode():
            own.cache = torch.ones(2)
        with pytest.raises(CheckpointError, match="it lacks last"):
            s.load(*other.save(tmp_path))


def test_code_that_makes_deep_copies(tmp_path):
    class Copying(Normed):
        def state_dict(self, **options):
            return copy.deepcopy(super().state_dict(**options))

        def load_state_dict(self, state, strict=True):
            super().load_state_dict(copy.deepcopy(state), strict)
            self.copies = [copy.deepcopy(next(self.parameters()))]

    with stoke(model(Copying)) as first, stoke(own := model(Copying, 1)) as second:
        second.load(*train(first).save(tmp_path))
        assert type(own.copies[0]) is nn.Parameter
        assert torch.equal(own.copies[0], next(own.parameters()))
        same(train(second).full_state_dict(), train(first).full_state_dict())
