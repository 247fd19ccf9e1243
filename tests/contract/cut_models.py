"""Plain torch blocks with plans for tensor parallelism, right ones and wrong ones."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from contract.models import INPUTS, OUTPUTS

WIDTH, HEADS, LENGTH = 16, 4, 5
SIZE = WIDTH // HEADS
SUMMED = "replicated_with_grad_allreduce"
PAIR = {"up": "colwise", "down": "rowwise"}
ATTENTION = {"[qkv]": "colwise", "o": "rowwise"}


class Tower(nn.Module):
    """Two blocks with residual connections, on a short sequence that it makes of each sample."""

    def __init__(self, block):
        super().__init__()
        self.first = nn.Linear(INPUTS, LENGTH * WIDTH)
        self.blocks = nn.ModuleList([block(), block()])
        self.last = nn.Linear(WIDTH, OUTPUTS)

    def forward(self, x):
        x = self.first(x).view(len(x), LENGTH, WIDTH)
        for block in self.blocks:
            y = block(x)
            x = x + (
                y[0] + y[1].square().mean((1, 2, 3))[:, None, None] if isinstance(y, tuple) else y
            )
        return self.last(x.mean(1))


def in_blocks(plan):
    return {f"blocks.*.{name}": style for name, style in plan.items()}


class MLP(nn.Module):
    def __init__(self, between=None, hidden=24, sections=1):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, sections * hidden), nn.Linear(hidden, WIDTH)
        self.between = between or nn.GELU()

    def forward(self, x):
        return self.down(self.between(self.up(x)))


class SwiGLU(MLP):
    def __init__(self):
        super().__init__(hidden=23)
        self.gate = nn.Linear(WIDTH, 23, bias=False)

    def forward(self, x):
        return self.down(input=F.silu(self.gate(x)) * self.up(x))


class GatedByItsInput(MLP):
    def forward(self, x):
        return self.down(self.up(x) * x.mean(-1, keepdim=True).sigmoid())


class KeepsAStatistic(MLP):
    def forward(self, x):
        hidden = self.up(x)
        self.penalty = hidden.abs().mean()
        return self.down(hidden)


class ReadsItsWeight(MLP):
    def forward(self, x):
        return F.linear(self.up(x), self.down.weight, self.down.bias)


class DropsItsInput(MLP):
    """A whole tensor gets dropout between the two layers."""

    def forward(self, x):
        hidden = self.up(x)
        return F.dropout(x, 0.3, self.training) + self.down(hidden)


class Attention(nn.Module):
    def __init__(self, view=(-1, SIZE), norm=False, dropout=0.0):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.RMSNorm(SIZE) if norm else nn.Identity()
        self.dropout = dropout
        self.by_head = lambda x: x.unflatten(-1, view).transpose(1, 2)

    def forward(self, x):
        q, k, v = (self.by_head(layer(x)) for layer in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(self.norm(q), self.norm(k), v, dropout_p=self.dropout)
        return self.o(y.transpose(1, 2).flatten(2))


def behind_zeros():
    block = Attention(view=(HEADS, -1))
    nn.init.zeros_(block.o.weight)
    return block


class CountingAttention(nn.Module):
    """It is fused, keeps its head count and width, and returns its attention weights."""

    def __init__(self, heads=HEADS):
        super().__init__()
        self.n_head, self.width = heads, WIDTH
        self.qkv, self.o = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.rand(heads) + 0.5)
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        parts = self.qkv(x).split(self.width, -1)
        q, k, v = (p.view(*x.shape[:2], self.n_head, -1).transpose(1, 2) for p in parts)
        weights = (q @ k.mT * self.gain[:, None, None] * self.temperature).softmax(-1)
        return self.o((weights @ v).transpose(1, 2).reshape(*x.shape[:2], self.width)), weights


COUNTING = {"qkv": "packed_colwise:3", "o": "rowwise", "gain": "colwise", "temperature": SUMMED}


class CheckpointedInside(CountingAttention):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class NanoAttention(nn.Module):
    """As nanoGPT writes it, with the sizes of its views taken from the input."""

    def __init__(self):
        super().__init__()
        self.n_head, self.n_embd = HEADS, WIDTH
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (
            part.view(B, T, self.n_head, C // self.n_head).transpose(1, 2)
            for part in self.c_attn(x).split(self.n_embd, dim=2)
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(y.transpose(1, 2).contiguous().view(B, T, C))


NANO = {"c_attn": "packed_colwise:3", "c_proj": "rowwise"}


class BiasedByHead(nn.Module):
    """Its attention is given a learned bias for each head."""

    class Inner(Attention):
        def forward(self, x, bias):
            q, k, v = (self.by_head(layer(x)) for layer in (self.q, self.k, self.v))
            return self.o(((q @ k.mT + bias).softmax(-1) @ v).transpose(1, 2).flatten(2))

    def __init__(self):
        super().__init__()
        self.inner = self.Inner()
        self.bias = nn.Parameter(torch.randn(1, HEADS, LENGTH, LENGTH))

    def forward(self, x):
        return self.inner(x, self.bias)


class ByAnotherMethod(nn.Module):
    """It calls the layers of a block without calling the block."""

    def __init__(self):
        super().__init__()
        self.mlp = MLP(nn.LayerNorm(24))

    def forward(self, x):
        return self.mlp.down(self.mlp.between(self.mlp.up(x)))


class TiedToItsTable(MLP):
    """Its last layer is in the block, and shares its weight with one that is alone."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.table.weight = self.head.weight

    def forward(self, x):
        return self.head(super().forward(x + self.table(torch.arange(LENGTH, device=x.device) * 3)))


def sequential():
    layers = [nn.Linear(WIDTH, 21), nn.ReLU(inplace=True), nn.Linear(21, WIDTH), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH))


def encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, HEADS, 24, dropout=0.0, batch_first=True)


WHOLE = {"up": "colwise_gather_output", "down": "rowwise_split_input"}
RIGHT = {
    "mlp": (MLP, PAIR),
    "sequential": (sequential, {"0": "colwise", "2": "rowwise", "4": "colwise"}),
    "swiglu": (SwiGLU, PAIR | {"gate": "colwise"}),
    "glu": (lambda: MLP(nn.GLU(), 23, 2), PAIR | {"up": "packed_colwise"}),
    "prelu": (lambda: MLP(nn.PReLU()), PAIR | {"between": SUMMED}),
    "tied": (TiedToItsTable, PAIR | {"table": "rowwise", "head": "colwise"}),
    "colwise alone": (MLP, {"up": "colwise"}),
    "rowwise alone": (MLP, {"down.weight": "rowwise"}),
    "norm between whole layers": (lambda: MLP(nn.LayerNorm(24)), WHOLE),
    "attention": (Attention, ATTENTION),
    "q and k norm": (lambda: Attention(norm=True), ATTENTION | {"norm": SUMMED}),
    "counting attention": (CountingAttention, COUNTING),
    "nano": (NanoAttention, NANO),
    "checkpointed inside": (CheckpointedInside, COUNTING),
    "bias by head": (BiasedByHead, {f"inner.{name}": s for name, s in ATTENTION.items()}),
    "another method": (ByAnotherMethod, {f"mlp.{name}": s for name, s in PAIR.items()}),
    "encoder layer": (encoder_layer, {"linear1": "colwise", "linear2": "rowwise"}),
}
#: Each with words that its refusal must have.
WRONG = {
    "fixed view": (lambda: Attention(view=(HEADS, SIZE)), ATTENTION, "fails"),
    "norm between": (lambda: MLP(nn.LayerNorm(24)), PAIR, "fails"),
    "view by count": (lambda: Attention(view=(HEADS, -1)), ATTENTION, "output 0 differs"),
    "nano without sections": (NanoAttention, NANO | {"c_attn": "colwise"}, "packed_colwise:3"),
    "fused": (CountingAttention, COUNTING | {"qkv": "colwise"}, "packed_colwise:3"),
    "glu": (lambda: MLP(nn.GLU(), 24, 2), PAIR, "output 0 differs"),
    "softmax": (lambda: MLP(nn.Softmax(-1)), PAIR, "output 0 differs"),
    "q and k norm": (lambda: Attention(norm=True), ATTENTION, "gradient of 'blocks.0.norm.weight'"),
    "prelu": (lambda: MLP(nn.PReLU()), PAIR, f"'blocks.0.between.weight'.*{SUMMED}"),
    "gate": (GatedByItsInput, PAIR, "gradient of its input 0"),
    "behind zeros": (behind_zeros, ATTENTION, "output 0 differs"),
    "statistic": (KeepsAStatistic, PAIR, "keeps in 'blocks.0.penalty'"),
    "weight read": (ReadsItsWeight, PAIR, "output 0 differs"),
    "partner left out": (Attention, {"[qk]": "colwise", "o": "rowwise"}, "fails"),
}
