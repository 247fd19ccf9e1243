"""A language model's script for `verify` under tensor and context parallelism."""

import argparse

import torch
from torch import nn

from stoke_like import ClipGradNormConfig, Stoke, TensorParallelConfig

parser = argparse.ArgumentParser()
parser.add_argument("--tensor", type=int, default=1)
parser.add_argument("--context", type=int, default=1)
parser.add_argument("--config")
parser.add_argument("--plain", action="store_true")
parser.add_argument("--wrong-on")
parser.add_argument("--data-by-rank", action="store_true")
args = parser.parse_args()


class Plain(nn.Module):
    """Its matrices have more elements than a row of a sketch, and an odd width."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(37, 32), nn.Linear(32, 37)
        self.mlp = nn.Sequential(nn.Linear(32, 151), nn.GELU(), nn.Linear(151, 32))

    def forward(self, input_ids, labels=None):
        logits = self.head(self.mlp(self.embed(input_ids)))
        loss = None if labels is None else nn.functional.cross_entropy(logits.mT, labels)
        return {"logits": logits, "loss": loss}


def qwen3():
    import transformers

    sizes = dict(vocab_size=37, hidden_size=32, intermediate_size=151, num_hidden_layers=2)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=4, head_dim=8, initializer_range=0.2)
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes))


torch.manual_seed(0)
model = Plain() if args.plain else qwen3()
plan = {"mlp.0": "colwise", "mlp.2": "rowwise"}
texts = torch.randint(37, (64, 12))
s = Stoke(
    model,
    lambda model: torch.optim.AdamW(model.parameters(), 0.01),
    batch_size_per_device=2,
    grad_accum_steps=2,
    grad_clip=ClipGradNormConfig(1.0),
    tensor_parallel=args.tensor,
    context_parallel=args.context,
    config=args.config,
    configs=[TensorParallelConfig(plan)] if args.plain else None,
)
s.add_average(0.5)
batches = texts[s.rank :: s.world_size].split(2) if args.data_by_rank else s.DataLoader(texts)
for ids in batches:
    s.backward(s.model(input_ids=ids, labels=ids)["loss"])
    if s.backend == args.wrong_on and s.optimizer_steps:
        s.optimizer.param_groups[0]["weight_decay"] = 0.5
    if s.step():
        with torch.no_grad():
            s.model(input_ids=texts[:2])
