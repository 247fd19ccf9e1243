"""Whether two runs have the same weights, and if not, whether they could be expected to.

A parameter's difference is the length of `weights - reference`, over the distance that the
reference has moved it so far. Two allowances are subtracted first, so that 0 means "only rounding".
One is a few roundings of the fp32 weight itself. The other is for elements whose true gradient is
zero, such as a bias just before batch norm or on attention's keys. Their computed gradient is
rounding noise, which differs between backends, and Adam turns even a tiny gradient into a full
step. Each may therefore differ by a step, in either direction, for each update. SGD does not
magnify noise, so it gets no such allowance.

One of the `CAUSES` excuses a difference only if it was seen in the runs.
"""

import math
from collections.abc import Iterator

import attrs
import torch

from stoke_like.catalog import PRECISIONS
from stoke_like.tools.display import counted
from stoke_like.tools.verify.records import History, Record, SingleProcessMode, Snapshot

#: The difference allowed, as a share of the distance that a parameter has moved: in fp32, and in
#: 16 bits.
TOLERANCE, LOW_TOLERANCE = 0.005, 0.25
# Of a parameter's own length: a few roundings of an fp32 weight.
_ROUNDING = 2**-22

#: Why two runs may differ with nothing wrong, in the words of the report.
CAUSES = {
    "dropout": "dropout draws other masks on another number of ranks",
    "random": "the loop draws random numbers, as for dropout or noise, and each rank has its own",
    "batch norm": "batch norm takes its statistics from batches of another size",
    "shared batch norm": "synchronized batch norm takes its statistics from all ranks' batches",
    "gather": "the loss is computed over the samples that all ranks have gathered",
    "data": "the script's data depends on the rank or on the number of ranks",
    "length": "the script counts micro-batches, and ends after another number of updates",
    "rate": "the script's learning rate depends on the number of ranks or of micro-batches",
    "compression": "its config rounds gradients or weights to 16 bits for sending",
    "no average": "HorovodConfig.op does not average the gradients",
    "overflow": "the loss scale overflowed at other updates",
}


@attrs.frozen
class Difference:
    """A place at which two runs differ by more than is allowed, and its description."""

    #: The Stoke's place in the order of construction, and the update. Update 0 is the start.
    stoke: int
    update: int
    #: Or the buffer. None for a difference in an evaluation, or in the number of updates.
    parameter: str | None
    text: str


@attrs.frozen
class Comparison:
    """The result of comparing two runs. They agree if there is no `first` difference."""

    #: The largest difference in a parameter, beyond rounding, over the distance that it has moved.
    largest: float
    first: Difference | None


def compare(reference: Record, other: Record, tolerance: float | None) -> Comparison:
    """Compare every parameter after every update. Without `tolerance`, the precision sets it."""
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
    """Return the default tolerance for a Stoke's precision."""
    return LOW_TOLERANCE if PRECISIONS[history.precision].mixed else TOLERANCE


def _differences(ours: History, theirs: History) -> Iterator[tuple[int, str, float]]:
    """Yield the update, name and size of each difference beyond the allowances, earliest first."""
    names = [name for name, size in ours.sizes.items() if size]
    moved, allowed = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    before = {name: ours.snapshots[0].sketch(name) for name in names}
    for update, (a, b) in enumerate(zip(ours.snapshots, theirs.snapshots, strict=False)):
        now = {name: a.sketch(name) for name in names}
        steps = {name: float((now[name] - before[name]).norm()) for name in names}
        stride = max(steps[name] / math.sqrt(ours.sizes[name]) for name in names)
        for name in names:
            moved[name] += steps[name]
            # The module's docstring explains this allowance.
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
    """Describe a difference, and mention the learning rate or the data if they differ too."""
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
    """Return the keys of `CAUSES` for which a backend may differ from any reference."""
    traits = _traits(reference, first) | _traits(other, first)
    causes: list[str] = [trait for trait in ("compression", "no average") if trait in traits]
    if any(a.skipped != b.skipped for a, b in _until(reference, other, first)):
        scaled = PRECISIONS[reference.histories[first.stoke].precision].scales_loss
        causes += ["overflow"] if scaled else []
    return causes


def causes_across_ranks(
    single: Record, other: Record, first: Difference, mode: SingleProcessMode
) -> list[str]:
    """Return the keys of `CAUSES` for which one process may differ from several."""
    traits, pairs = _traits(single, first) | _traits(other, first), _until(single, other, first)
    # Accumulating keeps the micro-batches, and widening joins those of the ranks.
    shared = "shared batch norm" in traits
    found = {
        "dropout": "dropout" in traits,
        "random": "random" in traits,
        "batch norm": mode == "widen" and "batch norm" in traits and not shared,
        "shared batch norm": mode == "accumulate" and shared,
        "gather": mode == "accumulate" and "gather" in traits,
        "data": not all(_same_data(a, b) for a, b in pairs),
        "length": first.update > 0 and first.parameter is None and mode == "accumulate",
        "rate": not all(_same_rates(a, b) for a, b in pairs),
    }
    return [name for name, present in found.items() if present] + own_causes(single, other, first)


def _traits(record: Record, first: Difference) -> set[str]:
    """Return the traits of all the run's Stoke objects, since one may feed another.

    There are none for a difference in the initial weights, which nothing excuses.
    """
    return {trait for history in record.histories for trait in history.traits if first.update}


def _until(a: Record, b: Record, first: Difference) -> list[tuple[Snapshot, Snapshot]]:
    """Pair the snapshots of two runs, up to and including their first difference."""
    return [
        pair
        for ours, theirs in zip(a.histories, b.histories, strict=False)
        for pair in zip(ours.snapshots[: first.update + 1], theirs.snapshots, strict=False)
    ]


def _same_data(a: Snapshot, b: Snapshot) -> bool:
    """Compare the data by its means, which are equal even if all ranks train on one batch."""
    means = [snapshot.data[1:] / snapshot.data[0].clamp(min=1) for snapshot in (a, b)]
    return torch.allclose(means[0], means[1], rtol=1e-6, atol=0)


def _same_rates(a: Snapshot, b: Snapshot) -> bool:
    return len(a.rates) == len(b.rates) and all(map(math.isclose, a.rates, b.rates))


def _rates(snapshot: Snapshot) -> str:
    return " / ".join(f"{rate:g}" for rate in snapshot.rates)
