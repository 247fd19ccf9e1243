"""What context parallelism must do beside each backend, and beside a tensor cut."""

from functools import partial

import pytest
import torch
from torch import nn

from contract.job import distance
from contract.language_models import (
    compare_on_text,
    language_model,
    padded,
    plain_on_text,
    text_windows,
    train_on_text,
)
from contract.registry import case
from contract.sequence_models import WIDTH, Decoder, TablesInside, packed, unpadded
from stoke_like import TensorParallelConfig
from stoke_like.cutting.context import cut
from stoke_like.cutting.context.part import Part
from stoke_like.runtime.patching import replaced

BOTH = ("context2", "tensor2_context2")
SLOW = {"meshes": BOTH, "quickly_on": ()}


def _shorter_than_the_group(seed):
    return (
        unpadded(seed, length=5) if seed % 2 else {k: v[:, :3] for k, v in unpadded(seed).items()}
    )


@case(
    meshes=("context4", "tensor2_context2"),
    quickly_on=(),
    left_padding={"batch": partial(padded, side="left")},
    packed={"batch": packed},
    short={"batch": _shorter_than_the_group},
    sliding={"batch": unpadded, "build": partial(language_model, "mistral", sliding_window=3)},
    gpt2={"batch": padded, "build": partial(language_model, "gpt2")},
)
def a_cut_sequence(job, **options):
    compare_on_text(job, **options)


@case(meshes=("context4",), quickly_on=("ddp",))
def a_cut_sequence_with_fewer_key_heads_than_ranks(job):
    compare_on_text(job, batch=unpadded)


@case(meshes=BOTH, quickly_on=("fsdp2",), cuda=True)
def a_cut_sequence_with_checkpoints_and_a_chunked_loss(job):
    build, passes = partial(language_model, tie_word_embeddings=True), []
    s = compare_on_text(job, build, unpadded, activation_checkpointing=True, chunked_loss=True)
    mlp = s.model_access.model.layers[0].mlp
    mlp.register_forward_pre_hook(lambda _, args: passes.append(type(args[0])))
    # Whatever a backend puts in a parameter's place must not pass for a tensor from outside.
    with replaced(cut, "average_gradient", lambda leaf, *_: passes.append(leaf.shape)):
        s.backward(s.model(**text_windows(job)[0][0][job.data_rank]).loss)
    assert passes == [Part, Part]


class _Flat(TablesInside):
    """Its own code stands between the matrices that a tensor cut divides."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 10), nn.Linear(10, WIDTH)

    def forward(self, x):
        return super().forward(x) + self.down(self.up(x).tanh())


@case(**SLOW)
def a_cut_sequence_in_a_plain_model(job):
    plan = TensorParallelConfig({"blocks.*.up": "colwise", "blocks.*.down": "rowwise"})
    configs = [plan] if "tensor_parallel" in job.mesh else []
    compare_on_text(job, partial(Decoder, _Flat), activation_checkpointing=True, configs=configs)


@case(meshes=("context2",), quickly_on=())
def a_cut_sequence_with_experts(job):
    options = dict(output_router_logits=True, experts_implementation="eager")
    compare_on_text(job, partial(language_model, "mixtral", **options))


@case(**SLOW)
def a_cut_sequence_with_adapters_and_frozen_embeddings(job):
    import peft

    def build():
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(language_model(), config)

    def optimizer(model):
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)

    compare_on_text(job, build, optimizer=optimizer, activation_checkpointing=True)


@case(**SLOW, cuda=True)
def a_cut_sequence_in_bf16(job):
    """The cut adds less than twice the rounding that bf16 has in one process."""
    windows, start = text_windows(job, (1,)), job.model(language_model).state_dict()
    s = job.stoke(job.model(language_model), batch_size_per_device=2, precision="bf16")
    train_on_text(s, windows)
    exact, rounded = job.model(language_model), job.model(language_model)
    plain_on_text(job, exact, windows)
    rounded.forward = torch.autocast(job.device.type, torch.bfloat16)(rounded.forward)
    plain_on_text(job, rounded, windows)
    rounding = distance(rounded.state_dict(), exact.state_dict())
    assert distance(job.weights(s), exact.state_dict()) < 2 * rounding
    assert rounding < 0.05 * distance(exact.state_dict(), start)


@case(**SLOW)
def a_cut_sequence_in_evaluation(job):
    s, model = job.stoke(job.model(language_model)), job.model(language_model).to(job.device)
    batch = text_windows(job)[0][0][job.data_rank]
    s.model_access.eval()
    with torch.no_grad():
        got, expected = (call(**batch, output_hidden_states=True) for call in (s.model, model))
    for key in ("loss", "logits", "hidden_states"):
        torch.testing.assert_close(got[key], expected[key], atol=1e-5, rtol=1e-5)
    with s.unsharded():
        if job.rank == 0:
            assert model(**batch).loss.item() == pytest.approx(s.model_access(**batch).loss.item())


@case(meshes=BOTH, quickly_on=("ddp",), cuda=True)
def dropout_on_a_cut_sequence(job):
    """Ranks that share a batch stay bit-identical, and a recomputation draws the same masks."""
    rates = dict(resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2)
    batch, ends = text_windows(job, batch=unpadded)[0][0][job.data_rank], []
    for recomputes in (False, True):
        model = job.model(partial(language_model, "gpt2", **rates))
        s = job.stoke(model, seed=1, activation_checkpointing=recomputes)
        train_on_text(s, text_windows(job, (1, 1), unpadded))
        with torch.no_grad():
            logits = s.model(**batch).logits
            assert not torch.equal(logits, s.model(**batch).logits)
        first_of_group = job.data_rank * job.world // job.data_world
        assert torch.equal(logits, [s.broadcast(logits, r) for r in range(4)][first_of_group])
        ends.append(dict(job.weights(s)))
        s.close()
    torch.testing.assert_close(*ends, atol=1e-6, rtol=0)
