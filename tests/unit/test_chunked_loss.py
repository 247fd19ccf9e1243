"""`chunked_loss=True` gives the model's own loss and gradients, or refuses."""

import copy

import pytest
import torch
import torch.nn.functional as F
from samples.language_models import VOCABULARY, batch, causal, with_lora
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from stoke_like import Stoke, StokeError
from stoke_like.runtime.nests import tensors_in


def stoke(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Stoke(model, optimizer, None, 3, verbose=False, **{"chunked_loss": True} | options)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def compare(model, inputs, **options):
    """One forward and backward both ways, from the same random state. Returns our output."""
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = plain(**inputs)[0]
    expected.backward()
    next_number = torch.rand(())
    with stoke(model, **options) as s:
        torch.manual_seed(1)
        output = s.model(**inputs)
        s.backward(output[0])
        assert torch.rand(()) == next_number
        assert output[1] is None or "aux_loss" in output
        torch.testing.assert_close(output[0], expected, equal_nan=True)
        torch.testing.assert_close(gradients(model), gradients(plain), atol=1e-5, rtol=1e-4)
    return output


def prompt_tuned():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(causal(), config)


def ia3_on_the_head():
    import peft

    config = peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[])
    return peft.get_peft_model(causal(), config)


MODELS = {
    "tied": lambda: causal(tie_word_embeddings=True),
    "dropout": lambda: causal("gpt2"),
    "capped": lambda: causal("gemma2", head_dim=8, final_logit_softcapping=1.5),
    "multiplied": lambda: causal("cohere", logit_scale=0.3),
    "divided": lambda: causal("granite", logits_scaling=4.0),
    "router_loss": lambda: causal("mixtral", output_router_logits=True, router_aux_loss_coef=0.5),
    "bias": lambda: causal("phi"),
    "lora": lambda: with_lora(causal(), ["q_proj"]),
    "lora_on_the_head": lambda: with_lora(causal(), lora_dropout=0.2),
    "ia3_on_the_head": ia3_on_the_head,
    "saved_head": lambda: with_lora(causal(), ["q_proj"], modules_to_save=["lm_head"]),
    "prompt_tuning": prompt_tuned,
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    torch.manual_seed(0)
    assert compare(MODELS[name](), batch()).logits is None


LABELS = batch()["labels"]


@pytest.mark.parametrize(
    "arguments",
    [
        dict(num_items_in_batch=50),
        dict(num_items_in_batch=torch.tensor(50)),
        dict(shift_labels=LABELS.flip(1)),
        dict(logits_to_keep=4, labels=LABELS[:, -4:]),
        dict(logits_to_keep=torch.tensor([7, 2, 3]), labels=LABELS[:, -3:]),
        dict(ignore_index=5, labels=LABELS.clamp(min=5)),
        dict(return_dict=False),
        dict(labels=torch.full_like(LABELS, -100)),
        dict(labels=torch.full_like(LABELS, -100), num_items_in_batch=0),
    ],
    ids="-".join,
)
def test_arguments(arguments):
    compare(causal(), batch() | arguments)


class Own(nn.Module):
    """A model whose loss is `loss(logits, labels, self)`."""

    def __init__(self, loss):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.scale, self.loss = nn.Parameter(torch.tensor(3.0)), loss

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None):
        logits = self.head(self.embed(input_ids))
        return (logits,) if labels is None else (self.loss(logits, labels, self), logits)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def in_place(logits, labels, model):
    alias = logits
    logits /= 2
    logits.tanh_()
    return entropy(alias, labels)


def through_a_view(logits, labels, model):
    logits[:, :3].mul_(2)
    return entropy(logits, labels)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


CLASS_WEIGHTS = torch.linspace(0.5, 2, VOCABULARY)
RIGHT = {
    "shifted": lambda x, y, m: entropy(x[..., :-1, :].contiguous(), y[:, 1:]),
    "masked": lambda x, y, m: entropy(x[y > 20], y[y > 20]),
    "no_tokens": lambda x, y, m: entropy(x[y > 99], y[y > 99], reduction="sum"),
    "fewer_classes": lambda x, y, m: entropy(x[..., :40], y.clamp(max=39)),
    "learnt_scale": lambda x, y, m: entropy(m.scale * x - CLASS_WEIGHTS, y),
    "smoothed": lambda x, y, m: entropy(x, y, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "by_token": lambda x, y, m: entropy(x, y, reduction="none") @ torch.linspace(0, 0.1, 27),
    "z_loss": lambda x, y, m: entropy(x, y) + x.logsumexp(dim=-1).pow(2).mean(),
    "double": lambda x, y, m: entropy(x.double(), y).type_as(x),
    "in_place": in_place,
}
REFUSED = {
    "log_softmax": lambda x, y, m: F.nll_loss(x.log_softmax(-1).flatten(0, 1), y.flatten()),
    "mean": lambda x, y, m: entropy(x, y) + 1e-9 * x.mean(),
    "dropout": lambda x, y, m: entropy(F.dropout(x), y),
    "differs by token": lambda x, y, m: entropy(x * y[..., None], y),
    "different tokens": lambda x, y, m: entropy(x[:, 1:] - x[:, :-1], y[:, 1:]),
    "on a view": through_a_view,
    "autograd function": lambda x, y, m: entropy(Reversed.apply(x), y),
    "soft targets": lambda x, y, m: F.cross_entropy(x[0], torch.rand(9, VOCABULARY)),
    "mixes tokens and classes": lambda x, y, m: x.view(-1)[0],
}


@pytest.mark.parametrize("name", RIGHT)
def test_losses_that_a_model_computes_itself(name):
    compare(Own(RIGHT[name]), batch())


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_done_in_chunks_is_refused(words):
    with stoke(Own(REFUSED[words])) as s:
        with pytest.raises(StokeError, match=f"{words}.*chunked_loss=False"):
            s.model(**batch())
        assert s.model(batch()["input_ids"])[0].sum().isfinite()


def test_models_without_a_linear_head_are_refused():
    with pytest.raises(StokeError, match="get_output_embeddings.*chunked_loss=False"):
        stoke(nn.Linear(2, 2))
    model = Own(None)
    model.head.forward = lambda x: F.linear(x, F.normalize(model.head.weight))
    with pytest.raises(StokeError, match="torch.nn.Linear.*chunked_loss=False"):
        stoke(model)
    model = Own(lambda x, y, m: entropy(x, y))
    model.get_output_embeddings = lambda: nn.Linear(8, VOCABULARY)
    with stoke(model) as s, pytest.raises(StokeError, match="without calling"):
        s.model(**batch())


def test_a_hook_on_the_head_counts():
    model = causal()
    model.lm_head.register_forward_hook(lambda _, x, y: 2 * y if torch.is_tensor(y) else y)
    compare(model, batch())


def test_a_model_inside_the_scripts_own_with_labels_by_position():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Own(lambda x, y, m: entropy(x, y))

        def forward(self, input_ids, labels):
            return self.inner(input_ids, labels)

    compare(Outer(), batch())


@pytest.mark.parametrize("blocks", [True, ["Linear"], ["LlamaForCausalLM"]], ids=str)
def test_activation_checkpointing(blocks):
    model = causal() if blocks == ["LlamaForCausalLM"] else with_lora(causal())
    compare(model, batch() | {"use_cache": False}, activation_checkpointing=blocks)


def test_compiled():
    compare(Own(RIGHT["learnt_scale"]), batch(), compile={"backend": "eager"})
    with pytest.raises(StokeError, match="fullgraph"):
        stoke(Own(None), compile={"fullgraph": True})


@pytest.mark.exhaustive
def test_a_compiled_model_of_transformers():
    compare(MODELS["capped"](), batch(), compile={"backend": "aot_eager"})


class Largest(TorchDispatchMode):
    """The most tokens that any tensor has had logits for."""

    tokens = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            if tensor.shape[-1:] == (VOCABULARY,) and not tensor.is_meta:
                self.tokens = max(self.tokens, tensor.numel() // VOCABULARY)
        return result


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["capped", "lora_on_the_head"])
def test_all_logits_are_never_held(name, precision):
    inputs = batch(4, 64)
    with stoke(MODELS[name](), precision=precision) as s, Largest() as largest:
        s.backward(s.model(**inputs).loss)
        with torch.inference_mode():
            s.model(**inputs)
    assert largest.tokens == 32


def test_other_calls_copies_and_a_closed_model_are_untouched():
    model, inputs = causal(), batch()
    expected = model(**inputs)
    text = model.generate(inputs["input_ids"], max_new_tokens=2)
    with stoke(model) as s:
        assert torch.equal(s.model(inputs["input_ids"]).logits, expected.logits)
        assert torch.equal(copy.deepcopy(model)(**inputs).logits, expected.logits)
        with s.unsharded() as module:
            assert torch.equal(module.generate(inputs["input_ids"], max_new_tokens=2), text)
    assert torch.equal(model(**inputs).logits, expected.logits)


def test_a_second_backward_is_right_and_a_second_derivative_is_refused():
    model = causal()
    with stoke(model) as s:
        loss, weight = s.model(**batch()).loss, model.lm_head.weight
        (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
        (second,) = torch.autograd.grad(2 * loss, weight, retain_graph=True)
        torch.testing.assert_close(second, 2 * first)
        with pytest.raises(StokeError, match="create_graph"):
            torch.autograd.grad(loss, weight, create_graph=True)
