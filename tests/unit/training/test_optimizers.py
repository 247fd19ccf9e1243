"""What is refused of optimizers, and which of their groups need whole parameters."""

import warnings

import pytest
import torch
from contract.models import Net
from samples import optimizers as samples
from samples.optimizers import adamw, matrices, timm_optimizer, vectors
from samples.saved_runs import model, same, stoke, train

from stoke_like import CheckpointError, StokeError, StokeWarning
from stoke_like.training.optimizer_binding import Divider
from stoke_like.training.optimizer_probe import OptimizerSharding, needs_of


def needing_whole(optimizer):
    sharding, device = OptimizerSharding.BY_ELEMENT, torch.device("cpu")
    whole = needs_of(optimizer, sharding, Divider("fsdp2"), device).whole
    return [any(group is own for own in whole) for group in optimizer.param_groups]


@pytest.mark.parametrize(
    ("module", "name", "whole"),
    [
        ("adan", "Adan", False),
        ("lion", "Lion", False),
        ("lars", "Lars", True),
        ("adamp", "AdamP", True),
        ("nvnovograd", "NvNovoGrad", True),
        ("adafactor", "Adafactor", True),
    ],
)
def test_an_unknown_optimizer_is_tried(module, name, whole):
    net = model()
    before, state = model().state_dict(), torch.get_rng_state()
    optimizer = timm_optimizer(module, name)(net.parameters(), lr=0.01)
    assert needing_whole(optimizer) == [whole]
    assert not optimizer.state and torch.equal(torch.get_rng_state(), state)
    same(net.state_dict(), before)


def test_only_the_groups_that_need_it_get_owners():
    assert needing_whole(samples.muon_with_an_elementwise_group(model())) == [True, False]


def test_a_rule_that_reads_a_shape_needs_whole_parameters_however_little_it_does():
    class Decaying(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            super().step()
            for p in self.param_groups[0]["params"]:
                p.mul_(1 - 1e-7 * (len(p.shape) > 1))

    assert needing_whole(Decaying(model().parameters())) == [True]


@pytest.mark.parametrize(
    ("applies", "whole"),
    [
        (lambda p, step: False, False),
        (lambda p, step: step > 2000, True),
        (lambda p, step: step % 100 == 0, True),
        (lambda p, step: getattr(p, "depth", 0) == 1, True),
    ],
    ids=["never", "after a warm-up", "now and then", "for one of many parameters"],
)
def test_a_norm_that_is_taken_late_or_of_one_parameter_needs_whole_parameters(applies, whole):
    def rule(p, state):
        return p.grad / p.grad.norm() if applies(p, state["step"]) else p.grad

    parameters = [torch.nn.Parameter(torch.ones(size, 3)) for size in range(2, 7)]
    parameters[0].depth = 1
    assert needing_whole(samples.Ruled(parameters, rule)) == [whole]


def test_state_that_the_constructor_has_shaped_is_tried_on_the_small_parameters():
    net = torch.nn.Sequential(torch.nn.Linear(4, 200), torch.nn.Linear(200, 4), model())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert needing_whole(samples.preconditioned(net)) == [True]


def test_a_group_that_is_still_empty_is_not_taken_for_elementwise():
    groups = [{"params": vectors(model()), "orthogonal": False}, {"params": []}]
    assert needing_whole(samples.PreciseMuon(groups)) == [False, True]


def test_statistics_of_all_parameters_are_seen_through_assignments_to_data():
    class Normalized(torch.optim.SGD):
        def step(self):
            parameters = self.param_groups[0]["params"]
            total = sum(p.grad.norm() for p in parameters)
            for p in parameters:
                p.data = p.data - p.grad / total

    with pytest.raises(StokeError, match="combines statistics"):
        needing_whole(Normalized(model().parameters()))


def test_an_optimizer_that_steps_the_model_and_not_its_groups_is_refused():
    class ByModel(torch.optim.SGD):
        def step(self):
            for p in (p for p in self.model.parameters() if p.grad is not None):
                p.data -= p.grad

    optimizer = ByModel((net := model()).parameters())
    optimizer.model = net
    with pytest.raises(StokeError, match="ByModel steps the model's parameters"):
        needing_whole(optimizer)


def test_an_unsaved_scheduler_of_the_second_optimizer_is_reported(tmp_path):
    s = stoke(optimizer=samples.muon_and_adamw, scheduler=None)
    torch.optim.lr_scheduler.StepLR(s.optimizers[1], 1)
    train(s).save(tmp_path)
    with pytest.warns(StokeWarning, match="scheduler that Stoke was not given"):
        s.load(tmp_path)


def test_elementwise_optimizers_of_other_libraries_get_no_owners():
    from madgrad import MADGRAD
    from schedulefree import AdamWScheduleFree

    def lookahead(parameters):
        return timm_optimizer("lookahead", "Lookahead")(adamw(parameters))

    for kind in (MADGRAD, AdamWScheduleFree, lookahead):
        assert needing_whole(kind(model().parameters())) == [False]


@pytest.mark.parametrize("limit", [1.0, 1e5])
def test_an_optimizer_that_clips_over_all_parameters_is_refused(limit):
    with pytest.raises(StokeError, match="Lamb combines statistics of all parameters"):
        needing_whole(timm_optimizer("lamb", "Lamb")(model().parameters(), max_grad_norm=limit))


def test_an_optimizer_that_draws_random_numbers_is_refused():
    class Langevin(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.grad += torch.randn_like(p)
            super().step()

    with pytest.raises(StokeError, match="Langevin draws random numbers"):
        needing_whole(Langevin(model().parameters()))


def test_a_tensor_that_belongs_to_no_known_parameter_is_refused():
    net = model()
    optimizer = samples.Histories(net.parameters())
    optimizer.anchor = net.head.weight.detach().clone()
    with pytest.raises(StokeError, match="Histories keeps a tensor .* in `anchor`"):
        needing_whole(optimizer)


def test_a_parameter_in_two_optimizers_is_refused():
    with pytest.raises(StokeError, match="'embed.weight' is in optimizers 0 and 1"):
        stoke(optimizer=lambda net: [adamw(net.parameters()), adamw(matrices(net))])


def test_a_group_is_added_to_one_of_several_optimizers():
    net = model()
    s = stoke(net, [adamw(matrices(net)[1:]), adamw(vectors(net))])
    with pytest.raises(StokeError, match=r"s.optimizers\[0\].add_param_group"):
        s.optimizer.add_param_group({"params": [net.embed.weight]})
    s.optimizers[0].add_param_group({"params": [net.embed.weight], "lr": 0.5})
    assert [group["lr"] for group in s.optimizer.param_groups] == [0.01, 0.01, 0.5]
    assert not torch.equal(train(s).full_state_dict()["embed.weight"], model().embed.weight)


def test_a_member_may_not_be_stepped_directly():
    with pytest.raises(StokeError, match="called directly"):
        stoke(optimizer=samples.muon_and_adamw).optimizers[1].step()


def test_other_optimizers_than_the_saved_ones_are_named(tmp_path):
    train(stoke(optimizer=samples.muon_and_adamw)).save(tmp_path)
    with pytest.raises(CheckpointError, match=r"state of Muon \+ AdamW, not of AdamW"):
        stoke().load(tmp_path)


def test_a_checkpoint_without_an_optimizer_starts_one_afresh(tmp_path):
    evaluated = stoke(model(seed=3), None)
    evaluated.save(tmp_path)
    s = stoke()
    with pytest.warns(StokeWarning, match="saved without an optimizer"):
        s.load(tmp_path)
    same(s.full_state_dict(), evaluated.full_state_dict())


@pytest.mark.parametrize(
    "optimizer",
    [
        samples.preconditioned,
        lambda net: samples.Attributes(net.parameters()),
        lambda net: [samples.preconditioned(net.blocks), adamw(net.head.parameters())],
    ],
    ids=["in state", "in a list", "in one of two"],
)
def test_a_new_parameter_keeps_the_state_that_the_constructor_has_made(tmp_path, optimizer):
    train(stoke(Net(blocks=1), optimizer)).save(tmp_path)
    s = stoke(net := Net(blocks=2), optimizer)
    with pytest.warns(StokeWarning, match="(lacks|starts afresh for) .*blocks.1"):
        s.load(tmp_path, strict=False)
    before = net.blocks[1].linear.weight.detach().clone()
    assert not torch.equal(train(s).full_state_dict()["blocks.1.linear.weight"], before)


def test_state_that_cannot_be_stored_is_refused_at_the_save(tmp_path):
    s = train(stoke())
    s.optimizer.register_state_dict_post_hook(lambda _, state: state | {"rule": print})
    with pytest.raises(CheckpointError, match="optimizer's state_dict.*rule"):
        s.save(tmp_path)
