"""The folders that `save_pretrained` writes, and those of transformers that `load` reads."""

import errno
import json
import os
import types
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from samples.pretrained import FAMILIES, IDS, LLAMA, tokenizer
from torch.testing import assert_close
from transformers import AutoModelForCausalLM as Auto
from transformers import AutoTokenizer

from stoke_like import CheckpointError, Stoke, StokeError, StokeWarning, from_pretrained
from stoke_like.checkpoint import model_folder
from stoke_like.cli import main


def stoke(model):
    def sgd(model):
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)

    return Stoke(model, sgd, batch_size_per_device=1, verbose=False)


def lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))


def same_files(ours, theirs):
    """All but PEFT's model card."""
    names = {file.relative_to(theirs) for file in theirs.rglob("*.*")} - {Path("README.md")}
    assert {file.relative_to(ours) for file in ours.rglob("*.*")} == names
    for name in names:
        if name.suffix == ".json":
            assert json.loads((ours / name).read_text()) == json.loads((theirs / name).read_text())
        else:
            assert_close(load_file(ours / name), load_file(theirs / name), atol=0, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_files_are_those_of_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setattr(model_folder, "_PIECE_BYTES", 100)
    family = FAMILIES[name]
    base = family.write(tmp_path / "base")
    torch.manual_seed(0)
    family.cls.from_pretrained(base, **family.keywords).save_pretrained(tmp_path / "theirs")
    torch.manual_seed(0)
    stoke(from_pretrained(family.cls, base, **family.keywords)).save_pretrained(tmp_path / "ours")
    same_files(tmp_path / "ours", tmp_path / "theirs")


def two_adapters():
    model = lora(LLAMA.build(), target_modules=["embed_tokens"])
    model.add_adapter("second", peft.LoraConfig(r=2))
    return model


def prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(LLAMA.build(), config)


def added_by_transformers():
    model = LLAMA.build()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    return model


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("build", [two_adapters, prompt_tuning])
def test_the_files_are_those_of_peft(build, tmp_path):
    stoke(model := build()).save_pretrained(tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    same_files(tmp_path / "ours", tmp_path / "theirs")


def test_an_adapter_that_transformers_has_added(tmp_path):
    stoke(model := added_by_transformers()).save_pretrained(tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_close(
        *(load_file(tmp_path / n / "adapter_model.safetensors") for n in ("ours", "theirs"))
    )


def test_a_merged_adapter_gives_a_whole_model(tmp_path):
    model = lora(from_pretrained(Auto, LLAMA.write(tmp_path / "base")))
    expected = model(IDS).logits
    stoke(model.merge_and_unload().requires_grad_()).save_pretrained(tmp_path / "merged")
    assert (tmp_path / "merged" / "model.safetensors").exists()
    assert_close(Auto.from_pretrained(tmp_path / "merged")(IDS).logits, expected)


def test_a_model_that_is_unloaded_after_wrapping_is_written_in_its_own_type(tmp_path):
    s = stoke(model := lora(LLAMA.build().bfloat16()))
    with s.unsharded(write=True):
        merged = model.merge_and_unload()
    s.save_pretrained(tmp_path)
    assert_close(Auto.from_pretrained(tmp_path).state_dict(), merged.state_dict(), atol=0, rtol=0)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_tokenizer_that_finds_the_disk_full(tmp_path):
    inner = tokenizer(["a"]).backend_tokenizer
    full = types.SimpleNamespace(save_pretrained=lambda folder: inner.save("/dev/full"))
    with pytest.raises(CheckpointError, match="the disk is full. Free"):
        stoke(LLAMA.build()).save_pretrained(tmp_path / "out", full)
    assert not (tmp_path / "out").exists()


def test_an_adapter_with_new_tokens_brings_their_embeddings(tmp_path):
    model = from_pretrained(Auto, base := LLAMA.write(tmp_path / "base"))
    model.resize_token_embeddings(40)
    with pytest.warns(UserWarning, match="has been resized"):
        stoke(model := lora(model)).save_pretrained(tmp_path / "adapter")
    (other := Auto.from_pretrained(base)).resize_token_embeddings(40)
    loaded = peft.PeftModel.from_pretrained(other, tmp_path / "adapter")
    assert_close(loaded(IDS).logits, model(IDS).logits)


def test_a_trained_weight_outside_the_adapter_is_reported(tmp_path):
    model = lora(LLAMA.build())
    model.base_model.model.model.norm.requires_grad_()
    with pytest.warns(StokeWarning, match=r"lacks them: base_model.model.model.norm.weight\."):
        stoke(model).save_pretrained(tmp_path)


def test_a_save_replaces_the_weights_and_keeps_other_files(tmp_path, monkeypatch):
    family = FAMILIES["mixtral"]
    (family.write(tmp_path) / "notes.txt").write_text("mine")
    s = stoke(torch.compile(from_pretrained(Auto, tmp_path), backend="eager"))
    for file_bytes, count in [(4000, 13), (20000, 2), (10**9, 1)]:
        monkeypatch.setattr(model_folder, "_FILE_BYTES", file_bytes)
        s.save_pretrained(tmp_path, tokenizer=tokenizer(["a", "b"]))
        assert len(list(tmp_path.glob("*.safetensors"))) == count
        assert (tmp_path / "model.safetensors.index.json").exists() == (count > 1)
        assert_close(Auto.from_pretrained(tmp_path)(IDS).logits, family.build()(IDS).logits)
    assert AutoTokenizer.from_pretrained(tmp_path)("b a")["input_ids"] == [1, 0]
    assert (tmp_path / "notes.txt").read_text() == "mine" and not list(tmp_path.glob(".*"))


def test_a_folder_never_mixes_two_saves(tmp_path, monkeypatch):
    """Whenever a file moves into it, it has no model at all."""
    monkeypatch.setattr(model_folder, "_FILE_BYTES", 8000)
    s, replace, moved = stoke(LLAMA.build()), os.replace, []
    s.save_pretrained(tmp_path)

    def checked(source, target):
        with pytest.raises(OSError, match="no file named"):
            type(s.model_access).from_pretrained(tmp_path, config=s.model_access.config)
        moved.append(target)
        replace(source, target)

    monkeypatch.setattr(os, "replace", checked)
    s.save_pretrained(tmp_path)
    assert sorted(map(Path, moved)) == sorted(tmp_path.iterdir())


def test_refusals(tmp_path):
    def full(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    whole, adapted = stoke(LLAMA.build()), stoke(lora(LLAMA.build()))
    whole.save_pretrained(tmp_path / "model")
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="holds an adapter"):
        whole.save_pretrained(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="holds a model"):
        adapted.save_pretrained(tmp_path / "model")
    with pytest.raises(CheckpointError, match="disk is full"):
        whole.save_pretrained(tmp_path / "full", types.SimpleNamespace(save_pretrained=full))
    with pytest.raises(CheckpointError, match="Saving"):
        whole.save_pretrained(tmp_path / "model" / "config.json")
    with pytest.raises(CheckpointError, match="is a URL"):
        whole.save_pretrained("memory://model")
    with pytest.raises(TypeError, match="dtype"):
        whole.save_pretrained(tmp_path, dtype=torch.int8)
    with pytest.raises(StokeError, match="Linear is neither.*full_state_dict"):
        stoke(torch.nn.Linear(1, 1)).save_pretrained(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["adapter", "model"]


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"bert"}))
@pytest.mark.parametrize("strict", [True, False])
def test_load_follows_the_rules_of_transformers(name, strict, tmp_path):
    family = FAMILIES[name]
    file = family.write(tmp_path) / "model.safetensors"
    if name == "gpt2":
        save_file(load_file(file) | {"h.0.attn.bias": torch.ones(1)}, file)
    expected = family.cls.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = type(expected)(expected.config)
    s = stoke(model)
    s.load(tmp_path, strict=strict)
    assert_close(dict(s.full_state_dict()), dict(expected.state_dict()), atol=0, rtol=0)


def test_load_reports_what_does_not_fit(tmp_path):
    family = FAMILIES["mixtral"]
    config = family.build().config
    family.write(tmp_path)
    for change, text in [
        (dict(num_hidden_layers=1), "the model lacks model.layers.1"),
        (dict(num_hidden_layers=3), "it lacks model.layers.2"),
        (dict(intermediate_size=8), "shapes differ.*gate_up_proj"),
    ]:
        s = stoke(Auto.from_config(type(config)(**config.to_dict() | change)))
        with pytest.raises(CheckpointError, match=text):
            s.load(tmp_path)


def test_load_reads_an_adapters_folder(tmp_path):
    saved = lora(LLAMA.build(), modules_to_save=["lm_head"])
    for parameter in saved.parameters():
        parameter.data += parameter.requires_grad
    saved.save_pretrained(tmp_path)
    s = stoke(lora(LLAMA.build(), modules_to_save=["lm_head"]))
    s.load(tmp_path)
    assert_close(dict(s.full_state_dict()), dict(saved.state_dict()), atol=0, rtol=0)
    with pytest.raises(CheckpointError, match="it lacks.*k_proj.lora_A"):
        stoke(lora(LLAMA.build(), target_modules=["q_proj", "k_proj"])).load(tmp_path)


def test_plan_needs_only_a_folders_config(tmp_path, capsys):
    model = FAMILIES["tied_llama"].build()
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert main(["plan", str(tmp_path), "--precision", "fp32", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["single"]["bytes"] == 16 * model.num_parameters()
