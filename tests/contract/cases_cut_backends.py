"""The backends and the update under a cut: norms, overflows, options, and ranks that stray."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stoke_like as sl
from contract.cases_precision import SCALED, scale_of
from contract.job import BATCH, distance, mse, sgd
from contract.language_models import compare_on_text, language_model, padded
from contract.models import INPUTS, OUTPUTS
from contract.registry import case, only
from stoke_like.status import PRECISIONS

PLAN = sl.TensorParallelConfig({"blocks.*.up": "colwise", "blocks.*.down": "rowwise"})
TENSOR = {"meshes": ("tensor2",)}
WIDTH, HIDDEN = 6, 9


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Pairs(nn.Module):
    """Its pieces are uneven, among two ranks and among four."""

    def __init__(self, first=nn.Identity):
        super().__init__()
        self.embed, self.first = nn.Linear(INPUTS, WIDTH), first(WIDTH)
        self.blocks = nn.ModuleList([Pair(), Pair()])
        self.head = nn.Linear(WIDTH, OUTPUTS)

    def forward(self, x, blocks=2):
        x = self.first(self.embed(x))
        for block in self.blocks[:blocks]:
            x = block(x)
        return self.head(x)


def cut_and_plain(job, configs=(), **options):
    """A Stoke on `Pairs`, its model, and a plain twin."""
    own = job.model(Pairs)
    s = job.stoke(own, configs=[PLAN, *configs], **options)
    return s, own, job.model(Pairs).to(job.device)


def trains_alike(job, s, model, loss=mse, optimizer=sgd):
    windows = job.windows([s.grad_accum] * 2)
    assert all(job.train(s, windows, loss))
    job.plain(model, windows, loss, optimizer)
    job.same_weights(s, model)


@case(**TENSOR, cuda=True)
def every_kind_of_clipping_counts_uncut_parameters_once(job):
    norms = [sl.ClipGradNormConfig(0.1, order) for order in (1.0, 2.0, 3.0, math.inf)]
    for clip in (*norms, sl.ClipGradConfig(0.02)):
        windows = job.windows([2, 1])
        job.compare(Pairs, windows, configs=[PLAN], grad_clip=clip, grad_accum_steps=2).close()


@case(meshes=("tensor2", "tensor4"))
def norms_and_counts_are_the_uncut_models(job):
    s, _, model = cut_and_plain(job, grad_clip=sl.ClipGradNormConfig(0.1))
    ((batches,),) = windows = job.windows([1])
    s.backward(mse(s.model, *batches[s.data_rank], 0))
    result = s.step(norms=True)
    mse(model, *map(torch.cat, zip(*batches, strict=True)), 0).backward()
    gradients = {name: float(p.grad.norm()) for name, p in model.named_parameters()}
    job.plain(model, windows, grad_clip=sl.ClipGradNormConfig(0.1))
    weights = {name: float(p.detach().norm()) for name, p in model.named_parameters()}
    assert result.grad_norms == pytest.approx(gradients, rel=1e-4)
    assert result.weight_norms == pytest.approx(weights, rel=1e-4)
    own = result.grad_norm, result.grad_norms, result.weight_norms
    assert s.broadcast(own) == own, "all ranks must have the same bits"
    assert s.num_model_parameters == sum(p.numel() for p in model.parameters())


@case(**TENSOR, quickly_on=())
def uncut_parameters_keep_the_same_bits_beside_uneven_pieces(job):
    s = job.compare(Pairs, job.windows([1] * 8), configs=[PLAN])
    with s.unsharded() as module:
        own = {name: p.tolist() for name, p in module.named_parameters()}
    assert s.broadcast(own) == own


@case(meshes=("context2",), quickly_on=("ddp",), applies=lambda backend: backend.stage < 3)
def a_gradient_of_only_some_positions_is_refused(job):
    s = job.stoke(own := job.model(language_model))
    loss = s.model(**{key: value.to(job.device) for key, value in padded(0).items()}).loss
    with job.refused("gradient of parameter", "context_parallel"):
        torch.autograd.grad(loss, list(own.parameters()))


def for_each_precision(names):
    def register(function):
        for name in names:
            quickly_on = ("ddp", "fsdp2") if name == "fp16" else ()
            options = {"applies": PRECISIONS[name].runs_on, "quickly_on": quickly_on}
            case(function, **TENSOR, **options, **{name: {"precision": name}})

    return register


@for_each_precision(["bf16", *SCALED])
def a_cut_in_low_precision_follows_fp32(job, precision):
    s, _, model = cut_and_plain(job, scale_of(precision, 10), precision=precision)
    start, windows = job.model(Pairs).state_dict(), job.windows([1] * 4)
    assert distance(job.weights(s), start) == 0, "the masters must not be rounded"
    assert all(job.train(s, windows))
    job.plain(model, windows)
    expected = model.state_dict()
    assert 0 < distance(job.weights(s), expected) < 0.05 * distance(expected, start)


@for_each_precision(["fp32", *SCALED])
def an_overflow_in_one_piece_makes_all_skip(job, precision):
    own, spoils = job.model(Pairs), [job.rank == job.world - 1]
    # Its gradient reaches no other parameter, so only the ranks' agreement can tell the others.
    own.blocks[0].up.bias.register_hook(lambda g: g * math.inf if spoils[0] else g * 1)
    configs = [PLAN, *scale_of(precision, 10)]
    s = job.stoke(own, precision=precision, configs=configs, skip_nonfinite=True)
    before, scale = job.weights(s), s.loss_scale
    (result,) = job.train(s, job.windows([1]))
    assert result.skipped and distance(job.weights(s), before) == 0
    assert s.loss_scale == (scale and scale / 2)
    spoils[0] = False
    assert all(job.train(s, job.windows([1])))


@case(meshes=("tensor4",), cuda=True)
def one_tensor_group_alone(job):
    clip = sl.ClipGradNormConfig(0.1)
    for backend in (job.backend, *["single"] * (job.backend == "ddp")):
        options = {"configs": [PLAN], "grad_clip": clip, "grad_accum_steps": 2}
        s = job.compare(Pairs, job.windows([2, 1]), backend=backend, **options)
        assert (s.backend, s.data_world_size, s.world_size) == (backend, 1, 4)


@case(meshes=("tensor2", "context2"), applies=only("fsdp2"))
def hybrid_sharding_beside_a_cut(job):
    size = 1 if "tensor_parallel" in job.mesh else 2
    compare_on_text(job, configs=[sl.FSDP2Config(shard_size=size)])


@case(**TENSOR, applies=lambda backend: backend.stage > 0, quickly_on=("fsdp2",), cuda=True)
def offloading_beside_a_cut(job):
    zero = {"offload_optimizer": sl.DeepspeedOffloadOptimizerConfig(device="cpu")}
    if job.shards_parameters:
        zero["offload_param"] = sl.DeepspeedOffloadParamConfig(device="cpu")
    config = sl.FSDP2Config(cpu_offload=True)
    if job.backend != "fsdp2":
        zero = sl.DeepspeedZeROConfig(stage=job.info.stage, **zero)
        config = sl.DeepspeedConfig(zero_optimization=zero)
    job.compare(Pairs, configs=[PLAN, config], grad_clip=sl.ClipGradNormConfig(0.1))


@case(**TENSOR, applies=only("deepspeed-zero3"), quickly_on=(), cuda=True)
def uneven_pieces_make_different_numbers_of_sub_groups(job):
    zero = sl.DeepspeedZeROConfig(stage=3, sub_group_size=20)
    job.compare(Pairs, job.windows([1]), configs=[PLAN, sl.DeepspeedConfig(zero_optimization=zero)])


@case(**TENSOR, quickly_on=("deepspeed-zero0",))
def runs_with_other_meshes_coexist_and_give_their_groups_back(job):
    def uncut():
        return job.stoke(job.model(Pairs), tensor_parallel=1)

    def step(s, size):
        x, y = (part.chunk(s.data_world_size)[s.data_rank] for part in job.samples(size))
        s.backward(mse(s.model, x, y, 0))
        assert s.step()

    earlier = uncut()
    groups = set(dist.distributed_c10d._world.pg_map)
    s, _, model = cut_and_plain(job, timeout=50)
    for group in dist.distributed_c10d._world.pg_map.keys() - groups:
        assert group._get_backend(torch.device("cpu")).options._timeout.seconds == 60
    runs = earlier, s, uncut()
    for size in (4 * BATCH, 2 * BATCH):
        for run in runs:
            step(run, size)
    job.plain(model, [[[job.samples(size)]] for size in (4 * BATCH, 2 * BATCH)])
    for run in runs:
        job.same_weights(run, model)
    runs[2].close()
    s.close()
    assert set(dist.distributed_c10d._world.pg_map) == groups


@case(meshes=("tensor2", "tensor4"), applies=only("ddp"))
def batch_norm_is_synchronized_over_the_data_ranks(job):
    def build():
        return Pairs(nn.BatchNorm1d)

    job.compare(build, configs=[PLAN, sl.DDPConfig(convert_to_sync_batch_norm=True)])


@case(**TENSOR, applies=lambda backend: backend.stage < 3, quickly_on=("ddp",), cuda=True)
def data_ranks_may_leave_cut_blocks_unused(job):
    def loss(model, x, y, rank):
        return nn.functional.mse_loss(model(x, blocks=rank), y)

    job.compare(Pairs, loss=loss, configs=[PLAN])


@case(**TENSOR)
def frozen_models_and_dropped_gradients_beside_a_cut(job):
    s, _, model = cut_and_plain(job)
    x, y = job.samples(BATCH, seed=s.data_rank)
    teacher = job.model(Pairs, seed=5).to(job.device)
    for shard in (False, True):
        torch.testing.assert_close(s.add_frozen(job.model(Pairs, 5), shard=shard)(x), teacher(x))
    with s.frozen():
        (gradient,) = torch.autograd.grad(mse(s.model, x.requires_grad_(), y, 0), x)
    torch.testing.assert_close(gradient, torch.autograd.grad(mse(model, x, y, 0), x)[0])
    s.backward(mse(s.model, x.detach(), y, 0) * 50)
    s.reset()
    trains_alike(job, s, model)


@case(**TENSOR)
def a_gradient_penalty_is_right_or_refused(job):
    def loss(model, x, y, rank):
        error = mse(model, x := x.clone().requires_grad_(), y, rank)
        (slope,) = torch.autograd.grad(error, x, create_graph=True)
        return error + 10 * slope.square().sum(1).mean()

    s, _, model = cut_and_plain(job)
    with job.refused_if(job.shards_parameters, "create_graph", at=None):
        trains_alike(job, s, model, loss)


@case(
    meshes=("tensor2", "context2"),
    quickly_on=("ddp",),
    forward={"what": "forward"},
    module={"what": "module"},
    backward={"what": "backward"},
)
def a_rank_that_strays_from_a_cut_is_told(job, what):
    s = job.stoke(own := job.model(language_model), grad_accum_steps=2)
    batch = {key: value.to(job.device) for key, value in padded(0).items()}
    loss = s.model(**batch).loss
    with job.refused("rank 0", r"barrier\(\)"):
        if job.rank != 0:
            s.barrier()
        elif what == "backward":
            s.backward(loss)
        else:
            (s.model if what == "forward" else own)(**batch)
