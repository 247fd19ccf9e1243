"""A model that arrives in 16 bits, in one process: its inputs, its optimizer and its files."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from contract.models import INPUTS, OUTPUTS, Net
from torch import nn
from torch.testing import assert_close

import stoke_like as sl
from stoke_like.memory.costs import cost_of
from stoke_like.memory.job import Job
from stoke_like.memory.sizes import sizes_of

pytestmark = pytest.mark.filterwarnings("ignore:The model has trainable parameters in")

X = torch.linspace(-1, 1, 2 * INPUTS).view(2, INPUTS).bfloat16()
Y = torch.ones(2, OUTPUTS).bfloat16()
ADAMW = {"optimizer": torch.optim.AdamW, "optimizer_kwargs": {"lr": 0.01}}


def stoke(model, optimizer=ADAMW, loss=F.mse_loss, **options):
    return sl.Stoke(model, optimizer, loss, 2, verbose=False, **options)


def step(s):
    s.backward(s.loss(s.model(X), Y))
    assert s.step()


def plain_step(model, optimizer):
    dtype = model.head.weight.dtype
    optimizer.zero_grad()
    F.mse_loss(model(X.to(dtype)), Y.to(dtype)).backward()
    optimizer.step()


def test_both_ways_out_of_the_warning_are_quiet():
    with pytest.warns(sl.StokeWarning, match="float16.*model.float()") as caught:
        stoke(Net().half())
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        step(stoke(Net().bfloat16(), precision="bf16"))
        stoke(Net().bfloat16().float())


def test_the_fused_optimizer_is_chosen():
    s = stoke(Net().bfloat16())
    step(s)
    assert s.optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize("loss", [F.mse_loss, F.smooth_l1_loss, F.l1_loss])
def test_a_loss_of_the_scripts_own_takes_old_targets(loss):
    s = stoke(Net().bfloat16())
    s.backward(loss(s.model(X), Y))


def test_a_loss_that_wants_one_type_works_through_the_stoke():
    step(stoke(Net().bfloat16(), loss=F.huber_loss))


def test_a_loss_with_weights_of_the_old_type():
    s = stoke(Net().bfloat16(), loss=nn.CrossEntropyLoss(torch.ones(OUTPUTS).bfloat16()))
    s.backward(s.loss(s.model(X), torch.tensor([0, 1])))


def test_adagrad_starts_from_the_unrounded_value():
    def adagrad(model):
        return torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1)

    own = Net().bfloat16()
    model = copy.deepcopy(own).float()
    step(stoke(own, adagrad))
    plain_step(model, adagrad(model))
    assert_close(own.state_dict(), model.state_dict(), rtol=0, atol=1e-6)


def test_factored_state_is_widened():
    own = Net().bfloat16()
    optimizer = torch.optim.Adafactor(own.parameters())
    plain_step(own, optimizer)
    step(stoke(own, optimizer))


def test_a_checkpoint_with_bf16_weights_and_moments_loads(tmp_path, monkeypatch):
    old = Net().bfloat16()
    with monkeypatch.context() as patch:
        # Version 0.1.0 widens nothing under fp32, and so writes such checkpoints.
        patch.setattr("stoke_like.model.widening.SIXTEEN_BITS", ())
        with stoke(old, lambda model: torch.optim.AdamW(model.parameters(), 0.01)) as s:
            step(s)
            s.save(tmp_path)
            state = copy.deepcopy(s.optimizer.state_dict())
    assert state["state"][0]["exp_avg"].dtype == torch.bfloat16
    optimizer = torch.optim.AdamW(old.float().parameters())
    optimizer.load_state_dict(state)
    s = stoke(Net().bfloat16())
    s.load(tmp_path)
    step(s)
    plain_step(old, optimizer)
    assert_close(s.full_state_dict(), old.state_dict(), rtol=0, atol=1e-6)


def test_old_inputs_reach_a_copy_a_teacher_and_the_next_stoke():
    model, teacher = Net().bfloat16(), nn.Linear(OUTPUTS, 1).bfloat16()
    with stoke(model) as s:
        assert torch.equal(copy.deepcopy(model)(X), s.model(X.float()))
        frozen = s.add_frozen(teacher)
        assert (frozen(s.model(X)).dtype, frozen(Y).dtype) == (torch.float32, torch.bfloat16)
    assert "forward" not in vars(model.head)
    step(stoke(model))


class Caching(nn.Linear):
    def forward(self, x, cache, history):
        y = super().forward(x)
        cache[0] = y[0]
        history.append(y)
        total = torch.zeros(1, OUTPUTS, dtype=torch.bfloat16)
        return total.index_add_(0, torch.tensor([0, 0]), y)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_what_the_model_writes_to_its_arguments_reaches_the_script(context):
    s = stoke(Caching(INPUTS, OUTPUTS).bfloat16())
    with context():
        cache, history = torch.zeros_like(Y), [Y]
        s.model(X, cache, history=history)
    assert history[0] is Y and torch.equal(cache[0], history[1][0].bfloat16())


@pytest.mark.parametrize(
    ("head", "precision", "frozen_bytes"),
    [(torch.bfloat16, "fp32", 4), (torch.bfloat16, "bf16", 2), (torch.float32, "fp32", 2)],
)
def test_plan_counts_what_is_held(head, precision, frozen_bytes):
    model = nn.Sequential(nn.Linear(9, 10).bfloat16(), nn.Linear(10, 1).to(head))
    model[0].requires_grad_(False)
    planned = cost_of("single", Job(sizes_of(model), 1, precision, "sgd")).parameters
    stoke(model, precision=precision)
    assert planned == sum(p.nbytes for p in model.parameters()) == 100 * frozen_bytes + 44


def test_what_a_forward_stores_in_nested_arguments_reaches_the_caller():
    class Remembering(Net):
        def forward(self, x, state):
            state.calls += 1
            state.caches["inputs"].append(x)
            del state.caches["stale"]
            return super().forward(x)

    inputs = [X]
    state = SimpleNamespace(calls=0, caches={"inputs": inputs, "stale": Y})
    stoke(Remembering().bfloat16()).model(X, state)
    assert (state.calls, list(state.caches)) == (1, ["inputs"])
    assert state.caches["inputs"] is inputs
    assert [x is X for x in inputs] == [True, True]
