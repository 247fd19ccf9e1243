"""Data on a mesh: the ranks of a group get one batch, and all else goes by the data ranks."""

import json
import random

import numpy as np
import torch
from torch.utils.data import DistributedSampler, IterableDataset

from contract.job import sgd
from contract.language_models import (
    VOCABULARY,
    language_model,
    padded,
    plain_on_text,
    tokens,
)
from contract.registry import MIXED_MESHES, case, only
from stoke_like import BucketedDistributedSampler
from stoke_like.runtime.nests import map_tensors

ON_DDP = {"applies": only("ddp")}
TEXTS = [1 + torch.arange(i, i + 4 + 5 * i % 7) % (VOCABULARY - 1) for i in range(13)]


def collate(texts):
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": labels}


def on_device(job, batch):
    return map_tensors(lambda tensor: tensor.to(job.device), batch)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(TEXTS)


@case(meshes=MIXED_MESHES, cuda=True, indexed=dict(data=TEXTS))
@case(meshes=("tensor2",), **ON_DDP, streamed=dict(data=Stream()))
def a_loader_on_a_mesh(job, data):
    s = job.stoke(job.model(language_model), batch_size_per_device=2, global_batch_size=8)
    assert (s.grad_accum, s.effective_batch_size) == (4 // job.data_world, 8)
    seen = []
    for batch in s.DataLoader(data, collate_fn=collate):
        s.backward(s.model(**batch).loss, weight=tokens(batch))
        seen += s.gather(batch["input_ids"][:, 0]).tolist()
        s.step()
    s.flush()
    assert sorted(seen) == [int(text[0]) for text in TEXTS]
    model = job.model(language_model)
    windows = [[[on_device(job, collate(TEXTS[i : i + 8]))]] for i in (0, 8)]
    plain_on_text(job, model, windows)
    job.same_weights(s, model)


@case(meshes=("tensor2", "context2"), **ON_DDP)
def collectives_go_by_the_data_ranks(job):
    s = job.stoke(job.model(language_model))
    s.log_to(job.folder)
    s.log({"place": s.data_rank})
    assert s.all_reduce(1, "sum") == 2 and s.gather([f"{s.data_rank}"]) == ["0", "1"]
    assert (s.rank, s.world_size, s.broadcast(s.rank, 3)) == (job.rank, 4, 3)
    s.close()
    if job.rank == 0:
        assert json.loads((job.folder / "metrics.jsonl").read_text())["place"] == 0.5


@case(meshes=("tensor2", "context2"), **ON_DDP)
def a_differentiable_gather_on_a_mesh(job):
    def loss_of(features):
        return torch.nn.functional.cross_entropy(features @ features.T, targets)

    targets = torch.arange(4, device=job.device).roll(1)
    ids = [padded(seed)["input_ids"].to(job.device) for seed in range(2)]
    s = job.stoke(job.model(language_model), batch_size_per_device=2)
    s.backward(loss_of(s.gather(s.model(ids[s.data_rank]).logits.mean(1) / 4, grad=True)))
    s.step()
    model = job.model(language_model).to(job.device)
    loss_of(model(torch.cat(ids)).logits.mean(1) / 4).backward()
    sgd(model).step()
    job.same_weights(s, model)


class Augmented:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        drawn = [random.randrange(1, 9), np.random.randint(1, 9), int(torch.randint(1, 9, ()))]
        return torch.tensor([*drawn, *drawn, 1 + index])


@case(meshes=("tensor2",), **ON_DDP, cuda=True, here=dict(workers=0))
@case(meshes=("tensor2",), **ON_DDP, devices=("cpu",), in_workers=dict(workers=1))
def a_group_augments_alike_without_a_seed(job, workers):
    model = job.model(language_model)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(job.rank)
    s, rows = job.stoke(model, batch_size_per_device=2), []
    for batch in s.DataLoader(Augmented(), True, collate_fn=collate, num_workers=workers):
        s.backward(s.model(**batch).loss)
        s.step()
        rows += batch["input_ids"][:, :3].tolist()
    of_ranks = [s.broadcast(rows, rank) for rank in range(4)]
    assert of_ranks[0] == of_ranks[1] != of_ranks[2] == of_ranks[3]


@case(meshes=("tensor2", "context2"), **ON_DDP, cuda=True)
def a_draw_on_one_rank_does_not_part_a_group(job):
    s = job.stoke(job.model(lambda: language_model(attention_dropout=0.3)), seed=1)
    batch = on_device(job, padded(s.data_rank))
    for _ in range(2):
        if job.rank % 2:
            torch.rand(3), torch.rand(3, device=job.device), random.random(), np.random.rand()
        s.backward(s.model(**batch).loss)
        s.step()
        drawn = float(torch.rand((), device=job.device)), random.random(), np.random.rand()
        of_ranks = [s.broadcast(drawn, rank) for rank in range(4)]
        assert of_ranks[0] == of_ranks[1] != of_ranks[2] == of_ranks[3]


def one_token_differs(rank):
    batch = padded(0)
    batch["input_ids"][1, 3] = 1 + rank
    return batch


@case(
    meshes=("tensor2_context2",),
    **ON_DDP,
    cuda=["values"],
    values=dict(batch=one_token_differs),
    lengths=dict(batch=lambda rank: padded(0, length=8 + rank // 3)),
    numbers=dict(batch=lambda rank: padded(0) | {"num_items_in_batch": 10 + rank}),
)
def different_inputs_in_a_group(job, batch):
    s = job.stoke(job.model(language_model))
    with job.refused("different inputs", "data_rank"):
        s.model(**on_device(job, batch(job.rank)))


@case(meshes=("tensor2",), **ON_DDP, devices=("cpu",))
def different_inputs_to_a_part_of_the_model(job):
    """A cut embedding would add up their rows, and give the blocks the same wrong input."""
    inner = job.stoke(job.model(language_model)).model_access.model
    for layer in (inner, inner.embed_tokens):
        layer(padded(job.data_rank)["input_ids"])
        with job.refused("different inputs", "data_rank"):
            layer(padded(job.rank)["input_ids"])


@case(meshes=("tensor2",), **ON_DDP)
def samplers_on_a_mesh(job):
    s = job.stoke(job.model(language_model), batch_size_per_device=2)
    data = list(range(400))
    bucketed = BucketedDistributedSampler(data, 2, 2, data, "ddp", info_rank=-1)
    assert (bucketed.num_replicas, bucketed.rank) == (2, s.data_rank)
    own = DistributedSampler(data, s.data_world_size, s.data_rank)
    for sampler in (bucketed, own):
        loader = s.DataLoader(data, sampler=sampler)
        assert (
            sorted(s.all_reduce(torch.cat(list(loader)).bincount(minlength=400), "sum"))
            == [1] * 400
        )
    with job.refused("sampler divides the data among all 4 ranks", "s.data_world_size"):
        s.DataLoader(data, sampler=DistributedSampler(data))
