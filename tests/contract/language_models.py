"""Tiny causal language models and their batches, for the cases that run on a mesh."""

import pytest
import torch

from contract.job import TOLERANCE, distance, sgd
from stoke_like import ClipGradNormConfig

VOCABULARY, HEADS = 37, 4


def language_model(family="llama", **options):
    """Two blocks with four heads, and in most families two key-value heads."""
    import transformers

    sizes = dict(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2)
    sizes |= dict(num_attention_heads=HEADS, bos_token_id=0, eos_token_id=0, pad_token_id=None)
    if family == "gpt2":
        sizes |= dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, n_positions=64)
    else:
        sizes |= dict(intermediate_size=48, num_key_value_heads=2, head_dim=8)
    config = transformers.AutoConfig.for_model(
        family, **sizes | {"initializer_range": 0.2} | options
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def padded(seed, length=11, side="right"):
    """Two texts of different lengths, as a model's keyword arguments."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, VOCABULARY, (2, length), generator=generator)
    mask = torch.arange(length) < torch.tensor([[length], [2 + seed % (length - 3)]])
    mask = mask if side == "right" else mask.flip(1)
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def text_windows(job, lengths=(2, 2, 1), batch=padded):
    """For each window, for each micro-step, each data rank's batch."""
    seeds = iter(range(sum(lengths) * job.data_world))

    def next_batch():
        return {key: value.to(job.device) for key, value in batch(next(seeds)).items()}

    return [[[next_batch() for _ in range(job.data_world)] for _ in range(n)] for n in lengths]


def tokens(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


def train_on_text(s, windows):
    results = []
    for window in windows:
        for batches in window:
            batch = batches[s.data_rank]
            s.backward(s.model(**batch).loss, weight=tokens(batch))
            result = s.step()
        results.append(result if len(window) == s.grad_accum else s.flush())
    return results


def plain_on_text(job, model, windows, optimizer=sgd, grad_clip=None):
    """Plain torch in one process. Returns the gradient norms before clipping."""
    optimizer, norms = optimizer(model.to(job.device)), []
    for window in windows:
        batches = [batch for step in window for batch in step]
        optimizer.zero_grad()
        total = sum(map(tokens, batches))
        sum(model(**batch).loss * tokens(batch) / total for batch in batches).backward()
        if grad_clip:
            clip = grad_clip.max_norm, grad_clip.norm_type
            norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), *clip)))
        optimizer.step()
    return norms


def compare_on_text(job, build=language_model, batch=padded, optimizer=sgd, **options):
    """Train both ways with token weights, clipping and a short last window. Returns the Stoke."""
    options = dict(grad_accum_steps=2, grad_clip=ClipGradNormConfig(2.0, 2.0)) | options
    s = job.stoke(job.model(build), optimizer, batch_size_per_device=2, **options)
    windows, model = text_windows(job, batch=batch), job.model(build)
    results = train_on_text(s, windows)
    norms = plain_on_text(job, model, windows, optimizer, options["grad_clip"])
    assert all(results)
    if norms:
        assert [result.grad_norm for result in results] == pytest.approx(norms, rel=1e-4)
    job.same_weights(s, model)
    assert distance(model.state_dict(), job.model(build).state_dict()) > 100 * TOLERANCE
    return s
