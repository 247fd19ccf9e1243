"""Reading runs of tensors out of a checkpoint, whatever shards it was written in."""

import abc
import collections
import json
from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from stoke_like.checkpoint.manifest import Manifest
from stoke_like.checkpoint.storage import Folder, in_parallel
from stoke_like.checkpoint.values import decode, dtype_named

#: A tensor's key, the first of its flattened elements that is wanted, and where they go.
Request = tuple[str, int, Tensor]


class Source(abc.ABC):
    """`state` has the form of `state.json`, with only the keys that the source knows."""

    state: dict[str, Any]

    @abc.abstractmethod
    def fill(self, requests: Sequence[Request]) -> None:
        """Each destination is contiguous."""

    def rank_state(self, rank: int) -> dict[str, Any] | None:
        return None

    def tensor(self, key: str) -> Tensor:
        description = self.state["tensors"][key]
        dtype = dtype_named(description["dtype"])
        whole = torch.empty(description["shape"], dtype=dtype, device="cpu")
        self.fill([(key, 0, whole)])
        return whole

    def value(self, encoded: Any) -> Any:
        return decode(encoded, self.tensor)


class Stored(Source):
    """A checkpoint in our own format. Every file is checked as it is read."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.state = json.loads(self._read(f"{self.manifest.save}.state.json"))

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Check this rank's share of the files."""
        names = list(self.manifest.files)[rank::world_size]
        in_parallel(lambda name: len(self._read(name)), names, self.folder.transfers)

    def rank_state(self, rank: int) -> dict[str, Any] | None:
        name = f"{self.manifest.save}.rank{rank}.json"
        return self.value(json.loads(self._read(name))) if name in self.manifest.files else None

    def fill(self, requests: Sequence[Request]) -> None:
        copies: dict[str, list[tuple[str, int, Tensor]]] = collections.defaultdict(list)
        for key, start, destination in requests:
            flat = destination.data.view(-1)
            for name, run_start, size in self.state["tensors"][key]["runs"]:
                first, last = max(start, run_start), min(start + len(flat), run_start + size)
                if first < last:
                    part = flat[first - start : last - start]
                    copies[name].append((f"{key}@{run_start}", first - run_start, part))

        def copy_from(name: str) -> None:
            runs = safetensors.torch.load(self._read(name))
            for run, offset, part in copies[name]:
                part.copy_(runs[run][offset : offset + len(part)])

        in_parallel(copy_from, copies, self.folder.transfers)

    def _read(self, name: str) -> bytes:
        return self.manifest.read_file(self.folder, name)
