"""The chunked loss, and a sharded reference model."""

import copy
import gc
import re
import warnings

import pytest
import torch
from harness.commands import ROOT
from samples.language_models import VOCABULARY, CappedAndTied, batch, causal, with_lora
from torch import nn

from contract.job import distance, sgd
from contract.models import INPUTS, WIDTH, Net, Normed, Routed, Tied
from contract.registry import ANY_BACKEND, case, only
from stoke_like import AMPConfig, FSDP2Config


def sharding_or_any(backend):
    return backend.stage == 3 or ANY_BACKEND(backend)


def adapted_head():
    with warnings.catch_warnings(action="ignore"):
        return with_lora(causal("phi"))


def micro_batches(job, update):
    """Two for each rank, of different sizes. One has no label at all."""
    batches = [
        [batch(1 + rank, 5 + 3 * step, 10 * update + step, job.device) for rank in range(job.world)]
        for step in range(2)
    ]
    batches[1 - update][-1]["labels"].fill_(-100)
    return batches


def tokens(inputs):
    return int((inputs["labels"][:, 1:] != -100).sum())


def trained(job, build, **options):
    s = job.stoke(job.model(build), grad_accum_steps=2, **options)
    for update in range(2):
        for batches in micro_batches(job, update):
            output = s.model(**batches[job.rank])
            assert (output.logits is None) == options["chunked_loss"]
            s.backward(output.loss, weight=tokens(batches[job.rank]))
            result = s.step()
        assert result
    return s


@case(
    applies=lambda b: b.stage == 3, adapted=dict(build=adapted_head, activation_checkpointing=True)
)
@case(applies=only("fsdp2"), unit=dict(build=causal, configs=[FSDP2Config(wrap=["lm_head"])]))
@case(cuda=True, tied=dict(build=CappedAndTied))
def a_chunked_loss(job, build, **options):
    s = trained(job, build, chunked_loss=True, **options)
    model = job.model(build).to(job.device)
    optimizer = sgd(model)
    for update in range(2):
        parts = [part for batches in micro_batches(job, update) for part in batches if tokens(part)]
        optimizer.zero_grad()
        (sum(model(**p).loss * tokens(p) for p in parts) / sum(map(tokens, parts))).backward()
        optimizer.step()
    job.same_weights(s, model)
    inputs = batch(2, 4 + job.rank, device=job.device)
    with torch.no_grad():
        torch.testing.assert_close(s.model(**inputs).loss, model(**inputs).loss)
        logits = s.model(inputs["input_ids"]).logits
        torch.testing.assert_close(logits, model(**inputs).logits, atol=1e-4, rtol=0)


@case(cuda=True, applies=sharding_or_any, bf16=dict(precision="bf16"), fp16=dict(precision="fp16"))
def a_chunked_loss_in_16_bits(job, precision):
    options = {"precision": precision, "configs": [AMPConfig(init_scale=2.0**10)]}
    chunked, whole = (
        job.weights(trained(job, CappedAndTied, chunked_loss=flag, **options))
        for flag in (True, False)
    )
    moved = distance(whole, job.model(CappedAndTied).state_dict())
    assert distance(chunked, whole) < {"bf16": 0.05, "fp16": 0.01}[precision] * moved


@case(applies=only("ddp"))
def ranks_that_differ_in_chunked_loss(job):
    with job.refused("chunked_loss is True on rank 0"):
        job.stoke(job.model(causal), chunked_loss=job.rank == 0)


def bytes_of_tensors():
    """The memory of all tensors in this process."""
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)]
    storages = [t.untyped_storage() for t in tensors if t.layout == torch.strided]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


@case(cuda=True, on_three=True)
def a_sharded_teacher(job):
    teacher = job.model(Tied, seed=5).to(job.device).requires_grad_(False)
    s = job.stoke()
    # Like any frozen model, it takes rank 0's weights.
    sharded = s.add_frozen(job.model(Tied, seed=5 + job.rank), shard=True)

    def loss_from(model):
        return lambda student, x, y, rank: (student(x) - model(x)).square().mean()

    windows, plain = job.windows([1, 1]), job.model()
    job.train(s, windows, loss_from(sharded))
    job.plain(plain, windows, loss_from(teacher))
    job.same_weights(s, plain)
    torch.testing.assert_close(sharded.module.state_dict(), teacher.state_dict(), atol=0, rtol=0)


@case(applies=only("ddp"), on_three=True)
def a_sharded_teacher_takes_its_share_of_memory(job):
    s, before, seen = job.stoke(), bytes_of_tensors(), []
    teacher = Net(width=128, blocks=12)
    size = sum(p.nbytes for p in teacher.parameters())
    teacher.blocks[7].linear.register_forward_hook(lambda *_: seen.append(bytes_of_tensors()))
    s.add_frozen(teacher, shard=True)(job.samples(2)[0])
    assert (bytes_of_tensors() - before) / size == pytest.approx(1 / job.world, abs=0.02)
    assert (seen[0] - before) / size == pytest.approx(1 / job.world + 1 / 12, abs=0.02)
    s.close()
    assert (bytes_of_tensors() - before) / size < 0.02


class Unusual(Normed):
    """It reads weights outside their layers, writes to one, and has several types."""

    def __init__(self):
        super().__init__()
        self.recurrent = nn.RNN(WIDTH, WIDTH)
        self.table = nn.Embedding(3, WIDTH, max_norm=0.5)
        self.scale = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))
        self.nothing = nn.Parameter(torch.empty(0))
        self.kept = [self.blocks[1].linear.weight]

    def forward(self, x):
        x = nn.functional.linear(self.features(x), self.blocks[0].linear.weight) @ self.kept[0].T
        x = self.recurrent(x + self.table(x[:, 0].gt(0).long()))[0]
        return self.head(self.norm(self.blocks[1].norm(x)) + self.shift) * self.scale


@case(applies=only("fsdp2", "deepspeed-zero3"), fp32=dict(), bf16=dict(precision="bf16"))
def an_unusual_sharded_teacher(job, **options):
    s, (x, _) = job.stoke(**options), job.samples(4, seed=job.rank)
    whole, sharded = (s.add_frozen(job.model(Unusual), shard=flag) for flag in (False, True))
    with torch.inference_mode():
        torch.testing.assert_close(sharded(x), whole(x))
    torch.testing.assert_close(sharded(x), whole(x))
    # A gradient through it, after its parameters have been released.
    features = torch.ones(2, WIDTH, device=job.device, requires_grad=True)
    ours, expected = (
        torch.autograd.grad(m.head(features).sum(), features) for m in (sharded, whole)
    )
    torch.testing.assert_close(ours, expected)


@case(applies=only("ddp"))
def reads_and_edits_of_a_sharded_teacher(job):
    s, (x, _) = job.stoke(), job.samples(4)
    sharded, other = (
        s.add_frozen(job.model(Routed), shard=True),
        job.model(Routed, 1).to(job.device),
    )
    sharded.module.load_state_dict(other.state_dict())
    route = "a0b"[: 3 * job.rank]
    torch.testing.assert_close(sharded(x, route), other(x, route))
    weight = sharded.embed.weight
    assert weight.shape == (WIDTH, INPUTS) and weight.norm() == other.embed.weight.norm()
    assert torch.equal(copy.deepcopy(weight), other.embed.weight)
    with job.refused("'embed.weight' differs between the ranks"):
        weight.add_(job.rank)
    with job.refused("'embed.weight' differs between the ranks"):
        weight.data = torch.full_like(other.embed.weight, job.rank)
    weight.data = 2 * other.embed.weight.detach()
    assert torch.equal(weight.lerp_(other.embed.weight.detach(), 1.0), other.embed.weight)
    with job.refused("only a copy"):
        weight.data[0].zero_()
    with job.refused("cannot be copied"):
        copy.deepcopy(sharded)
    with job.refused("already sharded"):
        job.stoke(sharded.module.requires_grad_())
    with job.refused("own device"):
        s.add_frozen(Net(), "meta", shard=True)
    sharing = Net()
    sharing.head.weight = s.model_access.head.weight
    with job.refused("'head.weight' is also a parameter of the trained model"):
        s.add_frozen(sharing, shard=True)
    assert sharing.head.weight.requires_grad
    with job.refused("different models"):
        s.add_frozen(Net(blocks=2 + job.rank), shard=True)
    s.close()
    with job.refused("closed"):
        sharded(x)


@case(applies=only("ddp"))
def a_sharded_teacher_that_one_rank_calls(job):
    s = job.stoke()
    first, second = (s.add_frozen(Net(), shard=True) for _ in range(2))
    with job.refused("a call of sharded frozen model", "barrier"):
        s.barrier() if job.rank else first(job.samples(1)[0])
    with job.refused("disagree"):
        (first if job.rank else second)(job.samples(1)[0])


@case(applies=only("fsdp2"))
def a_sharded_teacher_generates_texts_of_different_lengths(job):
    sharded = job.stoke().add_frozen(job.model(causal), shard=True)
    prompt = batch(1, seed=job.rank, device=job.device)["input_ids"]
    options = {"max_new_tokens": 2 + 2 * job.rank, "eos_token_id": None}
    expected = job.model(causal).to(job.device).generate(prompt, **options)
    assert torch.equal(sharded.generate(prompt, **options), expected)


@case(applies=only("single", "fsdp2"))
def the_manuals_recipe_for_dpo(job):
    page = (ROOT / "docs" / "language-models.md").read_text()
    (recipe,) = re.findall(r"(?s)```python\n(.*?)```", page.partition("## DPO")[2])
    # Only the backend and the optimizer differ from the page.
    recipe = recipe.replace(
        "Stoke(model, torch.optim.AdamW(model.parameters(), 1e-6)", "stoke(model"
    )
    generator = torch.Generator().manual_seed(0)

    def text(length):
        return torch.randint(2, VOCABULARY, (length,), generator=generator).tolist()

    pairs = [
        {"prompt": text(1 + i % 3), "chosen": text(1 + i % 4), "rejected": text(3 - i % 2)}
        for i in range(2 * job.world + 1)
    ]
    if job.rank == 0:
        job.model(causal).save_pretrained(job.folder)
    job.stoke().barrier()
    exec(recipe, script := {"stoke": job.stoke, "name": job.folder, "pairs": pairs})

    def likelihood(model, prompt, answer):
        ids = torch.tensor([prompt + answer], device=job.device)
        logits = model(ids).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    def loss(pair):
        chosen, rejected = (
            likelihood(model, pair["prompt"], pair[key])
            - likelihood(reference, pair["prompt"], pair[key]).detach()
            for key in ("chosen", "rejected")
        )
        return -nn.functional.logsigmoid(0.1 * (chosen - rejected))

    model, reference = (job.model(causal).to(job.device) for _ in range(2))
    optimizer = sgd(model)
    for window in (pairs[:-1], pairs[-1:]):
        optimizer.zero_grad()
        torch.stack([loss(pair) for pair in window]).mean().backward()
        optimizer.step()
    job.same_weights(script["s"], model)
