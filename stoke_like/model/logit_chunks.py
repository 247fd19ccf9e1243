"""Reducing logits to a number for each token, while only a chunk of tokens has its logits."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from stoke_like.errors import StokeError

# A chunk has about this many logits, unless the head is so wide that more tokens pay off.
_CHUNK_LOGITS = 2**22
_FEWEST_CHUNKS = 8
#: From the logits of the tokens in a slice to a number for each of them.
PerToken = Callable[[Tensor, slice], Tensor]


class Share(Protocol):
    """This rank's run of tokens, among ranks that all have the same ones."""

    @property
    def start(self) -> int:
        """The first of them."""

    def take(self, whole: Tensor) -> Tensor:
        """Their rows of a tensor that has one for each token."""

    def join(self, own: Tensor) -> Tensor:
        """The rows of all ranks."""

    def total(self, own: Tensor) -> Tensor:
        """The sum of a number over the ranks."""


#: From a number of tokens to this rank's share of them, or to None if it is to take all.
Divide = Callable[[int], Share | None]


class Product(NamedTuple):
    """The arguments of a linear layer that has not been run. `inputs` has a row for each token."""

    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    divide: Divide | None = None


@attrs.frozen(eq=False)
class Formula:
    """How logits follow from `products`, and from `operands` that are the same for all tokens.

    `compute` takes the values of both under their keys, for any chunk of tokens. It holds none of
    their tensors, so that a backward frees them as usual.
    """

    compute: Callable[[Mapping[object, Tensor]], Tensor]
    products: Mapping[object, Product]
    operands: Mapping[object, Tensor]


def reduce_in_chunks(formula: Formula, per_token: PerToken, *, summed: bool) -> Tensor:
    """Return `per_token` of the formula's logits, or its sum, with gradients and in fp32."""
    first = next(iter(formula.products.values()))
    share = first.divide(len(first.inputs)) if first.divide else None
    if share is None:
        return _reduce(formula, per_token, summed)
    products = {key: p._replace(inputs=share.take(p.inputs)) for key, p in formula.products.items()}
    start = share.start

    def per_own_token(logits: Tensor, rows: slice) -> Tensor:
        return per_token(logits, slice(start + rows.start, start + rows.start + len(logits)))

    own = _reduce(attrs.evolve(formula, products=products), per_own_token, summed)
    return share.total(own) if summed else share.join(own)


def _reduce(formula: Formula, per_token: PerToken, summed: bool) -> Tensor:
    keys, compute = (*formula.products, *formula.operands), formula.compute
    factors = (product[:3] for product in formula.products.values())
    tensors = [*itertools.chain(*factors), *formula.operands.values()]
    chunks = _Chunks(
        len(formula.products),
        lambda values, rows: per_token(compute(dict(zip(keys, values, strict=True))), rows),
    )
    # A sum's gradients are known up to a factor, so they can be taken while the logits are at hand.
    # In fp16 they have to wait for the loss scale, without which small probabilities underflow.
    in_fp16 = any(product.weight.dtype == torch.float16 for product in formula.products.values())
    early = summed and not in_fp16 and torch.is_grad_enabled()
    result: Tensor = _Reduction.apply(chunks, summed, early, *tensors)  # type: ignore[no-untyped-call]
    return result


def saving_as_usual() -> contextlib.AbstractContextManager[None]:
    """A context in which autograd keeps its tensors, even inside an activation checkpoint."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


class _Reduction(torch.autograd.Function):
    """The node for a pass over the chunks. Its backward makes another, unless it has gradients."""

    @staticmethod
    def forward(ctx: Any, chunks: "_Chunks", summed: bool, early: bool, *tensors: Any) -> Tensor:
        ctx.chunks, ctx.gradients = chunks, None
        ctx.save_for_backward(*tensors)
        if early and any(needed := ctx.needs_input_grad[3:]):
            values, ctx.gradients = chunks.differentiate(tensors, needed, tensors[0].new_ones(()))
        else:
            values = chunks.evaluate(tensors)
        return values.sum() if summed else values

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise StokeError(
                "create_graph=True differentiates the loss twice, which needs all logits. Pass "
                "chunked_loss=False."
            )
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            needed = ctx.needs_input_grad[3:]
            _, gradients = ctx.chunks.differentiate(ctx.saved_tensors, needed, seed)
        else:
            gradients = [None if g is None else g.mul_(seed) for g in gradients]
        return None, None, None, *gradients


@attrs.frozen
class _Chunks:
    """Passes over `tensors`, which are the tensors of so many `products` and then the operands."""

    products: int
    #: From a chunk's products and the operands to a number for each token.
    finish: Callable[[Sequence[Tensor], slice], Tensor]

    def evaluate(self, tensors: Sequence[Any]) -> Tensor:
        """The number of each token."""
        with torch.autocast(tensors[0].device.type, enabled=False):
            parts = [self.finish(self._values(tensors, rows), rows) for rows in _slices(tensors)]
        return _at_least_fp32(torch.cat(parts))

    def differentiate(
        self, tensors: Sequence[Any], needed: Sequence[bool], seed: Tensor
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Also the `needed` gradients, given `seed` as that of the tokens' numbers."""
        gradients = [
            torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) if need else None
            for t, need in zip(tensors, needed, strict=True)
        ]
        seed = seed.expand(len(tensors[0]))
        with torch.autocast(seed.device.type, enabled=False), saving_as_usual():
            parts = [self._add_chunk(tensors, gradients, seed, rows) for rows in _slices(tensors)]
        return _at_least_fp32(torch.cat(parts)), gradients

    def _values(self, tensors: Sequence[Any], rows: slice) -> list[Tensor]:
        starts = range(0, 3 * self.products, 3)
        products = [F.linear(tensors[i][rows], tensors[i + 1], tensors[i + 2]) for i in starts]
        return [*products, *(operand.detach() for operand in tensors[3 * self.products :])]

    def _add_chunk(
        self, tensors: Sequence[Any], gradients: list[Tensor | None], seed: Tensor, rows: slice
    ) -> Tensor:
        """Add one chunk's share to `gradients`, and return its tokens' numbers.

        The products are differentiated by hand, since autograd would make a new gradient of the
        whole weight for each chunk.
        """
        values, count = self._values(tensors, rows), self.products
        of_operands = zip(values[count:], gradients[3 * count :], strict=True)
        trained = [(operand, total) for operand, total in of_operands if total is not None]
        leaves = [v.requires_grad_() for v in (*values[:count], *(v for v, _ in trained))]
        with torch.enable_grad():
            numbers = self.finish(values, rows)
        found = torch.autograd.grad(numbers, leaves, seed[rows].to(numbers.dtype))
        for index, gradient in enumerate(found[:count]):
            inputs, weight, _ = tensors[3 * index : 3 * index + 3]
            of_inputs, of_weight, of_bias = gradients[3 * index : 3 * index + 3]
            if of_inputs is not None:
                of_inputs[rows] = gradient @ weight
            if of_weight is not None and of_weight.dtype == gradient.dtype:
                of_weight.addmm_(gradient.T, inputs[rows])
            elif of_weight is not None:
                of_weight += gradient.T @ inputs[rows]
            if of_bias is not None:
                of_bias += gradient.sum(0, dtype=of_bias.dtype)
        for (_, total), gradient in zip(trained, found[count:], strict=True):
            total += gradient
        return numbers.detach()


def _slices(tensors: Sequence[Any]) -> Iterator[slice]:
    """The tokens of each chunk. There is always one, so that a batch without tokens works."""
    tokens, (classes, width) = max(len(tensors[0]), 1), tensors[1].shape
    # Each chunk reads the whole weight, so on a wide head few tokens would leave the device idle.
    size = min(max(_CHUNK_LOGITS // classes, width // 2, 64), -(-tokens // _FEWEST_CHUNKS))
    return (slice(start, start + size) for start in range(0, tokens, size))


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
