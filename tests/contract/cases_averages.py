"""A weight average is plain torch's, and applying it leaves training as it was."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F

import stoke_like as sl
from contract.cases_options import offloading
from contract.cases_precision import for_each, scale_of
from contract.job import BATCH, adamw_in_groups, distance, mse, sgd
from contract.models import Net, Tied, partly_frozen
from contract.registry import ANY_BACKEND, SIMULATED, case, only

CLIP = sl.ClipGradNormConfig(0.5)


def uniform(updates):
    return updates / (updates + 1)


class PlainAverage:
    def __init__(self, model, decay):
        self.model, self.decay, self.updates = model, decay, 0
        self.module = copy.deepcopy(model).requires_grad_(False)

    @torch.no_grad()
    def update(self):
        decay = self.decay(self.updates) if callable(self.decay) else self.decay
        for own, weight in zip(self.module.parameters(), self.model.parameters(), strict=True):
            own.copy_(decay * own + (1 - decay) * weight)
        self.updates += 1


def tied_and_partly_frozen():
    model = Tied()
    model.embed.requires_grad_(False)
    return model


def on_another_backend(job, model, optimizer, **options):
    other = {"single": "single", "ddp": "fsdp2"}.get(job.backend, "ddp")
    options |= {"backend": other, "verbose": False, "timeout": 60}
    return job.enter_context(sl.Stoke(model, optimizer, None, BATCH, **options))


@case(cuda=True, on_three=True)
def averages_follow_plain_torch_through_a_skip_and_a_resume(job):
    options = {"grad_accum_steps": 2, "grad_clip": CLIP, "skip_nonfinite": True}
    windows, decays = job.windows([2] * 4), (0.7, uniform)
    s = job.stoke(job.model(tied_and_partly_frozen), adamw_in_groups, **options)
    averages = [s.add_average(decay) for decay in decays]
    job.train(s, windows[:2])
    (skipped,) = job.train(s, windows[:1], lambda *batch: mse(*batch) * math.inf)
    assert skipped.skipped and [average.updates for average in averages] == [2, 2]
    s.save(job.folder)

    fresh = job.model(tied_and_partly_frozen, seed=1)
    there = on_another_backend(job, fresh, adamw_in_groups, **options)
    there.add_average(decays[0])
    there.resume(job.folder)
    there.add_average(decays[1])
    job.train(there, windows[2:3])
    s.load(*there.save(job.folder))
    job.train(s, windows[3:])

    model = job.model(tied_and_partly_frozen).to(job.device)
    optimizer, expected = adamw_in_groups(model), [PlainAverage(model, d) for d in decays]
    for window in windows:
        job.plain(model, [window], optimizer=lambda _: optimizer, grad_clip=CLIP)
        for plain in expected:
            plain.update()
    x, _ = job.samples(3)
    for average, plain in zip(averages, expected, strict=True):
        with average.applied():
            job.same_weights(s, plain.module)
            with s.unsharded() as module:
                torch.testing.assert_close(module(x), plain.module(x))
    job.same_weights(s, model)

    held = sum(values.untyped_storage().nbytes() for values in averages[0]._shards.values.values())
    share = 4 * s.num_model_parameters / (job.world if job.info.stage else 1)
    assert s.all_reduce(held, "sum") == round(share * job.world) and held < 1.3 * share


def distil(job, s, teacher):
    """Three windows of two. The teacher runs between the student's forward and its backward."""
    for window in job.windows([2] * 3):
        for batches in window:
            x, y = batches[job.rank]
            output = s.model(x).float()
            s.backward(F.mse_loss(output, y) + F.mse_loss(output, teacher(x.flip(1)).float()))
            result = s.step()
        assert result


def teacher_from(s, average):
    def teacher(x):
        with average.applied():
            return s.model(x)

    return teacher


def matches_a_plain_teacher(job, build=Net, **options):
    s = job.stoke(job.model(build), grad_accum_steps=2, **options)
    distil(job, s, teacher_from(s, s.add_average(0.6)))
    model = job.model(build).to(job.device)
    optimizer, plain = sgd(model), PlainAverage(model, 0.6)

    def loss(model, x, y, rank):
        output = model(x)
        return F.mse_loss(output, y) + F.mse_loss(output, plain.module(x.flip(1)))

    for window in job.windows([2] * 3):
        job.plain(model, [window], loss, lambda _: optimizer)
        plain.update()
    job.same_weights(s, model)


@case(cuda=True)
def a_momentum_teacher_in_mid_window(job):
    matches_a_plain_teacher(job, activation_checkpointing=True)


@case(cuda=True, applies=only("fsdp2", "fairscale-fsdp", "deepspeed-zero2", "deepspeed-zero3"))
def a_momentum_teacher_with_offload(job):
    configs = [sl.FSDP2Config(cpu_offload=True), sl.FairscaleFSDPConfig(move_params_to_cpu=True)]
    matches_a_plain_teacher(job, configs=configs + offloading(job))


class ReadsABlock(Net):
    def forward(self, x):
        return self.head(self.features(x) @ self.blocks[1].linear.weight)


@case(cuda=True, applies=only("fsdp2"))
def a_momentum_teacher_beside_blocks_that_stay_gathered(job):
    matches_a_plain_teacher(job, ReadsABlock, configs=[sl.FSDP2Config(reshard_after_forward=False)])


def changes_no_bit(job, **options):
    """A run that evaluates its average in each micro-batch is the run that has none."""
    weights = []
    for applies in (False, True):
        s = job.stoke(job.model(partly_frozen), grad_accum_steps=2, **options)
        average, outputs = s.add_average(1.0), []

        def teacher(x, s=s, average=average, applies=applies, outputs=outputs):
            with contextlib.suppress(KeyError), average.applied() if applies else torch.no_grad():
                outputs.append(s.model(job.samples(2)[0]))
                raise KeyError
            return x[:, :3]

        distil(job, s, teacher)
        assert torch.equal(outputs[0], outputs[-1]) == applies
        weights.append(job.weights(s))
    assert distance(*weights) == 0


@for_each(["bf16", "apex_O2", "deepspeed_fp16"])
def applying_an_average_changes_no_bit(job, precision):
    changes_no_bit(job, precision=precision, configs=scale_of(precision, 8))


@case(applies=only("fairscale-oss"))
def applying_an_average_does_not_round_broadcast_weights(job):
    changes_no_bit(job, configs=[sl.FairscaleOSSConfig(broadcast_fp16=True)])


@case(applies=only("single", "deepspeed-zero1", "fsdp2", "deepspeed-zero3"))
def an_average_and_the_scripts_edits(job):
    def scale(model, factor):
        with torch.no_grad():
            model.head.weight.mul_(factor)

    own, model = job.model(), job.model().to(job.device)
    s, optimizer = job.stoke(own), sgd(model)
    for each in (own, model):
        scale(each, 2)
    average, plain = s.add_average(0.5), PlainAverage(model, 0.5)
    for window in job.windows([1, 1]):
        job.train(s, [window])
        job.plain(model, [window], optimizer=lambda _: optimizer)
        plain.update()
        for each in (own, model):
            scale(each, 0.9)
    holds_it = s._run.table["head.weight"].shard.size
    warns = pytest.warns(sl.StokeWarning, match="'head.weight' was edited inside")
    with warns if holds_it else contextlib.nullcontext(), average.applied():
        scale(own, 0)
    with average.applied():
        torch.testing.assert_close(
            own.head.weight.norm().item(), plain.module.head.weight.norm().item()
        )
        job.same_weights(s, plain.module)
    job.same_weights(s, model)


@case(applies=ANY_BACKEND)
def an_average_within_unsharded(job):
    s = job.stoke(precision="bf16")
    average, (x, _) = s.add_average(1.0), job.samples(2)
    with s.unsharded() as module:
        before = module(x)
    job.train(s, job.windows([1]))
    refused = job.refused_if(job.shards_parameters, "Apply it first", at=None, after=1)
    with refused, s.unsharded() as module:
        trained = module(x)
        with average.applied():
            assert torch.equal(module(x), before)
        assert torch.equal(module(x), trained) and not torch.equal(trained, before)


@case(applies=only("ddp"))
def one_replica_alone_may_apply_an_average(job):
    s = job.stoke()
    average, (x, _) = s.add_average(1.0), job.samples(2)
    job.train(s, job.windows([1]))
    if s.is_main:
        with average.applied():
            torch.testing.assert_close(s.model(x), job.model().to(job.device)(x))
    assert all(job.train(s, job.windows([1])))
    with job.refused(r"add_average\(0.5\)", r"add_average\(0.25\)"):
        s.add_average(0.5 / (1 + job.rank))


@case(**SIMULATED, applies=only("ddp", "fsdp2", "deepspeed-zero2"))
def an_average_adds_no_wait_and_no_message_to_an_update(job):
    from simulated_cuda.recording import record

    s, seen = job.stoke(), []
    for _ in range(2):
        for window in job.windows([1] * 3):
            with record() as update:
                job.train(s, [window])
        seen.append((update.waits.total(), list(update.collectives)))
        s.add_average(0.9)
    assert seen[0] == seen[1]


@case(applies=ANY_BACKEND)
def an_average_and_a_rewrite_exclude_each_other(job):
    s = job.stoke()
    average = s.add_average(0.5)
    with average.applied(), job.refused("write=True", "trained weights"), s.unsharded(write=True):
        pass
    with s.unsharded(write=True), job.refused("inside unsharded"), average.applied():
        pass
    job.same_weights(s, job.model().to(job.device))
