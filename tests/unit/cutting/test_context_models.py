"""Models under context parallelism on two ranks: exact and really cut, or refused by name."""

import copy
import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from contract import sequence_models as plain
from contract.job import Job, sgd
from contract.language_models import compare_on_text, language_model, padded
from contract.sequence_models import WIDTH, Block, Decoder, Mixing, packed, unpadded
from harness.ranks import forked, on_ranks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from stoke_like import Stoke, StokeError
from stoke_like.cutting import twins
from stoke_like.cutting.context.part import Part, as_plain
from stoke_like.runtime.nests import tensors_in
from stoke_like.runtime.patching import replaced

FAMILIES = ("llama", "mistral", "qwen3", "gpt2", "bert", "mixtral")
_keepers = []


def keep_the_group():
    _keepers.append(Stoke(nn.Linear(1, 1), sgd, None, 1, backend="ddp", verbose=False, timeout=60))


@pytest.fixture(scope="module")
def ranks():
    imports = [f"transformers.models.{name}.modeling_{name}" for name in FAMILIES]
    with forked(2, imports=imports, set_up=keep_the_group) as started:
        yield started


def new_job():
    return Job("ddp", None, {"context_parallel": 2})


def of_any_length(seed):
    """The first batch has too few positions to show much, and later ones grow."""
    return {key: value[:, : (2, 3, 40, 2, 17)[seed]] for key, value in unpadded(seed, 40).items()}


def exact(build, batch=padded, **options):
    """Train both ways, and require that each block's last matrix saw only some positions."""
    seen = []

    def watched():
        model = build()
        for name, layer in model.named_modules():
            if name.endswith(("mlp.2", "linear2", "o_proj", "c_proj", "output.dense")):
                layer.register_forward_pre_hook(lambda _, args: seen.append(type(args[0])))
        return model

    with new_job() as job:
        compare_on_text(job, watched, batch, **options)
    # The others are those of plain torch.
    assert seen.count(Part) >= len(seen) / 2 > 0


def decoder(block=Block, **options):
    return partial(Decoder, block, **options)


PLAIN_MODELS = {
    "tables passed": decoder(with_tables=True),
    "tables inside": decoder(plain.TablesInside),
    "complex rotation": decoder(plain.ComplexRotation),
    "positions inside": decoder(plain.PositionsInside),
    "one key head": decoder(partial(Block, 4, 1)),
    "three heads": decoder(partial(Block, 3)),
    "one head": decoder(partial(Block, 1)),
    "bias for each head": decoder(plain.BiasForEachHead),
    "written out": decoder(plain.WrittenOut),
    "own function": decoder(plain.OwnFunction),
    "own checkpoint": decoder(partial(plain.Recomputing, False)),
    "own reentrant checkpoint": decoder(partial(plain.Recomputing, True)),
    "routing with a capacity": decoder(plain.Routed),
    "mixing between blocks": decoder(between=lambda x: x + x.roll(1, 1) * x.mean(1, keepdim=True)),
    "multihead attention": decoder(plain.WithAttentionWeights),
    "encoder": partial(plain.TorchEncoder, True),
    "encoder with the sequence first": partial(plain.TorchEncoder, False),
}


@on_ranks
@pytest.mark.parametrize("name", PLAIN_MODELS)
def test_a_plain_model(name):
    exact(PLAIN_MODELS[name])


NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
LANGUAGE_MODELS = {
    "no mask": (language_model, unpadded),
    "left padding": (language_model, partial(padded, side="left")),
    "packed": (language_model, packed),
    "any length": (language_model, of_any_length),
    "eager": (partial(language_model, attn_implementation="eager"), padded),
    "tied": (partial(language_model, tie_word_embeddings=True, num_key_value_heads=1), unpadded),
    "one block": (partial(language_model, num_hidden_layers=1), padded),
    "sliding window": (partial(language_model, "mistral", sliding_window=3), unpadded),
    "qwen3": (partial(language_model, "qwen3"), padded),
    "gpt2": (partial(language_model, "gpt2"), unpadded),
    "bert": (partial(language_model, "bert", **NO_DROPOUT), padded),
    "experts": (partial(language_model, "mixtral", output_router_logits=True), padded),
}


@on_ranks
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_model(name):
    exact(*LANGUAGE_MODELS[name])


@on_ranks
@pytest.mark.parametrize("build", [Decoder, language_model], ids=["plain", "llama"])
@pytest.mark.parametrize("offloads", [False, True])
def test_activation_checkpointing(build, offloads):
    def offloaded():
        model, hooks = build(), torch.autograd.graph.save_on_cpu()
        model.register_forward_pre_hook(lambda *_: hooks.__enter__())
        model.register_forward_hook(lambda *_: hooks.__exit__())
        return model

    exact(offloaded if offloads else build, unpadded, activation_checkpointing=True)


@on_ranks
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpointing(reentrant):
    def switched_on():
        model = language_model()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    class AroundBlocks(Decoder):
        def run_blocks(self, x, attention_mask):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    exact(switched_on)
    exact(AroundBlocks)


@on_ranks
def test_the_chunked_loss():
    exact(partial(language_model, tie_word_embeddings=True), chunked_loss=True)


@on_ranks
def test_the_chunked_loss_of_each_token():
    """A z-loss takes a number for each token, and a rank may have no label that counts."""

    def loss(logits, labels, **_):
        each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return each.mean() + 0.01 * logits.logsumexp(-1).square().mean()

    def with_own_loss():
        model = language_model()
        model.loss_function = loss
        return model

    def few_labels(seed):
        batch = padded(seed)
        batch["labels"][1] = -100
        return batch

    exact(with_own_loss, chunked_loss=True)
    exact(language_model, few_labels, chunked_loss=True)


@on_ranks
def test_generation():
    prompt, options = padded(0, side="left"), dict(max_new_tokens=3, do_sample=False)
    del prompt["labels"]
    with new_job() as job:
        s, model = job.stoke(job.model(language_model)), job.model(language_model)
        got = s.model_access.generate(**prompt, **options)
        assert torch.equal(got, model.generate(**prompt, **options))


@on_ranks
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(("batch_first", "samples"), [(True, 2), (False, 2), (False, 1)])
def test_torchs_encoder_in_evaluation_and_the_dimension_of_its_sequence(batch_first, samples):
    build, seen = partial(plain.TorchEncoder, batch_first), []
    batch = {key: value[-samples:] for key, value in padded(0).items()}
    with new_job() as job:
        s, model = job.stoke(job.model(build).eval()), job.model(build).eval()
        with torch.no_grad():
            torch.testing.assert_close(s.model(**batch).logits, model(**batch).logits)
        layer = s.model_access.blocks.layers[0].linear1
        layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].layout_.dim))
        s.model(**batch)
    assert seen == [int(batch_first)]


@on_ranks
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_all_outputs_are_whole(mode):
    build = partial(language_model, "mixtral", attn_implementation="eager")
    asked = dict(output_hidden_states=True, output_attentions=True, output_router_logits=True)
    with new_job() as job:
        s, model = job.stoke(job.model(build)), job.model(build)
        with mode():
            got, expected = s.model(**padded(0), **asked), model(**padded(0), **asked)
            assert {type(tensor) for tensor in tensors_in(got)} == {torch.Tensor}
            torch.testing.assert_close(list(tensors_in(got)), list(tensors_in(expected)))
            # The cache goes on with several tokens, and then with one.
            for ids in unpadded(1, 6)["input_ids"].split(5, 1):
                got, expected = s.model(ids, cache=got.cache), model(ids, cache=expected.cache)
                torch.testing.assert_close(got.logits, expected.logits)


@on_ranks
def test_an_inputs_gradient_and_an_inner_layers_output_are_whole():
    def seen(model, call):
        kept, x = [], torch.randn(2, 9, 32, generator=torch.Generator().manual_seed(0))
        model.model.layers[0].mlp.register_forward_hook(lambda *hook: kept.append(hook[2]))
        loss = call(inputs_embeds=x.requires_grad_()).logits.square().mean() + kept[0].std()
        return torch.tensor(kept[0].tolist()), torch.autograd.grad(loss, x)

    with new_job() as job:
        s, model = job.stoke(job.model(language_model)), job.model(language_model)
        torch.testing.assert_close(seen(s.model_access, s.model), seen(model, model))


@on_ranks
def test_a_copy_is_a_plain_model_and_so_is_the_model_after_the_run():
    with new_job() as job:
        model = job.model(Decoder)
        expected = model(**padded(0)).logits
        twin = copy.deepcopy(job.stoke(model).model_access)
        if job.rank == 0:
            assert torch.equal(twin(**padded(0)).logits, expected)
    assert not any("forward" in vars(layer) for layer in model.modules())


@on_ranks
def test_the_check_leaves_hooks_and_the_random_stream_alone():
    with new_job() as job:
        model, calls = job.model(Decoder), []
        model.blocks[0].out.register_forward_hook(lambda *_: calls.append(1))
        s, state = job.stoke(model), torch.get_rng_state()
        s.model(**padded(0))
        assert calls == [1] and torch.equal(torch.get_rng_state(), state)


def across(layer, x):
    return layer(x.mT).mT[:, : x.shape[1]]


def zeroed(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


MIXERS = {
    "conv1d": (lambda: zeroed(nn.Conv1d(WIDTH, WIDTH, 3, padding=2)), across),
    "batch_norm": (partial(nn.BatchNorm1d, WIDTH), across),
    "avg_pool1d": (partial(nn.AvgPool1d, 3, 1, 1), across),
    "gru": (partial(nn.GRU, WIDTH, WIDTH, batch_first=True), lambda layer, x: layer(x)[0]),
    "mean": (nn.Identity, lambda _, x: x.mean(1, keepdim=True)),
    "cumsum": (nn.Identity, lambda _, x: x.cumsum(1)),
    "getitem": (nn.Identity, lambda _, x: torch.cat([x[:, :1], x[:, :-1]], 1)),
}


@on_ranks
@pytest.mark.parametrize("operation", MIXERS)
def test_a_layer_that_mixes_positions_is_refused_by_name(operation):
    layer, mix = MIXERS[operation]
    with new_job() as job:
        model = job.model(Decoder)
        model.blocks[1] = Mixing(layer(), mix)
        s = job.stoke(model)
        with job.refused("blocks.1.mixer", f"by {operation}", "context_parallel=1"):
            s.model(**padded(0))


class _GradientAcrossPositions(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.cumsum(1)


def _written_through_a_view(_, x):
    x = x.clone()
    x[:, :1].zero_()
    return x


def _scaled_by_its_memory(_, x):
    return x * as_plain(x).std()


UNSEEN = {
    "the gradient of": lambda _, x: _GradientAcrossPositions.apply(x),
    "is off by": _scaled_by_its_memory,
    "view across its positions": _written_through_a_view,
    "data_ptr": lambda _, x: x * bool(x.data_ptr()),
    "cannot run on a part": lambda _, x: as_plain(x) + torch.ones(x.shape),
}


@on_ranks
@pytest.mark.parametrize("words", UNSEEN)
def test_the_check_finds_what_no_rule_sees(words):
    with new_job() as job:
        s = job.stoke(job.model(decoder(partial(Mixing, None, UNSEEN[words]))))
        with job.refused(words, "context_parallel=1"):
            s.model(**padded(0))


@on_ranks
def test_a_tiny_first_batch_does_not_pass_for_a_check():
    def late(_, x):
        return x.roll(4, 1) if x.shape[1] > 4 else x

    with new_job() as job:
        s = job.stoke(job.model(decoder(partial(Mixing, None, late))))
        s.model(**of_any_length(0))
        with job.refused("blocks.0.mixer", "by roll"):
            s.model(**padded(0))


@on_ranks
def test_code_that_runs_only_in_training_is_checked_after_an_evaluation():
    def in_training(layer, x):
        return _scaled_by_its_memory(layer, x) if layer.training else x

    with new_job() as job:
        s = job.stoke(job.model(decoder(lambda: Mixing(nn.Identity(), in_training))).eval())
        s.model(**padded(0))
        s.model_access.train()
        with job.refused("blocks.0", "is off by"):
            s.model(**padded(0))


@on_ranks
def test_a_model_without_blocks_or_without_sequences_is_refused():
    with new_job() as job:
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        with job.refused("Sequential has none", "nn.ModuleList"):
            job.stoke(model)
        assert "forward" not in vars(model)
        s = job.stoke(nn.Sequential(model, copy.deepcopy(model)))
        with job.refused("three dimensions", "from '0' on"):
            s.model(torch.ones(2, 4))


@on_ranks
def test_a_tensor_from_inside_a_block_says_when_it_cannot_be_had():
    with new_job() as job:
        s, kept = job.stoke(job.model(Decoder)), []
        s.model_access.blocks[0].out.register_forward_hook(lambda *hook: kept.append(hook[2]))
        loss = s.model(**padded(0)).loss
        with job.refused("grad", "block's input or output"):
            torch.autograd.grad(loss, kept)
    with pytest.raises(StokeError, match=r"before s\.close"):
        kept[0].sum()


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at one time.

    torch's profiler will not do, since it misses what is freed on Gloo's threads.
    """

    def __init__(self):
        super().__init__()
        self.sizes, self.most = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
        for storage in (t.untyped_storage() for t in tensors_in(result) if not t.is_meta):
            if id(storage) not in given and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.most = max(self.most, sum(self.sizes.copy().values()))
        return result


LONG = {
    "no mask": (unpadded, {}, {}),
    "padded": (padded, {}, {}),
    "large vocabulary": (unpadded, {"vocab_size": 8192}, {"chunked_loss": True}),
    "checkpointed": (unpadded, {}, {"activation_checkpointing": True}),
}


@on_ranks
@pytest.mark.parametrize("name", LONG)
def test_the_peak_of_the_first_step_on_a_long_sequence(name):
    batch, sizes, options = LONG[name]
    shape = dict(hidden_size=64, intermediate_size=192, head_dim=16, num_hidden_layers=4)
    build, peaks = partial(language_model, **shape, **sizes), []
    for context in (1, 2):
        with new_job() as job:
            s = job.stoke(job.model(build), context_parallel=context, **options)
            text = {key: value[1:] for key, value in batch(1000, 1024).items()}
            # Nothing may depend on when the collector happens to run.
            gc.disable()
            job.callback(gc.enable)
            # The self-check steps out of such modes, and its memory is to count.
            with replaced(twins, "_disable_current_modes", nullcontext), Peak() as peak:
                s.backward(s.model(**text).loss)
            peaks.append(peak.most)
    print(f"{name}: {peaks[0] / 1e6:.1f} MB, {peaks[1] / 1e6:.1f} MB, {peaks[1] / peaks[0]:.2f}")
    assert peaks[1] <= 0.65 * peaks[0]
