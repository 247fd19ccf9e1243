"""`FSDP2Config.keep`. `test_keep.py` also runs all other cases with it, but not in `make test`."""

import pytest
import torch
from torch import nn

from contract.cases_costs import Operations
from contract.job import distance, mse, sgd
from contract.models import Net, Routed, Tied
from contract.registry import case, only
from stoke_like import ClipGradNormConfig, FSDP2Config

FSDP2 = {"applies": only("fsdp2")}
BOTH = {"weights": {"keep": "weights"}, "gradients": {"keep": "gradients"}, **FSDP2}


def keeping(keep, steps=3, **fields):
    return {"grad_accum_steps": steps, "configs": [FSDP2Config(keep=keep, **fields)]}


def micro_step(s, batches, loss=mse):
    s.backward(loss(s.model, *batches[s.data_rank], s.data_rank))
    return s.step()


def gathered_bytes(s):
    copies = s._run.backend._gathered_parameters.values()
    return sum(copy.untyped_storage().nbytes() for copy in copies)


@case(
    **FSDP2,
    nothing={"keep": "nothing", "gathers": 20, "reductions": 12},
    weights={"keep": "weights", "gathers": 3, "reductions": 12},
    gradients={"keep": "gradients", "gathers": 3, "reductions": 3},
)
def keeping_sends_each_unit_once(job, keep, gathers, reductions):
    """The model has two blocks and the root, which is gathered once for each micro-batch."""
    s = job.stoke(**keeping(keep, 4))
    for window in job.windows([4, 4]):
        with Operations() as operations:
            job.train(s, [window])
        counts = operations.counts
        assert counts["c10d._allgather_base_.default"] == gathers
        assert counts["c10d._reduce_scatter_base_.default"] == reductions
        assert gathered_bytes(s) == 0
        # From now on these are compared by value, which must find nothing to gather.
        for parameter in s.model_access.parameters():
            parameter.to_local()
    with torch.no_grad():
        s.model(job.samples(2)[0])
    assert gathered_bytes(s) == 0


@case(**BOTH, cuda=True, on_three=["gradients"])
def keeping_through_short_windows(job, keep):
    for fields in ({}, {"reshard_after_forward": False, "cpu_offload": True}, {"shard_size": 1}):
        options = keeping(keep, **fields) | {"grad_clip": ClipGradNormConfig(0.3)}
        job.compare(Tied, job.windows([3, 2, 1, 3]), **options).close()


def _evaluate(job, s):
    with torch.inference_mode():
        s.model(job.samples(2)[0])


def _edit_alone_and_undo(job, s):
    with s.unsharded() as module, torch.no_grad():
        if job.rank == 0:
            module(job.samples(2)[0])
            module.head.weight.mul_(2).div_(2)


@case(**BOTH)
def keeping_through_interruptions(job, keep):
    s, model = job.stoke(**keeping(keep)), job.model()
    average = s.add_average(0.5)

    def apply_average(job, s):
        with average.applied():
            _evaluate(job, s)

    events = [
        *(_evaluate, _edit_alone_and_undo, apply_average),
        *(lambda job, s: s.full_state_dict(), lambda job, s: s.save(job.folder)),
    ]
    windows = job.windows([3] * len(events))
    for event, window in zip(events, windows, strict=True):
        for batches in window:
            loss = mse(s.model, *batches[s.data_rank], 0)
            if event is _evaluate:
                event(job, s)
            s.backward(loss)
            if not s.step() and batches is window[0]:
                event(job, s)
    job.plain(model, windows)
    job.same_weights(s, model)

    # The load replaces the weights and the gradients that another window has kept.
    micro_step(s, windows[0][0])
    s.load(job.folder)
    assert [bool(micro_step(s, batches)) for batches in windows[-1][1:]] == [False, True]
    job.same_weights(s, model)


@case(**BOTH)
def keeping_through_windows_that_are_dropped(job, keep):
    s, model = job.stoke(**keeping(keep, 2), skip_nonfinite=True), job.model()
    first, second = job.windows([2, 2])
    micro_step(s, first[0])
    s.reset()
    job.train(s, [first])
    micro_step(s, first[0], lambda *args: mse(*args) * (float("nan") if job.rank else 1.0))
    assert micro_step(s, first[1]).skipped
    s.backward(mse(s.model, *first[0][job.rank], 0), weight=0)
    assert not s.flush()
    job.train(s, [second])
    job.plain(model, [first, second])
    job.same_weights(s, model)


def _shard(weight):
    return weight.to_local() if hasattr(weight, "to_local") else weight


class _EditsItsBlock(Net):
    def forward(self, x):
        self.blocks[1].linear.weight.data.mul_(0.9)
        return super().forward(x)


@case(**BOTH, cuda=True)
def keeping_follows_edits_in_a_window(job, keep):
    edits = [
        lambda model: model.blocks[0].linear.weight.mul_(0.5),
        lambda model: model.head.weight.data.clamp_(-0.1, 0.1),
        lambda model: nn.init.eye_(model.blocks[1].linear.weight),
        lambda model: model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}),
        lambda model: _shard(model.blocks[0].linear.weight).mul_(0.5),
        lambda model: _shard(model.blocks[0].linear.bias).data.mul_(0.5),
        lambda model: _shard(model.state_dict()["head.weight"]).mul_(0.5),
    ]
    for build in (Net, _EditsItsBlock):
        s, model = job.stoke(job.model(build), **keeping(keep, 2)), job.model(build).to(job.device)
        optimizer = sgd(model)
        for edit, window in zip(edits, job.windows([2] * len(edits)), strict=True):
            for batches in window:
                micro_step(s, batches)
                (mse(model, *map(torch.cat, zip(*batches, strict=True)), 0) / 2).backward()
                if batches is window[0]:
                    with torch.no_grad():
                        edit(s.model_access)
                        edit(model)
            optimizer.step()
            optimizer.zero_grad()
        job.same_weights(s, model)
        s.close()


@case(**FSDP2, cuda=True, nothing={"keep": "nothing"}, gradients={"keep": "gradients"})
def keeping_offloaded_shards_lets_the_host_write_to_them(job, keep):
    """The device may lag, and must have read them by then."""
    s, model = job.stoke(**keeping(keep, cpu_offload=True)), job.model().to(job.device)
    ((batches,),), optimizer = job.windows([1]), sgd(model)
    micro_step(s, batches)
    mse(model, *map(torch.cat, zip(*batches, strict=True)), 0).backward()
    with torch.no_grad():
        for each in (s.model_access, model):
            each.head.weight.mul_(0.5)
        s.model(batches[0][0])
    s.flush()
    optimizer.step()
    job.same_weights(s, model)


@case(**FSDP2, cuda=True)
def an_update_does_not_overtake_an_offloaded_forward_without_a_backward(job):
    s, model = job.stoke(**keeping("nothing", cpu_offload=True)), job.model().to(job.device)
    optimizer = sgd(model)
    for (batches,) in job.windows([1, 1, 1]):
        micro_step(s, batches)
        s.model(batches[0][0])
        s.flush()
        mse(model, *map(torch.cat, zip(*batches, strict=True)), 0).backward()
        optimizer.step()
        optimizer.zero_grad()
    job.same_weights(s, model)


def _by_turns(routes):
    turns = iter(routes)

    def loss(model, x, y, rank):
        return nn.functional.mse_loss(model(x, next(turns)[rank]).float(), y)

    return loss


@case(**FSDP2, fp32={"precision": "fp32"}, bf16={"precision": "bf16"}, fp16={"precision": "fp16"})
def keeping_gradients_of_parameters_that_come_and_go(job, precision):
    """The sums are in fp32, so they differ from those of the default only by their order."""
    routes, ends = [("a", ""), ("", ""), ("", "b"), ("a", "b"), ("", "a"), ("", "")], []
    for keep in ("nothing", "gradients"):
        model = job.model(Routed)
        model.never_run = nn.Sequential(nn.Linear(2, 2))
        options = keeping(keep, wrap=["Block", "Sequential"])
        s, loss = job.stoke(model, precision=precision, **options), _by_turns(routes)
        for window in job.windows([3, 3]):
            for batches in window:
                model.b.requires_grad_(batches is not window[0])
                model.a.requires_grad_(batches is not window[2])
                micro_step(s, batches, loss)
        assert s.optimizer_steps
        ends.append(job.weights(s))
        s.close()
    assert distance(*ends) < 1e-6


@case(**FSDP2)
def keeping_gradients_hides_them_until_the_window_is_full(job):
    s, seen = job.stoke(**keeping("gradients", 2)), []
    (window,) = job.windows([2])
    if job.rank == 0:
        s.model_access.blocks[0].linear.weight.register_post_accumulate_grad_hook(seen.append)
    micro_step(s, window[0])
    with job.refused("keeps them to itself", "norms=True"):
        _ = s.model_access.head.weight.grad
    s.backward(mse(s.model, *window[1][job.rank], 0))
    assert len(seen) == (2 if job.rank == 0 else 0)
    model = job.model().to(job.device)
    (norm,) = job.plain(model, [window], grad_clip=ClipGradNormConfig(1e9))
    assert float(nn.utils.get_total_norm([p.grad for p in s.model_access.parameters()])) == (
        pytest.approx(norm, rel=1e-5)
    )


@case(
    **FSDP2,
    clipping={"edit": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1)},
    zeroing={"edit": lambda model: model.zero_grad(set_to_none=False)},
)
def keeping_gradients_refuses_an_edit_of_them(job, edit):
    s = job.stoke(**keeping("gradients"))
    micro_step(s, job.windows([1])[0][0])
    edit(s.model_access)
    with job.refused("grad_clip="):
        s.flush()
