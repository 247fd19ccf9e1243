"""What a script sees of a cut model: `unsharded`, copies, and reads and edits of the pieces."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters
from torch.optim.optimizer import register_optimizer_step_pre_hook

from contract.cases_cut_backends import (
    HIDDEN,
    PLAN,
    TENSOR,
    WIDTH,
    Pairs,
    cut_and_plain,
    for_each_precision,
    trains_alike,
)
from contract.cases_precision import SCALED, scale_of
from contract.job import distance, mse, sgd
from contract.language_models import compare_on_text, language_model, plain_on_text, text_windows
from contract.registry import MIXED_MESHES, case, only
from stoke_like import ClipGradNormConfig, StokeWarning

UP = "blocks.0.up.weight"


@case(meshes=MIXED_MESHES, quickly_on=("fsdp2",), cuda=True)
def ranks_generate_unequally_long_from_the_uncut_model(job):
    s, model = compare_on_text(job), job.model(language_model)
    plain_on_text(job, model, text_windows(job), grad_clip=ClipGradNormConfig(2.0))
    prompt = torch.tensor([[3, 1 + job.rank, 4]], device=job.device)
    options = {"max_new_tokens": 1 + job.rank, "do_sample": False, "pad_token_id": 0}
    with s.unsharded() as module:
        assert torch.equal(module.generate(prompt, **options), model.generate(prompt, **options))
        torch.testing.assert_close(module.state_dict(), model.state_dict(), atol=1e-5, rtol=0)
        for _ in range(job.rank):
            torch.testing.assert_close(s.model(prompt).logits, model(prompt).logits)
        with job.refused("backward", "unsharded"):
            s.backward(torch.ones((), requires_grad=True))
    batch = text_windows(job)[0][0][s.data_rank]
    torch.testing.assert_close(s.model(**batch).loss, model(**batch).loss)


def edit(model, held):
    up, down = model.blocks[0].up, model.blocks[1].down
    up.weight[5] = 0.25
    down.weight.data = down.weight.data.flip(1)
    down.weight.data[:, 0] *= 2
    model.head.bias += up.weight.norm()
    held.div_(held.norm())


@case(**TENSOR, cuda=True, read={"write": False}, write={"write": True})
def edits_of_the_uncut_model_hold(job, write):
    s, own, model = cut_and_plain(job)
    held = own.blocks[1].up.weight
    with s.unsharded(write=write) as module, s.unsharded():
        assert held.shape == module.blocks[0].up.weight.shape == (HIDDEN, WIDTH)
        if not write or job.rank == 0:
            edit(module, held)
        else:
            module.blocks[0].up.weight.fill_(job.rank)
        with torch.no_grad():
            edit(model, model.blocks[1].up.weight)
        job.same_weights(s, model)
    assert held.shape[0] < HIDDEN
    trains_alike(job, s, model)


@case(**TENSOR, quickly_on=("deepspeed-zero1",))
def frozen_parameters_are_whole_in_the_uncut_model(job):
    def build():
        model = Pairs()
        model.blocks[0].requires_grad_(False)
        return model

    s, model = job.stoke(own := job.model(build), configs=[PLAN]), job.model(build).to(job.device)
    for write in (False, True):
        with s.unsharded(write=write) as module:
            assert distance(module.state_dict(), model.state_dict()) == 0
    assert distance(copy.deepcopy(own).state_dict(), model.state_dict()) == 0
    s.save(job.folder)
    s = job.stoke(job.model(build, seed=1), configs=[PLAN])
    s.load(job.folder)
    trains_alike(job, s, model)


@case(**TENSOR, applies=only("ddp", "fsdp2"), quickly_on=())
def a_compiled_cut_model_is_read_and_made_whole(job):
    def plain_sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    options = {"compile": {"backend": "aot_eager"}, "activation_checkpointing": True}
    s, own, model = cut_and_plain(job, optimizer=plain_sgd, **options)
    x, _ = job.samples(3)
    for _ in range(2):
        trains_alike(job, s, model, optimizer=plain_sgd)
        torch.testing.assert_close(own.get_parameter(UP).norm(), model.get_parameter(UP).norm())
        with s.unsharded() as module:
            torch.testing.assert_close(module(x), model(x))
        with torch.no_grad():
            torch.testing.assert_close(own(x), model(x))


@case(**TENSOR)
def a_load_reaches_the_uncut_model(job):
    s, _, model = cut_and_plain(job)
    s.save(job.folder)
    job.train(s, job.windows([1]))
    with s.unsharded() as module:
        s.load(job.folder)
        assert torch.equal(module.get_parameter(UP), model.get_parameter(UP))
        torch.testing.assert_close(module(x := job.samples(2)[0]), model(x))
    trains_alike(job, s, model)


@case(**TENSOR)
def edits_of_the_uncut_model_that_cannot_hold_are_refused(job):
    s, own, model = cut_and_plain(job)
    piece = own.get_parameter(UP).data
    with job.refused(UP, "differs between the ranks"), s.unsharded() as module:
        if job.rank == 1:
            module.get_parameter(UP)[0] = 1
    with job.refused(UP, "replaced"), s.unsharded() as module:
        module.blocks[0].up.weight = nn.Parameter(module.blocks[0].up.weight * 2)
    with s.unsharded(write=True), job.refused(UP, "from before unsharded"):
        piece.zero_()
    trains_alike(job, s, model)


@for_each_precision(["bf16", *SCALED])
def rewriting_a_cut_model_is_exact_in_low_precision(job, precision):
    s, own, model = cut_and_plain(job, scale_of(precision, 10), precision=precision)
    with s.unsharded(write=True) as module:
        edit(module, own.blocks[1].up.weight)
    with torch.no_grad():
        edit(model, model.blocks[1].up.weight)
    job.same_weights(s, model)
    x, _ = job.samples(3)
    torch.testing.assert_close(s.model(x).float(), model(x), atol=0.05, rtol=0)


@case(**TENSOR, quickly_on=("fsdp2",), fp32={"precision": "fp32"}, bf16={"precision": "bf16"})
def adapters_are_merged_into_a_cut_model(job, precision):
    import peft

    def build():
        options = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
        return peft.get_peft_model(language_model(), peft.LoraConfig(r=2, **options))

    s, model = job.stoke(own := job.model(build), precision=precision), job.model(build)
    with s.unsharded():
        if job.rank == 0:
            own.merge_adapter()
            own.unmerge_adapter()
    job.same_weights(s, model)
    with s.unsharded(write=True):
        own.merge_adapter()
    model.merge_adapter()
    job.same_weights(s, model)


READS = [
    lambda p: p.norm(),
    lambda p: p.data.abs().max(),
    lambda p: (p.detach().cpu() ** 2).mean(),
    lambda p: (p == 0.5).sum() + (p > 0).float().sum(),
    lambda p: p[-1].clone(),
    lambda p: p.T @ p,
    lambda p: torch.tensor(p.tolist()),
    lambda p: torch.linalg.svdvals(copy.deepcopy(p).detach()),
    lambda p: torch.tensor(torch.equal(p, p.clamp(max=p.max().item() - 1e-4))),
]


@case(**TENSOR, cuda=True)
def reads_of_a_cut_parameter_are_the_whole_ones(job):
    s, own, model = cut_and_plain(job)
    for name in (UP, "blocks.1.down.weight"):
        piece, whole = own.get_parameter(name), model.get_parameter(name)
        assert piece.numel() == piece.detach().clone().numel() < 0.6 * whole.numel()
        for read in READS:
            assert torch.allclose(read(piece).cpu(), read(whole).cpu(), atol=1e-6)
        assert torch.equal(s.broadcast(piece.detach()), whole)
    # Between a forward and its backward, a sharding backend shows other objects.
    loss = mse(s.model, *job.samples(2), 0)
    assert torch.equal(*(parameters_to_vector(m.parameters()) for m in (own, model)))
    s.backward(loss)


def edit_from_outside(model):
    up, down = model.blocks[0].up, model.blocks[1].down
    torch.manual_seed(1)
    nn.init.xavier_uniform_(up.weight)
    down.reset_parameters()
    with torch.no_grad():
        up.weight[5] = 0.25
        up.bias.add_(torch.randn_like(up.bias))
        down.weight /= down.weight.norm(dim=1, keepdim=True)
        down.weight.mul_(torch.arange(1.0, HIDDEN + 1, device=up.bias.device)).clamp_(-1, 1)
    up.weight.data = up.weight.data * 2
    vector = parameters_to_vector(model.blocks[1].parameters()).detach().flip(0)
    vector_to_parameters(vector, model.blocks[1].parameters())


@case(**TENSOR)
def edits_of_a_cut_parameter_are_of_the_whole_one(job):
    s, own, model = cut_and_plain(job)
    for module in (own, model):
        edit_from_outside(module)
    dist.broadcast(own.get_parameter(UP).data, 0)
    trains_alike(job, s, model)
    own.load_state_dict(job.model(Pairs, seed=4).state_dict())
    job.same_weights(s, job.model(Pairs, seed=4))


@case(**TENSOR)
def uses_of_a_piece_that_would_mislead_are_refused(job):
    s, own, model = cut_and_plain(job)
    piece = own.get_parameter(UP)
    with job.refused("view", "unsharded"):
        piece.data[0].zero_()
    with job.refused(UP, "shape of this rank's piece", "unsharded"):
        piece.data.add_(torch.ones(piece.shape, device=job.device))
    with job.refused("full_state_dict"):
        own.state_dict()
    with job.refused("deepcopy"):
        pickle.dumps(own)
    with pytest.warns(StokeWarning, match="piece of 'blocks.0.up.weight'"):
        torch.save(piece.detach().clone(), io.BytesIO())
    trains_alike(job, s, model)
    with job.refused(UP, "unsharded"):
        piece.norm() if job.rank == 0 else s.barrier()


@case(meshes=("tensor2", "tensor4"), uncut={"name": "head.weight"}, cut={"name": UP})
def an_edit_on_one_tensor_rank_is_refused(job, name):
    s, own, _ = cut_and_plain(job)
    # Where parameters are sharded, all ranks have to ask for one.
    values = own.get_parameter(name).data
    if s.rank % s.status.tensor_parallel == 1:
        values.mul_(2)
    with job.refused(name, "differs between the ranks"):
        job.train(s, job.windows([1]))


@case(**TENSOR, cuda=True)
def a_cut_models_gradients_are_read_and_clipped_by_hand(job):
    s, own, model = cut_and_plain(job)
    windows, clip = job.windows([1] * 2), ClipGradNormConfig(0.1)
    norms = job.plain(model, windows, grad_clip=clip)
    is_hidden = job.info.library == "deepspeed"
    with job.refused("grad_clip") if is_hidden else torch.enable_grad():
        for (batches,), norm in zip(windows, norms, strict=True):
            s.backward(mse(s.model, *batches[s.data_rank], 0))
            if not is_hidden:
                squares = sum(p.grad.square().sum().item() for p in own.parameters())
                assert squares**0.5 == pytest.approx(norm, rel=1e-5)
            total = clip_grad_norm_(own.parameters(), 0.1)
            s.step()
            assert float(total) == pytest.approx(norm, rel=1e-5)
        job.same_weights(s, model)


@case(**TENSOR, applies=only("ddp"))
def a_cut_parameter_takes_a_whole_gradient(job):
    s, own, model = cut_and_plain(job)
    x, y = job.samples(3)
    s.backward(mse(s.model, x, y, 0))
    mse(model, x, y, 0).backward()
    for weight in (own.get_parameter(UP), model.get_parameter(UP)):
        weight.grad = weight.grad.cumsum(0)
    s.step()
    sgd(model).step()
    job.same_weights(s, model)


@case(meshes=("tensor4",))
def a_gradient_hook_on_a_cut_parameter_sees_the_whole(job):
    own, model = job.model(Pairs), job.model(Pairs)
    for module in (own, model):
        module.blocks[0].up.weight.register_hook(lambda g: g / g.norm())
    s = job.stoke(own, configs=[PLAN])
    for module in (own, model):
        module.blocks[1].down.weight.register_hook(lambda g: g.flip(1))
    trains_alike(job, s, model)


@torch.no_grad()
def normalize(model, name=UP):
    weight = model.get_parameter(name)
    weight.div_(weight.norm())


@case(**TENSOR, cuda=True)
def step_hooks_and_a_scheduler_see_the_whole(job):
    models = []

    def hooked(model):
        models.append(model)
        optimizer = sgd(model)
        optimizer.register_step_pre_hook(lambda *_: normalize(model))
        # ZeRO's stages 1 and 2 bring the model up to date only after the step.
        if job.info.stage not in (1, 2):
            optimizer.register_step_post_hook(lambda *_: normalize(model, "blocks.1.down.weight"))
        return optimizer

    class Normalizing(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            if self.last_epoch:
                normalize(models[-1], "blocks.1.up.weight")
            return self.base_lrs

    windows = job.windows([1, 1])
    job.compare(Pairs, windows, optimizer=hooked, scheduler=Normalizing, configs=[PLAN])


@case(**TENSOR, quickly_on=("ddp",))
def a_hook_on_all_optimizers_sees_the_whole(job):
    s, own, model = cut_and_plain(job)
    windows = job.windows([1, 1])
    with register_optimizer_step_pre_hook(lambda *_: normalize(own)):
        job.train(s, windows)
    with register_optimizer_step_pre_hook(lambda *_: normalize(model)):
        job.plain(model, windows)
    job.same_weights(s, model)


@case(meshes=("tensor4",), quickly_on=("fsdp2",))
def a_hook_after_accumulation_sees_the_whole(job):
    def to_unit_norm(parameter):
        parameter.grad.div_(parameter.grad.norm())

    own, model = job.model(Pairs), job.model(Pairs)
    for module in (own, model):
        module.get_parameter(UP).register_post_accumulate_grad_hook(to_unit_norm)
    s = job.stoke(own, configs=[PLAN])
    for module in (own, model):
        module.blocks[1].down.weight.register_post_accumulate_grad_hook(to_unit_norm)
    trains_alike(job, s, model)


@case(**TENSOR)
def a_penalty_on_cut_parameters_is_right_or_refused(job):
    s, own, model = cut_and_plain(job)

    def loss(call, x, y, rank):
        parameters = (model if call is model else own).parameters()
        return mse(call, x, y, rank) + 0.1 * sum(p.square().sum() + p.norm() for p in parameters)

    with job.refused_if(job.shards_parameters, "outside s.model", at="backward"):
        trains_alike(job, s, model, loss)


@case(**TENSOR, cuda=True)
def a_copy_is_uncut_and_a_closed_model_is_refused(job):
    s, own, model = cut_and_plain(job)
    trains_alike(job, s, model)
    x, _ = job.samples(3, seed=job.rank)
    with s.unsharded():
        inside = copy.deepcopy(own)
    twins = inside, pickle.loads(pickle.dumps(copy.deepcopy(own)))
    s.close()
    for twin in twins:
        assert {type(p) for p in twin.parameters()} == {nn.Parameter}
        assert distance(twin.state_dict(), model.state_dict()) < 1e-5
        torch.testing.assert_close(twin(x), model(x))
    uses = own.state_dict, own.get_parameter(UP).norm, lambda: own(x), lambda: copy.deepcopy(own)
    for use in uses:
        with job.refused("closed|full_state_dict"):
            use()
    with job.refused("already sharded or cut"):
        job.stoke(own, configs=[PLAN])


@case(**TENSOR, applies=lambda backend: backend.stage < 3)
def a_failed_set_up_leaves_the_model_uncut(job):
    own, model = job.model(Pairs), job.model(Pairs)
    with job.refused("ReduceLROnPlateau"):
        job.stoke(own, configs=[PLAN], scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau)
    assert distance(own.state_dict(), model.state_dict()) == 0
    trains_alike(job, job.stoke(own, configs=[PLAN]), model)
