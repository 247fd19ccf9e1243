"""Whether two runs have the same weights, and if not, whether they could be expected to."""

import math
from collections.abc import Iterator

import attrs
import torch

from stoke_like.tools.display import counted
from stoke_like.tools.verify.records import History, Play, Record, Snapshot

#: Of the distance that a parameter has moved, in 32 bits and in 16.
TOLERANCE, LOW_TOLERANCE = 0.005, 0.25
# Of a parameter's own length: a few roundings of an fp32 weight.
_ROUNDING = 2**-22

CAUSES = {
    "dropout": "dropout draws other masks on another number of ranks",
    "random": "the loop draws random numbers, as for dropout or noise, and each rank has its own",
    "batch norm": "batch norm takes its statistics from batches of another size",
    "shared batch norm": "synchronized batch norm takes its statistics from all ranks' batches",
    "data": "the script's data depends on the rank or on the number of ranks",
    "length": "the script counts micro-batches, and ends after another number of updates",
    "rate": "the script's learning rate depends on the number of ranks or of micro-batches",
    "compression": "its config rounds gradients or weights to 16 bits for sending",
    "no average": "HorovodConfig.op does not average the gradients",
    "overflow": "the loss scale overflowed at other updates",
}


@attrs.frozen
class Difference:
    #: The Stoke's place in the order of construction, and the update. Update 0 is the start.
    stoke: int
    update: int
    parameter: str | None
    text: str


@attrs.frozen
class Comparison:
    #: The largest difference in a parameter, beyond rounding, over the distance that it has moved.
    largest: float
    first: Difference | None


def compare(reference: Record, other: Record, tolerance: float | None) -> Comparison:
    largest, found = 0.0, []
    for number, pair in enumerate(zip(reference.histories, other.histories, strict=False)):
        ours, theirs = pair
        of = f" of Stoke {number + 1} ({ours.model})" if len(reference.histories) > 1 else ""
        if ours.sizes != theirs.sizes:
            name = min(name for name, _ in ours.sizes.items() ^ theirs.sizes.items())
            found.append(Difference(number, 0, name, f"the models{of} differ in {name!r}"))
            continue
        limit = tolerance or tolerance_of(ours)
        for update, name, share in _differences(ours, theirs):
            largest = max(largest, share)
            if share > limit:
                text = _described(name + of, update, share, ours, theirs)
                found.append(Difference(number, update, name, text))
        if ours.updates != theirs.updates:
            text = f"it made {counted(theirs.updates, 'update')}{of}, not {ours.updates}"
            found.append(Difference(number, min(ours.updates, theirs.updates) + 1, None, text))
    if not found and len(reference.histories) != len(other.histories):
        text = f"it made {counted(len(other.histories), 'Stoke')}, not {len(reference.histories)}"
        found.append(Difference(0, 0, None, text))
    return Comparison(largest, min(found, key=lambda d: d.update, default=None))


def tolerance_of(history: History) -> float:
    return TOLERANCE if history.precision == "fp32" else LOW_TOLERANCE


def _differences(ours: History, theirs: History) -> Iterator[tuple[int, str, float]]:
    """By update, and then in the model's order."""
    names = [name for name, size in ours.sizes.items() if size]
    moved, allowed = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    before = {name: ours.snapshots[0].sketch(name) for name in names}
    for update, (a, b) in enumerate(zip(ours.snapshots, theirs.snapshots, strict=False)):
        now = {name: a.sketch(name) for name in names}
        steps = {name: float((now[name] - before[name]).norm()) for name in names}
        stride = max(steps[name] / math.sqrt(ours.sizes[name]) for name in names)
        for name in names:
            moved[name] += steps[name]
            # Where the true gradient is 0, as for a bias before batch norm or that of attention's
            # keys, Adam and its like make whole steps out of rounding, in either direction.
            noisy = max(sum(snapshot.noisy.get(name, {}).values()) for snapshot in (a, b))
            allowed[name] += 2 * math.sqrt(noisy) * stride
            slack = allowed[name] + _ROUNDING * float(now[name].norm())
            excess = float((now[name] - b.sketch(name)).norm()) - slack
            if math.isnan(excess) or (excess > 0 and not moved[name]):
                yield update, name, math.inf
            elif excess > 0:
                yield update, name, excess / moved[name]
        before = now


def _described(label: str, update: int, share: float, ours: History, theirs: History) -> str:
    a, b = ours.snapshots[update], theirs.snapshots[update]
    if not all(s.sketch(name).isfinite().all() for s in (a, b) for name in s.weights):
        return f"the weights are not finite after update {update}, first in {label}"
    if not update:
        return (
            f"the initial weights differ at update 0, first in {label}. If the script seeds from "
            f"the clock, give it a fixed seed"
        )
    size = f"by {share:.1%} of the distance that it has moved" if share < math.inf else ""
    text = f"first at update {update}, in {label}, {size or 'which the reference has not moved'}"
    if not _same_rates(a, b):
        text += f". The learning rate is {_rates(b)}, not {_rates(a)}"
    if not _same_data(a, b):
        text += ". The data of that update differs"
    return text


def own_causes(reference: Record, other: Record, first: Difference) -> list[str]:
    """Why a backend may differ from any reference."""
    traits = _traits(reference, first) | _traits(other, first)
    causes: list[str] = [trait for trait in ("compression", "no average") if trait in traits]
    if any(a.skipped != b.skipped for a, b in _until(reference, other, first)):
        scaled = reference.histories[first.stoke].precision not in ("fp32", "bf16")
        causes += ["overflow"] if scaled else []
    return causes


def causes_across_ranks(single: Record, other: Record, first: Difference, play: Play) -> list[str]:
    """Why one process may differ from several."""
    traits, pairs = _traits(single, first) | _traits(other, first), _until(single, other, first)
    # Accumulating keeps the micro-batches, and widening joins those of the ranks.
    shared = "shared batch norm" in traits
    found = {
        "dropout": "dropout" in traits,
        "random": "random" in traits,
        "batch norm": play == "widen" and "batch norm" in traits and not shared,
        "shared batch norm": play == "accumulate" and shared,
        "data": not all(_same_data(a, b) for a, b in pairs),
        "length": first.update > 0 and first.parameter is None and play == "accumulate",
        "rate": not all(_same_rates(a, b) for a, b in pairs),
    }
    return [name for name, present in found.items() if present] + own_causes(single, other, first)


def _traits(record: Record, first: Difference) -> set[str]:
    """Of all its Stoke objects, since one may feed another. Nothing explains another start."""
    return {trait for history in record.histories for trait in history.traits if first.update}


def _until(a: Record, b: Record, first: Difference) -> list[tuple[Snapshot, Snapshot]]:
    return [
        pair
        for ours, theirs in zip(a.histories, b.histories, strict=False)
        for pair in zip(ours.snapshots[: first.update + 1], theirs.snapshots, strict=False)
    ]


def _same_data(a: Snapshot, b: Snapshot) -> bool:
    """By the means, which ranks that all train on one batch share with one process."""
    means = [snapshot.data[1:] / snapshot.data[0].clamp(min=1) for snapshot in (a, b)]
    return torch.allclose(means[0], means[1], rtol=1e-6, atol=0)


def _same_rates(a: Snapshot, b: Snapshot) -> bool:
    return len(a.rates) == len(b.rates) and all(map(math.isclose, a.rates, b.rates))


def _rates(snapshot: Snapshot) -> str:
    return " / ".join(f"{rate:g}" for rate in snapshot.rates)
