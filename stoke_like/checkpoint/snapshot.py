"""What one rank contributes to a checkpoint."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from stoke_like.checkpoint.values import dtype_name, encode
from stoke_like.errors import CheckpointError
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.parallel.regions import Region

# A file on its way from an accelerator or to a URL is in memory, so it is a small part of a rank's.
_FILES_PER_RANK = 32
_SMALLEST_FILE, _LARGEST_FILE = 2**21, 2**27
# Among many ranks the parts are small, and the files would be too many. So the smallest grows.
_SMALLEST_PER_RANK, _SMALLEST_AT_MOST = 2**17, 2**25

#: A stored tensor's key, the start of a span of its flattened elements, and their values.
StoredSpan = tuple[str, int, Tensor]
#: The spans that go into one file.
Part = list[StoredSpan]
#: A stored tensor's key, a region of it with a span in every row, and its values as a vector.
Scattered = tuple[str, Region, Tensor]


@attrs.define
class RankSnapshot:
    """The spans of tensors that one rank writes, and its part of `state.json`.

    The tensors are views of the live ones. Call `copy_to_host` before training goes on.
    """

    rank: int = 0
    trainable_only: bool = False
    #: Whether any rank may have `scattered` regions.
    is_cut: bool = False
    #: The oldest format that holds what this rank has added.
    format_version: int = 1
    spans: list[StoredSpan] = attrs.Factory(list)
    #: What the ranks exchange before they write it, so that the index has few spans.
    scattered: list[Scattered] = attrs.Factory(list)
    #: The type and the whole shape of each tensor that has a span here.
    tensors: dict[str, dict[str, Any]] = attrs.Factory(dict)
    optimizer_state: dict[str, Any] = attrs.Factory(dict)
    #: What is the same on all ranks. Rank 0 alone fills it.
    common: dict[str, Any] = attrs.Factory(dict)
    #: The content of this rank's own file.
    own: dict[str, Any] = attrs.Factory(dict)
    _written_here: dict[int, list[ParameterEntry]] = attrs.Factory(dict)

    def assign_writers(self, table: ParameterTable) -> None:
        """Choose one rank to write each region. Ranks that hold the same share the work.

        All ranks call it together. A second call for the same table does nothing.
        """
        if id(table) in self._written_here:
            return
        entries = table.select(trainable_only=self.trainable_only)
        # For each number of copies, a heap of how many elements each copy's ranks write.
        loads: dict[int, list[tuple[int, int]]] = {}
        ours = self._written_here[id(table)] = []
        for entry, copies in zip(entries, table.copies(entries), strict=True):
            if copies not in loads:
                loads[copies] = [(0, copy) for copy in range(copies)]
            load, copy = loads[copies][0]
            heapq.heapreplace(loads[copies], (load + entry.shape.numel(), copy))
            if table.is_of_copy(entry, copy, copies):
                ours.append(entry)

    def written_here(self, table: ParameterTable) -> list[ParameterEntry]:
        """The entries whose shard `assign_writers` gave to this rank."""
        return self._written_here[id(table)]

    def require_format(self, version: int) -> None:
        """Record that a reader of an older format would miss or misread something here."""
        self.format_version = max(self.format_version, version)

    def add(self, key: str, shape: torch.Size, region: Region, values: Tensor) -> str:
        """Add a region of the tensor `key`, whose whole has `shape`. Returns the key."""
        self.tensors[key] = {"dtype": dtype_name(values.dtype), "shape": list(shape)}
        if region.is_scattered:
            self.scattered.append((key, region, values.detach().reshape(-1)))
        else:
            self.spans += [(key, start, part) for start, part in region.split(values.detach())]
        return key

    def add_whole(self, key: str, tensor: Tensor) -> str:
        """Add a tensor that this rank holds alone. Returns the key."""
        return self.add(key, tensor.shape, Region(0, tensor.numel()), tensor)

    def encode(self, value: Any, where: str) -> Any:
        """`value` as JSON, with its large tensors added here. `where` names it in errors."""

        def store(tensor: Tensor) -> str:
            return self.add_whole(f"value/{self.rank}/{len(self.spans)}", tensor)

        return encode(value, where, store, self.require_format)

    def copy_to_host(self) -> None:
        """Copy the tensors, so that training may change the live ones."""
        self.spans = [
            (key, start, values.to("cpu", copy=True, memory_format=torch.contiguous_format))
            for key, start, values in self.spans
        ]
        self.scattered = [
            (key, region, values.to("cpu", copy=True)) for key, region, values in self.scattered
        ]


def in_files(spans: list[StoredSpan], world_size: int = 1) -> Iterator[Part]:
    """Deal one rank's spans out to its files, cutting those that do not fit."""
    total = sum(span.nbytes for _, _, span in spans)
    smallest = min(max(world_size * _SMALLEST_PER_RANK, _SMALLEST_FILE), _SMALLEST_AT_MOST)
    limit = min(max(total // _FILES_PER_RANK, smallest), _LARGEST_FILE)
    part: Part = []
    room = limit
    for key, start, span in spans:
        rest = span if span.dim() == 1 else span.reshape(-1)
        if 0 < (size := rest.nbytes) < room:
            part.append((key, start, rest))
            room -= size
            continue
        while len(rest):
            piece = rest[: max(1, room // rest.element_size())]
            part.append((key, start, piece))
            start, rest, room = start + len(piece), rest[len(piece) :], room - piece.nbytes
            if room <= 0:
                yield part
                part, room = [], limit
    if part:
        yield part


def check_complete(key: str, held: int, shape: Sequence[int]) -> None:
    """Refuse a tensor with a gap, which would load as whatever was in memory.

    A gradient may have gaps, since they load as zeros.
    """
    if held != (size := math.prod(shape)) and not key.startswith("gradient/"):
        raise CheckpointError(f"the ranks hold {held} of the {size} elements of {key}.")
