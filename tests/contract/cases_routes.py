"""Models that are not run the same way each time: the right result, or an error that says why."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from contract.cases_update import small_buckets
from contract.job import adamw_in_groups, mse, sgd
from contract.models import INPUTS, OUTPUTS, Block, Checkpointed, Net, Normed, Routed, partly_frozen
from contract.registry import case, only
from stoke_like import (
    DDPConfig,
    DeepspeedConfig,
    DeepspeedLeafModuleConfig,
    DeepspeedZeROConfig,
    FSDP2Config,
)


def by_rank(*routes):
    return lambda net, x, y, rank: F.mse_loss(net(x, routes[rank % len(routes)]), y)


def gathers_each_module(job):
    return job.backend == "deepspeed-zero3" and job.world > 1


def gathers_each_block(job):
    return job.backend in ("deepspeed-zero3", "fsdp2") and job.world > 1


@case(
    core=["adamw"],
    on_three=["adamw"],
    sgd=dict(optimizer=sgd),
    adamw=dict(optimizer=adamw_in_groups),
)
def parameters_that_are_unused_for_a_while(job, optimizer):
    """They neither decay nor count a step."""
    routes = ["a", "a", "b", "", "ab", "a"]
    windows = job.windows([1] * len(routes))
    route_of = {id(x): r for (w,), r in zip(windows, routes, strict=True) for x, _ in w}
    job.compare(
        Routed, windows, lambda net, x, y, _: F.mse_loss(net(x, route_of[id(x)]), y), optimizer
    )


@case(
    core=["order"],
    on_three=["order"],
    heads=dict(routes=("a", "b")),
    order=dict(routes=("ab", "ba")),
)
def ranks_take_different_routes(job, routes):
    with job.refused_if(
        gathers_each_module(job), "rank 0", "'a'", "'b'", "leaf_module", at="model"
    ):
        job.compare(Routed, loss=by_rank(*routes), grad_accum_steps=2, configs=small_buckets())


@case
def ranks_run_different_blocks(job):
    with job.refused_if(
        gathers_each_block(job), "blocks.0", "blocks.1", "deepspeed-zero2", at="model"
    ):
        job.compare(Routed, loss=by_rank("0", "1"))


@case
def the_advice_on_routes_works(job):
    zero = DeepspeedZeROConfig(leaf_module=DeepspeedLeafModuleConfig(names=["1"]))
    configs = [FSDP2Config(wrap=["1"]), DeepspeedConfig(zero_optimization=zero)]

    class Outer(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(INPUTS, INPUTS), Routed())

        def forward(self, x, route):
            return self[1](self[0](x), route)

    job.compare(Outer, loss=by_rank("0a", "b1"), configs=configs)


@case
def ranks_use_different_outputs(job):
    class TwoHeads(Net):
        def __init__(self):
            super().__init__()
            self.other = copy.deepcopy(self.head)

        def forward(self, x, both=False):
            x = self.features(x)
            return (self.head(x), self.other(x)) if both else self.head(x)

    with job.refused_if(gathers_each_module(job), "backward", "'head'", "'other'", at="backward"):
        job.compare(TwoHeads, loss=lambda net, x, y, rank: F.mse_loss(net(x, True)[rank % 2], y))


def in_chunks(net, x, y, rank):
    return F.mse_loss(torch.cat([net(chunk) for chunk in x.chunk(2)]), y)


@case(
    core=["checkpointed"],
    plain=dict(build=Net, ours=False),
    checkpointed=dict(build=Net, ours=True),
    checkpointed_by_class=dict(build=partly_frozen, ours=[Block]),
    checkpointed_by_hand=dict(build=lambda: Checkpointed(reentrant=False), ours=False),
)
def several_forwards_and_one_backward(job, build, ours):
    job.compare(build, loss=in_chunks, activation_checkpointing=ours, grad_accum_steps=2)


@case(one_forward=dict(loss=mse), two_forwards=dict(loss=in_chunks))
def reentrant_checkpointing(job, loss):
    cannot = job.backend == "deepspeed-zero3" and loss is in_chunks
    with job.refused_if(cannot, "blocks.1", "use_reentrant=False", at="backward"):
        job.compare(lambda: Checkpointed(reentrant=True), loss=loss, configs=small_buckets())


@case
def ranks_make_unequal_numbers_of_forwards(job):
    def loss(net, x, y, rank):
        return in_chunks(net, x, y, rank) if rank else mse(net, x, y, rank)

    cannot = job.shards_parameters and job.world > 1
    with job.refused_if(
        cannot, r"model\(\)", r"backward\(\)", at="model" if job.rank else "backward"
    ):
        job.compare(loss=loss)


@case
def checkpointing_recomputes_and_leaves_statistics_alone(job):
    class NormedBlock(Block):
        runs = 0

        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(7)

        def forward(self, x):
            NormedBlock.runs += 1
            return super().forward(x)

    own = job.model(Normed)
    own.blocks = nn.ModuleList([NormedBlock(), NormedBlock()])
    s = job.stoke(own, activation_checkpointing=True)
    job.train(s, job.windows([1]))
    assert NormedBlock.runs == 4
    assert job.weights(s)["blocks.0.norm.num_batches_tracked"] == 1


@case
def a_gradient_penalty(job):
    def loss(net, x, y, rank):
        x = x.clone().requires_grad_()
        output = net(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.mse_loss(output, y) + slope.square().mean()

    with job.refused_if(job.shards_parameters, "create_graph", "ddp", at=None):
        job.compare(loss=loss, grad_accum_steps=2)


@case
def a_gradient_for_the_input_alone(job):
    def adversarial(net, x, y, rank):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(F.mse_loss(net(x), y), x)
        return F.mse_loss(net(x.detach() + slope), y)

    job.compare(loss=adversarial, grad_accum_steps=2)


@case
def a_forward_without_gradients_before_the_backward(job):
    def loss(net, x, y, rank):
        output = net(x)
        with torch.no_grad():
            target = net(x.flip(0))
        return F.mse_loss(output, y + 0.1 * target)

    job.compare(loss=loss, activation_checkpointing=True)


@case(the_module=dict(custom=False), a_custom_method=dict(custom=True))
def a_forward_that_bypasses_the_facade(job, custom):
    def run(net, x):
        return net.features(x)[:, :OUTPUTS] if custom else net(x)

    s, model, windows = job.stoke(grad_accum_steps=2), job.model(), job.windows([2, 2])
    cannot = job.backend == "fairscale-fsdp" or (custom and job.shards_parameters)
    # ZeRO-3 gathers for any call of a layer, and notices only in the backward.
    call = "backward" if job.backend == "deepspeed-zero3" else None
    with job.refused_if(cannot, r"outside s\.model\(", "forward", at=call):
        job.train(s, windows, lambda _, x, y, rank: F.mse_loss(run(s.model_access, x), y))
        job.plain(model, windows, lambda net, x, y, rank: F.mse_loss(run(net, x), y))
        job.same_weights(s, model)


@case
def a_penalty_on_the_weights_outside_the_model(job):
    def loss(net, module, x, y):
        return F.mse_loss(net(x), y) + 0.1 * sum(p.square().sum() for p in module.parameters())

    s, model, windows = job.stoke(), job.model(), job.windows([1, 1])
    # Fairscale's flat parameter is still gathered after the forward.
    cannot = job.backend in ("fsdp2", "deepspeed-zero3")
    with job.refused_if(cannot, "outside", "weight_decay", at="backward"):
        job.train(s, windows, lambda net, x, y, rank: loss(net, s.model_access, x, y))
        job.plain(model, windows, lambda net, x, y, rank: loss(net, net, x, y))
        job.same_weights(s, model)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, OUTPUTS, sparse=True)
        self.bias = nn.Parameter(torch.zeros(OUTPUTS))

    def forward(self, x):
        return self.table((x.abs() * 3).long() % 9).mean(1) + self.bias


def compare_bags(job, **options):
    def plain_sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.5)

    job.compare(Bags, job.windows([2, 1]), optimizer=plain_sgd, grad_accum_steps=2, **options)


@case(applies=only("single", "ddp"), starts_group=True, devices=("cpu", "gpu"))
def sparse_gradients(job):
    compare_bags(job, configs=[DDPConfig(backend="gloo")])


@case(cuda=True, applies=lambda backend: backend.distributed)
def sparse_gradients_that_cannot_be_reduced(job):
    over_gloo = job.backend == "ddp" and job.device.type == "cpu"
    way_out = 'backend="gloo"' if job.backend == "ddp" else 'backend="ddp"'
    with job.refused_if(not over_gloo, "'table'", "sparse=False", way_out, at="Stoke"):
        compare_bags(job)


class Lars(torch.optim.SGD):
    """Scales each parameter's step by its norm."""

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.grad *= (p.detach().norm() + 1) / (p.grad.norm() + 1)
        super().step()


class Signed(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * torch.tanh(5 * p.grad)


@case(
    own_with_norms=dict(kind=Lars),
    own_elementwise=dict(kind=Signed),
)
def optimizers_that_need_whole_parameters(job, kind):
    job.compare(optimizer=lambda model: kind(model.parameters(), lr=0.02))
