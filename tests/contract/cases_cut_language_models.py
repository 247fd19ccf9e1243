"""Language models on their way into a mesh and out of it: folders, adapters and checkpoints."""

from pathlib import Path

import torch
from samples.optimizers import PreciseMuon, matrices
from torch.testing import assert_close

from contract.cases_cut_state import SOME_BACKENDS
from contract.job import TOLERANCE, distance
from contract.language_models import (
    compare_on_text,
    language_model,
    plain_on_text,
    text_windows,
    tokens,
    train_on_text,
)
from contract.registry import MIXED_MESHES, case
from stoke_like import from_pretrained
from stoke_like.pretrained import files
from stoke_like.runtime.patching import replaced


def written(job, build):
    """The model's class and folder, and a place for a new one."""
    model, root = job.model(build), Path(job.folder)
    if job.rank == 0:
        model.save_pretrained(root / "base", max_shard_size="20KB")
    job.stoke(tensor_parallel=1, context_parallel=1).barrier()
    return type(model), root / "base", root / "out"


def same_state(got, model, atol=0.0):
    expected = {key: value.cpu() for key, value in model.state_dict().items()}
    assert_close(dict(got), expected, atol=atol, rtol=0)


@case(meshes=("tensor2",), llama=dict(family="llama", intermediate_size=47))
@case(meshes=("tensor2",), applies=SOME_BACKENDS, quickly_on=("fsdp2",), gpt2=dict(family="gpt2"))
def a_cut_pretrained_model_is_read_trained_and_written(job, **options):
    cls, base, out = written(job, lambda: language_model(**options))
    plain, windows = job.model(lambda: language_model(**options)), text_windows(job, [1])
    with replaced(files, "_MAPPED_FROM_BYTES", 0):
        s = job.stoke(from_pretrained(cls, base).train())
    s.barrier()
    for file in base.glob("*.safetensors") if job.rank == 0 else ():
        # A weight that still depended on its file would change with it.
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
    s.barrier()
    same_state(job.weights(s), plain)
    train_on_text(s, windows)
    plain_on_text(job, plain, windows)
    s.save_pretrained(out)
    loaded, report = cls.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    same_state(loaded.state_dict(), plain, TOLERANCE)
    fresh = job.stoke(job.model(lambda: language_model(**options), seed=1))
    fresh.load(out)
    same_state(job.weights(fresh), loaded)


@case(meshes=("tensor2",), applies=SOME_BACKENDS, quickly_on=("fsdp2",))
def a_cut_adapter_is_written_and_loaded_whole(job):
    import peft

    def adapted(model, seed=1):
        torch.manual_seed(seed)
        targets = ["v_proj", "o_proj", "down_proj"]
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    cls, base, out = written(job, language_model)
    s, plain = job.stoke(adapted(from_pretrained(cls, base))), adapted(job.model(language_model))
    train_on_text(s, windows := text_windows(job, [1]))
    plain_on_text(job, plain, windows)
    s.save_pretrained(out)
    if s.is_main:
        # PEFT reads the file by way of the first GPU.
        loaded = peft.PeftModel.from_pretrained(job.model(language_model), out)
        same_state(loaded.state_dict(), plain, TOLERANCE)
    for place in [(out,), s.save(job.folder, trainable_only=True)]:
        fresh = job.stoke(adapted(from_pretrained(cls, base), seed=2))
        fresh.load(*place)
        assert distance(job.weights(fresh), job.weights(s)) == 0


def micro_steps(s, steps):
    for batches in steps:
        batch = batches[s.data_rank]
        s.backward(s.model(**batch).loss, weight=tokens(batch))
        s.step()


@case(meshes=MIXED_MESHES[1:], quickly_on=("fsdp2",))
def a_cut_language_model_resumes_with_its_dropout(job):
    def start(seed):
        model = job.model(lambda: language_model("gpt2", **dropouts), seed)
        return job.stoke(model, grad_accum_steps=2, batch_size_per_device=2, seed=seed)

    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.2)
    steps, first = text_windows(job, [4])[0], start(1)
    micro_steps(first, steps[:1])
    place = first.save(job.folder)
    micro_steps(first, steps[1:])
    second = start(2)
    second.load(*place)
    micro_steps(second, steps[1:])
    assert distance(job.weights(first), job.weights(second)) == 0 and second.optimizer_steps == 2


@case(meshes=MIXED_MESHES[1:], quickly_on=())
def fused_matrices_are_stepped_whole(job):
    def muon(model):
        return PreciseMuon(matrices(model))

    s = compare_on_text(job, lambda: language_model("gpt2"), optimizer=muon, grad_clip=None)
    before = job.weights(s)
    s.load(*s.save(job.folder))
    assert distance(job.weights(s), before) == 0
