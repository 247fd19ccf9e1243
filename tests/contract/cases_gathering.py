"""`gather` with padding and gradients, and loaders with a batch size of their own."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import stoke_like as sl
from contract.cases_averages import on_another_backend
from contract.cases_precision import scale_of
from contract.cases_update import small_buckets
from contract.job import BATCH, distance, sgd
from contract.models import OUTPUTS, Net
from contract.registry import case, only

CLIP = sl.ClipGradNormConfig(2.0)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = Net(), nn.Linear(OUTPUTS, OUTPUTS)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, y):
        return {"image": self.image(x), "text": self.text(y)}, self.scale.exp()


def contrastive(image, text, scale, first=0):
    logits = scale * F.normalize(image.float()) @ F.normalize(text.float()).T
    return F.cross_entropy(logits, torch.arange(first, first + len(logits), device=logits.device))


def plain_contrastive(job, x, y, size, accumulation):
    """One process with batches of `size`, each of which weighs its samples."""
    model = job.model(TwoTowers).to(job.device)
    optimizer = sgd(model)
    for xs, ys in zip(*(t.split(size * accumulation) for t in (x, y)), strict=True):
        optimizer.zero_grad()
        for batch in zip(xs.split(size), ys.split(size), strict=True):
            features, scale = model(*batch)
            of_odd_ranks = torch.arange(len(batch[0]), device=job.device) // 3 % 2
            features["text"][:, -1] *= 1 - of_odd_ranks
            (contrastive(**features, scale=scale) * len(batch[0]) / len(xs)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP.max_norm)
        optimizer.step()
    return model


def micro_step(job, s, batch, *, own_rows=False, factor=1.0):
    """Odd ranks have narrower text features, which the gather pads."""
    features, scale = s.model(*batch)
    features["text"] = features["text"][:, : OUTPUTS - job.rank % 2]
    if own_rows:
        text = s.gather(features["text"], pad=0, grad=True)
        image = features["image"][: 0 if s.is_filler else None]
        s.backward(contrastive(image, text, scale, 3 * job.rank) * factor)
    else:
        s.backward(contrastive(**s.gather(features, pad=0, grad=True), scale=scale) * factor)
    return s.step()


def pairs(job, last):
    """Five whole micro-steps of 3 samples a rank, which is not the Stoke's size, and a last one."""
    x, y = job.samples(5 * 3 * job.world + last)
    return TensorDataset(x.cpu(), y.cpu()), plain_contrastive(job, x, y, 3 * job.world, 2)


def train_contrastive(job, last, *, own_rows=False, **options):
    data, model = pairs(job, last)
    s = job.stoke(job.model(TwoTowers), grad_accum_steps=2, grad_clip=CLIP, **options)
    for batch in s.DataLoader(data, batch_size=3):
        micro_step(job, s, batch, own_rows=own_rows)
    assert s.optimizer_steps == 3
    return s, model


@case(cuda=True, on_three=True)
def a_contrastive_loss_through_a_skip_a_resume_and_fillers(job):
    options = {"grad_accum_steps": 2, "grad_clip": CLIP, "skip_nonfinite": True}
    s = job.stoke(job.model(TwoTowers), configs=small_buckets(), **options)
    there = on_another_backend(job, job.model(TwoTowers, seed=1), sgd, **options)
    results = [micro_step(job, s, job.samples(3), factor=math.inf) for _ in range(2)]
    assert results[1].skipped
    data, model = pairs(job, 2)
    loaders = {each: each.DataLoader(data, batch_size=3) for each in (s, there)}
    for each, steps in ((s, 1), (there, 2), (s, 3)):
        each.resume(job.folder)
        for step, batch in enumerate(loaders[each], 1):
            micro_step(job, each, batch)
            if step == steps:
                each.save(job.folder)
                break
    assert s.optimizer_steps == 3
    job.same_weights(s, model)


@case
def a_contrastive_loss_of_own_rows_with_fillers(job):
    job.same_weights(*train_contrastive(job, 2, own_rows=True, configs=small_buckets()))


@case(applies=only("ddp", "fsdp2"), whole=dict(own_rows=False), own_rows=dict(own_rows=True))
def a_contrastive_loss_on_unequal_rows(job, own_rows):
    job.same_weights(*train_contrastive(job, 3 * job.world - 2, own_rows=own_rows))


@case(applies=only("ddp", "fsdp2", "deepspeed-zero2"), cuda=True)
def a_contrastive_loss_under_a_loss_scale(job):
    s, model = train_contrastive(job, 2, precision="fp16", configs=scale_of("fp16", 8))
    moved = distance(model.state_dict(), job.model(TwoTowers).state_dict())
    assert distance(job.weights(s), model.state_dict()) < 0.01 * moved


@case(applies=only("ddp", "fsdp2"))
def fillers_are_told_by_the_graph_of_what_is_gathered(job):
    """The loop draws a filler before it gathers, and then has one beside a real batch."""
    s, whole = job.stoke(), BATCH * job.world
    short, long = (s.DataLoader(job.samples(n)[0].cpu()) for n in (whole + 1, 2 * whole))
    batches = iter(short)
    output = s.model(next(batches)).tanh()
    last = next(batches)
    joined = s.gather(output, grad=True)
    assert len(joined) == whole
    s.backward(joined.square().mean())
    assert s.step()
    outputs = [s.model(x).tanh() for x in (last, next(iter(long)))]
    assert [len(part) for part in s.gather(outputs, grad=True)] == [1, whole]


@case(applies=only("ddp", "deepspeed-zero2", "fsdp2"))
def rows_of_a_rank_without_weight_still_get_the_others_gradients(job):
    """Rank 0 has no labels, so its loss is a mean of nothing. Its samples are still negatives."""
    s, model = job.stoke(), job.model().to(job.device)

    def loss(own, everyones, rank):
        labelled = own[: len(own) * bool(rank)]
        return (labelled @ everyones.T).logsumexp(1).sum() / len(labelled) + own.mean()

    xs = [job.samples(BATCH, rank)[0] for rank in range(job.world)]
    own = s.model(xs[job.rank])
    s.backward(loss(own, s.gather(own, grad=True), job.rank), weight=bool(job.rank) * BATCH)
    assert s.step()
    outputs = [model(x) for x in xs]
    losses = [loss(outputs[rank], torch.cat(outputs), rank) for rank in range(1, job.world)]
    (sum(losses) / len(losses)).backward()
    sgd(model).step()
    job.same_weights(s, model)


@case(cuda=True, on_three=True)
def gathering_with_padding_and_gradients(job):
    def part(rank):
        shape = (rank + 1, 2 + rank, 4 - rank)
        return torch.arange(math.prod(shape), device=job.device).view(shape) + 1.0

    s, own, ranks = job.stoke(), part(job.rank).requires_grad_(), range(job.world)
    padded = [F.pad(part(r), (0, r, 0, job.world - 1 - r), value=-1) for r in ranks]
    nest = {"x": own, "ids": [own.detach().long()], "name": [f"n{job.rank}"] * len(own)}
    joined = s.gather(nest, pad=-1, grad=True)
    assert torch.equal(joined["x"], torch.cat(padded))
    assert torch.equal(joined["ids"][0], torch.cat(padded).long())
    assert joined["name"] == [f"n{r}" for r in ranks for _ in range(r + 1)]
    (gradient,) = torch.autograd.grad(joined["x"].square().sum() * (job.rank + 1), own)
    assert torch.equal(gradient, 2 * own * sum(r + 1 for r in ranks))

    assert not s.gather(own, pad=0).requires_grad
    with torch.no_grad():
        assert not s.gather(own, pad=0, grad=True).requires_grad
    # A rank with nothing to give need not have the others' shape, nor a graph.
    lone = s.gather(own if s.is_main else torch.zeros(0, dtype=torch.long), grad=True)
    lone.sum().backward()
    assert own.grad.eq(job.world).all() if s.is_main else own.grad is None


@case(applies=only("ddp", "fsdp2"))
def padding_leaves_fillers_out_and_refuses_what_cannot_be_joined(job):
    model = job.model()
    s = job.stoke(model)
    for batch in s.DataLoader(range(2), batch_size=2):
        assert s.gather(batch[:, None].repeat(1, 3 + job.rank), pad=0).shape == (2, 3)
    wide = torch.ones(1, 1 + job.rank)
    with pytest.raises(ValueError, match=r"torch\.bool, which cannot hold pad=-100"):
        s.gather({"ids": wide, "mask": wide.bool()}, pad=-100)
    with pytest.raises(TypeError, match="pad must be the number"):
        s.gather(wide, pad="<pad>")
    with job.refused("pass pad=0"):
        s.gather(wide)
    with job.refused("differ otherwise"):
        s.gather(torch.ones([1] * (job.rank + 1)), pad=0)
    with job.refused("create_graph"):
        leaf = torch.ones(2, requires_grad=True)
        torch.autograd.grad(s.gather(leaf, grad=True).square().sum(), leaf, create_graph=True)
    with job.refused_if(job.shards_parameters, "a sharded parameter", at="gather"):
        assert s.gather(model.head.bias, grad=True).requires_grad
    with job.refused("different values of batch_size"):
        s.DataLoader(range(8), batch_size=2 + job.rank)
    with job.refused(r"gather\(grad=True\)", r"gather\(\)"):
        s.gather(torch.ones(1), grad=s.is_main)
