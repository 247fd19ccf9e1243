"""Small stand-ins for weights, outputs and batches, so that the size of a model does not matter."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoke_like.parallel.regions import Region
from stoke_like.runtime.nests import tensors_in
from stoke_like.tools.verify.records import Values

# A prime, so that the rows of a weight do not line up with those of the sketch.
_WIDTH = 4093
_ROWS_AT_ONCE = 128
# Narrower, since there is one for each sample of each evaluation.
_VALUES_WIDTH = 31


def sketch(values: Tensor, start: int, whole: int) -> Tensor:
    """The share of a span of elements in the sketch of a parameter that has `whole` of them.

    The sketch is a random sum of the parameter's rows of `_WIDTH`. It is linear, so the shards'
    shares add up to it, and it keeps the length of a difference, so every element counts.
    """
    flat = values.detach().reshape(-1)
    width = min(whole, _WIDTH)
    factors = _factors(whole).to(flat.device)
    total = factors.new_zeros(width)
    end = start + len(flat)
    for row in range(start // width, math.ceil(end / width), _ROWS_AT_ONCE):
        some = factors[row : row + _ROWS_AT_ONCE]
        block, origin = factors.new_zeros(len(some) * width), row * width
        first, last = max(start, origin), min(end, origin + len(block))
        block[first - origin : last - origin] = _real(flat[first - start : last - start])
        total += some @ block.view(-1, width)
    return total.cpu()


def sketch_of_piece(values: Tensor, region: Region, whole: int) -> Tensor:
    """The share in that same sketch of a region of a piece, which may have a span in every row."""
    flat = values.detach().reshape(-1)
    width = min(whole, _WIDTH)
    factors = _factors(whole).to(flat.device)
    total = factors.new_zeros(width)
    for first in range(0, len(flat), _ROWS_AT_ONCE * _WIDTH):
        part = flat[first : first + _ROWS_AT_ONCE * _WIDTH]
        places = region.positions(torch.arange(first, first + len(part), device=flat.device))
        total.index_add_(0, places % width, factors[places // width] * _real(part))
    return total.cpu()


def _factors(whole: int) -> Tensor:
    """What each row is multiplied by, in the sketch of a parameter of `whole` elements."""
    rows = math.ceil(whole / _WIDTH)
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(rows, generator=generator, dtype=torch.float64, device="cpu") - 0.5
    # Of about one size, but no two alike: equal changes to two rows must not cancel.
    return draws.sign() * 0.75 + draws if rows > 1 else torch.ones_like(draws)


def _real(values: Tensor) -> Tensor:
    """The values, with complex ones folded onto the real line."""
    return values.real + values.imag if values.is_complex() else values


def moments(batch: Any) -> Tensor:
    """A count and sums over the values, which do not depend on how a window is cut up."""
    total = torch.zeros(3, dtype=torch.float64, device="cpu")
    for tensor in tensors_in(batch):
        if tensor.layout == torch.strided and not (tensor.is_complex() or tensor.is_nested):
            x = tensor.detach().float().nan_to_num(0, 0, 0)
            sums = [x.abs().sum(dtype=torch.float64), x.sin().abs().sum(dtype=torch.float64)]
            total += torch.stack([sums[0].new_tensor(x.numel()), *sums]).cpu()
    return total


def is_dense(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor with all its values on this rank."""
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    special = wraps_others or tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return tensor.layout == torch.strided and not special


def values_of(tensor: Tensor, *, by_sample: bool = False) -> Values:
    """Sketch a buffer or an output: as a whole, or with `by_sample` each row by itself."""
    flat = _real(tensor.detach())
    count = len(tensor) if by_sample else 1
    rows = flat.reshape(count, tensor.numel() // count).double()
    blanks = (~rows.isfinite()).sum(1)
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, rows.shape[1:], generator=generator, device="cpu") * 2 - 1
    rows = rows.nan_to_num(0, 0, 0) * signs.to(rows.device)
    if rows.shape[1] > _VALUES_WIDTH:
        rows = F.pad(rows, (0, -rows.shape[1] % _VALUES_WIDTH))
        rows = rows.view(count, -1, _VALUES_WIDTH).sum(1)
    return Values(
        shape=tuple(tensor.shape),
        sketch=rows.cpu(),
        not_finite=blanks.cpu(),
        by_sample=by_sample,
        is_whole=not flat.is_floating_point(),
    )
