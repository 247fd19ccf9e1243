"""A script edits weights, or reads sharded ones, and gets what plain torch gives."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from contract.job import TOLERANCE, mse, sgd
from contract.models import OUTPUTS, WIDTH, Net
from contract.registry import case, only
from stoke_like import (
    ApexConfig,
    DeepspeedConfig,
    DeepspeedZeROConfig,
    FSDP2Config,
    StokeWarning,
)

SHARDED = only("fsdp2", "deepspeed-zero3", "fairscale-fsdp")
#: One backend for each way of keeping the weights.
EACH_KIND = only(
    "ddp", "fairscale-oss", "deepspeed-zero2", "fsdp2", "deepspeed-zero3", "fairscale-fsdp"
)
# ZeRO-3 keeps small parameters gathered, unless it is told not to.
NOTHING_KEPT = DeepspeedConfig(
    zero_optimization=DeepspeedZeROConfig(stage=3, stage3_param_persistence_threshold=0)
)


def sharding(job, kept=False):
    return {"configs": [NOTHING_KEPT]} if job.backend == "deepspeed-zero3" and not kept else {}


def side_by_side(job, edit, build=Net, updates=3, loss=mse, kept=False, **options):
    """Train both ways, with `edit(model)` after each update, and require the same weights."""
    own, model = job.model(build), job.model(build).to(job.device)
    s, optimizer = job.stoke(own, **(sharding(job, kept) | options)), sgd(model)
    for window in job.windows([1] * updates):
        job.train(s, [window], loss)
        job.plain(model, [window], loss, optimizer=lambda _: optimizer)
        with torch.no_grad():
            edit(own), edit(model)
    job.same_weights(s, model)
    return s, own, model


def in_place(slow, fast):
    slow.lerp_(fast, 0.3)


def through_data(slow, fast):
    slow.data.mul_(0.7).add_(fast.data, alpha=0.3)


def by_assignment(slow, fast):
    slow.data = slow.data * 0.7 + fast.data * 0.3


def batched(slow, fast):
    torch._foreach_lerp_([slow], [fast.detach()], 0.3)


class Momentum(nn.Module):
    """A student, and a teacher that follows it. Each parameter follows by another means."""

    def __init__(self, follows_in_forward=False):
        super().__init__()
        self.student, self.teacher = Net(), Net().requires_grad_(False)
        self.follows_in_forward = follows_in_forward

    @torch.no_grad()
    def follow(self):
        means = [in_place, through_data, by_assignment, batched]
        pairs = zip(self.teacher.parameters(), self.student.parameters(), strict=True)
        for number, pair in enumerate(pairs):
            means[number % len(means)](*pair)

    def forward(self, x):
        if self.follows_in_forward:
            self.follow()
        with torch.no_grad():
            target = self.teacher(x)
        return self.student(x) - 0.5 * target


@case(core=["between_updates"], cuda=True, on_three=["between_updates"], between_updates={})
def a_momentum_teacher(job):
    side_by_side(job, Momentum.follow, Momentum)


@case(applies=EACH_KIND, cuda=True)
def a_momentum_teacher_that_follows_in_the_forward(job):
    side_by_side(job, lambda _: None, lambda: Momentum(follows_in_forward=True), updates=4)


@case(applies=only("deepspeed-zero3"), between=dict(inside=False), in_forward=dict(inside=True))
def a_momentum_teacher_that_is_kept_gathered(job, inside):
    side_by_side(job, Momentum.follow, lambda: Momentum(inside), kept=True)


def every_kind_of_edit(model):
    device = model.head.weight.device
    model.head.weight.clamp_(-0.3, 0.3)
    model.head.bias.data[0] = 0.25
    model.embed.weight.data = F.normalize(model.embed.weight.data, dim=0)
    model.embed.bias.mul_(torch.arange(WIDTH, device=device) % 2)
    model.blocks[0].linear.weight.tril_()
    model.blocks[1].linear.weight.div_(model.blocks[1].linear.weight.norm())
    model.blocks[1].linear.bias.data += 0.01
    nn.init.constant_(model.blocks[0].linear.bias, 0.1)


@case(cuda=True, on_three=True)
def trained_weights_edited_between_updates(job):
    side_by_side(job, every_kind_of_edit)


@case(applies=EACH_KIND)
def weights_swapped_out_and_back(job):
    """As libraries of weight averages do for an evaluation."""
    s, own, model = side_by_side(job, lambda _: None, updates=1)
    x, backups = job.samples(2)[0], [p.data for p in own.parameters()]
    for parameter in own.parameters():
        parameter.data = torch.zeros(parameter.shape, device=job.device)
    with torch.no_grad():
        assert not s.model(x).any()
    for parameter, backup in zip(own.parameters(), backups, strict=True):
        parameter.data = backup
    job.same_weights(s, model)


@case(applies=only("deepspeed-zero2", "fsdp2", "fairscale-fsdp"))
def assignments_that_would_share_memory(job):
    s = job.stoke(own := job.model())
    first, second = own.blocks[0].linear.weight, own.blocks[1].linear.weight
    with job.refused("'blocks.0.linear.weight'", "clone"):
        first.data = second.data
    backup = first.detach()
    first.data = second.data.clone()
    job.weights(s)
    with job.refused("'blocks.0.linear.weight'", r"detach\(\)\.clone\(\)"):
        first.data = backup
    weights = job.weights(s)
    assert torch.equal(weights["blocks.0.linear.weight"], weights["blocks.1.linear.weight"])


class Constrained(Net):
    """Its layers write to their own weights, and it writes to those of a layer inside a block."""

    def __init__(self):
        super().__init__()
        self.blocks[0].register_forward_pre_hook(self.bound, prepend=False)

    @staticmethod
    def bound(block, args):
        block.linear.weight.data.clamp_(-0.2, 0.2)

    def forward(self, x):
        with torch.no_grad():
            self.head.weight.clamp_(-0.25, 0.25)
            self.blocks[1].linear.weight.clamp_(-0.15, 0.15)
        return super().forward(x)


@case(applies=EACH_KIND, cuda=True)
def a_forward_that_writes_to_its_weights(job):
    side_by_side(job, lambda _: None, Constrained)


@case(applies=SHARDED)
def a_forward_that_writes_to_16_bit_copies(job):
    s = job.stoke(job.model(Constrained), precision="bf16")
    with pytest.warns(StokeWarning, match="bfloat16 copy"), torch.no_grad():
        s.model(job.samples(2)[0])
    got, before = job.weights(s)["head.weight"], job.model().head.weight.detach()
    torch.testing.assert_close(got, before.clamp(-0.25, 0.25), atol=2e-3, rtol=0)
    assert torch.equal(got[before.abs() < 0.24], before[before.abs() < 0.24])


@case(applies=EACH_KIND, cuda=True, gathered=dict(kept=True), sharded=dict(kept=False))
def edits_between_updates_keep_full_precision(job, kept):
    own, model = job.model(Momentum), job.model(Momentum)
    s = job.stoke(own, precision="bf16", **sharding(job, kept))
    job.train(s, job.windows([1]))
    model.load_state_dict(job.weights(s))
    own.follow(), model.follow()
    torch.testing.assert_close(job.weights(s), model.state_dict(), atol=1e-7, rtol=0)


@case(applies=only("ddp", "deepspeed-zero0", "deepspeed-zero2"))
def edits_of_a_half_model_reach_its_masters(job):
    precision = "apex_O2" if job.backend == "ddp" else "deepspeed_fp16"
    s = job.stoke(own := job.model(), precision=precision)
    before = job.weights(s)["head.weight"]
    own.head.weight.data[0] = 0.5
    with warnings.catch_warnings(record=True, action="always") as caught:
        after = job.weights(s)["head.weight"]
    # Only a rank that holds the edited elements can tell.
    assert s.all_reduce(any("float16 copy" in str(w.message) for w in caught), "max")
    assert after[0].eq(0.5).all() and torch.equal(after[1:], before[1:])


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(40, WIDTH, max_norm=1.0), nn.Linear(WIDTH, OUTPUTS)

    def forward(self, x):
        return self.head(self.table((x[:, 0].abs() * 100).long() % 40))


@case(applies=EACH_KIND, cuda=True)
def an_embedding_with_max_norm(job):
    side_by_side(job, lambda model: model.table.weight.data.mul_(1.5), Words)


class Initializing(Net):
    """Sets a bias from its first batch, as the layers of a normalizing flow do."""

    combine, is_set = staticmethod(lambda mean: mean), False

    def forward(self, x):
        if not self.is_set:
            self.is_set = True
            self.head.bias.data.copy_(self.combine(x.mean(0))[:OUTPUTS])
        return super().forward(x)


@case(applies=EACH_KIND)
def an_edit_that_differs_by_rank(job):
    windows = job.windows([1])
    with job.refused_if(job.world > 1, "'head.bias' differs", "all_reduce", at="step"):
        job.train(job.stoke(job.model(Initializing)), windows)
    own, model = job.model(Initializing), job.model(Initializing)
    s = job.stoke(own)
    own.combine = s.all_reduce
    job.train(s, windows)
    job.plain(model, windows)
    job.same_weights(s, model)


@case(applies=only("ddp", "deepspeed-zero2"))
def replicas_that_drift_unseen(job):
    s = job.stoke(own := job.model(Momentum))
    unseen = own.teacher.head.bias.untyped_storage()
    job.train(s, job.windows([1]))
    torch.empty(0, device=job.device).set_(unseen).add_(job.rank * 1e-3)
    with job.refused_if(job.world > 1, "'teacher.head.bias' differs", at="save", after=1):
        s.save(job.folder)
    s.load(job.folder)
    with job.refused_if(job.world > 1, "'teacher.head.bias' differs", at="step", after=101):
        torch.empty(0, device=job.device).set_(unseen).add_(job.rank * 1e-3)
        job.train(s, job.windows([1]) * 100)


@case(applies=only("fsdp2"), devices=("cpu",))
def replicas_of_a_shard_that_drift(job):
    s = job.stoke(own := job.model(), configs=[FSDP2Config(shard_size=1)])
    own.head.bias.data.to_local().add_(job.rank)
    with job.refused_if(job.world > 1, "'head.bias' differs", at="full_state_dict"):
        s.full_state_dict()


@case(applies=only("ddp", "deepspeed-zero2"))
def one_rank_evaluates_other_weights(job):
    s, own, _ = side_by_side(job, lambda _: None, updates=1)
    if s.is_main:
        backup = copy.deepcopy(own.state_dict())
        own.load_state_dict(job.model(seed=1).state_dict())
        with torch.no_grad():
            s.model(job.samples(1)[0])
        own.load_state_dict(backup)
    assert all(job.train(s, job.windows([1])))


@case(applies=EACH_KIND, cuda=True, on_three=True)
def edits_inside_unsharded(job):
    s, _, model = side_by_side(job, lambda _: None, updates=1)
    with s.unsharded() as module:
        module.blocks[0].load_state_dict(job.model(seed=1).blocks[0].state_dict())
        every_kind_of_edit(module.to(job.device))
    with torch.no_grad():
        model.blocks[0].load_state_dict(job.model(seed=1).blocks[0].state_dict())
        every_kind_of_edit(model)
    job.same_weights(s, model)


@case(applies=SHARDED, fp32=dict(precision="fp32"), bf16=dict(precision="bf16"))
def an_edit_inside_unsharded_on_one_rank(job, precision):
    s = job.stoke(precision=precision)
    refused = job.refused_if(job.world > 1, "'head.bias' differs", "all ranks", at="unsharded")
    with refused, s.unsharded() as module:
        if s.is_main:
            module.head.bias.data += 1e-4
    if job.world > 1:
        torch.testing.assert_close(job.weights(s), job.model().state_dict(), atol=0, rtol=0)


@case(applies=SHARDED, fp32=dict(precision="fp32"), bf16=dict(precision="bf16"))
def an_adapter_merged_for_one_ranks_generation(job, precision):
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    def build():
        sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2)
        base = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
        lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        return peft.get_peft_model(base, lora)

    s, model = job.stoke(job.model(build), precision=precision), job.model(build).to(job.device)
    prompt = {"input_ids": torch.tensor([[5, 6]], device=job.device), "max_new_tokens": 2}
    with s.unsharded() as module:
        if s.is_main:
            module.merge_adapter()
            tokens = module.generate(**prompt)
            module.unmerge_adapter()
            assert precision == "bf16" or torch.equal(tokens, model.generate(**prompt))
    job.same_weights(s, model)


class ScheduleFree(torch.optim.Optimizer):
    """SGD that trains at one point, and whose `eval()` moves the weights to another."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0, "training": False})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["training"]
            group["count"] += 1
            for p in group["params"]:
                fast = self.state[p].setdefault("fast", p.detach().clone())
                mean = p.lerp(fast, -1.0)
                fast.sub_(p.grad, alpha=group["lr"])
                p.copy_(mean.lerp(fast, 1 / group["count"]).lerp(fast, 0.5))

    def move(self, amount, training):
        for group in self.param_groups:
            for p in group["params"] if group["training"] != training else ():
                if "fast" in self.state[p]:
                    p.data.lerp_(self.state[p]["fast"], amount)
            group["training"] = training

    def eval(self):
        self.move(-1.0, False)

    def train(self):
        self.move(0.5, True)


@case(cuda=True, on_three=True)
def a_schedule_free_optimizer(job):
    s, model = (
        job.stoke(optimizer=lambda m: ScheduleFree(m.parameters())),
        job.model().to(job.device),
    )
    optimizer = ScheduleFree(model.parameters())
    for epoch in range(2):
        s.optimizer.train(), optimizer.train()
        job.train(s, windows := job.windows([1] * 3))
        job.plain(model, windows, optimizer=lambda _: optimizer)
        # The second is a method that only its effect tells from any other.
        for owner in (s.optimizer, optimizer):
            owner.move(-1.0, False) if epoch else owner.eval()
        job.same_weights(s, model)


@case(applies=only("deepspeed-zero2", "fsdp2", "deepspeed-zero3", "fairscale-fsdp"))
def weights_edited_through_the_optimizers_groups(job):
    s, model = job.stoke(), job.model().to(job.device)
    for parameter in (*s.optimizer.param_groups[0]["params"], *model.parameters()):
        parameter.data.clamp_(-0.1, 0.1)
    job.same_weights(s, model)


@case(applies=only("ddp", "fsdp2", "deepspeed-zero3", "fairscale-fsdp"))
def edits_in_the_optimizers_hooks(job):
    def hooked(model):
        optimizer = sgd(model)
        optimizer.register_step_pre_hook(lambda *_: shrink(model))
        optimizer.register_step_post_hook(lambda *_: model.follow())
        return optimizer

    def shrink(model):
        model.student.head.weight.data.mul_(0.9)

    job.compare(Momentum, optimizer=hooked)


@case(applies=only("ddp"))
def an_edit_of_a_half_model_during_the_step(job):
    s = job.stoke(own := job.model(), precision="apex_O2", configs=[ApexConfig(max_loss_scale=8.0)])
    hook = s.optimizer.register_step_post_hook(lambda *_: own.head.bias.data.zero_())
    with job.refused("'head.bias'", r"after s\.step"):
        job.train(s, job.windows([1]))
    hook.remove()


def readings(model):
    weight, total = model.blocks[0].linear.weight, torch.zeros((), device=model.head.bias.device)
    for parameter in model.parameters():
        total += parameter.detach().norm() ** 2
    return [
        *(weight.norm().item(), float(weight.detach().sum()), weight.abs().max().item()),
        *(total.item(), float(f"{weight.mean():.7f}"), weight[1, 2].item(), weight.std().item()),
        *weight[0].tolist(),
        *weight.detach().cpu().numpy()[-1],
        *torch.tensor([p.detach().norm() for p in model.parameters()]).tolist(),
        *torch.cat([p.detach().flatten() for p in model.parameters()])[::50].tolist(),
        *(len(weight.unique()), sum(p.numel() for p in model.parameters()), *weight.shape),
        (weight @ torch.ones(WIDTH, device=total.device)).sum().item(),
    ]


@case(applies=SHARDED, cuda=True, on_three=True)
def reads_of_sharded_weights(job):
    s, own, model = side_by_side(job, lambda _: None, updates=1)
    assert readings(own) == pytest.approx(readings(model), abs=TOLERANCE, rel=TOLERANCE)
    s.backward(mse(s.model, *job.samples(4), 0))
    assert readings(own) == pytest.approx(readings(model), abs=TOLERANCE, rel=TOLERANCE)


@case(applies=SHARDED)
def tensors_that_are_held_across_updates(job):
    """Taken before the model was wrapped, or after. Both follow the weights, as in plain torch."""
    own, model = job.model(), job.model().to(job.device)
    before = own.head.weight
    s, windows = job.stoke(own, **sharding(job)), job.windows([1, 1])
    after = own.embed.weight.data
    job.train(s, windows), job.plain(model, windows)
    assert before.norm().item() == pytest.approx(model.head.weight.norm().item())
    assert after.norm().item() == pytest.approx(model.embed.weight.norm().item())
    for tensor in (before.data, after, model.head.weight.data, model.embed.weight.data):
        tensor.mul_(2)
    job.same_weights(s, model)


@case(applies=SHARDED)
def a_tensor_that_is_taken_before_the_backward(job):
    own, model, windows = job.model(), job.model(), job.windows([1])
    s, weight = job.stoke(own), own.head.weight
    loss = mse(s.model, *windows[0][0][job.rank], 0)
    held = weight.detach()
    s.backward(loss), s.step(), job.plain(model, windows)
    assert held.sum().item() == pytest.approx(model.head.weight.sum().item(), abs=TOLERANCE)


@case(applies=SHARDED)
def sharded_weights_handed_to_stoke_or_another_model(job):
    s, expected = job.stoke(own := job.model(), **sharding(job)), job.model().to(job.device)
    weight, other = own.head.weight, job.model(seed=1).to(job.device)
    other.head.weight.data = weight.data.clone()
    s.save(job.folder, extras={"weight": weight})
    s.log_to(file := f"{job.folder}.jsonl")
    s.log({"norm": weight.norm()})
    saved = s.load(job.folder)["weight"].to(job.device)
    for got in (s.all_reduce(weight), s.broadcast(weight), s.gather(weight)[:OUTPUTS], saved):
        torch.testing.assert_close(got, expected.head.weight)
    torch.testing.assert_close(other.head.weight, expected.head.weight)
    own.load_state_dict(other.state_dict())
    job.same_weights(s, other)
    s.close()
    if s.is_main:
        logged = json.loads(Path(file).read_text())
        assert logged["norm"] == pytest.approx(expected.head.weight.norm().item())


@case(applies=only("fsdp2"))
def an_edit_of_one_ranks_shard(job):
    s = job.stoke(own := job.model())
    own.head.weight.data.mul_(1 + job.rank)
    with job.refused_if(job.world > 1, "'head.weight' differs", at="step"):
        job.train(s, job.windows([1]))


@case(applies=SHARDED, norm=dict(read="norm"))
@case(applies=only("fsdp2"), std=dict(read="std"))
def a_read_on_one_rank(job, read):
    s = job.stoke(own := job.model(), **sharding(job))
    if s.is_main:
        assert repr(own.head.weight) and own.head.weight.shape == (OUTPUTS, WIDTH)
    with job.refused_if(job.world > 1, "sharded", "barrier", at=None if s.is_main else "barrier"):
        if s.is_main:
            getattr(own.head.weight, read)().item()
        s.barrier()


@case(applies=only("fsdp2"))
def an_edit_of_a_row_that_is_a_copy(job):
    s, model = job.stoke(own := job.model()), job.model().to(job.device)
    with job.refused_if(job.world > 1, r"weight\[0\] = 0", "unsharded", at=None):
        own.embed.weight.data[1].zero_()
    for net in (own, model):
        net.embed.weight.data[1] = 0
    job.same_weights(s, model)


@case(applies=only("deepspeed-zero3", "fairscale-fsdp"))
def sharded_weights_cannot_be_cast_or_read_after_close(job):
    s = job.stoke(own := job.model())
    own.to(job.device).float()
    with job.refused("sharded", "full_state_dict"):
        own.double()
    weights = job.weights(s)
    s.close()
    own.cpu()
    with job.refused("closed", "full_state_dict"):
        own.head.weight.norm()
    Net().load_state_dict(weights)


@case
def an_optimizer_may_assign_data_with_other_strides(job):
    class ColumnMajor(torch.optim.SGD):
        def step(self):
            super().step()
            for p in self.param_groups[0]["params"]:
                p.data = p.data.t().contiguous().t()

    job.compare(optimizer=lambda model: ColumnMajor(model.parameters(), lr=0.1))
