"""What one rank contributes to a checkpoint."""

import collections
from typing import Any

import attrs
import torch
from torch import Tensor

from stoke_like.checkpoint.values import dtype_name, encode
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.parallel.regions import Region

#: A stored tensor's key, the start of a span of its flattened elements, and their values.
StoredSpan = tuple[str, int, Tensor]


@attrs.define
class RankSnapshot:
    """The spans of tensors that one rank writes, and its part of `state.json`.

    The tensors are views of the live ones. Call `copy_to_host` before training goes on.
    """

    rank: int = 0
    trainable_only: bool = False
    #: The oldest format that holds what this rank has added.
    format_version: int = 1
    spans: list[StoredSpan] = attrs.Factory(list)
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
        load: collections.Counter[int] = collections.Counter()
        ours = self._written_here[id(table)] = []
        for entry, holders in zip(entries, table.ranks_by_region(entries), strict=True):
            for region, ranks in (holders or {Region(0, 0): [0]}).items():
                writer = min(ranks, key=load.__getitem__)
                load[writer] += region.size
                if writer == self.rank:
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
