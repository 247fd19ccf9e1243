"""Ordinary mistakes give the right result or an early error."""

import torch
from torch import nn

from contract.job import mse, sgd
from contract.models import OUTPUTS, WIDTH, Net, partly_frozen
from contract.registry import case


@case(at_once=dict(earlier=0), in_mid_window=dict(earlier=1))
def a_bare_backward(job, earlier):
    s = job.stoke(grad_accum_steps=2)
    for _ in range(earlier):
        s.backward(mse(s.model, *job.samples(4), 0))
    with job.refused("'head", r"s\.backward\(loss\)"):
        mse(s.model, *job.samples(4), 0).backward()


@case
def a_bare_optimizer_step(job):
    s = job.stoke()
    s.backward(mse(s.model, *job.samples(4), 0))
    with job.refused(r"s\.step\(\)"):
        s.optimizer.step()


@case
def an_optimizer_of_another_model(job):
    with job.refused("not in the model"):
        job.stoke(optimizer=sgd(Net()))


def replace_head(model):
    model.head = nn.Linear(WIDTH, OUTPUTS)


def add_parameter(model):
    model.head.extra = nn.Parameter(torch.ones(2))


@case(replaced=dict(change=replace_head), added=dict(change=add_parameter))
def a_model_changed_after_wrapping(job, change):
    own = job.model()
    s = job.stoke(own)
    job.train(s, job.windows([1]))
    change(own)
    with job.refused("'head", "before Stoke"):
        s.model(job.samples(4)[0])


@case
def a_parameter_unfrozen_after_wrapping(job):
    own = job.model(partly_frozen)
    s = job.stoke(own)
    own.embed.requires_grad_(True)
    with job.refused("'embed.weight'", "frozen"):
        s.model(job.samples(4)[0])


@case
def parameters_frozen_for_a_while(job):
    own, model, windows = job.model(), job.model(), job.windows([1] * 4)
    s, optimizer = job.stoke(own), sgd(model.to(job.device))
    for number, window in enumerate(windows):
        for net in (own, model):
            net.embed.requires_grad_(number % 2 == 1)
            net.blocks[1].requires_grad_(number % 2 == 1)
        job.train(s, [window])
        job.plain(model, [window], optimizer=lambda _: optimizer)
    job.same_weights(s, model)


@case
def weights_edited_between_updates(job):
    own, model, windows = job.model(), job.model(), job.windows([1] * 3)
    s, optimizer = job.stoke(own), sgd(model.to(job.device))
    with job.refused_if(job.backend in ("deepspeed-zero3", "fairscale-fsdp"), "in place"):
        for window in windows:
            job.train(s, [window])
            job.plain(model, [window], optimizer=lambda _: optimizer)
            with torch.no_grad():
                for parameter in (*own.parameters(), *model.parameters()):
                    parameter.clamp_(-0.3, 0.3)
        job.same_weights(s, model)


@case
def a_model_that_is_wrapped_again(job):
    own, model, windows = job.model(), job.model(), job.windows([1, 1])
    first = job.stoke(own)
    job.train(first, windows)
    job.plain(model, windows)
    with job.refused_if(job.shards_parameters, "already sharded", "full_state_dict"):
        second = job.stoke(own)
        job.train(second, windows)
        job.plain(model, windows)
        job.same_weights(second, model)
        with job.refused("another Stoke"):
            first.step()
        second.close()
        mse(own, *job.samples(4), 0).backward()
        assert own.head.weight.grad is not None


@case(applies=lambda backend: backend.distributed)
def ranks_that_were_started_differently(job):
    with job.refused_if(job.world > 1, "batch_size is 1 on rank 0 and 2 on rank 1"):
        job.stoke(batch_size_per_device=1 + job.rank)
    with job.refused_if(job.world > 1, "'blocks.1.norm.weight' is absent on rank 0"):
        job.stoke(Net(blocks=1 + job.rank))
