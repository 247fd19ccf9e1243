"""What needs whole parameters, under a tensor cut: checkpoints, optimizers and averages."""

import copy
import itertools
import json
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from samples import optimizers as samples
from torch import nn
from torch.utils.data import TensorDataset

import stoke_like as sl
from contract.cases_averages import PlainAverage
from contract.cases_model_state import Counting, same_state
from contract.cases_optimizers import InTurn, lamb, lookahead
from contract.cases_precision import scale_of
from contract.job import BATCH, TOLERANCE, adamw_in_groups, decay, distance, mse, sgd
from contract.models import INPUTS, OUTPUTS, WIDTH, Net
from contract.registry import case, only
from stoke_like.checkpoint import reading, snapshot, writing
from stoke_like.cli import main
from stoke_like.model import weights as initial
from stoke_like.parallel import owners
from stoke_like.runtime.patching import replace, replaced

HIDDEN = 11
PLAN = sl.TensorParallelConfig(plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"})
CLIP = sl.ClipGradNormConfig(0.5)
TENSOR = {"meshes": ("tensor2",)}
SOME_BACKENDS = only("ddp", "fsdp2", "deepspeed-zero2", "deepspeed-zero3")


class FeedForward(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.dropout(self.down(self.dropout(torch.tanh(self.up(self.norm(x))))))


class Planned(Net):
    """Its pieces are uneven, and so are the shards of each."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(FeedForward(dropout) for _ in range(2))


def cut(job, model=None, optimizer=sgd, configs=(), **options):
    model = job.model(Planned) if model is None else model
    return job.stoke(model, optimizer, configs=[PLAN, *configs], **options)


def uncut(job, model, optimizer=sgd, **options):
    """A Stoke on another backend, in which each rank has half of a data rank's samples."""
    other = "fsdp2" if job.backend == "ddp" else "ddp"
    options |= {"backend": other, "tensor_parallel": 1, "batch_size_per_device": BATCH // 2}
    return job.stoke(model, optimizer, **options)


def halved(windows):
    """The same micro-batches, for twice the data ranks."""
    return [
        [
            [half for x, y in step for half in zip(x.chunk(2), y.chunk(2), strict=True)]
            for step in window
        ]
        for window in windows
    ]


def micro_steps(s, steps):
    for batches in steps:
        s.backward(mse(s.model, *batches[s.data_rank], 0))
        s.step()


def load_from_another_mesh(s, *place):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sl.StokeWarning)
        s.load(*place)
    told = [str(each.message) for each in caught if each.category is sl.StokeWarning]
    assert len(told) == s.is_main and all("random streams" in message for message in told)


def state_of(path, tag):
    return json.loads(next(Path(path, tag).glob("*.state.json")).read_text())


def in_small_steps(job):
    """Many files, rounds and reads, each of which ends within a row."""
    replace(snapshot, "_SMALLEST_FILE", 52, job)
    replace(reading, "_STAGE_BYTES", 52, job)
    replace(owners, "OWNER_BUCKET_BYTES", 52, job)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


@case(**TENSOR, adamw=dict(optimizer=adamw_in_groups))
@case(**TENSOR, cuda=True, muon=dict(optimizer=samples.precise_muon_and_adamw))
@case(
    **TENSOR,
    applies=SOME_BACKENDS,
    quickly_on=(),
    adafactor=dict(optimizer=adafactor),
    lamb=dict(optimizer=lamb),
    lookahead=dict(optimizer=lookahead),
)
def a_run_leaves_the_cut_and_comes_back_in_mid_window(job, optimizer):
    options = {"grad_accum_steps": 2, "grad_clip": CLIP, "scheduler": decay}
    windows, s = job.windows([2] * 4), cut(job, optimizer=optimizer, **options)
    steps = [step for window in windows for step in window]
    there = uncut(job, job.model(Planned, seed=1), optimizer, **options)
    average, _ = s.add_average(0.7), there.add_average(0.7)
    micro_steps(s, steps[:3])
    load_from_another_mesh(there, *s.save(job.folder))
    micro_steps(there, halved([steps[3:5]])[0])
    load_from_another_mesh(s, *there.save(job.folder))
    micro_steps(s, steps[5:])

    model = job.model(Planned).to(job.device)
    plain, expected = InTurn(optimizer(model), decay), PlainAverage(model, 0.7)
    for window in windows:
        job.plain(model, [window], optimizer=lambda _: plain, grad_clip=CLIP)
        expected.update()
    with average.applied():
        job.same_weights(s, expected.module)
    job.same_weights(s, model)
    assert distance(model.state_dict(), job.model(Planned).state_dict()) > 100 * TOLERANCE


def noisy_run(job, seed, save=None, **options):
    """Two epochs with dropout. It saves in mid-window with the options `save`, or else resumes."""
    model = job.model(lambda: Planned(dropout=0.2), seed)
    options |= {"grad_accum_steps": 2, "seed": seed, "scheduler": decay, "loss": F.mse_loss}
    s = cut(job, model, adamw_in_groups, **options)
    average, (x, y) = s.add_average(0.5), job.samples(3 * BATCH * job.data_world + 2)
    loader = s.DataLoader(TensorDataset(x.cpu(), y.cpu()), shuffle=True)
    counter = itertools.count(1)
    if save is None:
        s.resume(job.folder)
    for _ in range(loader.epoch, 2):
        for x, y in loader:
            s.backward(s.loss(s.model(x).float(), y))
            s.step()
            if save is not None and next(counter) == 3:
                s.save(job.folder, **save)
        s.flush()
    s.wait_for_save()
    with average.applied():
        averaged = job.weights(s)
    return job.weights(s), averaged, (s.optimizer_steps, s.loss_scale, s.ema_loss)


@case(**TENSOR, cuda=True, blocking=dict(blocking=True))
@case(**TENSOR, quickly_on=("fsdp2",), in_the_background=dict(blocking=False))
@case(**TENSOR, quickly_on=(), fp16=dict(precision="fp16", configs=scale_of("fp16", 8)))
@case(**TENSOR, quickly_on=(), bf16=dict(precision="bf16"))
@case(
    **TENSOR,
    applies=only("fsdp2"),
    quickly_on=(),
    hybrid=dict(configs=[sl.FSDP2Config(shard_size=1)]),
    offloaded=dict(configs=[sl.FSDP2Config(cpu_offload=True)]),
)
def a_cut_run_resumes_bit_for_bit(job, blocking=True, **options):
    in_small_steps(job)
    first = noisy_run(job, 1, {"blocking": blocking}, **options)
    second = noisy_run(job, 2, **options)
    assert distance(first[0], second[0]) == distance(first[1], second[1]) == 0
    assert first[2] == second[2] and first[2][0] > 2


@case(**TENSOR, applies=only("ddp"))
def random_states_go_by_data_rank_on_any_mesh(job):
    def draw():
        return torch.rand(1, dtype=torch.float64)

    plain = uncut(job, job.model(Planned), seed=1)
    place, of_data_rank = plain.save(job.folder, name="plain"), plain.gather(draw())
    s = cut(job, seed=2)
    load_from_another_mesh(s, *place)
    assert draw() == of_data_rank[job.data_rank]

    place, of_data_rank = s.save(job.folder, name="cut"), s.gather(draw())
    assert state_of(*place)["set_up"]["tensor_parallel"] == 2
    load_from_another_mesh(plain, *place)
    now = plain.gather(draw()).tolist()
    assert now[:2] == of_data_rank.tolist() and len(set(now)) == job.world


@case(meshes=("tensor2", "tensor4"), applies=SOME_BACKENDS, quickly_on=("fsdp2",))
def a_cut_checkpoint_has_one_span_for_each_rank_and_exports_whole(job):
    s = cut(job, optimizer=adamw_in_groups)
    job.train(s, job.windows([1]))
    place, weights = s.save(job.folder), job.weights(s)
    state = state_of(*place)
    assert max(len(tensor["runs"]) for tensor in state["tensors"].values()) <= job.world < WIDTH
    assert state["tensors"]["optimizer/exp_avg/blocks.0.down.weight"]["shape"] == [WIDTH, HIDDEN]
    if s.is_main:
        assert main(["checkpoint", "export", str(Path(*place)), f"{job.folder}-out"]) == 0
        torch.save(weights, f"{job.folder}.pt")
    s.barrier()
    for file in (f"{job.folder}-out", f"{job.folder}.pt"):
        fresh = cut(job, job.model(Planned, seed=1))
        fresh.load(file)
        assert distance(job.weights(fresh), weights) == 0


@case(**TENSOR, applies=only("fsdp2"))
def a_rank_that_cannot_write_still_sends_its_pieces(job):
    def fail(*_):
        raise OSError("No space left on device")

    in_small_steps(job)
    s, write = cut(job), writing._write_part
    with replaced(writing, "_write_part", fail if job.rank == 1 else write):  # noqa: SIM117
        with job.refused("rank 1", "No space"):
            s.save(job.folder)
    fresh = cut(job, job.model(Planned, seed=1))
    fresh.load(*s.save(job.folder))
    assert distance(job.weights(fresh), job.weights(s)) == 0


class Converting(Planned):
    """Its state dict transposes, fuses and measures matrices that are cut."""

    def __init__(self):
        super().__init__()
        self.head = Counting(WIDTH, OUTPUTS)

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        up, down = (state.pop(f"blocks.0.{name}.weight") for name in ("up", "down"))
        state["fused"] = torch.cat([up, down.t()])
        return state

    def load_state_dict(self, state, strict=True):
        state = dict(state)
        up, down = state.pop("fused").split(self.blocks[0].up.out_features)
        state |= {"blocks.0.up.weight": up, "blocks.0.down.weight": down.t()}
        result = super().load_state_dict(state, strict)
        self.norms = self.blocks[1].down.weight.norm(dim=1)
        return result


@case(**TENSOR, applies=SOME_BACKENDS)
def a_models_own_state_dict_code_sees_whole_matrices(job):
    windows, plain = job.windows([1] * 2), job.model(Converting)
    s, own = cut(job, job.model(Converting)), job.model(Converting, seed=1)
    job.train(s, windows)
    job.plain(plain, windows)
    saved = job.weights(s)
    same_state(saved, plain.state_dict(), atol=TOLERANCE)
    second = cut(job, own)
    second.load(*s.save(job.folder))
    same_state(job.weights(second), saved)
    torch.testing.assert_close(own.norms.cpu(), saved["blocks.1.down.weight"].norm(dim=1))
    if s.is_main:
        torch.save(saved, f"{job.folder}.pt")
    s.barrier()
    third = cut(job, job.model(Converting, seed=2))
    third.load(f"{job.folder}.pt")
    same_state(job.weights(third), saved)


@case(
    **TENSOR,
    applies=SOME_BACKENDS,
    quickly_on=("ddp",),
    adamw=dict(optimizer=adamw_in_groups),
    adafactor=dict(optimizer=adafactor),
)
def state_from_before_the_set_up_is_cut(job, optimizer):
    """The script also still holds a graph through the whole parameters."""
    in_small_steps(job)
    windows, ours, model = job.windows([1] * 4), job.model(Planned), job.model(Planned)
    started = optimizer(ours.to(job.device))
    job.plain(ours, windows[:2], optimizer=lambda _: started)
    kept = ours(torch.ones(1, INPUTS, device=job.device))
    s = cut(job, ours, started)
    job.train(s, windows[2:])
    job.plain(model, windows, optimizer=optimizer)
    job.same_weights(s, model)
    assert kept.requires_grad


@case(
    **TENSOR,
    applies=SOME_BACKENDS,
    quickly_on=("ddp",),
    adamw=dict(optimizer=adamw_in_groups),
    muon=dict(optimizer=samples.precise_muon_and_adamw),
)
def a_script_loads_the_optimizers_state_dict_itself(job, optimizer):
    """An uncut optimizer's is cut, a rank's own comes back, and another rank's is refused."""
    windows, model = job.windows([1] * 4), job.model(Planned).to(job.device)
    plain = InTurn(optimizer(model), None)
    job.plain(model, windows[:2], optimizer=lambda _: plain)
    s = cut(job, copy.deepcopy(model), optimizer)
    for ours, theirs in zip(s.optimizers, plain.optimizers, strict=True):
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    job.train(s, windows[2:3])
    s.optimizer.load_state_dict(own := copy.deepcopy(s.optimizer.state_dict()))
    job.train(s, windows[3:])
    job.plain(model, windows[2:], optimizer=lambda _: plain)
    job.same_weights(s, model)
    of_neighbour = [s.broadcast(own, rank) for rank in range(job.world)][job.rank ^ 1]
    with job.refused("another rank's optimizer", "s.save"):
        s.optimizer.load_state_dict(of_neighbour)


@case(**TENSOR, applies=SOME_BACKENDS)
def new_groups_of_cut_matrices_get_owners(job):
    def start(module):
        return samples.PreciseMuon([module.blocks[0].down.weight])

    def more(module):
        block = module.blocks[1]
        return {"params": [block.up.weight, block.down.weight, module.head.weight], "lr": 0.05}

    windows, ours, model = job.windows([1] * 4), job.model(Planned), job.model(Planned)
    s, optimizer = cut(job, ours, start), start(model.to(job.device))
    job.train(s, windows[:2])
    job.plain(model, windows[:2], optimizer=lambda _: optimizer)
    model.zero_grad()
    s.optimizer.add_param_group(more(ours))
    optimizer.add_param_group(more(model))
    job.train(s, windows[2:])
    job.plain(model, windows[2:], optimizer=lambda _: optimizer)
    job.same_weights(s, model)
    s.load(*s.save(job.folder))
    job.same_weights(s, model)


class Shrinking(samples.PreciseMuon):
    @torch.no_grad()
    def normalize(self):
        for matrix in self.param_groups[0]["params"]:
            matrix /= matrix.norm()


@case(**TENSOR, applies=SOME_BACKENDS, quickly_on=("ddp",))
def own_methods_of_an_optimizer_get_whole_matrices(job):
    def optimizer(model):
        return Shrinking(samples.matrices(model))

    s, model = cut(job, optimizer=optimizer), job.model(Planned).to(job.device)
    windows, plain = job.windows([1] * 2), optimizer(model)
    for window in windows:
        job.train(s, [window])
        job.plain(model, [window], optimizer=lambda _: plain)
        s.optimizer.normalize()
        plain.normalize()
    job.same_weights(s, model)


@case(**TENSOR, applies=only("ddp"))
def an_optimizer_that_combines_all_parameters_is_refused_under_a_cut(job):
    from prodigyopt import Prodigy

    model = job.model(Planned)
    with job.refused("Prodigy", "tensor_parallel=2", "without tensor_parallel"):
        cut(job, model, lambda module: Prodigy(module.parameters()))
    assert distance(model.state_dict(), job.model(Planned).state_dict()) == 0


@case(**TENSOR, applies=SOME_BACKENDS)
def every_rank_gets_its_piece_of_rank_0s_weights(job):
    replace(initial, "_UNCUT_BYTES", 300, job)
    job.same_weights(cut(job, job.model(Planned, seed=job.rank)), job.model(Planned).to(job.device))


@case(**TENSOR, applies=SOME_BACKENDS)
def a_cut_meta_model_starts_like_an_uncut_one(job):
    def on_meta():
        with torch.device("meta"):
            return Planned()

    expected = job.weights(uncut(job, job.model(on_meta)))
    assert distance(job.weights(cut(job, job.model(on_meta))), expected) == 0
