"""Fine-tune a language model on a text file, and write a folder that transformers reads.

    stoke-like launch -n 2 --backend fsdp2 examples/finetune.py book.txt out --epochs 2

The text's last tenth is held out. Run it again, on any backend, and it goes on where it stopped.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy, pad
from transformers import AutoModelForCausalLM, AutoTokenizer

from stoke_like import Stoke, from_pretrained, seed_everything

parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
parser.add_argument("text", type=Path, help="a UTF-8 file")
parser.add_argument("out", type=Path, help="the folder for the model and its checkpoints")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub name or a folder")
parser.add_argument("--lora", type=int, nargs="?", const=8, metavar="RANK", help="train an adapter")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--lr", type=float, help="default: 5e-5, or 1e-3 with --lora")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.text.read_text("utf-8"), verbose=False)["input_ids"])
# The loss leaves out the label -100, and has nothing to predict in a row of one token.
rows = [
    pad(r, (0, args.length - len(r)), value=-100) for r in tokens.split(args.length) if len(r) > 1
]
if len(rows) < 2:
    parser.error(f"{args.text} must have more than {args.length + 1} tokens.")
train, test = rows[: len(rows) * 9 // 10], rows[len(rows) * 9 // 10 :]

seed_everything(0)
# It stays in evaluation mode, since dropout would make the result depend on the number of ranks.
model = from_pretrained(AutoModelForCausalLM, args.model, dtype=torch.float32)
if args.lora:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=args.lora, target_modules="all-linear")
    model = get_peft_model(model, config)
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, args.lr or (1e-3 if args.lora else 5e-5))
s = Stoke(model, optimizer, batch_size_per_device=1, global_batch_size=24, seed=0)


@torch.no_grad()
def perplexity() -> float:
    losses = []
    for labels in s.DataLoader(test):
        logits = s.model(labels.clamp(min=0), use_cache=False).logits[:, :-1].float()
        each = cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
        losses.append(s.gather(each.view(len(labels), -1).sum(1)))
    return float((torch.cat(losses).sum() / (torch.stack(test)[:, 1:] >= 0).sum()).exp())


loader = s.DataLoader(train, shuffle=True)
s.resume(args.out / "checkpoints")
s.print(f"perplexity before: {perplexity():.4f}")
for epoch in range(loader.epoch, args.epochs):
    for labels in s.progress(loader):
        loss = s.model(labels.clamp(min=0), labels=labels, use_cache=False).loss
        s.backward(loss, weight=(labels[:, 1:] >= 0).sum())
        s.step()
    s.flush()
    s.print(f"perplexity after epoch {epoch + 1}: {perplexity():.4f}")
    s.save(args.out / "checkpoints", keep=1, trainable_only=bool(args.lora))
s.save_pretrained(args.out, tokenizer=tokenizer)
