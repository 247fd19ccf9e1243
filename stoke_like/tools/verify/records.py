"""What a run is asked to do, and what it leaves behind."""

from collections.abc import Hashable
from typing import Literal

import attrs
from torch import Tensor

#: How one process takes the place of several: with more micro-batches, or with larger ones.
SingleProcessMode = Literal["accumulate", "widen"]


@attrs.frozen(kw_only=True)
class Task:
    """One run of the user's script, with the settings that `verify` imposes on it."""

    #: The script and its arguments, or with `module` a module's name and its arguments.
    command: list[str]
    module: bool
    steps: int
    #: The ranks of the distributed runs. A single process plays the windows of their data ranks.
    ranks: int
    precision: str | None
    gpu: bool
    timeout: float
    #: The sizes of the cuts in the distributed runs. None leaves one to the script.
    tensor_parallel: int | None = None
    context_parallel: int | None = None
    #: The task's backend, and the mode that applies if that is `single`.
    backend: str = "single"
    mode: SingleProcessMode = "accumulate"

    @property
    def processes(self) -> int:
        """How many processes this run starts."""
        return 1 if self.backend == "single" else self.ranks


@attrs.frozen(kw_only=True, eq=False)
class Values:
    """The sketch of a buffer or an output. It has one row, or with `by_sample` one for each."""

    shape: tuple[int, ...]
    sketch: Tensor
    #: For each row, how many elements are not finite. The sketch takes them for 0.
    not_finite: Tensor
    by_sample: bool
    #: Whether the elements are whole numbers, which no rounding changes by a little.
    is_whole: bool

    def of_sample(self, row: int) -> "Values":
        """One sample's part, which is empty if the values belong to the whole batch."""
        rows = slice(row, row + 1) if self.by_sample else slice(0)
        return attrs.evolve(
            self,
            shape=self.shape[1:] if self.by_sample else (),
            sketch=self.sketch[rows] if self.by_sample else self.sketch[:0, :0],
            not_finite=self.not_finite[rows],
        )


@attrs.define(kw_only=True)
class Evaluation:
    """One call of the model or of a layer, without gradients or in eval mode."""

    #: What was called, in the words of the report.
    of: str
    #: A digest of the arguments.
    key: bytes
    #: The number of samples, and for the first of them a digest of their part of the arguments.
    size: int
    samples: list[bytes]
    outputs: list[Values] = attrs.Factory(list)
    drew_numbers: bool = False


@attrs.define(kw_only=True)
class Snapshot:
    """The state of one Stoke after an update, or before its first."""

    #: For each parameter, the sketch of each region of its elements.
    weights: dict[str, dict[Hashable, Tensor]]
    #: For each parameter and region, how many elements had a gradient that was only rounding.
    noisy: dict[str, dict[Hashable, int]] = attrs.Factory(dict)
    #: The number of values that the window trained on, and sums over them.
    data: Tensor
    rates: list[float] = attrs.Factory(list)
    #: Updates that were skipped before this one.
    skipped: int = 0
    seconds: float = 0.0
    #: For each buffer of the state dict, its values on each rank.
    buffers: dict[str, list[Values]] = attrs.Factory(dict)
    #: All ranks' calls between this update and the next, and whether some were not recorded.
    evaluations: list[Evaluation] = attrs.Factory(list)
    is_partial: bool = False

    def sketch(self, name: str) -> Tensor:
        """Return the sketch of a whole parameter, which is the sum of those of its regions."""
        first, *others = self.weights[name].values()
        return sum(others, first)


@attrs.define(kw_only=True)
class History:
    """The snapshots of one Stoke in a run, with what is needed to compare them."""

    model: str
    precision: str
    sizes: dict[str, int]
    snapshots: list[Snapshot] = attrs.Factory(list)
    #: What bears on a comparison: keys of `comparison.CAUSES`, and "unrounded".
    traits: set[str] = attrs.Factory(set)
    #: Whether any part of the forward is in 16 bits.
    has_16_bits: bool = False
    #: Whether all ranks take rank 0's buffers after each update.
    shares_buffers: bool = True

    @property
    def updates(self) -> int:
        """How many updates were recorded. The first snapshot precedes them all."""
        return len(self.snapshots) - 1


@attrs.define(kw_only=True)
class Record:
    """What one rank saw, or all ranks of a run together."""

    histories: list[History] = attrs.Factory(list)
    #: The checkpoint calls that were kept from the user's files.
    withheld: set[str] = attrs.Factory(set)
    peak_bytes: int = 0
    #: What the number of ranks must be a multiple of, for the cuts of all its Stokes.
    group_size: int = 1
    #: Whether the script came to its own end.
    ended: bool = False
    error: str = ""
    #: The error is a refusal of the settings, before anything started.
    refused: bool = False
    #: The error only follows from another rank's.
    follows: bool = False
    output: str = ""

    def absorb(self, other: "Record") -> None:
        """Add another rank's record. Where both hold the same elements, the lower rank's stand."""
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)
        self.withheld |= other.withheld
        for history, theirs in zip(self.histories, other.histories, strict=False):
            history.traits |= theirs.traits
            for snapshot, part in zip(history.snapshots, theirs.snapshots, strict=False):
                snapshot.data = snapshot.data + part.data
                snapshot.evaluations += part.evaluations
                snapshot.is_partial |= part.is_partial
                for name, values in part.buffers.items():
                    snapshot.buffers.setdefault(name, []).extend(values)
                for name, regions in part.weights.items():
                    snapshot.weights[name] = regions | snapshot.weights.get(name, {})
                for name, counts in part.noisy.items():
                    snapshot.noisy[name] = counts | snapshot.noisy.get(name, {})
