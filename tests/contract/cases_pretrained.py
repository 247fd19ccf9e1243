"""From a folder of transformers, through training, to a folder that it reads."""

import resource
import signal
from pathlib import Path

import pytest
import torch
from samples.pretrained import FAMILIES, IDS, LLAMA
from torch.testing import assert_close

from contract.job import TOLERANCE
from contract.registry import ANY_BACKEND, case, only
from stoke_like import DeepspeedConfig, DeepspeedZeROConfig, FSDP2Config, from_pretrained
from stoke_like.pretrained import files
from stoke_like.pretrained.pending import is_pending
from stoke_like.runtime.patching import replaced

WHOLE_AND_SHARDED = only("single", "fsdp2", "deepspeed-zero3")
SECOND_PARTITION = DeepspeedConfig(
    zero_optimization=DeepspeedZeROConfig(stage=3, extra={"zero_hpz_partition_size": 2})
)


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3)


def written(job, family):
    """The family's folder, in several files, and a place for a new one."""
    root = Path(job.folder)
    if job.rank == 0:
        family.write(root / "base", max_shard_size="8KB")
    job.stoke().barrier()
    return root / "base", root / "out"


def both(family, folder, adapt=lambda model: model):
    """The model from our `from_pretrained`, and from transformers' own."""
    models = []
    for load in (
        from_pretrained,
        lambda cls, *args, **kwargs: cls.from_pretrained(*args, **kwargs),
    ):
        torch.manual_seed(1)
        models.append(adapt(load(family.cls, folder, disable_mmap=True, **family.keywords)))
    return models


def train_both(job, family, s, plain):
    assert_close(dict(job.weights(s)), dict(plain.state_dict()), atol=0, rtol=0)
    s.backward(family.output(s.model, job.device).loss)
    s.step()
    family.output(plain).loss.backward()
    sgd(plain).step()


def same_logits(family, model, plain):
    assert_close(family.output(model).logits, family.output(plain).logits, atol=TOLERANCE, rtol=0)


@case(on_three=True, mixtral=dict(name="mixtral"))
@case(applies=WHOLE_AND_SHARDED, **{n: dict(name=n) for n in FAMILIES if n != "mixtral"})
def a_pretrained_model_is_read_trained_and_written(job, name):
    family = FAMILIES[name]
    base, out = written(job, family)
    model, plain = both(family, base)
    assert all(is_pending(p) or name == "bert" for p in model.parameters())
    with replaced(files, "_MAPPED_FROM_BYTES", 0):
        s = job.stoke(model, sgd)
    s.barrier()
    for file in base.glob("*.safetensors") if job.rank == 0 else ():
        # A weight that still depended on its file would change with it.
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
    s.barrier()
    train_both(job, family, s, plain)
    s.save_pretrained(out)
    loaded, report = family.cls.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.architectures == [type(plain).__name__]
    same_logits(family, loaded, plain)


@case(
    applies=only("fsdp2"),
    hybrid=dict(config=FSDP2Config(shard_size=1)),
    offloaded=dict(config=FSDP2Config(cpu_offload=True)),
)
@case(applies=only("deepspeed-zero3"), hpz=dict(config=SECOND_PARTITION))
def a_pretrained_model_is_read_in_other_shares(job, config):
    model, plain = both(LLAMA, written(job, LLAMA)[0])
    s = job.stoke(model, sgd, configs=[config])
    train_both(job, LLAMA, s, plain)
    assert_close(dict(job.weights(s)), dict(plain.state_dict()), atol=TOLERANCE, rtol=0)


@case(applies=lambda backend: backend.name == "single" or backend.stage == 3)
def a_pretrained_model_with_lora(job):
    import peft

    def adapt(model):
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"])
        return peft.get_peft_model(model, config)

    base, out = written(job, LLAMA)
    (model, plain), untouched = both(LLAMA, base, adapt), LLAMA.build()
    assert all(is_pending(p) for name, p in model.named_parameters() if "lora_" not in name)
    s = job.stoke(model, sgd)
    with torch.no_grad():
        assert_close(s.model(IDS.to(job.device)).logits.cpu(), untouched(IDS).logits)
    train_both(job, LLAMA, s, plain)
    s.save_pretrained(out)
    if job.rank == 0:
        # PEFT reads the file by way of the first GPU.
        same_logits(LLAMA, peft.PeftModel.from_pretrained(untouched, out), plain)
        same_logits(LLAMA, peft.AutoPeftModel.from_pretrained(out), plain)
    same_logits(LLAMA, from_pretrained(LLAMA.cls, out), plain)
    fresh = job.stoke(adapt(from_pretrained(LLAMA.cls, base)), sgd)
    fresh.load(out)
    assert_close(dict(job.weights(fresh)), dict(job.weights(s)), atol=0, rtol=0)


@case(applies=lambda backend: backend.name in ("single", "ddp") or backend.stage == 3)
def a_pretrained_model_is_written_with_its_adapter_merged(job):
    import peft

    def adapt(model):
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"])
        return peft.get_peft_model(model, config)

    base, out = written(job, LLAMA)
    model, plain = both(LLAMA, base, adapt)
    s = job.stoke(model, sgd)
    train_both(job, LLAMA, s, plain)
    with s.unsharded(write=True) as module:
        module.merge_and_unload()
    s.save_pretrained(out)
    assert not (out / "adapter_config.json").exists()
    same_logits(LLAMA, LLAMA.cls.from_pretrained(out), plain)


@case(applies=WHOLE_AND_SHARDED)
def a_pretrained_folder_is_loaded_into_a_meta_model_with_lora(job):
    import peft

    family = FAMILIES["mixtral"]
    base, _ = written(job, family)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"])
    with torch.device("meta"):
        model = peft.get_peft_model(family.build(), config)
    s = job.stoke(model, sgd)
    s.load(base)
    with torch.no_grad():
        assert_close(s.model(IDS.to(job.device)).logits.cpu(), family.build()(IDS).logits)


@case(applies=ANY_BACKEND, edited=dict(other_files=False), other_files=dict(other_files=True))
def a_pretrained_model_starts_from_rank_0s_weights(job, other_files):
    plain, other = LLAMA.build(), Path(job.folder, "other")
    if job.rank == 0:
        type(plain)(plain.config).save_pretrained(other)
    base, _ = written(job, LLAMA)
    model = from_pretrained(LLAMA.cls, other if other_files and job.rank else base)
    if not other_files and job.rank == 0:
        for parameter in (*model.parameters(), *plain.parameters()):
            parameter.data.mul_(2)
    s = job.stoke(model, sgd)
    assert_close(dict(job.weights(s)), s.broadcast(dict(plain.state_dict())), atol=0, rtol=0)


@case(applies=ANY_BACKEND)
def a_pretrained_model_as_a_frozen_one(job):
    family = FAMILIES["mixtral"]
    model, plain = both(family, written(job, family)[0])
    reference = job.stoke().add_frozen(model)
    assert not any(map(is_pending, model.parameters()))
    assert_close(reference(IDS).logits.cpu(), plain(IDS).logits)


@case(applies=WHOLE_AND_SHARDED, on_three=True)
def a_pretrained_model_in_16_bits_is_written_from_its_masters(job):
    base, out = written(job, LLAMA)
    s = job.stoke(from_pretrained(LLAMA.cls, base, dtype="bfloat16"), sgd, precision="bf16")
    rounded = {key: value.bfloat16().float() for key, value in LLAMA.build().state_dict().items()}
    assert_close(dict(job.weights(s)), rounded, atol=0, rtol=0)
    s.backward(LLAMA.output(s.model, job.device).loss)
    s.step()
    masters = job.weights(s)
    for dtype in (None, torch.bfloat16):
        s.save_pretrained(out, dtype=dtype)
        expected = {key: value.to(dtype or torch.float32) for key, value in masters.items()}
        assert_close(dict(LLAMA.cls.from_pretrained(out).state_dict()), expected, atol=0, rtol=0)


@case(applies=ANY_BACKEND)
def a_pretrained_folder_survives_a_failed_write(job):
    """The limit on a file's size stands in for a full disk."""
    base, out = written(job, LLAMA)
    s = job.stoke(from_pretrained(LLAMA.cls, base), sgd)
    before = {file.name: file.read_bytes() for file in base.iterdir()}
    s.barrier()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        for folder in (base, out):
            with pytest.raises(OSError, match="Saving .* failed.*too large"):
                s.save_pretrained(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {file.name: file.read_bytes() for file in base.iterdir()} == before
    assert not out.exists()
    s.barrier()
    s.save_pretrained(out)
    same_logits(LLAMA, LLAMA.cls.from_pretrained(out), LLAMA.build())
