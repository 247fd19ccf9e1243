"""Fine-tune distilgpt2 with LoRA on the Python language reference, which ships with Python.

    stoke-like launch -n 2 --backend fsdp2 examples/lora.py

Paragraphs differ in length, so each batch's loss is weighted by its number of tokens. The first
run downloads the model (350 MB) from the Hugging Face Hub.
"""

import argparse
import math
import random
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from stoke_like import ClipGradNormConfig, Stoke, seed_everything
from stoke_like.utils import format_count, format_duration

IGNORED = -100  # the label that Hugging Face's loss leaves out
PROMPT = "The return value of a function"


def paragraphs() -> list[str]:
    """The reference's prose, once each, in an order that is the same on all ranks."""
    blocks = (block for text in topics.values() for block in text.split("\n\n"))
    prose = {" ".join(block.split()) for block in blocks if block[:1].isupper()}
    texts = sorted(text for text in prose if len(text) > 60 and text.endswith("."))
    random.Random(0).shuffle(texts)
    return texts


def collate(rows: list[Tensor]) -> dict[str, Tensor]:
    labels = pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    mask = (labels != IGNORED).long()
    return {"input_ids": labels * mask, "attention_mask": mask, "labels": labels}


def predicted_tokens(batch: dict[str, Tensor]) -> Tensor:
    """What the model's loss is the mean of: every token but each row's first."""
    return (batch["labels"][:, 1:] != IGNORED).sum()


def evaluate(s: Stoke, rows: Any) -> float:
    """The loss per token over all of `rows`."""
    s.model_access.eval()
    totals = torch.zeros(2, device=s.device)
    with torch.no_grad():
        for batch in s.DataLoader(rows, collate_fn=collate):
            # A rank that is out of data still runs the forward, which sharded ranks share.
            loss = s.model(**batch).loss
            if not s.is_filler:
                tokens = predicted_tokens(batch)
                totals += torch.stack([loss * tokens, tokens])
    s.model_access.train()
    loss_sum, token_count = s.all_reduce(totals, op="sum")
    return float(loss_sum / token_count)


def continuation(s: Stoke, tokenizer: Any, new_tokens: int) -> str:
    s.model_access.eval()
    with s.unsharded() as module:
        ids = module.generate(
            **tokenizer(PROMPT, return_tensors="pt").to(s.device),
            max_new_tokens=new_tokens,
            no_repeat_ngram_size=2,
            use_cache=True,
            pad_token_id=tokenizer.eos_token_id,
        )
    s.model_access.train()
    return str(tokenizer.decode(ids[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model with LoRA.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 name or folder")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--train", type=int, default=256, help="paragraphs to train on")
    parser.add_argument("--test", type=int, default=33, help="paragraphs to evaluate on")
    parser.add_argument("--max-length", type=int, default=64, help="tokens per paragraph")
    parser.add_argument("--new-tokens", type=int, default=30, help="tokens to generate")
    parser.add_argument("--out", type=Path, help="file for the trained LoRA weights")
    args = parser.parse_args()

    seed_everything(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    texts = paragraphs()[: args.test + args.train]
    encoded = tokenizer(texts, truncation=True, max_length=args.max_length)["input_ids"]
    rows: Any = [torch.tensor(ids) for ids in encoded]
    test, train = rows[: args.test], rows[args.test :]
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(args.model, use_cache=False),
        LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True),
    )

    with Stoke(
        model,
        lambda model: torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3),
        batch_size_per_device=2,
        grad_accum_steps=2,
        grad_clip=ClipGradNormConfig(max_norm=1.0, norm_type=2.0),
        seed=0,
        verbose=False,
    ) as s:
        s.print(f"trainable parameters: {format_count(s.num_model_parameters)}")
        s.print(f"test loss before: {evaluate(s, test):.4f}")
        start = time.monotonic()
        loader = s.DataLoader(train, shuffle=True, collate_fn=collate)
        for _ in range(args.epochs):
            for batch in loader:
                s.backward(s.model(**batch).loss, weight=predicted_tokens(batch))
                s.step()
            s.flush()
        s.print(f"{s.optimizer_steps} updates in {format_duration(time.monotonic() - start)}")
        loss = evaluate(s, test)
        s.print(f"test loss after: {loss:.4f} (perplexity {math.exp(loss):.1f})")
        s.print(f"sample: {continuation(s, tokenizer, args.new_tokens)!r}")
        if args.out:
            adapter = s.full_state_dict(trainable_only=True)
            if s.is_main:
                torch.save(adapter, args.out)


if __name__ == "__main__":
    main()
