"""Selective checkpointing gives the gradients of no checkpointing, in less memory."""

import copy
import gc
import weakref
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stoke_like as sl
from stoke_like.model import selective
from stoke_like.model.forwards import checkpoint_activations

CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.body = nn.Linear(8, 8), nn.Linear(8, 8, bias=False), body
        self.convolution = nn.Conv1d(4, 4, 3, padding=1)

    def forward(self, x):
        return self.body(self, x)


class Overwrites(torch.autograd.Function):
    """As a fused kernel does, without telling autograd."""

    @staticmethod
    def forward(ctx, x):
        x.detach().numpy()[...] *= 2
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def with_a_table(block, x):
    if not hasattr(block, "table"):
        block.table = torch.ones(8, 8) @ torch.ones(8, 8)
    return (block.a(x) + (torch.eye(8) @ torch.eye(8))[0] + block.table[0]).sin()


def with_a_statistic(block, x):
    with torch.no_grad():
        if not hasattr(block, "spread"):
            block.spread = block.a(x).std()
        gate = block.a(2 * x)
    return (block.b(x) * gate / block.spread).sin()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient.float() @ weight.T, (x.float().mT @ gradient.float()).sum(0)


def with_a_gradient_inside(block, x):
    (slope,) = torch.autograd.grad(block.b(block.b(x).sin()).sin().sum(), x, create_graph=True)
    return block.b(slope).sin()


BODIES = {
    "dropout": lambda m, x: F.dropout(m.b(F.dropout(m.a(x))).sin()),
    "in place": lambda m, x: m.b(m.a(x).relu_()).add_(x).sin(),
    "through data": lambda m, x: (y := m.b(x), y.data.mul_(2), y.sin())[-1],
    "without a trace": lambda m, x: Overwrites.apply(m.a(x).float()).sin(),
    "one layer twice": lambda m, x: m.a(m.a(x).sin()).sin(),
    "convolution": lambda m, x: m.convolution(x).relu_().sin(),
    "attention with dropout": lambda m, x: F.dropout(
        F.scaled_dot_product_attention(m.a(x), m.b(x), x, dropout_p=0.5)
    ),
    "a table made once": with_a_table,
    "a statistic made once": with_a_statistic,
    "a custom function": lambda m, x: Product.apply(x, m.b.weight).sin(),
    "a checkpoint inside": lambda m, x: m.a(checkpoint(m.a, x, use_reentrant=False).sin()).sin(),
    "a gradient inside": with_a_gradient_inside,
}


def checkpointed(model, how):
    model = copy.deepcopy(model)
    if how:
        checkpoint_activations(model, how, CPU, ExitStack())
    return model


def gradients(model, *, low=False, backwards=1):
    torch.manual_seed(1)
    x = torch.randn(3, 4, 8, requires_grad=True)
    with torch.autocast("cpu", enabled=low):
        loss = model(x).sum() + model(2 * x).sum()
    for _ in range(backwards):
        loss.backward(retain_graph=backwards > 1)
    return [x.grad, *(p.grad for p in model.parameters())], torch.rand(1)


@pytest.mark.parametrize("options", [{}, {"low": True}, {"backwards": 2}], ids=str)
@pytest.mark.parametrize("body", BODIES)
def test_the_gradients_have_the_same_bits(body, options):
    model = nn.Sequential(Block(BODIES[body]), Block(BODIES[body]))
    got, expected = (gradients(checkpointed(model, how), **options) for how in ("selective", False))
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


def test_a_kept_kernel_that_draws_leaves_the_next_draws_as_they_were(monkeypatch):
    """On CUDA, attention with dropout is such a kernel."""
    monkeypatch.setattr(selective, "_KEPT", {torch.ops.aten.native_dropout.default})

    def body(block, x):
        return F.dropout(torch.native_dropout(block.a(x), 0.5, True)[0]).sin()

    model = nn.Sequential(Block(body), Block(body))
    got, expected = (gradients(checkpointed(model, how)) for how in ("selective", False))
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


def encoder():
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    return nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 128, **options) for _ in range(4)))


def peak_of(model):
    with MemTracker() as tracker:
        model(torch.randn(8, 64, 32)).sum().backward()
    return tracker.get_tracker_snapshot("peak")[CPU]["Total"]


def test_its_memory_lies_between_keeping_all_and_nothing():
    model = encoder()
    kept, selected, none = (peak_of(checkpointed(model, how)) for how in (False, "selective", True))
    assert none < selected < 0.85 * kept
    with FakeTensorMode():
        checkpoint_activations(fake := encoder(), "selective", CPU, ExitStack())
        assert peak_of(fake) == pytest.approx(selected, rel=0.05)


@pytest.mark.parametrize(
    "body", ["dropout", "in place", "convolution", "attention with dropout", "a custom function"]
)
def test_no_product_is_computed_twice(body):
    model, flops = nn.Sequential(Block(BODIES[body]), Block(BODIES[body])), []
    for how in (False, "selective", True):
        with FlopCounterMode(display=False) as counter:
            checkpointed(model, how)(torch.randn(3, 4, 8, requires_grad=True)).sum().backward()
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1] < flops[2]


def test_a_dropped_graph_frees_what_was_kept():
    made = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.aten.clone.default:
                made.append(weakref.ref(result))
            return result

    model = checkpointed(encoder(), "selective")
    gc.disable()
    try:
        with Copies():
            output = model(torch.randn(2, 4, 32))
        assert any(ref() is not None for ref in made)
        del output
        assert all(ref() is None for ref in made)
    finally:
        gc.enable()


def test_a_model_without_blocks_is_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(sl.StokeError, match=r'"selective" found no repeated blocks.*ModuleList'):
        sl.Stoke(
            model,
            torch.optim.SGD(model.parameters()),
            None,
            1,
            activation_checkpointing="selective",
        )
