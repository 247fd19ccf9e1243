"""From a plan to each rank's pieces, and what is refused before anything runs."""

from functools import partial

import pytest
import torch
from contract.cases_tensor_cuts import with_lora
from contract.cut_models import (
    ATTENTION,
    COUNTING,
    MLP,
    PAIR,
    CountingAttention,
    Tower,
    encoder_layer,
    in_blocks,
)
from contract.language_models import language_model
from torch import nn

from stoke_like import StokeError
from stoke_like.cutting.randomness import OwnStream, own_random_stream
from stoke_like.cutting.tensor.plan import plan_blocks, plan_pieces
from stoke_like.cutting.tensor.probes import probes
from stoke_like.cutting.twins import Blueprint

CPU = torch.device("cpu")
LLAMA_MLP = {"model.layers.*.mlp.[gu]*": "colwise", "model.layers.*.mlp.down_proj": "rowwise"}
tied_llama = partial(language_model, tie_word_embeddings=True)


def shapes(model, plan=None, size=2, rank=0, **options):
    pieces = plan_pieces(model, plan, size, rank, **options)
    return {name: tuple(piece.own_shape) for name, piece in pieces.items()}


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gpt2", "phi3"])
def test_the_ranks_pieces_make_up_each_matrix_of_the_blocks(family):
    with torch.device("meta"):
        model = language_model(family)
    first, second = (plan_pieces(model, None, 2, rank) for rank in range(2))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and ".1." in name:
            places = torch.arange(parameter.numel()).view(parameter.shape)
            own = [pieces[name].read(places).flatten() for pieces in (first, second)]
            assert len(own[0]) == len(own[1])
            assert torch.equal(torch.cat(own).sort().values, places.flatten())


def test_a_fused_layer_is_cut_by_sections_and_an_odd_width_unevenly():
    piece = plan_pieces(Tower(CountingAttention), in_blocks(COUNTING), 2, 1)["blocks.0.qkv.weight"]
    assert piece.kept == ((8, 8), (24, 8), (40, 8))
    model = Tower(partial(MLP, hidden=7))
    widths = [shapes(model, in_blocks(PAIR), 4, rank)["blocks.1.down.weight"] for rank in range(4)]
    assert widths == [(16, 2), (16, 2), (16, 2), (16, 1)]


def test_blocks_are_the_smallest_modules_around_their_pairs():
    blocks = plan_blocks(language_model(num_hidden_layers=1), None, 2, chunked_loss=False)
    inner = ["model.layers.0.self_attn", "model.layers.0.mlp"]
    assert sorted(block.name for block in blocks) == sorted(
        [*inner, "model.embed_tokens", "lm_head"]
    )


@pytest.mark.parametrize("plan", [None, LLAMA_MLP])
def test_plans_match_under_peft_and_a_scripts_wrapper(plan):
    found = shapes(nn.ModuleDict({"policy": with_lora()}), plan)
    mlp = "policy.base_model.model.model.layers.0.mlp"
    assert {n.removeprefix(mlp): shape for n, shape in found.items() if n.startswith(mlp)} == {
        ".gate_proj.base_layer.weight": (24, 32),
        ".gate_proj.lora_B.default.weight": (24, 3),
        ".up_proj.base_layer.weight": (24, 32),
        ".up_proj.lora_B.default.weight": (24, 3),
        ".down_proj.base_layer.weight": (32, 24),
        ".down_proj.lora_A.default.weight": (3, 24),
    }


def test_a_plain_model_may_bring_its_plan():
    model = Tower(MLP)
    model.tp_plan = in_blocks(PAIR)
    assert shapes(model) == shapes(Tower(MLP), in_blocks(PAIR))
    model.tp_plan = {"blocks.*.upp": "colwise"}
    with pytest.raises(StokeError, match="upp"):
        shapes(model)


def test_a_name_makes_an_exception_from_a_wildcard():
    plan = {"blocks.0.up": "replicate", "blocks.0.down": "replicate"} | in_blocks(PAIR)
    assert {name[:8] for name in shapes(Tower(MLP), plan)} == {"blocks.1"}


def test_ends_that_cannot_be_cut_alike_stay_whole():
    assert shapes(tied_llama())["model.embed_tokens.weight"] == (19, 32)
    assert "model.embed_tokens.weight" not in shapes(tied_llama(), chunked_loss=True)
    assert "lm_head.weight" not in shapes(language_model(), chunked_loss=True)
    adapted = shapes(with_lora(targets=["embed_tokens", "q_proj"]))
    assert adapted and not any("embed_tokens" in name for name in adapted)


def test_experts_stay_whole():
    found = shapes(language_model("mixtral", num_local_experts=2))
    assert any("q_proj" in name for name in found) and not any("mlp" in name for name in found)


@pytest.mark.parametrize(
    ("build", "plan", "size", "words"),
    [
        (partial(Tower, MLP), None, 2, "needs a plan, and Tower has none"),
        (partial(Tower, MLP), {}, 2, "needs a plan"),
        (partial(Tower, MLP), {"blocks.*.upp": "colwise"}, 2, r"'blocks.\*.upp'.*'blocks.\*.up'"),
        (partial(Tower, MLP), {"first": "diagonal"}, 2, "'first' the style 'diagonal'"),
        (partial(Tower, MLP), {"first": "packed_colwise:0"}, 2, "unknown"),
        (partial(Tower, MLP), {"first": "packed_colwise:3"}, 2, "'first'.*no sections"),
        (partial(Tower, MLP), {"first": "moe_tp_experts"}, 2, "unknown"),
        (partial(Tower, MLP), {"blocks.*": "colwise"}, 2, "'blocks.0', which is a MLP"),
        (partial(Tower, MLP), {"blocks.*.up": "colwise", "*.0.up": "rowwise"}, 2, "two styles"),
        (partial(Tower, MLP), in_blocks(PAIR), 25, "24 features, fewer"),
        (partial(Tower, CountingAttention), in_blocks(COUNTING), 3, r"'blocks.0'.*n_head=4"),
        (partial(Tower, CountingAttention), {"blocks.*.gain": "colwise"}, 2, "not between"),
        (partial(Tower, encoder_layer), {"*.*.*.out_proj": "rowwise"}, 2, "MultiheadAttention"),
        (language_model, None, 4, r"heads .*\(2 in 'model.layers.0.self_attn.k_proj'\).*1 or 2"),
        (partial(language_model, "gpt2"), None, 8, "heads of 'transformer.h.0.attn'"),
        (language_model, in_blocks(ATTENTION), 2, "no such layer"),
        (tied_llama, {"lm_head": "colwise"}, 2, "'model.embed_tokens.weight' and 'lm_head.weight'"),
        (tied_llama, {"lm_head": "colwise", "*.embed_tokens": "colwise"}, 2, "tied"),
    ],
)
def test_refusals_at_set_up(build, plan, size, words):
    with pytest.raises(StokeError, match=words):
        plan_pieces(build(), plan, size)


def test_the_own_stream_differs_by_place_and_moves_the_shared_one_alike():
    def draws(place, count):
        torch.manual_seed(0)
        with own_random_stream(CPU, place):
            inside = torch.rand(count)
        return inside, torch.rand(3)

    (first, after_first), (second, after_second) = draws(0, 3), draws(1, 4)
    assert not torch.equal(first, second[:3]) and torch.equal(after_first, after_second)
    assert torch.equal(draws(0, 0)[1], torch.rand(3, generator=torch.manual_seed(0)))


def test_a_stream_that_was_put_back_is_not_put_back_again():
    stream = OwnStream(1)
    with torch.random.fork_rng():
        stream.enter(CPU)
    torch.rand(1)
    state = torch.get_rng_state()
    stream.leave()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_twin_shares_nothing_with_its_block():
    class Noting(MLP):
        def __init__(self):
            super().__init__()
            self.calls, self.count = [], torch.zeros(())
            self.run = lambda x: self.down(self.up(x))

        def forward(self, x):
            self.calls.append(x)
            self.count += 1
            return self.run(x)

    block = Noting()
    block.up.register_forward_hook(lambda *_: pytest.fail("The block's own layer was called."))
    blueprint, x = Blueprint(block), torch.ones(2, 16)
    assert torch.equal(blueprint.twin(CPU)(x), blueprint.twin(CPU)(x))
    assert not block.calls and block.count == 0


def test_a_probe_of_a_long_call_is_short_and_not_all_padding():
    mask = (torch.arange(500) >= 400).expand(2, 1, 500, 500)
    call = (torch.zeros(2, 500, 64),), {"mask": mask, "table": torch.ones(1, 500, 48)}
    ((x,), others), leaves = next(probes(call)).inputs(torch.float32)
    assert x.shape == (2, 32, 64) and x.all() and list(leaves) == ["input 0"]
    assert others["table"].shape == (1, 32, 48)
    assert others["mask"].shape == (2, 1, 32, 32) and others["mask"].any()
