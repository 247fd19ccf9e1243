"""`unsharded(write=True)` shows the masters, and gives all ranks rank 0's edits."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from contract.cases_gradients import norms_of
from contract.cases_precision import SCALED, for_each, scale_of
from contract.job import TOLERANCE, adamw_in_groups, distance, sgd
from contract.models import OUTPUTS, WIDTH, Net, Tied, partly_frozen
from contract.registry import case, only
from stoke_like import ClipGradNormConfig, FairscaleOSSConfig, Stoke


class Shifted(Tied):
    def __init__(self):
        super().__init__()
        self.embed.bias.requires_grad_(False)
        self.register_buffer("shift", torch.zeros(OUTPUTS))
        self.register_buffer("gain", torch.ones(OUTPUTS), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.gain + self.shift


def edit(module):
    """One edit by each means."""
    module.embed.weight.mul_(0.9)
    module.embed.bias.data += 0.1
    module.after.weight.data = module.after.weight.data @ module.before.weight.data
    module.blocks[2].linear.weight[0].zero_()
    module.head.load_state_dict({k: v.flip(0) for k, v in module.head.state_dict().items()})
    module.shift += 0.2
    module.gain.mul_(1.1)


@case(cuda=True, on_three=True)
def rank_0_rewrites_the_model(job):
    """Between updates and in mid-window, with a skipped update and a resume on another backend."""
    clip, windows = ClipGradNormConfig(0.5, 2.0), job.windows([2] * 4)
    options = {"grad_accum_steps": 2, "grad_clip": clip, "skip_nonfinite": True}
    s, plain = job.stoke(job.model(Shifted), **options), job.model(Shifted).to(job.device)
    optimizer = sgd(plain)

    def rewrite():
        with s.unsharded(write=True) as module:
            if job.rank == 0:
                edit(module)
            else:
                module.head.bias.fill_(7.0)
        with torch.no_grad():
            edit(plain)

    def train(s, window, between=lambda: None):
        optimizer.zero_grad()
        for number, batches in enumerate(window):
            if number:
                between()
            x, y = batches[job.rank]
            s.backward(F.mse_loss(s.model(x), y))
            result = s.step(norms=True)
            x, y = map(torch.cat, zip(*batches, strict=True))
            (F.mse_loss(plain(x), y) / 2).backward()
        trained = {name: p for name, p in plain.named_parameters() if p.requires_grad}
        gradients = norms_of({name: p.grad for name, p in trained.items()})
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        assert result and result.grad_norms == pytest.approx(gradients, rel=0, abs=TOLERANCE)
        assert result.weight_norms == pytest.approx(norms_of(trained), rel=0, abs=TOLERANCE)

    train(s, windows[0])
    rewrite()
    for x, _ in (batches[job.rank] for batches in windows[1]):
        s.backward(s.model(x).sum() * math.inf)
        result = s.step(norms=True)
    assert result.skipped and not math.isfinite(result.grad_norms["head.weight"])
    s.eval()
    assert not s.model_access.head.training
    s.train()
    train(s, windows[2], rewrite)
    job.same_weights(s, plain)
    s.save(job.folder)
    s.close()
    other, fresh = {"single": "single", "ddp": "fsdp2"}.get(job.backend, "ddp"), job.model(Shifted)
    fresh.gain.copy_(plain.gain)
    with Stoke(fresh, sgd, None, 4, backend=other, verbose=False, **options) as resumed:
        resumed.resume(job.folder)
        train(resumed, windows[3])
        job.same_weights(resumed, plain)


@for_each(["bf16", *SCALED])
def rewriting_has_full_precision(job, precision):
    options = {"precision": precision, "configs": scale_of(precision, 4)}
    s = job.stoke(job.model(partly_frozen), adamw_in_groups, **options)
    assert all(job.train(s, job.windows([1])))
    expected, (x, _) = job.weights(s), job.samples(3)
    moments = [v.clone() for state in s.optimizer.state.values() for v in state.values()]
    with s.unsharded(write=True) as module:
        assert distance(module.state_dict(), expected) == 0
        assert module.head.weight.dtype == torch.float32
        if job.rank == 0:
            module.head.weight.add_(1e-6)
            module.head.bias.data = module.head.bias.data + 1
            inside = s.model(x)
    expected["head.weight"] += 1e-6
    expected["head.bias"] += 1
    assert distance(job.weights(s), expected) == 0
    now = [v for state in s.optimizer.state.values() for v in state.values()]
    assert all(map(torch.equal, moments, now))
    with torch.no_grad():
        after = s.model(x)
    torch.testing.assert_close(
        after, s.broadcast(inside if job.rank == 0 else None), atol=0.05, rtol=0
    )
    assert all(job.train(s, job.windows([1])))


@for_each(["bf16", "apex_O2", "deepspeed_fp16"])
def rewriting_leaves_the_training_as_it_was(job, precision):
    """Blocks without an edit, also in mid-window, must cut off no hook and round nothing."""
    options = {"precision": precision, "configs": scale_of(precision, 4), "grad_accum_steps": 2}
    first, second = job.stoke(**options), job.stoke(**options)
    for batches in (batches for window in job.windows([2] * 2) for batches in window):
        x, y = batches[job.rank]
        for s in (first, second):
            s.backward(F.mse_loss(s.model(x).float(), y))
            s.step()
        expected = job.weights(first)
        with second.unsharded(write=True) as module:
            assert distance(module.state_dict(), expected) == 0
    assert second.optimizer_steps == 2 and distance(job.weights(second), expected) == 0


@case(
    applies=only("ddp", "fsdp2", "fairscale-fsdp", "deepspeed-zero3"),
    fp32=dict(precision="fp32"),
    bf16=dict(precision="bf16"),
)
def rewriting_through_earlier_references(job, precision):
    own = job.model()
    before = own.embed.weight
    s = job.stoke(own, precision=precision)
    after, data, expected = own.head.weight, own.head.bias.data, job.weights(s)
    with s.unsharded(write=True):
        # Under fsdp2 these two are DTensors, which all ranks use together.
        if job.rank == 0 or job.backend == "fsdp2":
            after.mul_(2)
            data.zero_()
        if job.rank == 0:
            before.mul_(2)
    for key, factor in {"embed.weight": 2, "head.weight": 2, "head.bias": 0}.items():
        expected[key] *= factor
    assert distance(job.weights(s), expected) == 0 and all(job.train(s, job.windows([1])))


@case(applies=only("fairscale-oss"))
def rewriting_weights_that_travel_in_16_bits(job):
    s = job.stoke(configs=[FairscaleOSSConfig(broadcast_fp16=True)])
    job.train(s, job.windows([1]))
    expected = job.weights(s)
    with s.unsharded(write=True) as module:
        assert distance(module.state_dict(), expected) == 0
    assert distance(job.weights(s), expected) == 0


@case(applies=only("ddp", "fsdp2", "deepspeed-zero3"), devices=("cpu",))
def rank_0_merges_an_adapter(job):
    import peft

    def build():
        config = peft.LoraConfig(r=2, target_modules=["head"], init_lora_weights=False)
        return peft.get_peft_model(Net(), config)

    s, plain = job.stoke(job.model(build), precision="bf16"), job.model(build)
    with s.unsharded(write=True) as module:
        if job.rank == 0:
            module.merge_adapter()
    plain.merge_adapter()
    job.same_weights(s, plain)


@case(cuda=True)
def an_edit_without_write_outlives_an_exception(job):
    s, plain = job.stoke(), job.model().to(job.device)
    with pytest.raises(KeyError), s.unsharded() as module:
        module.head.weight.mul_(2)
        raise KeyError("the script's own")
    plain.head.weight.data.mul_(2)
    job.same_weights(s, plain)


@case(cuda=True)
def rewriting_with_new_parameters_and_errors(job):
    s, plain, windows = job.stoke(), job.model(seed=1).to(job.device), job.windows([1] * 2)
    with s.unsharded(write=True) as module:
        if job.rank == 0:
            module.load_state_dict(job.model(seed=1).to(job.device).state_dict(), assign=True)
        job.same_weights(s, plain)
    try:
        with s.unsharded(write=True) as module:
            if job.rank == 0:
                module.head.bias.zero_()
                raise KeyError("the script's own")
    except KeyError:
        assert job.rank == 0
    with job.refused("head.weight", "undone"), s.unsharded(write=True) as module:
        if job.rank == 0:
            module.head.weight = nn.Parameter(torch.zeros(OUTPUTS + 1, WIDTH))
    nn.init.zeros_(plain.head.bias)
    job.train(s, windows)
    job.plain(plain, windows)
    job.same_weights(s, plain)


@case
def train_and_eval_set_the_mode(job):
    s = job.stoke(model := job.model(Net))
    s.eval()
    assert not any(layer.training for layer in model.modules())
    s.train()
    assert all(layer.training for layer in model.modules())
