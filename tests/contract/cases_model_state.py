"""Whatever the model's `state_dict()` holds comes back, by the model's own save and load code."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from contract.job import distance
from contract.models import INPUTS, OUTPUTS, WIDTH, Net, Tied
from contract.registry import ANY_BACKEND, case, only
from stoke_like import CheckpointError
from stoke_like.cli import main
from stoke_like.parallel.parameters import ParameterTable


class Counting(nn.Linear):
    """Adds a tensor and a dict to its state dict, and caches a norm once it is loaded."""

    _version = 3

    def __init__(self, *shape):
        super().__init__(*shape)
        self.calls, self.notes, self.versions, self.norm = 0, {}, [], None
        self.register_load_state_dict_post_hook(Counting.cache)

    def forward(self, x):
        self.calls += self.training
        self.notes["width"] = x.shape[1]
        return super().forward(x)

    def cache(self, _):
        self.norm = self.weight.norm(dim=1)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "calls"], state[prefix + "notes"] = torch.tensor(self.calls), self.notes

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.calls, self.notes = int(state.pop(prefix + "calls")), state.pop(prefix + "notes")
        self.versions.append(metadata.get("version"))
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Converting(Net):
    """Its state dict renames, transposes, rounds, fuses, splits and drops parameters."""

    def __init__(self):
        super().__init__()
        self.head = Counting(WIDTH, OUTPUTS)

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        state["first"] = state.pop("embed.bias")
        state["embed.weight"] = state["embed.weight"].t().half()
        state["fused"] = torch.cat([state.pop(f"blocks.{i}.linear.weight") for i in (0, 1)])
        state["top"], state["bottom"] = state.pop("head.weight").split(2)
        del state["blocks.0.norm.bias"]
        return state

    def load_state_dict(self, state, strict=True):
        state = copy.copy(state)
        state["embed.bias"] = state.pop("first")
        state["embed.weight"] = state["embed.weight"].float().t()
        for index, part in enumerate(state.pop("fused").chunk(2)):
            state[f"blocks.{index}.linear.weight"] = part
        state["head.weight"] = torch.cat([state.pop("top"), state.pop("bottom")])
        state["blocks.0.norm.bias"] = torch.zeros(WIDTH)
        return super().load_state_dict(state, strict)


def parameters(model):
    return {name: p.detach().cpu().clone() for name, p in model.named_parameters()}


def masters(s):
    with s.unsharded() as module:
        return parameters(module)


def same_state(got, expected, atol=0.0):
    assert list(got) == list(expected)
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            bound = 1e-3 if atol and value.dtype == torch.float16 else atol
            torch.testing.assert_close(got[key].cpu(), value.cpu(), atol=bound, rtol=0)
        else:
            assert got[key] == value


def format_of(path, tag):
    return json.loads(Path(path, tag, "manifest.json").read_text())["format_version"]


@case(core=True, on_three=True)
def hooks_that_add_and_convert_entries(job):
    windows, plain = job.windows([1] * 4), job.model(Converting)
    first, own = job.stoke(job.model(Converting)), job.model(Converting, seed=1)
    job.train(first, windows[:2])
    job.plain(plain, windows[:2])
    saved, exact = job.weights(first), masters(first)
    same_state(saved, plain.state_dict(), atol=1e-5)
    assert format_of(*first.save(job.folder)) == 2
    second = job.stoke(own)
    second.resume(job.folder)
    assert (own.head.calls, own.head.notes, own.head.versions) == (2, {"width": WIDTH}, [3])
    assert type(own.head.norm) is torch.Tensor and distance(masters(second), exact) == 0
    torch.testing.assert_close(own.head.norm.cpu(), exact["head.weight"].norm(dim=1))
    for s in (first, second):
        job.train(s, windows[2:])
    same_state(job.weights(second), job.weights(first))

    # A file has only the state dict, so it gives what plain torch's load gives.
    if job.rank == 0:
        torch.save(saved, f"{job.folder}.pt")
    second.barrier()
    second.load(f"{job.folder}.pt")
    plain.load_state_dict(saved)
    assert distance(masters(second), parameters(plain)) == 0 and own.head.calls == 2


@case(applies=only("single", "fsdp2"))
def an_export_has_the_state_dict(job):
    from safetensors.torch import load_file

    s, own = job.stoke(job.model(Converting)), job.model(Converting, seed=1)
    job.train(s, job.windows([1]))
    saved, out = job.weights(s), f"{job.folder}.safetensors"
    s.save(job.folder, blocking=False)
    s.wait_for_save()
    if job.rank == 0:
        assert main(["checkpoint", "export", str(job.folder), out]) == 0
    s.barrier()
    del saved["head.notes"]
    torch.testing.assert_close(load_file(out), dict(saved), atol=0, rtol=0)
    own.register_load_state_dict_pre_hook(lambda _, state, *a: state.update({"head.notes": {}}))
    job.stoke(own).load(out)
    assert own.head.versions == [3]


@case(applies=lambda backend: backend.stage == 3)
def load_code_that_passes_weights_along_gathers_nothing(job):
    def build():
        net = Tied()
        net.head = Counting(WIDTH, OUTPUTS)
        net.head._load_state_dict_post_hooks.clear()
        return net

    first, second = job.stoke(job.model(build)), job.stoke(job.model(build, seed=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(ParameterTable, "gather_everywhere")
        second.load(*first.save(job.folder))
    same_state(job.weights(second), job.weights(first))


@case
def a_refusal_by_load_code_changes_nothing(job):
    own = job.model(Converting, seed=1)
    own.register_buffer("seen", torch.zeros(2))

    def refuse(module, _):
        module.seen += 1
        if job.rank == job.world - 1:
            raise ValueError("not this one")

    own.register_load_state_dict_post_hook(refuse)
    first, second = job.stoke(job.model(Converting)), job.stoke(own)
    job.train(first, job.windows([1]))
    before = job.weights(second)
    job.expects_an_error = True
    with pytest.raises(CheckpointError, match="not this one"):
        second.load(*first.save(job.folder), strict=False)
    same_state(job.weights(second), before)
    assert own.head.norm is None and not own.head.versions and not own.seen.any()
    assert all(job.train(second, job.windows([1])))


@case(cuda=True)
def hooks_that_edit_the_weights(job):
    def build():
        net = Net()
        net.head.register_state_dict_pre_hook(lambda m, *_: m.weight.data.clamp_(-0.2, 0.2))

        @torch.no_grad()
        def after_load(module, _):
            module.embed.weight[0].zero_()
            module.embed.bias.data = module.embed.bias.data * 2
            module.head.bias = nn.Parameter(module.head.bias + module.embed.weight.sum())

        net.register_load_state_dict_post_hook(after_load)
        return net

    first, second = job.stoke(job.model(build)), job.stoke(job.model(build, seed=1))
    plain, loaded = job.model(build).to(job.device), job.model(build, seed=1).to(job.device)
    second.load(*first.save(job.folder))
    loaded.load_state_dict(plain.state_dict())
    job.same_weights(first, plain)
    job.same_weights(second, loaded)


class Buffered(Net):
    """Its buffers appear and change in training, from each rank's own data."""

    def __init__(self):
        super().__init__()
        self.register_buffer("at_first_none", None)
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("retyped", torch.zeros(2))
        self.register_buffer("mask", torch.zeros(INPUTS, dtype=torch.bool))
        self.register_buffer("phases", torch.zeros(INPUTS, dtype=torch.complex64))
        self.register_buffer("strided", torch.zeros(3, 2).t())
        self.head.register_buffer("shared", self.strided)

    def forward(self, x):
        if self.training:
            self.at_first_none = x.mean(0)
            self.register_buffer("late", x[0].clone())
            self.growing = torch.cat([self.growing, x[x > 0]])
            self.retyped = (x[0, :2] * 100).long()
            self.mask.copy_(x[0] > 0)
            self.phases += torch.complex(x[0], x[1])
            self.strided += x[:2, :3]
        return super().forward(x)


@case(cuda=True)
def buffers_that_appear_and_change(job):
    own, fresh, plain = job.model(Buffered), job.model(Buffered, 1), job.model(Buffered)
    first, second, windows = job.stoke(own), job.stoke(fresh), job.windows([1] * 3)
    start = first.save(job.folder)
    job.train(first, windows)
    plain.to(job.device)
    plain.head.shared = plain.strided
    for (batches,) in windows:
        plain(batches[0][0])
    second.load(*first.save(job.folder))
    assert format_of(*start) == 1 and fresh.head.shared is fresh.strided
    if first._run.backend.shares_buffers or job.rank == 0:
        torch.testing.assert_close(dict(own.named_buffers()), dict(plain.named_buffers()))
    torch.testing.assert_close(dict(fresh.named_buffers()), dict(plain.named_buffers()))
    second.load(*start)
    assert fresh.at_first_none is None and fresh.retyped.dtype == torch.float32
    assert not len(fresh.growing) and all(job.train(second, windows))


@case(applies=only("ddp", "fsdp2"))
def a_buffer_that_changes_between_backward_and_step(job):
    own = job.model()
    own.register_buffer("history", torch.zeros(1))
    s, (x, _) = job.stoke(own), job.samples(2)
    for number in range(2):
        s.backward(s.model(x).mean())
        if number == 0:
            own.history = torch.full((2 + job.rank,), job.rank + 1.0)
        s.step()
    assert own.history.tolist() == [1.0, 1.0]


@case(devices=("cpu",))
def sparse_and_quantized_buffers(job):
    def build():
        net, values = Net(), torch.randn(3, 4).relu()
        net.register_buffer("coo", values.to_sparse())
        net.register_buffer("csr", values.to_sparse_csr())
        net.register_buffer("int8", torch.quantize_per_tensor(values, 0.1, 3, torch.qint8))
        scales, zeros = torch.rand(3) + 0.1, torch.arange(3)
        net.register_buffer(
            "rows", torch.quantize_per_channel(values, scales, zeros, 0, torch.qint8)
        )
        return net

    def dense(model):
        return {
            n: b.dequantize() if b.is_quantized else b.to_dense() for n, b in model.named_buffers()
        }

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        own, fresh = job.model(build, job.rank), job.model(build, 7)
        first, second = job.stoke(own), job.stoke(fresh)
        job.train(first, job.windows([1]))
        second.load(*first.save(job.folder))
        assert job.weights(second)["coo"].is_sparse
        for model in (own, fresh):
            torch.testing.assert_close(dense(model), dense(job.model(build)), atol=0, rtol=0)


@case(applies=ANY_BACKEND, devices=("cpu",))
def a_quantized_layer_with_packed_weights(job):
    def build():
        net = Net()
        net.embed = torch.ao.quantization.quantize_dynamic(nn.Sequential(net.embed))[0]
        return net

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*deprecated")
        first, second = job.stoke(job.model(build)), job.stoke(job.model(build, seed=1))
        job.train(first, job.windows([1]))
        second.load(*first.save(job.folder))
    x, _ = job.samples(3)
    with torch.no_grad():
        assert torch.equal(second.model(x), first.model(x))


@case(applies=only("single", "ddp"))
def what_cannot_be_stored_is_refused_by_name(job):
    own, entries = job.model(), {}
    own.register_state_dict_post_hook(lambda _, state, *rest: state.update(entries))
    s = job.stoke(own)
    for odd in (object(), torch.empty(2, device="meta"), [torch.empty(2, device="meta")]):
        entries["head.odd"] = odd
        with pytest.raises(CheckpointError, match=r"head\.odd"):
            s.save(job.folder)
    entries.clear()
    assert s.resume(job.folder) is None
    s.load(*s.save(job.folder))


def quantization_aware():
    from torch.ao import quantization

    net = nn.Sequential(nn.Linear(INPUTS, WIDTH), nn.Tanh(), nn.Linear(WIDTH, OUTPUTS))
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(net)


def reparametrized():
    net = Net()
    parametrizations.weight_norm(net.embed)
    parametrizations.spectral_norm(net.blocks[0].linear)
    nn.utils.spectral_norm(net.blocks[1].linear)
    prune.l1_unstructured(net.head, "weight", 0.3)
    return net


@case(qat=dict(build=quantization_aware, version=2), norms=dict(build=reparametrized, version=1))
def torchs_own_layers_with_load_code(job, build, version):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(deprecated|reduce_range)")
        models = [job.model(build, seed) for seed in (0, 1)]
    first, second, windows = *map(job.stoke, models), job.windows([1] * 4)
    job.train(first, windows[:2])
    assert format_of(*first.save(job.folder)) == version
    second.resume(job.folder)
    for s in (first, second):
        job.train(s, windows[2:])
    same_state(job.weights(second), job.weights(first))


@case(applies=ANY_BACKEND)
def compiled_and_uncompiled_models_share_checkpoints(job):
    def in_part():
        net = Converting()
        net.head.extra = torch.compile(nn.BatchNorm1d(2, affine=False), backend="eager")
        return net

    def uncompiled():
        net = Converting()
        net.head.extra = nn.BatchNorm1d(2, affine=False)
        return net

    builds = [lambda: torch.compile(uncompiled(), backend="eager"), in_part, uncompiled]
    runs = [job.stoke(job.model(build, seed)) for seed, build in enumerate(builds)]
    expected = list(masters(runs[0]).values())
    for source, target in zip(runs, [*runs[1:], job.stoke(job.model(builds[0], 9))], strict=True):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*optimizer's state starts afresh")
            target.load(*source.save(job.folder))
        torch.testing.assert_close(list(masters(target).values()), expected, atol=0, rtol=0)
