"""Each operation on a part gives one process's values and gradients, on three uneven ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness.ranks import forked, on_ranks

from stoke_like.cutting.context.layout import Layout
from stoke_like.cutting.context.part import Context, Part, as_part, as_plain, whole
from stoke_like.cutting.context.rules import rule_for
from stoke_like.parallel.communicator import Communicator

# The ranks get two, one and one positions. The width is the length, to mislead a rule that guesses.
BATCH, LENGTH, WIDTH = 2, 4, 4
attend = F.scaled_dot_product_attention


def table(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def heads(x, count):
    return (x[:, None] * table(count, 1, WIDTH)).tanh()


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


CUT = {
    "broadcast": lambda x: x * table(LENGTH, 1) + table(WIDTH) - table(3, 1, LENGTH, WIDTH),
    "whole first": lambda x: torch.where(table(LENGTH, WIDTH) > 0, 2**x, 1 - x),
    "in place": lambda x: F.relu(x.clone().mul_(table(LENGTH, 1)), inplace=True),
    "conversions": lambda x: x.double().to(x) + table(WIDTH).type_as(x) + (x > 0).float(),
    "maximum": lambda x: torch.max(x, table(LENGTH, 1)),
    "rows": lambda x: (x.view(-1, WIDTH) * table(BATCH * LENGTH, 1)).view_as(x),
    "all flat": lambda x: x.flatten() * table(x.numel()),
    "sequence first": lambda x: x.transpose(0, 1).reshape(-1, WIDTH) * table(BATCH * LENGTH, 1),
    "squeeze": lambda x: x[:1, None].squeeze() * table(LENGTH, 1),
    "permutations": lambda x: x.permute(2, 1, 0).mT.movedim(0, -1)[0].T * table(LENGTH),
    "slices": lambda x: x[1, : len(x[0]), None, ::2] + x[0, -LENGTH:, None, 1:3],
    "assignment": lambda x: written(x, (..., slice(2)), table(LENGTH, 2) * x[..., 2:]),
    "expand": lambda x: x[:, :, None].expand(3, -1, LENGTH, 2, -1).repeat(1, 2, 1, 1, 1),
    "reductions": lambda x: x.sum(0) + x.mean((0, 2))[:, None] + x.norm(dim=-1, keepdim=True),
    "top k": lambda x: x.topk(2).values + x.gather(2, x.max(2, keepdim=True).indices),
    "stack": lambda x: torch.stack([x, table(*x.shape)], 1).unbind(0)[1],
    "cat": lambda x: torch.cat([torch.empty(0), torch.cat(x.chunk(2, -1))], 1),
    "layers": lambda x: F.pad(F.layer_norm(F.linear(x, table(3, WIDTH)), [3]), (1, 0, 0, 0)),
    "interleave": lambda x: x.repeat_interleave(2, 0).index_select(2, torch.tensor([3, 0])),
    "addmm": lambda x: torch.addmm(table(3), x.view(-1, WIDTH), table(WIDTH, 3)),
    "scores": lambda x: torch.baddbmm(table(LENGTH, LENGTH), x, x.mT).softmax(-1) @ x,
    "columns": lambda x: table(3, WIDTH) @ x.mT,
    "einsum": lambda x: torch.einsum("...id,...jd,ij->...ji", x, x, table(LENGTH, LENGTH)),
    "even heads": lambda x: attend(*[heads(x, 6)] * 3, is_causal=True),
    "uneven heads": lambda x: attend(*[heads(x, 4)] * 3, is_causal=True, scale=2.0),
    "few heads": lambda x: attend(*[heads(x, 2)] * 3, is_causal=True),
    "groups": lambda x: attend(heads(x, 12), *[heads(x, 2)] * 2, is_causal=True, enable_gqa=True),
    "odd groups": lambda x: attend(heads(x, 4), *[heads(x, 2)] * 2, enable_gqa=True),
    "one key head": lambda x: attend(heads(x, 3), *[heads(x, 1)] * 2),
    "no heads": lambda x: attend(query=x, key=x, value=x, is_causal=True),
    "bias": lambda x: attend(*[heads(x, 3)] * 3, table(3, LENGTH, LENGTH)),
    "mask of keys": lambda x: attend(*[heads(x, 3)] * 3, (x[:, None, None, :, 0] > -1)),
    "other keys": lambda x: attend(x, *[table(BATCH, 7, WIDTH)] * 2, is_causal=True),
    "cut batch": lambda x: attend(*[heads(x.transpose(0, 1), 2)] * 3, is_causal=True),
    "written across": lambda x: written(x, (slice(None), 0), x[:, -1]),
    "routed": lambda x: torch.zeros_like(x).index_add_(1, torch.tensor([3, 3, 0, 1]), x),
}
GATHERED = {
    "sum": lambda x: x.sum(),
    "mean of positions": lambda x: x.mean(1),
    "shift": lambda x: x[:, 1:] - x[:, :-1],
    "roll": lambda x: x.roll(1, 1) + x.roll(1) + x.flip(0, 1),
    "running sum": lambda x: x.cumsum(-2),
    "triangle": lambda x: x.tril(),
    "chunks": lambda x: x.view(BATCH, 2, 2, WIDTH),
    "chosen": lambda x: x[x[..., 0] > 0],
    "over positions": lambda x: table(3, LENGTH) @ x + F.linear(x.mT, table(3, LENGTH)).mT,
    "into whole": lambda x: table(*x.shape).add_(x),
    "repeated": lambda x: x.repeat(1, 2, 1),
    "bits": lambda x: x.tril() * (x.detach().view(dtype=torch.int32) % 2).tril(),
    "copies": lambda x: x.tril() + torch.as_tensor(x).sum() + x.new_tensor(x.tolist()),
    "number": lambda x: table(2) * float(x[0, 0, 0].detach()) + x.max(),
}


@pytest.fixture(scope="module")
def ranks():
    with forked(3, set_up=lambda: dist.init_process_group("gloo")) as started:
        yield started


def cut(x):
    group = dist.group.WORLD
    layout = Layout(Communicator(torch.device("cpu"), group, group), LENGTH, 1)
    return as_part(layout.take(x), layout, Context(rule_for))


def hidden_states():
    values = torch.randn(BATCH, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0))
    return values.requires_grad_()


@on_ranks
@pytest.mark.parametrize("name", CUT | GATHERED)
def test_an_operation(name):
    function, x = (CUT | GATHERED)[name], hidden_states()
    got, expected = function(cut(x)), function(x)
    assert isinstance(got, Part) == (name in CUT)
    assert got.shape == expected.shape
    assert (as_plain(got).numel() < expected.numel()) == (name in CUT)
    torch.testing.assert_close(got := whole(got), expected)
    seed = table(*expected.shape)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, seed) for y in (got, expected)))


@on_ranks
def test_a_second_derivative():
    def penalty_gradient(x, given):
        (first,) = torch.autograd.grad(
            ((given @ given.mT).softmax(-1) @ given).square().sum(), x, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), x)

    x = hidden_states().double()
    torch.testing.assert_close(penalty_gradient(x, cut(x)), penalty_gradient(x, x))


@on_ranks
def test_hooks_and_retained_gradients_are_those_of_one_process():
    def seen(prepare):
        x, shown = hidden_states(), []
        inner = prepare(x).tanh()
        inner.register_hook(lambda g: shown.append(g) or g.clamp(-0.5, 0.5))
        (outer := inner * 2).retain_grad()
        (outer * table(LENGTH, WIDTH)).sum().backward()
        return shown, whole(outer.grad), x.grad

    torch.testing.assert_close(seen(cut), seen(lambda x: x))


@on_ranks
def test_dropout_differs_by_position_and_leaves_the_ranks_in_one_stream():
    torch.manual_seed(0)
    kept = whole(F.dropout(cut(torch.ones(64, LENGTH, WIDTH)))) != 0
    assert len({tuple(mask.flatten().tolist()) for mask in kept.unbind(1)}) == LENGTH
    assert 0.4 < kept.float().mean() < 0.6
    draws = [None] * 3
    dist.all_gather_object(draws, torch.rand(1).item())
    assert len(set(draws)) == 1


@on_ranks
def test_printing_on_one_rank_does_not_wait_for_the_others():
    part = cut(hidden_states())
    if dist.get_rank() == 0:
        assert f"{part}" == str(part) == repr(part) and "(2, 4, 4)" in repr(part)
