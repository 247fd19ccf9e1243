"""The rules for matrix products of parts, by which attention that is written out is cut too.

Each dimension of a product's factors has a label, as in `einsum`. A rank computes the result's rows
for its own positions. A factor that is cut along another label, such as the keys, is gathered.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stoke_like.cutting.context.part import Operation, Part, positions_of, shape_of

# A letter, or for a dimension that broadcasts its place from the end.
Labels = Sequence[str | int]


def _product(
    op: Operation, factors: Sequence[tuple[Tensor, Labels]], result: Labels, call: Any
) -> Any:
    """`call` takes what this rank needs of each factor."""
    cuts = [(t.layout_, labels[t.layout_.dim]) for t, labels in factors if isinstance(t, Part)]
    layout, label = next((cut for cut in cuts if cut[1] in result), (None, ""))
    if layout is None:
        return op.on_whole(mixes=True)
    if op.writes or any(labels.count(label) > 1 for _, labels in factors):
        return op.on_whole()
    places = [labels.index(label) if label in labels else None for _, labels in factors]
    sizes = [
        1 if at is None else shape_of(t)[at] for (t, _), at in zip(factors, places, strict=True)
    ]
    if not set(sizes) <= {1, layout.size}:
        return op.on_whole()
    if op.context.observer and len(cuts) > 1:
        op.context.observer.attended(by_position=any(other != label for _, other in cuts))
    own = [
        positions_of(tensor, None if at is None or size == 1 else layout.at(at))
        for (tensor, _), at, size in zip(factors, places, sizes, strict=True)
    ]
    return op.as_parts(call(*own), layout.at(result.index(label)))


def _batch(count: int) -> list[str | int]:
    return list(range(-count, 0))


def _matmul(op: Operation) -> Any:
    """Also with a term to add in front, as in `addmm`."""
    given = op.tensors
    is_added = op.name in ("addmm", "baddbmm")
    if len(given) != 2 + is_added or min(tensor.ndim for tensor in given[-2:]) < 2:
        return op.on_whole()
    # Keywords may come in any order, and only those of the usual one are known by their places.
    names = [name for name, value in op.kwargs.items() if isinstance(value, Tensor)]
    if names not in ([], ["batch1", "batch2"], ["mat1", "mat2"]):
        return op.on_whole()
    first, second = given[-2:]
    result = [*_batch(max(first.ndim, second.ndim) - 2), "i", "k"]
    factors: list[tuple[Tensor, Labels]] = [
        (first, [*_batch(first.ndim - 2), "i", "j"]),
        (second, [*_batch(second.ndim - 2), "j", "k"]),
    ]
    if is_added:
        factors.insert(0, (given[0], result[len(result) - given[0].ndim :]))

    def call(*own: Tensor) -> Any:
        remaining = iter(own)
        return op.run(lambda _: next(remaining))

    return _product(op, factors, result, call)


def _einsum(op: Operation) -> Any:
    equation = op.args[0]
    if not isinstance(equation, str) or "->" not in equation:
        return op.on_whole()
    inputs, output = equation.replace(" ", "").split("->")

    def labels(letters: str, ndim: int) -> Labels:
        before, _, after = letters.partition("...")
        return [*before, *_batch(ndim - len(before) - len(after)), *after]

    factors = [
        (t, labels(own, t.ndim)) for t, own in zip(op.tensors, inputs.split(","), strict=False)
    ]
    hidden = max(sum(isinstance(label, int) for label in own) for _, own in factors)
    before, dots, after = output.partition("...")
    result = [*before, *_batch(hidden if dots else 0), *after]
    return _product(op, factors, result, lambda *own: op.call(equation, *own))


RULES: dict[str, Callable[[Operation], Any]] = {
    **dict.fromkeys(["matmul", "mm", "bmm", "addmm", "baddbmm"], _matmul),
    "einsum": _einsum,
}
