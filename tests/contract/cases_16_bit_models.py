"""Models that arrive in bf16 or fp16."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from contract.cases_precision import scale_of
from contract.job import TOLERANCE, adamw_in_groups, distance, mse
from contract.models import INPUTS, OUTPUTS, WIDTH, Net, Normed
from contract.registry import ANY_BACKEND, case, only
from stoke_like import FairscaleFSDPConfig, StokeWarning
from stoke_like.status import PRECISIONS

BF16, FP16 = torch.bfloat16, torch.float16


def sharded_or_any(backend):
    return backend.stage == 3 or ANY_BACKEND(backend)


def widened():
    return pytest.warns(StokeWarning, match='precision="bf16"')


def partly_frozen(dtype=BF16):
    net = Normed().to(dtype)
    for part in (net.embed, net.blocks[1].norm, net.blocks[0].linear.weight):
        part.requires_grad_(False)
    return net


class Adapted(nn.Module):
    """fp32 adapters on a frozen base, with the casts that PEFT makes."""

    def __init__(self, dtype=BF16):
        super().__init__()
        self.base = Normed().to(dtype).requires_grad_(False)
        self.down, self.up = nn.Linear(INPUTS, 2), nn.Linear(2, INPUTS)
        self.head = nn.Linear(OUTPUTS, OUTPUTS)

    def forward(self, x):
        x = x + self.up(self.down(x.to(self.head.bias.dtype)))
        return self.head(self.base(x.to(self.base.shift.dtype)).to(self.head.bias.dtype))


def rounded(windows, dtype, to=None):
    """The same values in 16 bits, or with `to` in a wider type."""
    return [
        [[tuple(t.to(dtype).to(to or dtype) for t in batch) for batch in step] for step in window]
        for window in windows
    ]


def mse_by_rank(model, x, y, rank):
    """Makes plain torch take each rank's batch by itself, and so round the same gradients."""
    return mse(model, x, y, rank)


def through_loss(s):
    return lambda model, x, y, rank: s.loss(model(x), y)


@case(cuda=True)
def a_bf16_model_trains_as_its_float(job):
    with widened():
        s = job.stoke(job.model(partly_frozen).eval(), adamw_in_groups, loss=F.mse_loss)
    model, windows = job.model(partly_frozen).float().eval(), job.windows([1] * 3)
    job.train(s, rounded(windows[:2], BF16) + windows[2:], through_loss(s))
    exact = rounded(windows[:2], BF16, torch.float32) + windows[2:]
    job.plain(model, exact, optimizer=adamw_in_groups)
    job.same_weights(s, model)
    x = job.samples(3)[0].bfloat16()
    with s.unsharded() as module:
        assert_close(module.embed(x), model.embed(x.float()))
        assert_close(module.features(x), model.features(x.float()))
        assert_close(F.linear(x, module.embed.weight), F.linear(x.float(), model.embed.weight))


@case(
    applies=only("single", "ddp", "fsdp2", "deepspeed-zero3"),
    fp32=dict(precision="fp32"),
    bf16=dict(precision="bf16"),
)
def widened_statistics_are_saved_whole(job, precision):
    models = [job.model(partly_frozen) for _ in range(2)]
    with widened() if precision == "fp32" else contextlib.nullcontext():
        s, resumed = (job.stoke(model, precision=precision) for model in models)
    # In torch 2.11, mse_loss cannot differentiate a target of another type.
    job.train(s, rounded(job.windows([1] * 2), BF16), lambda f, x, y, _: mse(f, x, y.float(), 0))
    s.save(job.folder)
    resumed.load(job.folder)
    means = [model.norm.running_mean for model in models]
    assert torch.equal(*means) and not torch.equal(means[0], means[0].bfloat16().float())
    assert_close(job.weights(resumed), job.weights(s), rtol=0, atol=0)


def in_16_bits(job, precision):
    """Both kinds of model, in the precision's own type and in the other."""
    kinds = [(partly_frozen, BF16), (partly_frozen, FP16), (Adapted, BF16), (Adapted, FP16)]
    for build, dtype in kinds if job.backend in ("single", "fairscale-fsdp") else kinds[::3]:
        own = job.model(lambda: build(dtype)).eval()  # noqa: B023
        model, start = copy.deepcopy(own).float(), copy.deepcopy(own.state_dict())
        frozen = [name for name, p in own.named_parameters() if not p.requires_grad]
        configs, windows = scale_of(precision, 8), job.windows([1] * 2)
        with job.stoke(own, loss=F.mse_loss, precision=precision, configs=configs) as s:
            assert all(job.train(s, rounded(windows, dtype), through_loss(s)))
            got = job.weights(s)
            state = [value for entry in s.optimizer.state.values() for value in entry.values()]
            s.model_access.train()
            assert all(job.train(s, windows[:1]))
        job.plain(model, rounded(windows, dtype, torch.float32))
        expected = model.state_dict()
        assert distance(got, expected) < 0.05 * distance(expected, start)
        assert {value.dtype for value in state} <= {torch.float32}
        for name in dict(model.named_parameters()):
            if name not in frozen:
                assert got[name].dtype == torch.float32
            elif not name.startswith("base.norm"):
                assert_close(got[name], start[name], rtol=0, atol=0)


for _name in ("bf16", "fp16", "apex_O2", "deepspeed_fp16"):
    case(in_16_bits, applies=PRECISIONS[_name].runs_on, **{_name: {"precision": _name}})


@case(
    applies=only("fairscale-fsdp"),
    devices=("simulated", "gpu"),
    cuda=True,
    offloaded=dict(configs=[FairscaleFSDPConfig(move_params_to_cpu=True)]),
)
@case(plain=dict(configs=None))
def a_frozen_bf16_base_stays_so(job, configs):
    own, model = job.model(Adapted).eval(), job.model(Adapted).eval()
    s, windows = job.stoke(own, configs=configs), job.windows([1] * 2)
    job.train(s, windows)
    job.plain(model, windows, mse_by_rank)
    got, expected = job.weights(s), {k: v.cpu() for k, v in model.state_dict().items()}
    assert_close(dict(got), expected, atol=TOLERANCE, rtol=0)
    assert {p.dtype for p in own.base.parameters()} == {BF16}
    s.save(job.folder)
    job.train(s, windows)
    s.load(job.folder)
    with s.unsharded() as module:
        assert_close(module.base.head.weight, model.base.head.weight, rtol=0, atol=0)


class Casting(nn.Module):
    """A block that names its type, and uses its weight outside any layer."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
        self.widen = lambda x: x

    def forward(self, x):
        x = self.linear(self.widen(x.to(BF16)))
        return (x + self.widen(x.bfloat16()) @ self.weight).to(BF16)


def casting():
    net = Net()
    net.blocks = nn.ModuleList([Casting(), Casting()])
    return net.bfloat16()


@case(applies=only("single"), compiled=dict(compile={"backend": "aot_eager"}))
@case(applies=sharded_or_any, checkpointed=dict(activation_checkpointing=True))
def a_model_that_casts_to_its_old_type(job, **options):
    with widened():
        s = job.stoke(job.model(casting), **options)
    model, windows = job.model(casting).float(), job.windows([1])
    for block in model.blocks:
        block.widen = torch.Tensor.float
    model.head.register_forward_pre_hook(lambda layer, args: args[0].float())
    job.train(s, windows)
    job.plain(model, windows, mse_by_rank)
    expected = {key: value.cpu() for key, value in model.state_dict().items()}
    assert_close(dict(job.weights(s)), expected, atol=TOLERANCE, rtol=0)


def llama():
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=19, num_hidden_layers=2, pad_token_id=0, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=BF16)


@case(applies=only("single", "fsdp2", "deepspeed-zero3"))
def a_bf16_llama(job):
    def loss(model, x, y, rank):
        ids = (x.abs() * 100).long() % 18 + 1
        return model(input_ids=ids, labels=ids).loss

    with widened():
        s = job.stoke(job.model(llama))
    model, windows = job.model(llama).float(), job.windows([1] * 2)
    job.train(s, windows, loss)
    job.plain(model, windows, loss)
    job.same_weights(s, model)
    prompt = job.samples(8)[0].T[None].bfloat16()
    with s.unsharded() as module:
        tokens = module.generate(inputs_embeds=prompt, max_new_tokens=2)
    assert torch.equal(tokens, model.generate(inputs_embeds=prompt.float(), max_new_tokens=2))
    for precision in ("bf16", "fp16"):
        s = job.stoke(job.model(llama), precision=precision, configs=scale_of(precision, 8))
        assert all(job.train(s, windows[:1], loss))


@case(applies=sharded_or_any)
def a_bf16_model_on_meta(job):
    def build():
        net = nn.Sequential(Net(), nn.BatchNorm1d(OUTPUTS)).bfloat16().eval()
        net[0].embed.requires_grad_(False)
        return net

    with torch.device("meta"):
        own = build()
    with widened():
        s = job.stoke(own)
    model, windows = build().float(), job.windows([1] * 2)
    model.load_state_dict(job.weights(s))
    job.train(s, windows)
    job.plain(model, windows)
    job.same_weights(s, model)


@case(applies=lambda backend: sharded_or_any(backend) or backend.name == "deepspeed-zero1")
def an_optimizer_with_bf16_state(job):
    own = job.model().bfloat16()
    optimizer = adamw_in_groups(own)
    loss = own(job.samples(4)[0].cpu().bfloat16()).square().mean()
    loss.backward()
    optimizer.step()
    model, state = copy.deepcopy(own).float(), copy.deepcopy(optimizer.state_dict())

    def continued(model):
        optimizer = adamw_in_groups(model)
        optimizer.load_state_dict(state)
        return optimizer

    with widened():
        s = job.stoke(own, optimizer)
    windows = job.windows([1] * 2)
    job.train(s, windows)
    job.plain(model, windows, optimizer=continued)
    job.same_weights(s, model)
