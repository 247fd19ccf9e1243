"""What "auto" chooses in one process, what it leaves alone, and what it says."""

import collections
import copy
import itertools
import random
import re
import sys

import numpy as np
import pytest
import torch
from harness.commands import run
from samples.choosing import (
    Block,
    assert_like_plain_torch,
    choice,
    estimated,
    loader,
    network,
    peak_of,
    samples,
    stoke,
    train,
)
from torch import nn

from stoke_like import Stoke, StokeError, StokeWarning
from stoke_like.status import StatusError

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")


@pytest.fixture(scope="module")
def whole():
    """The peak of one micro-batch of 8 without checkpointing."""
    return peak_of()


def test_with_room_nothing_is_traded_for_memory():
    with stoke() as s:
        assert choice(s) == ("single", False, 8) and s.grad_accum == 1
        arguments = 'backend="single", activation_checkpointing=False, batch_size_per_device=8'
        assert arguments in str(s.status)


def test_the_micro_batch_is_the_largest_that_fits_and_divides():
    named = {"backend": "single", "global_batch_size": 12}
    four, six = (peak_of(batch_size_per_device=size, **named) for size in (4, 6))
    with stoke(memory=1.12 * four, **named) as s:
        assert six > 1.12 * four and choice(s) == ("single", False, 4) and s.grad_accum == 3


def test_a_given_micro_batch_stays_and_checkpointing_makes_room(whole):
    with stoke(memory=0.8 * whole, batch_size_per_device=8) as s:
        assert s.status.activation_checkpointing and s.batch_size == 8
        assert estimated(s) < 0.8 * whole and "would need" in str(s.status)
        train(s, loader(s))
        assert_like_plain_torch(s, network())


def test_a_loop_that_ignores_the_chosen_micro_batch_is_warned_once():
    x, y = samples(8)
    with stoke(grad_accum_steps=2) as s:
        with pytest.warns(StokeWarning, match="micro-batches of 4, but this one has 8"):
            train(s, [(x, y)])
        train(s, [(x, y)])
    with stoke() as s:
        train(s, [(x, y)])


def test_given_accumulation_settles_the_micro_batch():
    with stoke(grad_accum_steps=4) as s:
        assert (s.batch_size, s.grad_accum) == (2, 4)


@pytest.mark.parametrize("given", [False, True, "selective"])
def test_given_checkpointing_stays(whole, given):
    with stoke(memory=0.8 * whole, activation_checkpointing=given) as s:
        assert s.status.activation_checkpointing == given


def test_a_file_may_say_auto_and_turn_checkpointing_off(tmp_path, whole):
    path = tmp_path / "run.yaml"
    text = f"backend: auto\nbatch_size_per_device: auto\nmemory: {0.8 * whole / 1e3:.0f}kB\n"
    path.write_text(text + "activation_checkpointing: false\n")
    with stoke(backend=None, batch_size_per_device=None, config=path) as s:
        assert choice(s) == ("single", False, 4) and 'backend="single"' in str(s.status)
    with pytest.raises(StokeError, match="activation_checkpointing=True"):
        stoke(backend=None, batch_size_per_device=8, config=path)


def test_each_way_out_of_a_shortage_works(whole):
    asked = {"memory": 0.9 * whole, "batch_size_per_device": 8, "activation_checkpointing": False}
    model = network()
    with pytest.raises(StokeError, match=r"No set-up fits .* [\d.]+ \w+ too much") as caught:
        stoke(model, **asked)
    ways = re.findall(r'(?:fit|or) with (\w+)=([\w".]+)', str(caught.value))
    names = ["batch_size_per_device", "activation_checkpointing", "precision", "memory"]
    assert [name for name, _ in ways] == names
    for name, value in ways:
        stoke(model, **asked | {name: eval(value)}).close()


def test_a_named_set_up_is_only_checked(whole):
    named = {"backend": "single", "batch_size_per_device": 8}
    with pytest.warns(StokeWarning, match="more than memory= allows.*batch_size_per_device=2"):
        s = stoke(memory=0.6 * whole, **named)
    assert choice(s) == ("single", False, 8) and len(s.status.warnings) == 1
    s.close()


def test_batch_norm_keeps_its_batch_while_it_can():
    def normed():
        return network(norm=nn.BatchNorm1d)

    whole = peak_of(model=normed())
    with stoke(normed(), memory=0.8 * whole) as s:
        assert s.batch_size == 8
        train(s, loader(s))
        assert_like_plain_torch(s, normed())
    with pytest.warns(StokeWarning, match="Batch norm, as in '0.norm'.* only 4 of a rank's 8"):
        stoke(normed(), memory=0.8 * whole, activation_checkpointing=False).close()


def test_a_block_that_changes_a_buffer_is_not_run_twice(whole):
    model = network()
    nn.utils.parametrizations.spectral_norm(model[1].up)
    with pytest.raises(StokeError, match=r"Passed over checkpointing: The forward changes '1\.up"):
        stoke(model, memory=0.8 * whole, batch_size_per_device=8)


class Warmup:
    calls = 0

    def __call__(self):
        self.calls += 1
        return min(1, self.calls / 10)


class Scaled(Block):
    def forward(self, x):
        return super().forward(x * self.scale(self.state))


def scaled(state, scale):
    """A network whose blocks take a factor from a state that is no buffer."""
    model = network()
    for block in model:
        block.__class__, block.state, block.scale = Scaled, state(), scale
    return model


STATES = {
    "numpy": (lambda: np.random.default_rng(0), lambda state: state.random()),
    "python": (lambda: None, lambda _: random.random()),
    "torch": (torch.Generator, lambda state: torch.rand((), generator=state)),
    "object": (Warmup, lambda state: state()),
    "deque": (collections.deque, lambda state: state.append(0) or 1 / len(state)),
    "array": (lambda: np.ones(1), lambda state: 1 / np.add(state, 1, out=state).item()),
    "tensor": (lambda: torch.ones(()), lambda state: 1 / state.add_(1)),
}


@pytest.mark.parametrize("kind", STATES)
def test_state_outside_the_buffers_moves_once_in_a_micro_batch(kind):
    """Neither in the trace, nor in a recomputation."""
    model = scaled(*STATES[kind])
    with pytest.raises(StokeError, match="Passed over checkpointing: The forward changes"):
        stoke(model, memory=1000, batch_size_per_device=1, global_batch_size=1)
    random.seed(0)
    with stoke(model) as s:
        train(s, loader(s))
        random.seed(0)
        assert_like_plain_torch(s, scaled(*STATES[kind]))


def test_a_model_with_an_iterator_is_not_traced():
    model = scaled(itertools.count, next)
    with pytest.warns(StokeWarning, match="the iterator '0.state'"):
        stoke(model).close()
    assert next(model[1].state) == 0


def test_a_hook_is_called_neither_twice_nor_for_the_example(whole):
    model, calls = network(), []
    model[0].up.register_forward_pre_hook(lambda *_: calls.append(None))
    with pytest.raises(StokeError, match=r"checkpointing: '0\.up' has a forward hook"):
        stoke(model, memory=0.8 * whole, batch_size_per_device=8)
    model[3].forward = lambda x: x.detach().numpy()
    with pytest.warns(StokeWarning, match="a formula"):
        stoke(model).close()
    assert not calls


def test_choosing_changes_nothing():
    model = network(norm=nn.BatchNorm1d).eval()
    optimizer = torch.optim.AdamW(model.parameters())
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(StokeError, match="No set-up fits"):
        stoke(model, optimizer, memory=1000, batch_size_per_device=1, global_batch_size=1)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(stream, torch.get_rng_state()) and not model.training
    assert not optimizer.state and all(p.grad is None for p in model.parameters())


def test_a_model_on_the_meta_device(whole):
    with torch.device("meta"):
        model = network()
    with stoke(model, memory=0.8 * whole) as s:
        train(s, loader(s))
        assert s.optimizer_steps == 3 and estimated(s) < 0.8 * whole


def test_a_run_that_only_evaluates(whole):
    with stoke(optimizer=None, memory=0.8 * whole) as s:
        assert choice(s) == ("single", False, 8)


def test_without_an_example_the_status_says_so():
    with stoke(example_batch=None, batch_size_per_device=8) as s:
        assert "formula without the activations: there is no example batch" in str(s.status)


def test_a_trace_that_fails_gives_a_warning():
    class Opaque(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y * float(y.detach().numpy().max())

    with pytest.warns(StokeWarning, match="a formula without the activations"):
        s = stoke(Opaque(32, 32))
    assert choice(s) == ("single", False, 8) and "formula" in str(s.status)
    s.close()


X = samples(2)[0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"memory": "lots"}, StatusError, 'memory must be a size such as "80GB"'),
        ({"memory": True}, TypeError, "memory must be a size"),
        ({"batch_size_per_device": "Auto"}, StatusError, 'did you mean "auto"'),
        ({"global_batch_size": None}, StatusError, "needs global_batch_size"),
        ({"example_batch": None}, StokeError, "needs example_batch"),
        ({"example_batch": X}, TypeError, r"example_batch=\(x,\)"),
        ({"example_batch": (X, X)}, StokeError, "rejects example_batch"),
        ({"example_batch": {"tokens": X}}, StokeError, "rejects example_batch"),
        ({"example_batch": (X[..., :5],)}, StokeError, "rejects example_batch"),
        ({"activation_checkpointing": ["Blok"]}, StokeError, "no such module"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        stoke(**arguments)


def test_a_run_without_auto_says_nothing_of_it():
    with Stoke(network(), None, None, 1, example_batch=(X,), verbose=False) as s:
        assert "AUTO" not in str(s.status) and "MEMORY" not in str(s.status)


@pytest.mark.exhaustive
def test_a_run_without_auto_imports_nothing_for_it():
    code = "import sys, torch, stoke_like; stoke_like.Stoke(torch.nn.Linear(1, 1), None, None, 1)"
    code += "; assert not {'stoke_like.choosing', 'stoke_like.memory'} & set(sys.modules)"
    run([sys.executable, "-c", code])
