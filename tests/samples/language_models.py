"""Tiny language models with large logits, so that a cap or a scale changes their loss."""

from types import SimpleNamespace

import torch
from torch import nn

VOCABULARY = 61
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}


class CappedAndTied(nn.Module):
    """It has the conventions of transformers, without the seconds that importing that takes."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 7), nn.Linear(7, VOCABULARY)
        self.blocks = nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7))
        self.head.weight = self.embed.weight

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None):
        logits, loss = 1.5 * torch.tanh(self.head(self.blocks(self.embed(input_ids))) / 1.5), None
        if labels is not None:
            shifted = logits.float()[:, :-1].flatten(0, 1)
            loss = nn.functional.cross_entropy(shifted, labels[:, 1:].flatten())
        return SimpleNamespace(loss=loss, logits=logits)


def causal(kind="llama", **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SIZES | options))


def with_lora(model, targets=("q_proj", "lm_head"), **options):
    """Both of an adapter's matrices start random, so that both get gradients."""
    import peft

    options = {"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=list(targets), **options))


def batch(rows=3, length=9, seed=0, device="cpu"):
    """The first two labels of each row are ignored, as a prompt's are."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(2, VOCABULARY, (rows, length), generator=generator)
    labels = ids.masked_fill(torch.arange(length) < 2, -100)
    return {"input_ids": ids.to(device), "labels": labels.to(device)}
