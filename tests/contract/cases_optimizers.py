"""Several optimizers or none, those that need whole matrices, and those with state of their own."""

import math

import pytest
import torch
import torch.nn.functional as F
from samples import optimizers as samples
from samples.optimizers import PreciseMuon, adamw, matrices, timm_optimizer, vectors
from torch import nn

import stoke_like as sl
from contract.cases_costs import one_steady_update
from contract.cases_options import offloading
from contract.cases_precision import for_each, held, scale_of
from contract.job import TOLERANCE, decay, distance, mse, sgd
from contract.models import INPUTS, OUTPUTS, Net, Routed, Tied, partly_frozen
from contract.registry import ANY_BACKEND, case, only
from stoke_like.parallel import owners
from stoke_like.runtime.patching import replace
from stoke_like.training.combined_optimizer import CombinedOptimizer

CLIP = sl.ClipGradNormConfig(0.5)


def cuts_parameters(backend):
    return backend.stage and backend.name not in ("fairscale-oss", "fairscale-sddp")


class InTurn:
    """Plain torch's way with a list of optimizers, each with a scheduler of its own."""

    def __init__(self, optimizers, scheduler):
        self.optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
        self.schedulers = [scheduler(each) for each in self.optimizers] if scheduler else []
        self.call("train")

    def call(self, name):
        for optimizer in self.optimizers:
            getattr(optimizer, name, lambda: None)()

    def zero_grad(self):
        self.call("zero_grad")

    def step(self):
        self.call("step")
        for scheduler in self.schedulers:
            scheduler.step()


def there_and_back(job, optimizer, build=Net, loss=mse, scheduler=decay, other=None):
    """Accumulate, clip, skip an update, go on under another backend, and come back."""
    options = {"grad_accum_steps": 2, "grad_clip": CLIP, "skip_nonfinite": True}
    options |= {"scheduler": scheduler, "verbose": False, "timeout": 60}
    windows, s = job.windows([2] * 7), job.stoke(job.model(build), optimizer, **options)
    InTurn(s.optimizers, None)
    job.train(s, windows[:3], loss)
    (skipped,) = job.train(s, windows[:1], lambda *batch: loss(*batch) * math.inf)
    assert skipped.skipped
    s.save(job.folder)

    other = other or {"single": "single", "ddp": "fsdp2"}.get(job.backend, "ddp")
    there = sl.Stoke(job.model(build, seed=1), optimizer, None, 4, backend=other, **options)
    job.enter_context(there).resume(job.folder)
    job.train(there, windows[3:5], loss)
    s.load(*there.save(job.folder))
    job.train(s, windows[5:], loss)

    model = job.model(build).to(job.device)
    plain = InTurn(optimizer(model), scheduler)
    job.plain(model, windows, loss, lambda _: plain, CLIP)
    job.same_weights(s, model)
    assert distance(model.state_dict(), job.model(build).state_dict()) > 100 * TOLERANCE
    return s, model, plain


def lamb(model):
    # Its own clipping would combine all parameters.
    return timm_optimizer("lamb", "Lamb")(model.parameters(), 0.02, max_grad_norm=None)


@case(
    core=["muon_and_adamw"],
    on_three=["muon_and_adamw"],
    cuda=True,
    muon_and_adamw=dict(optimizer=samples.precise_muon_and_adamw, build=Tied),
    adafactor=dict(optimizer=lambda m: torch.optim.Adafactor(m.parameters()), build=partly_frozen),
    lamb=dict(optimizer=lamb),
)
def whole_matrix_optimizers(job, **options):
    there_and_back(job, **options)


class Linear(nn.Module):
    """Its gradients do not depend on its weights, and with whole numbers they are exact."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(INPUTS, OUTPUTS) for _ in range(3))

    def forward(self, x):
        return sum(block(x.roll(n, 1).round()) for n, block in enumerate(self.blocks))


@case(cuda=True)
def torchs_muon_on_fixed_gradients(job):
    def loss(model, x, y, rank):
        return (model(x) * y.round()).sum(1).mean()

    there_and_back(job, samples.muon_and_adamw, Linear, loss)


def madgrad(model):
    from madgrad import MADGRAD

    return MADGRAD(model.parameters(), lr=0.01, eps=1e-3)


def lookahead(model):
    return timm_optimizer("lookahead", "Lookahead")(adamw(model.parameters()), k=2)


@case(
    madgrad=dict(optimizer=madgrad),
    lookahead=dict(optimizer=lookahead),
    nested_state_dict=dict(optimizer=lambda m: samples.Around(adamw(m.parameters()))),
)
def optimizers_with_state_of_their_own(job, optimizer):
    there_and_back(job, optimizer)


@case(
    applies=only("single", "fsdp2", "fairscale-oss", "deepspeed-zero2"),
    attributes=dict(optimizer=lambda model: samples.Attributes(model.parameters())),
    histories=dict(optimizer=lambda model: samples.Histories(model.parameters())),
    converting_hooks=dict(optimizer=samples.with_converting_hooks),
    around_muon=dict(optimizer=lambda m: samples.Around(samples.muon_with_an_elementwise_group(m))),
    one_of_two_wrapped=dict(
        optimizer=lambda m: [samples.Around(adamw(matrices(m))), adamw(vectors(m))]
    ),
)
def optimizer_state_of_any_shape_and_place(job, optimizer):
    there_and_back(job, optimizer)


@case(
    cuda=["empty_groups"],
    data_and_attributes=dict(optimizer=samples.by_an_attribute),
    empty_groups=dict(optimizer=samples.with_a_group_of_one),
)
def habits_of_research_optimizers(job, optimizer):
    job.compare(optimizer=optimizer)


@case(applies=only("fsdp2", "fairscale-oss"))
def an_optimizer_that_needs_no_group_to_be_empty_resumes(job):
    there_and_back(job, samples.with_a_group_of_one)


@case(applies=only("fsdp2", "fairscale-oss"))
def a_rank_may_hold_nothing_of_a_new_group_with_names(job):
    def start(module):
        return PreciseMuon([("head", module.head.weight)])

    windows, ours, model = job.windows([1] * 2), job.model(), job.model().to(job.device)
    s, optimizer = job.stoke(ours, start), start(model)
    for module, own in ((ours, s.optimizer), (model, optimizer)):
        own.add_param_group({"params": [("embed", module.embed.weight)]})
    job.train(s, windows)
    job.plain(model, windows, optimizer=lambda _: optimizer)
    job.same_weights(s, model)


@case(applies=only("ddp", "fsdp2", "fairscale-oss"))
def an_optimizer_that_communicates(job):
    def rule(p, _):
        if torch.distributed.is_initialized():
            torch.distributed.broadcast(p.grad, 0)
        return p.grad

    with job.refused_if(job.info.stage, "torch.distributed.broadcast", "ddp", at="Stoke"):
        job.compare(optimizer=lambda model: samples.Ruled(model.parameters(), rule))


@case(applies=only("fsdp2", "deepspeed-zero2", "deepspeed-zero3"))
def an_optimizer_that_steps_frozen_matrices(job):
    with job.refused_if(job.shards_parameters, "frozen 'blocks.1.linear.weight'", at="Stoke"):
        job.compare(partly_frozen, optimizer=lambda m: samples.WithoutGradients(matrices(m)))


@case
def a_schedule_free_optimizer_resumes(job):
    from schedulefree import AdamWScheduleFree

    def optimizer(model):
        return AdamWScheduleFree(model.parameters(), lr=0.01, eps=1e-6)

    s, model, plain = there_and_back(job, optimizer, scheduler=None)
    s.optimizer.eval()
    plain.call("eval")
    job.same_weights(s, model)


@case
def an_optimizer_that_combines_all_parameters(job):
    from prodigyopt import Prodigy

    def optimizer(model):
        return Prodigy(model.parameters(), d0=1e-2, eps=1e-6)

    with job.refused_if(job.info.stage, "Prodigy", 'backend="ddp"', at="Stoke"):
        there_and_back(job, optimizer, other="single" if job.backend == "single" else "ddp")


@case(cuda=True, on_three=True, applies=cuts_parameters)
def owners_share_the_state_and_batch_their_messages(job):
    def measure(blocks, optimizer=samples.muon_with_an_elementwise_group):
        s = job.stoke(job.model(lambda: Net(32, blocks)), optimizer, loss=F.mse_loss)
        return s, one_steady_update(job, s)

    def exchanges(operations):
        return operations.counts["c10d.alltoall_base_.default"]

    (_, few), (s, many), (_, none) = measure(2), measure(12), measure(2, sgd)
    assert exchanges(none) == 0 and exchanges(few) == exchanges(many) == 3 * (job.world > 1)
    state = [own["momentum"] for own in s.optimizer.state.values()]
    assert held(state) / (4 * s.num_model_parameters) == pytest.approx(1 / job.world, rel=0.1)
    assert {p.ndim for p in s.optimizer.param_groups[0]["params"]} == {2}
    assert {p.ndim for p in s.optimizer.param_groups[1]["params"]} <= {1}


@case(on_three=True, applies=only("fsdp2", "deepspeed-zero3"))
def owners_keep_their_messages_within_the_bucket(job):
    replace(owners, "OWNER_BUCKET_BYTES", 64, job)
    s = job.compare(optimizer=samples.muon_with_an_elementwise_group, loss=mse)
    (x, y), sizes = job.samples(4), []
    s.backward(F.mse_loss(s.model(x), y))
    exchange = torch.distributed.all_to_all_single

    def watched(received, sent, *rest):
        sizes.extend([received.nbytes, sent.nbytes])
        return exchange(received, sent, *rest)

    replace(torch.distributed, "all_to_all_single", watched, job)
    s.step()
    assert len(sizes) > 6 and max(sizes) <= 64


@case(applies=cuts_parameters)
def owners_leave_an_unused_matrix_alone(job):
    """In the third window no rank uses `b`, whose momentum would still move it."""
    routes, windows = ["ab", "ba", "a", "ab"], job.windows([1] * 4)
    s, model = job.stoke(job.model(Routed), samples.precise_muon_and_adamw), job.model(Routed)
    plain = InTurn(samples.precise_muon_and_adamw(model.to(job.device)), None)
    for route, window in zip(routes, windows, strict=True):

        def loss(net, x, y, rank, route=route):
            return F.mse_loss(net(x, route), y)

        job.train(s, [window], loss)
        job.plain(model, [window], loss, lambda _: plain)
    job.same_weights(s, model)


@case(applies=cuts_parameters)
def owners_take_new_groups_edits_and_step_hooks(job):
    def shrink(module):
        with torch.no_grad():
            module.head.weight.mul_(0.9)

    def start(module):
        optimizer = PreciseMuon([module.head.weight])
        optimizer.register_step_post_hook(lambda *_: shrink(module))
        return optimizer

    windows, ours, model = job.windows([1] * 4), job.model(), job.model().to(job.device)
    s, optimizer = job.stoke(ours, start), start(model)
    job.train(s, windows[:2])
    job.plain(model, windows[:2], optimizer=lambda _: optimizer)
    model.zero_grad()
    for module, own in ((ours, s.optimizer), (model, optimizer)):
        own.add_param_group({"params": [module.embed.weight], "lr": 0.05})
        shrink(module)
    job.train(s, windows[2:])
    job.plain(model, windows[2:], optimizer=lambda _: optimizer)
    job.same_weights(s, model)


@case(cuda=True, applies=only("fsdp2", "fairscale-fsdp", "deepspeed-zero2", "deepspeed-zero3"))
def owners_with_offload(job):
    configs = [sl.FSDP2Config(cpu_offload=True), sl.FairscaleFSDPConfig(move_params_to_cpu=True)]
    job.compare(optimizer=samples.muon_with_an_elementwise_group, configs=configs + offloading(job))


@for_each(["bf16", "fp16"])
def two_optimizers_in_low_precision(job, precision):
    optimizer, windows = samples.precise_muon_and_adamw, job.windows([1] * 4)
    s = job.stoke(optimizer=optimizer, precision=precision, configs=scale_of(precision, 8))
    assert all(job.train(s, windows))
    model = job.model().to(job.device)
    job.plain(model, windows, optimizer=lambda model: InTurn(optimizer(model), None))
    moved = distance(model.state_dict(), job.model().state_dict())
    assert distance(job.weights(s), model.state_dict()) < 0.2 * moved


@case(applies=ANY_BACKEND)
def a_list_of_optimizers_may_mix_the_three_forms(job):
    def parts(model):
        return [list(layer.parameters()) for layer in (model.embed, model.blocks, model.head)]

    ours, model = job.model(), job.model().to(job.device)
    first, _, third = parts(ours)
    given = [
        built := torch.optim.SGD(first, 0.1),
        lambda module: torch.optim.SGD(module.blocks.parameters(), 0.05, momentum=0.5),
        sl.StokeOptimizer(optimizer=torch.optim.SGD, optimizer_kwargs={"params": third, "lr": 0.2}),
    ]
    s, windows = job.stoke(ours, given), job.windows([1] * 3)
    assert s.optimizers[0] is built and isinstance(s.optimizer, CombinedOptimizer)
    assert [group["lr"] for group in s.optimizer.param_groups] == [0.1, 0.05, 0.2]
    job.train(s, windows)
    rules = [{"lr": 0.1}, {"lr": 0.05, "momentum": 0.5}, {"lr": 0.2}]
    groups = [rule | {"params": own} for rule, own in zip(rules, parts(model), strict=True)]
    job.plain(model, windows, optimizer=lambda _: torch.optim.SGD(groups))
    job.same_weights(s, model)


@case(cuda=True, trainable=dict(frozen=False), all_frozen=dict(frozen=True))
def without_an_optimizer_it_evaluates_a_checkpoint(job, frozen):
    windows, trained = job.windows([1] * 2), job.stoke()
    job.train(trained, windows)
    job.plain(model := job.model(), windows)
    trained.save(job.folder)
    s = job.stoke(job.model(seed=1).requires_grad_(not frozen), None)
    assert s.optimizer is None and s.optimizers == []
    assert all(p.requires_grad is not frozen for p in s.model_access.parameters())
    s.load(job.folder)
    job.same_weights(s, model)
    again = job.stoke(job.model(seed=2), None)
    again.load(*s.save(job.folder, name="evaluated"))
    job.same_weights(again, model)
    with job.refused("optimizer=None"):
        s.backward(torch.ones((), requires_grad=True))
