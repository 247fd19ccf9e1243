"""The plan by which ranks exchange their pieces keeps the index small and the ranks' loads even."""

import json
import math

import pytest
import torch

from stoke_like import CheckpointError
from stoke_like.checkpoint.regrouping import Holding, Plan, holdings_of
from stoke_like.checkpoint.snapshot import RankSnapshot, in_files
from stoke_like.parallel.regions import Piece, Region, Span

TENSOR, WIDTH, INNER, VOCABULARY = 8, 4096, 11008, 32000
KINDS = ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq")


def llama_7b():
    """Each parameter's name and shape, and the dimension along which it is cut."""
    block = {f"self_attn.{x}_proj": ((WIDTH, WIDTH), int(x == "o")) for x in "qkvo"}
    block |= {f"mlp.{x}_proj": ((INNER, WIDTH), 0) for x in ("gate", "up")}
    block |= {"mlp.down_proj": ((WIDTH, INNER), 1)}
    block |= {f"{x}_layernorm": ((WIDTH,), None) for x in ("input", "post_attention")}
    layers = {f"model.layers.{n}.{name}": form for n in range(32) for name, form in block.items()}
    layers |= {"model.embed_tokens": ((VOCABULARY, WIDTH), None), "model.norm": ((WIDTH,), None)}
    layers |= {"lm_head": ((VOCABULARY, WIDTH), 0)}
    return {f"{name}.weight": form for name, form in layers.items()}


def snapshot_of(rank, shards):
    """What a rank adds of the weights and of Adam's state, on the meta device."""
    (shard, part), snapshot = divmod(rank, TENSOR), RankSnapshot(rank)
    for name, (shape, dim) in llama_7b().items():
        if dim is None and part:
            continue
        size = math.prod(shape) // shards // (1 if dim is None else TENSOR)
        region = Region(shard * size, size)
        if dim is not None:
            kept = Span(part * shape[dim] // TENSOR, shape[dim] // TENSOR)
            region = region.within(Piece(shape, dim, (kept,)))
        for kind in KINDS:
            snapshot.add(f"{kind}/{name}", shape, region, torch.empty(size, device="meta"))
    return snapshot


@pytest.mark.parametrize("shards", [1, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_the_index_of_a_7b_model_with_adam_at_tensor_size_8(shards):
    snapshots = [snapshot_of(rank, shards) for rank in range(TENSOR * shards)]
    plan, index = Plan([holdings_of(snapshot) for snapshot in snapshots]), {}
    for snapshot, regrouped in zip(snapshots, plan.files, strict=True):
        held = sum(values.nbytes for _, _, values in snapshot.scattered)
        assert sum(like.nbytes for file in regrouped for _, _, like in file) == held
        for number, file in enumerate([*regrouped, *in_files(snapshot.spans)]):
            name, offset = f"0123456789ab.rank{snapshot.rank}.{number}.safetensors", 0
            for key, start, like in file:
                runs = index.setdefault(key, snapshot.tensors[key] | {"runs": []})["runs"]
                runs.append([name, offset, start, len(like)])
                offset += like.nbytes
            assert offset <= 2**27
    for tensor in index.values():
        spans = sorted(run[2:] for run in tensor["runs"])
        assert [start + size for start, size in spans] == [
            *(start for start, _ in spans[1:]),
            math.prod(tensor["shape"]),
        ]
    count = sum(len(tensor["runs"]) for tensor in index.values())
    size = len(json.dumps(index, separators=(",", ":")))
    print(f"{len(snapshots)} ranks: {count} spans, {size / 1e6:.2f} MB")
    assert 6.7e9 < sum(math.prod(tensor["shape"]) for tensor in index.values()) / len(KINDS) < 6.8e9
    # One span for each row of each piece would be 6.3 million.
    assert count < 7000 * shards and size < 0.6e6 * shards


def test_only_a_gradient_may_lack_a_piece():
    region = Region(0, 6, Piece((3, 4), 1, (Span(2, 2),)))
    plan = Plan([[], [Holding("gradient/weight", (3, 4), torch.float32, region)]])
    assert plan.files[0] == [] and [(at, len(x)) for _, at, x in plan.files[1][0]] == [(0, 12)]
    with pytest.raises(CheckpointError, match="6 of the 12 elements of model/weight"):
        Plan([[], [Holding("model/weight", (3, 4), torch.float32, region)]])
