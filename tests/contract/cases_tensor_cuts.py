"""Tensor parallelism: plans, the self-check, dropout, adapters, and what a cut must not change."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from contract import cut_models
from contract.cut_models import PAIR, RIGHT, WRONG, Tower, in_blocks
from contract.language_models import (
    VOCABULARY,
    compare_on_text,
    language_model,
    padded,
    text_windows,
    train_on_text,
)
from contract.registry import case, only
from stoke_like import StokeWarning, TensorParallelConfig
from stoke_like.runtime.patching import replaced

TENSOR = {"meshes": ("tensor2",), "quickly_on": ("ddp",)}
SLOW = {"meshes": ("tensor2",), "quickly_on": ()}


def planned(plan):
    return {"configs": [TensorParallelConfig(plan=plan)]}


def on_device(job, batch):
    return {key: value.to(job.device) for key, value in batch.items()}


def with_lora(family="llama", dropout=0.0, targets="all-linear", **options):
    import peft

    config = peft.LoraConfig(
        r=3,
        target_modules=targets,
        lora_dropout=dropout,
        init_lora_weights=False,
        fan_in_fan_out=family == "gpt2",
        **options,
    )
    return peft.get_peft_model(language_model(family), config)


@case(meshes=("tensor2", "tensor4"), quickly_on=("ddp",))
def plain_blocks_with_right_plans(job):
    names = list(RIGHT) if job.data_world > 1 else ["swiglu", "counting attention"]
    for name in names:
        block, plan = RIGHT[name]
        windows = job.windows([2, 1])
        options = planned(in_blocks(plan)) | {"grad_accum_steps": 2}
        job.compare(partial(Tower, block), windows, **options).close()


@case(**TENSOR, cuda=True)
def wrong_plans_are_refused_before_they_train(job):
    x, _ = job.samples(3)
    for name, (block, plan, words) in WRONG.items():
        s = job.stoke(job.model(partial(Tower, block)), **planned(in_blocks(plan)))
        with (
            job.refused("plan is wrong for 'blocks.0'", words),
            torch.set_grad_enabled(name != "gate"),
        ):
            s.model(x)
        s.close()


class Reading(Tower):
    """Its forward ends with `self.use`, which may reach the cut weights by any way."""

    def __init__(self):
        super().__init__(cut_models.MLP)
        self.held = [self.blocks[0].up.weight]
        self.use = lambda model, y: y

    def forward(self, x):
        y = super().forward(x.to(self.last.weight.dtype).type_as(self.first.weight))
        sizes = self.last.weight.shape[0] / self.blocks[1].down.weight.size(1)
        return self.use(self, sizes * y.to(next(self.parameters()).device))


STRAY_USES = {
    "last.weight": lambda model, y: F.linear(y, model.last.weight.T),
    "first.weight": lambda model, y: y + sum(p.square().sum() for p in model.parameters()),
    "blocks.0.up.weight": lambda model, y: y + model.held[0].detach().norm(),
    "blocks.1.up.bias": lambda model, y: y + model.blocks[1].up.bias.data.sum(),
}


@case(**TENSOR, eager={})
@case(**SLOW, applies=only("ddp", "fsdp2"), compiled={"compile": {"backend": "aot_eager"}})
def a_cut_weight_is_not_used_outside_its_layer(job, **options):
    options |= planned(in_blocks(PAIR) | {"first": "rowwise_split_input", "last": "colwise"})
    s, model = job.stoke(own := job.model(Reading), **options), job.model(Reading)
    job.train(s, windows := job.windows([1]))
    job.plain(model, windows)
    job.same_weights(s, model)
    for name, use in STRAY_USES.items():
        own.use = use
        with job.refused(f"parameter '{name}'", "without calling its layer"):
            s.model(job.samples(3)[0])


@case(**SLOW, applies=only("ddp", "fsdp2", "deepspeed-zero3"))
def a_block_does_not_use_the_cut_weights_of_its_parts(job):
    class Outer(nn.Module):
        def __init__(self, use):
            super().__init__()
            self.mlp, self.use = cut_models.MLP(), use

        def forward(self, x):
            return self.mlp(x) * self.use(x, self.mlp.up.weight)

    plan = planned(in_blocks({f"mlp.{name}": style for name, style in PAIR.items()}))
    for use, options in [
        (lambda x, weight: F.linear(x, weight).mean(), {}),
        (lambda x, weight: weight.norm(), {"compile": {"backend": "aot_eager"}}),
        (lambda x, weight: len(weight), {"activation_checkpointing": True}),
    ]:
        if "compile" not in options or job.info.library != "deepspeed":
            s = job.stoke(job.model(partial(Tower, partial(Outer, use))), **plan, **options)
            with job.refused("parameter 'blocks.0.mlp.up.weight'"):
                s.model(job.samples(3)[0])
            s.close()


@case(**TENSOR)
def hooks_within_a_block_do_not_meet_pieces_unawares(job):
    s = job.stoke(own := job.model(partial(Tower, cut_models.MLP)), **planned(in_blocks(PAIR)))
    own.blocks[0].down.register_full_backward_hook(lambda *_: None)
    with pytest.warns(StokeWarning, match="'blocks.0.down' has a hook"):
        s.model(job.samples(3)[0])
    own.blocks[1].down.register_forward_hook(lambda layer, _, y: y / layer.weight.norm())
    with job.refused("forward hook", "'blocks.1.down.weight'"):
        s.model(job.samples(3)[0])


@case(**TENSOR)
def a_block_that_keeps_its_features_says_so(job):
    class Keeping(cut_models.MLP):
        def forward(self, x):
            self.hidden = self.up(x)
            return self.down(self.hidden)

    s = job.stoke(job.model(partial(Tower, Keeping)), **planned(in_blocks(PAIR)))
    with pytest.warns(StokeWarning, match="'blocks.0'.* features in 'hidden'"):
        s.model(job.samples(3)[0])


@case(**SLOW)
def a_cut_layer_edits_its_own_weight_in_its_forward(job):
    class Clamping(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.1, 0.1)
            return super().forward(x)

    def block():
        made = cut_models.MLP()
        made.up = Clamping(cut_models.WIDTH, 24)
        return made

    job.compare(partial(Tower, block), **planned(in_blocks(PAIR)))


@case(meshes=("tensor2_context2",), quickly_on=("ddp",))
def plain_blocks_under_both_cuts(job):
    for name in ("swiglu", "q and k norm", "counting attention", "nano"):
        block, plan = RIGHT[name]
        options = planned(in_blocks(plan)) | {"activation_checkpointing": name != "swiglu"}
        job.compare(partial(Tower, block), job.windows([1, 1]), **options).close()
    block, plan, words = WRONG["prelu"]
    s = job.stoke(job.model(partial(Tower, block)), **planned(in_blocks(plan)))
    with job.refused(words):
        s.model(job.samples(3)[0])


@case(**TENSOR)
def an_encoder_layer_evaluates_without_its_fused_kernel(job):
    block, plan = RIGHT["encoder layer"]
    model, (x, _) = job.model(partial(Tower, block)).to(job.device).eval(), job.samples(3)
    s = job.stoke(job.model(partial(Tower, block)).eval(), **planned(in_blocks(plan)))
    with torch.inference_mode(not job.shards_parameters), torch.no_grad():
        torch.testing.assert_close(s.model(x), model(x))


@case(**TENSOR)
def an_encoder_evaluates_padding_as_its_fused_kernel_does(job):
    def build():
        norm = nn.LayerNorm(cut_models.WIDTH)
        return nn.TransformerEncoder(cut_models.encoder_layer(), 2, norm).eval()

    plan = {f"layers.*.{name}": style for name, style in RIGHT["encoder layer"][1].items()}
    s, model = job.stoke(job.model(build), **planned(plan)), job.model(build).to(job.device)
    x = torch.randn(2, 4, cut_models.WIDTH).to(job.device)
    padding = (torch.arange(4) >= torch.tensor([[3], [2]])).to(job.device)
    for mask, with_gradients in [(padding, False), (padding.flip(1), False), (padding, True)]:
        with torch.set_grad_enabled(with_gradients):
            torch.testing.assert_close(s.model(x, None, mask), model(x, None, mask))


@case(meshes=("tensor2",), quickly_on=("fsdp2",))
def language_models_by_their_own_plans(job):
    for family, options in [
        ("llama", {"tie_word_embeddings": True, "pad_token_id": 30, "intermediate_size": 45}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "attn_implementation": "eager"}),
        ("qwen3", {}),
        ("gpt2", {}),
    ]:
        compare_on_text(job, partial(language_model, family, **options)).close()


@case(**SLOW)
def more_language_models(job):
    for family, options in [
        ("mistral", {"sliding_window": 4}),
        ("phi3", {}),
        ("gemma2", {}),
        ("mixtral", {"num_local_experts": 2}),
    ]:
        compare_on_text(job, partial(language_model, family, **options)).close()
    fused = {"self_attn.qkv_proj": "packed_colwise:2,1,1", "mlp.gate_up_proj": "packed_colwise"}
    fused |= {"self_attn.o_proj": "rowwise", "mlp.down_proj": "rowwise"}
    plan = {f"model.layers.*.{name}": style for name, style in fused.items()}
    plan["model.embed_tokens"] = "embedding_colwise"
    compare_on_text(job, partial(language_model, "phi3"), **planned(plan))


@case(**TENSOR)
def lora_on_cut_layers(job):
    for family in ("llama", "gpt2"):
        compare_on_text(job, partial(with_lora, family)).close()
    with job.refused("q_proj", "Dora"):
        job.stoke(with_lora(use_dora=True))


@case(**SLOW)
def a_cut_with_checkpoints_and_a_chunked_loss(job):
    def checkpointing(reentrant):
        model = language_model("qwen3")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    for reentrant in (False, True):
        compare_on_text(job, partial(checkpointing, reentrant)).close()
    tied = partial(language_model, tie_word_embeddings=True)
    compare_on_text(job, tied, activation_checkpointing=True, chunked_loss=True).close()
    block, plan = RIGHT["counting attention"]
    job.compare(partial(Tower, block), activation_checkpointing=True, **planned(in_blocks(plan)))


@case(**SLOW, applies=lambda backend: backend.compiles)
def a_compiled_cut(job):
    options = {"compile": {"backend": "aot_eager"}, "activation_checkpointing": True}
    compare_on_text(job, **options)


@case(**SLOW, cuda=True)
def a_cut_under_autocast(job):
    build, windows = partial(language_model, "gpt2"), text_windows(job)
    weights = []
    for options in ({}, {"precision": "bf16"}):
        s = job.stoke(job.model(build), batch_size_per_device=2, grad_accum_steps=2, **options)
        train_on_text(s, windows[:1])
        weights.append(torch.cat([w.flatten().float() for w in job.weights(s).values()]))
        s.close()
    start = torch.cat([w.flatten() for w in job.model(build).state_dict().values()])
    assert 0 < (weights[1] - weights[0]).norm() < 0.1 * (weights[0] - start).norm()


@case(**TENSOR)
def a_rank_holds_its_share_and_sends_little(job):
    whole = {name: p.numel() for name, p in language_model().named_parameters()}
    s = job.stoke(job.model(language_model), batch_size_per_device=2)
    if not job.shards_parameters:
        for name, parameter in s.model_access.named_parameters():
            if "proj" in name:
                assert 2 * parameter.untyped_storage().nbytes() == 4 * whole[name]
    batch, shapes, all_reduce = on_device(job, padded(0)), [], dist.all_reduce
    s.backward(s.model(**batch).loss)
    s.step()

    def counted(tensor, *args, **kwargs):
        shapes.append(tensor.shape)
        return all_reduce(tensor, *args, **kwargs)

    with replaced(dist, "all_reduce", counted):
        s.backward(s.model(**batch).loss)
    # One each way for each attention and each MLP, and one each for the embedding and the head.
    # ZeRO-3 hands each layer its own alias of the input, so q, k, v, gate and up each have one.
    assert shapes.count((2, 11, 32)) == 2 * (7 if job.backend == "deepspeed-zero3" else 4) + 2


@case(**TENSOR)
def generation_and_attention_weights_are_whole(job):
    for family in ("llama", "gpt2"):
        build = partial(language_model, family, attn_implementation="eager")
        model, s = job.model(build).to(job.device).eval(), job.stoke(job.model(build).eval())
        batch = on_device(job, padded(0, length=40, side="left"))
        asked = batch | {"output_attentions": True}
        prompt = {key: batch[key] for key in ("input_ids", "attention_mask")}
        prompt |= {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}
        with torch.no_grad():
            torch.testing.assert_close(
                s.model(**batch).logits, model(**batch).logits, atol=1e-4, rtol=0
            )
            torch.testing.assert_close(s.model(**asked).attentions, model(**asked).attentions)
            assert torch.equal(s.model_access.generate(**prompt), model.generate(**prompt))
        if job.device.type == "cpu" and job.backend == "ddp":
            with pytest.raises(IndexError):
                s.model(torch.tensor([[1, VOCABULARY]]))
        s.close()


def _pair(job, value):
    """The values that the two ranks of this tensor group have."""
    values = [None] * job.world
    dist.all_gather_object(values, value.detach().cpu())
    return values[2 * job.data_rank : 2 * job.data_rank + 2]


@case(**TENSOR, cuda=True)
def dropout_leaves_replicas_identical(job):
    rates = dict(resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2, n_inner=45)
    batch = on_device(job, padded(0))
    for build in (partial(language_model, "gpt2", **rates), partial(with_lora, dropout=0.3)):
        ends = []
        for checkpointing in (False, True):
            options = dict(grad_accum_steps=2, activation_checkpointing=checkpointing, seed=3)
            s = job.stoke(job.model(build), batch_size_per_device=2, **options)
            train_on_text(s, text_windows(job, (2, 1)))
            assert torch.equal(*_pair(job, s.model(**batch).logits))
            for name, parameter in s.model_access.named_parameters():
                is_whole = "ln_" in name or "q_proj.lora_A" in name or "o_proj.lora_B" in name
                if is_whole and not job.shards_parameters:
                    assert torch.equal(*_pair(job, parameter))
            ends.append(job.weights(s))
            s.close()
        torch.testing.assert_close(*ends)


@case(**TENSOR)
def dropout_masks_differ_only_where_the_features_do(job):
    x, _ = job.samples(3)
    model = job.model(partial(Tower, lambda: cut_models.MLP(nn.Dropout(0.5))))
    masks = []
    model.blocks[0].between.register_forward_hook(lambda _, __, y: masks.append(y == 0))
    s = job.stoke(model, seed=1, **planned(in_blocks(PAIR)))
    with pytest.warns(StokeWarning, match="'blocks.0.between' has a hook"):
        assert torch.equal(*_pair(job, s.model(x)))
    s.model(x)
    assert len(masks) == 2 and not torch.equal(*masks)
    assert not torch.equal(*_pair(job, masks[0]))
    s.close()
    s = job.stoke(job.model(partial(Tower, cut_models.DropsItsInput)), **planned(in_blocks(PAIR)))
    assert torch.equal(*_pair(job, s.model(x)))


@case(**TENSOR)
def the_self_check_leaves_no_trace(job):
    def build():
        return Tower(
            lambda: nn.Sequential(nn.BatchNorm1d(cut_models.LENGTH), *cut_models.sequential()[:3])
        )

    x, _ = job.samples(3)
    model = job.model(build).to(job.device)
    s = job.stoke(job.model(build), **planned(in_blocks({"1": "colwise", "3": "rowwise"})))
    state = torch.get_rng_state()
    torch.testing.assert_close(s.model(x), model(x))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(list(s.model_access.buffers()), list(model.buffers()))


@case(**TENSOR, applies=only("ddp"))
def a_penalty_on_gradients_through_a_cut(job):
    def penalized(model, x, y, rank):
        x = x.clone().requires_grad_()
        loss = F.mse_loss(model(x), y)
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    block, plan = RIGHT["counting attention"]
    job.compare(partial(Tower, block), job.windows([1]), penalized, **planned(in_blocks(plan)))
