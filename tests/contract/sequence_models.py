"""Batches of sequences, and plain torch models for them, each with one way of writing a block."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from contract.language_models import VOCABULARY, padded

WIDTH, LONGEST = 24, 64


def unpadded(seed, length=11):
    ids = padded(seed, length)["input_ids"]
    return {"input_ids": ids, "labels": ids}


def packed(seed):
    """Three documents in each row, which the model tells apart by their positions."""
    positions = torch.cat([torch.arange(size) for size in (2 + seed % 3, 5, 4 - seed % 3)])
    return unpadded(seed) | {"position_ids": positions.expand(2, -1), "use_cache": torch.tensor(0)}


def rotary_tables(length, width):
    angles = torch.arange(length)[:, None] * 0.7 ** torch.arange(width // 2)
    return angles.cos(), angles.sin()


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    """Causal attention with a fused projection, and an MLP. Subclasses change one method."""

    def __init__(self, heads=4, key_heads=None, dropout=0.0):
        super().__init__()
        self.heads, self.key_heads, self.width = heads, key_heads or heads, WIDTH // heads
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.qkv = nn.Linear(WIDTH, WIDTH + 2 * self.key_heads * self.width)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH))

    def forward(self, x, *tables):
        x = x + self.dropout(self.out(self.attention(self.before(self.norm(x)), *tables)))
        return x + self.mlp(x)

    def before(self, x):
        return x

    def attention(self, x, *tables):
        batch, length, _ = x.size()
        sizes = [self.heads, self.key_heads, self.key_heads]
        q, k, v = self.qkv(x).view(batch, length, -1, self.width).transpose(1, 2).split(sizes, 1)
        if tables:
            q, k = rotated(q, *tables), rotated(k, *tables)
        return self.attend(q, k, v).transpose(1, 2).contiguous().view(batch, length, WIDTH)

    def attend(self, q, k, v):
        dropout = self.dropout.p * self.training
        return F.scaled_dot_product_attention(q, k, v, None, dropout, True, enable_gqa=True)


class TablesInside(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("tables", torch.stack(rotary_tables(LONGEST, self.width)))

    def attention(self, x):
        return super().attention(x, *self.tables[:, : x.shape[1]])


class ComplexRotation(Block):
    def attend(self, q, k, v):
        turns = torch.complex(*rotary_tables(q.size(-2), self.width)).to(q.device)
        q, k = (torch.view_as_complex(t.reshape(*t.shape[:-1], -1, 2)) * turns for t in (q, k))
        return super().attend(*(torch.view_as_real(t).flatten(3) for t in (q, k)), v)


class PositionsInside(Block):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(LONGEST, WIDTH)

    def before(self, x):
        return x + self.positions(torch.arange(x.shape[1], device=x.device))


class BiasForEachHead(Block):
    def __init__(self):
        super().__init__()
        self.slopes = nn.Parameter(torch.rand(self.heads, 1, 1))

    def attend(self, q, k, v):
        places = torch.arange(q.shape[2], device=q.device)
        gaps = places[:, None] - places
        bias = (-self.slopes * gaps).masked_fill(gaps < 0, -math.inf)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)


class WrittenOut(Block):
    def attend(self, q, k, v):
        length = q.shape[2]
        future = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)
        scores = (q @ k.transpose(-2, -1) / self.width**0.5).masked_fill(future, -math.inf)
        return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)


class Recomputing(Block):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def attention(self, x):
        return checkpoint(super().attention, x, use_reentrant=self.reentrant)


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class OwnFunction(Block):
    def before(self, x):
        return _Cube.apply(x / 2)


class Routed(Block):
    """Each token goes to one of two experts, which take three tokens of a sequence at most."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 2)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def before(self, x):
        weights, result = self.router(x).softmax(-1), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            chosen = weights.argmax(-1) == index
            chosen = chosen & (chosen.cumsum(1) <= 3)
            result[chosen] = expert(x[chosen]) * weights[chosen][:, index, None]
        return x + result


class Mixing(Block):
    """Adds `mix(layer, x)`, which combines positions."""

    def __init__(self, layer, mix):
        super().__init__()
        self.mixer = _Applying(layer, mix)

    def before(self, x):
        return x + self.mixer(x)


class _Applying(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


class Decoder(nn.Module):
    """Two blocks between tied embeddings, called as a language model of transformers is."""

    def __init__(self, block=Block, with_tables=False, between=lambda x: x):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(2))
        self.with_tables, self.between = with_tables, between
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(self, input_ids, labels, attention_mask=None):
        x = self.run_blocks(self.embedding(input_ids), attention_mask)
        logits = F.linear(x, self.embedding.weight)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return SimpleNamespace(loss=loss, logits=logits)

    def run_blocks(self, x, attention_mask):
        tables = rotary_tables(x.shape[1], self.blocks[0].width) if self.with_tables else ()
        for block in self.blocks:
            x = self.between(block(x, *(table.to(x.device) for table in tables)))
        return x


class TorchEncoder(Decoder):
    """torch's own layers, with a mask for the padding."""

    def __init__(self, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 40, dropout=0.0, batch_first=batch_first)
        self.blocks = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
        self.batch_first = batch_first

    def run_blocks(self, x, attention_mask):
        def turned(tensor):
            return tensor if self.batch_first else tensor.transpose(0, 1)

        return turned(self.blocks(turned(x), src_key_padding_mask=attention_mask == 0))


class WithAttentionWeights(Block):
    """`nn.MultiheadAttention` as it is called by default, in which it also returns the weights."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def attention(self, x):
        return self.qkv(x, x, x)[0]
