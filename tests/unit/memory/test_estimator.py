"""What the estimator counts, and leaves alone. system/test_estimate.py holds it to real runs."""

import copy
import functools
import random

import attrs
import pytest
import torch
from contract.language_models import language_model, padded
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from zoo.cell import ARCHITECTURES

from stoke_like import StokeError
from stoke_like.catalog import BACKENDS
from stoke_like.memory import estimator as estimator_module
from stoke_like.memory.candidate import Candidate
from stoke_like.memory.estimator import Estimator

CPU, WIDTH = torch.device("cpu"), 32
SINGLE = Candidate(backend="single")


def blocks(width=WIDTH):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(3)))


class Calling(nn.Module):
    """Calls `function` with itself, the result of its blocks, and its other arguments."""

    def __init__(self, function):
        super().__init__()
        self.blocks, self.function = blocks(), function

    def forward(self, x, *args, **kwargs):
        return self.function(self, self.blocks(x), *args, **kwargs)


def estimator(model, batch=None, optimizer=torch.optim.SGD):
    batch = (torch.ones(4, WIDTH),) if batch is None else batch
    return Estimator(model, optimizer and optimizer(model.parameters()), batch, CPU)


def estimate(model, batch=None, **settings):
    return estimator(model, batch).estimate(attrs.evolve(SINGLE, **settings))


def test_a_model_of_terabytes_is_traced_without_memory():
    with torch.device("meta"):
        model = blocks(10**6)
    found = estimate(model, (torch.ones(1, 10**6),), batch_size=10**7)
    assert found.is_traced and found.peak == sum(found.parts.values())
    assert found.parts["activations"] > 6 * 4e13
    # The first layer's input has no gradient.
    assert found.flops == 8 * 2 * 10**19


@pytest.mark.parametrize(
    "layer", [lambda: nn.GRU(WIDTH, WIDTH), lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH)]
)
def test_the_steps_of_a_sequence_are_not_taken_for_samples(layer):
    time_major = torch.ones(24, 4, WIDTH)
    own = estimator(layer(), (time_major,))
    as_it_is, same, other, steps = (
        own.estimate(attrs.evolve(SINGLE, batch_size=size)) for size in (None, 4, 8, 24)
    )
    assert same.is_traced and same.peak == as_it_is.peak
    assert all("4 samples in its second dimension" in found.untraced for found in (other, steps))

    turning = Calling(lambda model, x: model.layer(x.transpose(0, 1)))
    turning.layer = layer()
    four, eight = (estimate(turning, (time_major.transpose(0, 1),), batch_size=n) for n in (4, 8))
    assert eight.is_traced and eight.peak > 1.5 * four.peak


def test_checkpointing_trades_bytes_for_work():
    model, batch = language_model(num_hidden_layers=4), padded(0, 48) | {"use_cache": False}
    own = estimator(model, batch)
    plain, selective, full = (
        own.estimate(attrs.evolve(SINGLE, batch_size=16, checkpointing=kind))
        for kind in (False, "selective", True)
    )
    assert plain.peak > selective.peak > full.peak
    assert plain.flops == selective.flops < full.flops
    assert plain.operations < full.operations


def test_nothing_of_the_users_changes():
    def stateful(self, y):
        self.calls.append(random.random())
        self.total += y.detach().sum()
        self.latest = y
        return self.drop(self.norm(y))

    model, seen = Calling(stateful), []
    model.calls, model.norm, model.drop = [], nn.BatchNorm1d(WIDTH), nn.Dropout()
    model.register_buffer("total", torch.zeros(()))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(4, WIDTH)
    model(x).sum().backward()
    optimizer.step()
    model.blocks[0].register_forward_hook(lambda *_: seen.append("layer"))
    optimizer.register_step_post_hook(lambda *_: seen.append("optimizer"))

    def everything():
        gradients = [p.grad for p in model.parameters()]
        state = [model.state_dict(), optimizer.state_dict()["state"], gradients, x]
        return [*state, torch.get_rng_state(), random.getstate()[1], model.calls]

    before, latest = copy.deepcopy(everything()), model.latest
    with register_optimizer_step_pre_hook(lambda *_: seen.append("global")):
        with register_module_forward_hook(lambda *_: seen.append("any layer")):
            found = Estimator(model, optimizer, (x,), CPU).estimate(SINGLE)
        assert found.is_traced and not seen
        torch.testing.assert_close(everything(), before, rtol=0, atol=0)
        optimizer.step()
    assert seen == ["global", "optimizer"] and model.latest is latest
    assert found.parts["optimizer"] == pytest.approx(2 * found.parts["parameters"], rel=0.05)
    assert "total" in found.written_buffers


def test_the_models_own_train_is_not_called():
    modes = []
    model = Calling(lambda self, y: modes.append(self.blocks.training) or y).eval()
    model.train = None
    assert estimate(model).is_traced and modes == [True] and not model.training


def test_a_table_in_a_global_cache_is_real():
    table = functools.cache(lambda: torch.ones(1024, 1024).tril())
    assert estimate(Calling(lambda _, y: y @ table()[:WIDTH])).is_traced
    assert table().sum() == 1024 * 1025 / 2


def test_one_trace_serves_all_backends_and_any_estimator_gives_the_same(monkeypatch):
    traces, trace = [], estimator_module.trace
    monkeypatch.setattr(estimator_module, "trace", lambda *a: traces.append(a) or trace(*a))
    own = estimator(blocks())
    candidates = [Candidate(backend=n, ranks=r, grad_accum=r) for n in BACKENDS for r in (1, 4)]
    found = [own.estimate(candidate) for candidate in candidates]
    assert len(traces) == 1 and all(each.is_traced for each in found)
    assert list(map(estimator(blocks()).estimate, candidates)) == found


def test_keeping_costs_memory_and_saves_messages():
    own = estimator(nn.Sequential(*(blocks() for _ in range(8))))
    nothing, weights, gradients = (
        own.estimate(Candidate(backend="fsdp2", ranks=4, grad_accum=4, keep=keep))
        for keep in ("nothing", "weights", "gradients")
    )
    assert nothing.peak < weights.peak < gradients.peak
    assert [12 * each.sent / nothing.sent for each in (weights, gradients)] == [5, 2]


def test_the_batch_is_resized_wherever_it_has_samples():
    seen = []

    def note(_, y, *, extra, table, scale):
        seen.append([len(y), len(extra["masks"][0]), len(table), scale.item()])
        return y

    rest = {"extra": {"masks": [torch.ones(2, 5)]}, "table": torch.ones(6), "scale": torch.ones(())}
    assert estimate(Calling(note), {"x": torch.ones(2, WIDTH)} | rest, batch_size=7).is_traced
    assert seen == [[7, 7, 6, 1]]


def test_flattened_labels_follow_the_samples():
    model = Calling(lambda _, y, labels: nn.functional.cross_entropy(y.flatten(0, 1), labels))

    def batch(size):
        return torch.ones(size, 5, WIDTH), torch.zeros(5 * size, dtype=torch.long)

    assert estimate(model, batch(2), batch_size=64).peak == estimate(model, batch(64)).peak


def routed(self, y):
    result, chosen = torch.zeros(y.shape), y[:, :3].argmax(-1)
    for index, block in enumerate(self.blocks):
        if (rows := (chosen == index).nonzero()[:, 0]).numel():
            result.index_add_(0, rows, block(y[rows]))
    return result


def test_a_router_spreads_the_tokens_evenly():
    one_more_block = estimate(Calling(lambda self, y: self.blocks[0](y)), batch_size=30)
    assert estimate(Calling(routed), batch_size=30).flops == one_more_block.flops


@pytest.mark.parametrize("experts", ["grouped_mm", "eager"])
def test_a_mixture_of_experts_is_traced(experts):
    model = language_model("mixtral", num_hidden_layers=1, experts_implementation=experts)
    assert estimate(model, padded(0), batch_size=8).untraced is None


@pytest.mark.parametrize(
    "function",
    [lambda _, y: y[y.sum(1) > 0], lambda _, y: y / y.std().item(), lambda _, y: y[y > 0]],
)
def test_masks_and_numbers_that_depend_on_weights_are_traced(function):
    assert estimate(Calling(function)).is_traced


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_on_weights_counts_its_larger_way(sign):
    def larger(self, y):
        return self.blocks(y.repeat(50, 1))

    def branching(self, y):
        return larger(self, y) if bool(y.sum() > 0) == (sign > 0) else y

    found = estimate(Calling(branching))
    assert found.has_guessed and found.peak == estimate(Calling(larger)).peak


def communicating(_, y):
    return torch.ops._c10d_functional.all_reduce(y, "sum", "0")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, y: y[: int(y.long().sum())], "reads an integer"),
        (lambda _, y: y.unique(), "depends on values"),
        (lambda _, y: y * y.detach().numpy().sum(), "raises RuntimeError"),
        (lambda _, y: y @ y, "raises RuntimeError"),
        (lambda _, y, w=nn.Parameter(torch.ones(())): y * w, "none of its layers holds"),  # noqa: B008
        (communicating, "communicates"),
    ],
)
def test_what_cannot_be_traced_gets_the_formula_and_the_reason(function, reason):
    model = Calling(function)
    found = estimate(model)
    assert reason in found.untraced and not found.parts["activations"]
    without = Estimator(model, torch.optim.SGD(model.parameters()), None, CPU).estimate(SINGLE)
    assert (without.peak, without.untraced) == (found.peak, "there is no example batch")


@pytest.mark.parametrize(
    "setting", [{"checkpointing": True}, {"chunked_loss": True}, {"tensor": 2}]
)
def test_what_the_set_up_would_refuse_is_refused(setting):
    with pytest.raises(StokeError, match="no repeated blocks|language model|needs a plan"):
        estimate(nn.Linear(WIDTH, 2), ranks=2, **setting)


def test_a_run_without_an_optimizer_keeps_no_activations():
    model = nn.Sequential(*(blocks() for _ in range(4))).requires_grad_(False)
    for backend in BACKENDS:
        found = estimator(model, optimizer=None).estimate(Candidate(backend=backend, ranks=2))
        assert 0 < found.parts["activations"] <= 5 * 4 * WIDTH * 4


def test_unread_weights_stay_unread(tmp_path):
    from stoke_like import from_pretrained
    from stoke_like.pretrained.pending import is_pending

    (plain := language_model()).save_pretrained(tmp_path)
    model = from_pretrained(type(plain), str(tmp_path))
    assert estimate(model, padded(0)).peak == estimate(plain, padded(0)).peak
    assert all(map(is_pending, model.parameters()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_zoo_is_traced(name):
    architecture = ARCHITECTURES[name]

    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = architecture.build()

        def forward(self, batch):
            return architecture.forward(self.model, batch)[0]

    found = estimate(WithLoss(), (architecture.batch(),))
    # The detectors match their boxes with SciPy.
    assert found.is_traced == (name not in ("detr", "yolos")), found.untraced
