"""A model from `from_pretrained`, between that call and `Stoke(...)`."""

import copy
import gc
import json
import pickle
import weakref

import peft
import pytest
import torch
from samples.pretrained import FAMILIES, IDS, LLAMA
from torch.testing import assert_close
from transformers import AutoModelForCausalLM as Auto

from stoke_like import CheckpointError, Stoke, StokeError, from_pretrained
from stoke_like.pretrained.loading import explained
from stoke_like.pretrained.pending import Recipe, is_pending


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return LLAMA.write(tmp_path_factory.mktemp("base"))


def stoke(model):
    def sgd(model):
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)

    return Stoke(model, sgd, batch_size_per_device=1, precision="bf16", verbose=False)


def compare(folder, change=lambda model: model, **keywords):
    """Do the same to both models. Returns the share of parameters that stayed unread."""
    torch.manual_seed(0)
    ours = change(from_pretrained(Auto, folder, **keywords))
    torch.manual_seed(0)
    theirs = change(Auto.from_pretrained(folder, **keywords))
    unread = [is_pending(p) for name, p in ours.named_parameters() if "default" not in name]
    assert [p.dtype for p in ours.parameters()] == [p.dtype for p in theirs.parameters()]
    with stoke(ours) as s:
        got, expected = dict(s.full_state_dict()), dict(theirs.state_dict())
    assert_close(got, expected, atol=0, rtol=0, check_dtype=False)
    assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()), check_dtype=False)
    assert {type(p) for p in ours.parameters()} == {torch.nn.Parameter}
    return sum(unread) / len(unread)


def after(action):
    def change(model):
        action(model)
        return model

    return change


def train_one_step(model):
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def generate_and_then_train(model):
    with torch.inference_mode():
        model.generate(IDS, max_new_tokens=2)
    train_one_step(model)


def edit_a_copy_and_an_alias(model):
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    model.state_dict()["model.norm.weight"].mul_(3)
    assert twin.model.norm.weight.max() < 2


def share_data(model):
    model.lm_head.weight.data = model.model.embed_tokens.weight.detach()


def a_new_head_from_a_clone(model):
    model.lm_head = torch.nn.Linear(16, 32, bias=False)
    model.lm_head.weight.data = model.model.embed_tokens.weight.detach().clone()
    model.bfloat16()


def new_parameter(model):
    model.lm_head.weight = torch.nn.Parameter(model.model.embed_tokens.weight)


@pytest.mark.parametrize(
    ("change", "unread"),
    [
        (copy.deepcopy, 1),
        (lambda model: model.bfloat16().to("cpu").float(), 1),
        (after(lambda model: torch.optim.Adagrad(model.parameters())), 1),
        (after(share_data), 1),
        (after(new_parameter), 1),
        (after(a_new_head_from_a_clone), 0.9),
        (after(edit_a_copy_and_an_alias), 0.9),
        (after(lambda model: model.resize_token_embeddings(40)), 0.9),
        (after(lambda model: torch.nn.init.normal_(model.lm_head.weight)), 0.9),
        (after(generate_and_then_train), 0),
        (lambda model: pickle.loads(pickle.dumps(model)), 0),
    ],
)
def test_any_use_before_wrapping_is_right_and_reads_only_what_it_needs(base, change, unread):
    assert compare(base, change) >= unread


@pytest.mark.parametrize(
    ("config", "unread"),
    [
        (peft.LoraConfig(target_modules=["embed_tokens", "q_proj"], task_type="CAUSAL_LM"), 1),
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), 0.9),
        (peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"), 0.9),
        (peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="olora"), 0.9),
        (peft.IA3Config(), 1),
    ],
    ids=["lora", "dora", "pissa", "olora", "ia3"],
)
def test_adapters_get_their_librarys_values(base, config, unread):
    assert compare(base, lambda model: peft.get_peft_model(model, copy.deepcopy(config))) >= unread


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("make", [torch.tensor, lambda w: torch.as_tensor(w, dtype=torch.float64)])
def test_a_copy_that_has_bypassed_the_read_is_refused_and_the_way_out_works(base, make):
    def with_head(source):
        def change(model):
            values = make(source(model.model.embed_tokens.weight))
            model.lm_head.weight = torch.nn.Parameter(values.float())

        return after(change)

    model = with_head(lambda weight: weight)(from_pretrained(Auto, base))
    with pytest.raises(StokeError, match=r"'lm_head.weight' is all NaN.*weight\.data"):
        stoke(model)
    compare(base, with_head(lambda weight: weight.data))


def test_a_full_disk_is_known_by_the_words_of_a_library_in_rust():
    error = explained(RuntimeError("I/O error: No space left on device (os error 28)"), "a/b")
    assert isinstance(error, CheckpointError) and "the disk is full" in str(error)


def test_its_own_save_pretrained(base, tmp_path):
    from_pretrained(Auto, base).save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (
        base / "model.safetensors"
    ).read_bytes()


def test_an_adapter_from_a_folder(base, tmp_path):
    config = peft.LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"])
    peft.get_peft_model(LLAMA.build(), config).save_pretrained(tmp_path)
    assert compare(base, lambda m: peft.PeftModel.from_pretrained(m, tmp_path, is_trainable=True))


@pytest.mark.parametrize(
    "keywords",
    [
        dict(dtype=torch.bfloat16),
        dict(num_hidden_layers=3),
        dict(vocab_size=40, ignore_mismatched_sizes=True),
        dict(tie_word_embeddings=True),
    ],
    ids=str,
)
def test_keywords_are_those_of_transformers(base, keywords):
    assert compare(base, **keywords) > 0.6


def test_fusing_experts_leaves_nothing_to_the_garbage_collector(tmp_path, monkeypatch):
    """It runs too seldom to free the parts of each layer before the next is read."""
    model, parts = from_pretrained(Auto, FAMILIES["mixtral"].write(tmp_path)), []
    run = Recipe.run

    def noted(recipe, known=None):
        value = run(recipe, known)
        parts.extend([weakref.ref(value)] if torch.is_tensor(value) else [])
        return value

    monkeypatch.setattr(Recipe, "run", noted)
    gc.disable()
    try:
        model.model.layers[0].mlp.experts.gate_up_proj.sum()
        assert len(parts) > 6 and all(part() is None for part in parts)
    finally:
        gc.enable()


def test_a_bin_file_with_both_names_of_a_tied_weight(tmp_path):
    model = FAMILIES["tied_llama"].build()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert compare(tmp_path) == 1


def test_the_generation_config_is_read(tmp_path):
    model = LLAMA.build()
    model.generation_config.max_length = 77
    model.save_pretrained(tmp_path)
    assert from_pretrained(Auto, tmp_path).generation_config.max_length == 77


def test_a_file_that_is_replaced_is_still_read_and_one_that_is_overwritten_is_not(tmp_path):
    file = LLAMA.write(tmp_path) / "model.safetensors"
    replaced, content = from_pretrained(Auto, tmp_path), file.read_bytes()
    file.unlink()
    file.write_bytes(content)
    overwritten = from_pretrained(Auto, tmp_path)
    file.write_bytes(content[:-8])
    assert_close(replaced(IDS).logits, LLAMA.build()(IDS).logits)
    with pytest.raises(CheckpointError, match="was overwritten"):
        stoke(overwritten)


def test_a_missing_or_torn_shard_is_named(tmp_path):
    *_, last = sorted(LLAMA.write(tmp_path, max_shard_size="8KB").glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=f"{last.name} is damaged"):
        from_pretrained(Auto, tmp_path)
    last.unlink()
    with pytest.raises(CheckpointError, match=f"{last.name} is missing"):
        from_pretrained(Auto, tmp_path)


def test_refusals_leave_transformers_as_it_was(base, tmp_path):
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StokeError, match="is quantized.*unquantized release"):
        from_pretrained(Auto, tmp_path)
    with pytest.raises(StokeError, match="device_map.*leave it out"):
        from_pretrained(Auto, base, device_map="auto")
    with pytest.raises(StokeError, match="ignore_mismatched_sizes"):
        from_pretrained(Auto, base, vocab_size=40)
    with pytest.raises(CheckpointError, match="neither a folder nor"):
        from_pretrained(Auto, tmp_path / "misspelt")
    with pytest.raises(TypeError, match="class and then a name"):
        from_pretrained(base, Auto)
    assert not any(map(is_pending, Auto.from_pretrained(base).parameters()))


def on_meta(config, family=LLAMA):
    with torch.device("meta"):
        return peft.get_peft_model(family.build(), config)


def test_lora_on_the_meta_device_starts_as_peft_starts_it():
    config = peft.LoraConfig(r=64, target_modules=["embed_tokens", "q_proj"])
    with stoke(on_meta(config)) as s:
        state = s.full_state_dict()

    def values(part):
        return torch.cat([value.flatten() for key, value in state.items() if part in key])

    assert not values("lora_B").any() and not values("lora_embedding_A").any()
    # Uniform within 1 / sqrt(16), where transformers' own rule would give a deviation of 0.02.
    assert 0.24 < values("lora_A").abs().max() <= 0.25
    assert values("lora_embedding_B").std() == pytest.approx(1, abs=0.1)


def test_a_trained_copy_on_the_meta_device_starts_as_its_original():
    with pytest.warns(UserWarning, match="tie"):
        model = on_meta(peft.LoraConfig(modules_to_save=["lm_head"]), FAMILIES["tied_llama"])
    with stoke(model):
        head = model.base_model.model.lm_head
        assert torch.equal(head.modules_to_save["default"].weight, head.original_module.weight)


@pytest.mark.parametrize(
    "config",
    [peft.LoraConfig(use_dora=True), peft.LoraConfig(init_lora_weights="pissa"), peft.IA3Config()],
    ids=["dora", "pissa", "ia3"],
)
def test_other_adapters_on_the_meta_device_are_refused(config):
    with pytest.raises(StokeError, match="lost on the meta device.*from_pretrained"):
        stoke(on_meta(config))
