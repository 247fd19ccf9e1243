"""A script's hooks, writes and copies on tensors from inside a block, on two context ranks."""

import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from contract.job import Job, sgd
from contract.language_models import compare_on_text, padded
from contract.sequence_models import WIDTH, Block, Decoder
from harness.ranks import forked, on_ranks
from torch import as_tensor, nn

from stoke_like import Stoke

_keepers = []


def keep_the_group():
    _keepers.append(Stoke(nn.Linear(1, 1), sgd, None, 1, backend="ddp", verbose=False, timeout=60))


@pytest.fixture(scope="module")
def ranks():
    with forked(2, imports=[__name__], set_up=keep_the_group) as started:
        yield started


def new_job():
    return Job("ddp", None, {"context_parallel": 2})


def hooked(hook):
    model = Decoder()
    model.blocks[0].mlp.register_forward_hook(lambda _, args, output: hook(output))
    return model


def on_both(job, build, observe):
    """Require that `observe(model, call)` is the same with the cut as in plain torch."""
    s, model = job.stoke(job.model(build)), job.model(build)
    torch.testing.assert_close(observe(s.model_access, s.model), observe(model, model))


COPIES = [
    lambda x: torch.tensor(data=x),
    lambda x: as_tensor(x, dtype=torch.float64),
    lambda x: torch.asarray(x, copy=True),
    torch.Tensor,
    torch.autograd.Variable,
    lambda x: torch.ones(1).new_tensor(data=x),
    lambda x: x.as_subclass(torch.Tensor),
    lambda x: torch.nested.nested_tensor(list(x)).to_padded_tensor(0),
    torch.vmap(lambda row: row.sum(0)),
    lambda x: F.one_hot((x[..., 0] * 0).long() + torch.arange(x.shape[1])),
]


@on_ranks
@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*nested tensors")
def test_a_copy_of_a_kept_tensor_has_all_positions():
    kept = []
    with new_job() as job:
        s, model = job.stoke(job.model(partial(hooked, kept.append))), partial(hooked, kept.append)
        with torch.no_grad():
            s.model(**padded(0)), job.model(model)(**padded(0))
        part, expected = kept
        for copied in COPIES:
            torch.testing.assert_close(copied(part), copied(expected))
        for send in (s.broadcast, s.gather, s.all_reduce):
            sent = send(part)
            assert type(sent) is torch.Tensor
            torch.testing.assert_close(sent, expected)
    with job.refused(r"before s\.close"):
        torch.tensor(part)


@on_ranks
def test_the_constructors_are_as_before_for_other_arguments():
    def scaled(x):
        return x * torch.tensor([2.0])

    with new_job() as job:
        job.stoke(job.model(Decoder))
    with torch.device("meta"):
        assert torch.tensor([1]).is_meta and torch.as_tensor([1]).is_meta
    assert pickle.loads(pickle.dumps(torch.tensor)) is torch.tensor
    assert torch.Tensor(2, 3).shape == (2, 3)
    source = "def scaled(x):\n  return x * torch.tensor([2.0])\n"
    compiled = torch.compile(scaled, backend="eager", fullgraph=True)
    for function in (torch.jit.CompilationUnit(source).scaled, compiled):
        assert function(torch.ones(1)) == 2


@on_ranks
@pytest.mark.parametrize("use", [torch.Tensor.norm, lambda x: x.register_hook(print)])
def test_a_use_on_one_rank_is_refused(use):
    with new_job() as job:
        s = job.stoke(job.model(partial(hooked, lambda x: [job.rank or use(x), None][1])))
        with job.refused("Only some of the 2 ranks", "hook the block itself"):
            s.model(**padded(0))


@on_ranks
def test_a_backward_hook_is_exact_on_a_block_and_refused_inside_it():
    def observe(model, call):
        seen, x = [], torch.ones(2, 11, WIDTH, requires_grad=True)
        model.embedding.register_forward_hook(lambda *hook: hook[2] * x)
        model.blocks[0].register_full_backward_hook(lambda _, *gradients: seen.append(gradients))
        torch.autograd.grad(call(**padded(0)).loss, x)
        return seen

    with new_job() as job:
        on_both(job, Decoder, observe)
        s = job.stoke(job.model(Decoder))
        s.model_access.blocks[1].mlp.register_full_backward_hook(print)
        with job.refused("blocks.1.mlp", "backward hook", "register_hook"):
            s.model(**padded(0))


@on_ranks
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_assignment_to_some_positions_is_exact_and_a_write_to_their_view_refused(mode):
    def assign(x):
        x[:, 0] += 1
        x[:, 2:8] *= 2

    def write(x):
        x[:, 2:8][..., 0] = 1

    with new_job() as job:
        on_both(job, partial(hooked, assign), lambda _, call: mode()(call)(**padded(0)).logits)
        s = job.stoke(job.model(partial(hooked, write)))
        with mode(), job.refused("view across its positions", "Assign in one step"):
            s.model(**padded(0))


class InPlace(Block):
    def forward(self, x):
        x += self.mlp(x.clone())


class IgnoringResults(Decoder):
    def run_blocks(self, x, attention_mask):
        for block in self.blocks:
            block(x)
        return x


@on_ranks
def test_a_block_may_write_to_its_input():
    build = partial(IgnoringResults, InPlace)
    with new_job() as job:
        compare_on_text(job, build)
        on_both(job, build, lambda _, call: torch.inference_mode()(call)(**padded(0)).logits)


class Gated(Block):
    def forward(self, x, extras):
        return super().forward(x) * extras["gate"]


class WithGates(Decoder):
    def run_blocks(self, x, attention_mask):
        for block in self.blocks:
            x = block(x, {"gate": self.gate})
        return x


@on_ranks
def test_the_gradients_of_tensors_from_outside_the_model_are_whole():
    def observe(model, call):
        steering, gate = nn.Parameter(torch.ones(WIDTH)), torch.ones(11, 1, requires_grad=True)
        model.blocks[0].mlp.register_forward_hook(lambda *hook: hook[2] + steering / 2)
        model.gate = gate.tanh()
        return torch.autograd.grad(call(**padded(0)).loss, [steering, gate])

    with new_job() as job:
        on_both(job, partial(WithGates, Gated), observe)


@on_ranks
def test_a_call_that_starts_inside_the_model_has_its_inputs_compared():
    with new_job() as job, torch.no_grad():
        model, x = job.stoke(job.model(Decoder)).model_access, torch.randn(2, 11, WIDTH)
        model(**padded(0))
        torch.testing.assert_close(
            model.run_blocks(x, None), job.model(Decoder).run_blocks(x, None)
        )
        with job.refused("different inputs", "data_rank"):
            model.run_blocks(x + job.rank, None)
