"""Reading spans of tensors out of a checkpoint, whatever shards it was written in."""

import abc
import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stoke_like.checkpoint.index import Run
from stoke_like.checkpoint.limits import RANK_BYTES, STATE_BYTES, check_size, parse_json
from stoke_like.checkpoint.manifest import DamagedError, Manifest, damage_named
from stoke_like.checkpoint.storage import Folder, in_parallel
from stoke_like.checkpoint.tensor_files import memory_of
from stoke_like.checkpoint.values import decode, dtype_named
from stoke_like.parallel.holders import Progression
from stoke_like.parallel.regions import Region, Span

_STAGE_BYTES = 2**24

#: A tensor's key, the first of its flattened elements that is wanted, and where they go.
Read = tuple[str, int, Tensor]


class Source(abc.ABC):
    """Something that can be loaded from: a checkpoint, or a file of another format."""

    #: In the form of `state.json`, with only the keys that the source knows.
    state: dict[str, Any]

    @abc.abstractmethod
    def fill(self, requests: Sequence[Read]) -> None:
        """Copy the requested elements into each destination, which must be contiguous."""

    def fill_regions(self, requests: Sequence[tuple[str, Region, Tensor]]) -> None:
        """Like `fill`, for regions of the stored tensors.

        A scattered region would take a read for each row. So its rows are read whole, a few
        megabytes at a time, and its columns are picked from those.
        """
        self.fill(
            [
                (key, start, part)
                for key, region, destination in requests
                if not region.is_scattered
                for start, part in region.split(destination)
            ]
        )
        reads: list[Read] = []
        picks: list[tuple[Region, Tensor]] = []

        def read_and_pick() -> None:
            self.fill(reads)
            for (_, start, stage), (part, values) in zip(reads, picks, strict=True):
                values.copy_(part.read(stage, start))
            reads.clear()
            picks.clear()

        for key, region, destination in requests:
            first, size = region.bounds() if region.is_scattered else (0, 0)
            step = _STAGE_BYTES // destination.element_size()
            for start in range(first, first + size, step):
                span = Span(start, min(step, first + size - start))
                if sum(stage.numel() for _, _, stage in reads) + span.size > step:
                    read_and_pick()
                place, part = region.clip(span)
                # Zeros, because a gradient may have gaps.
                reads.append((key, start, destination.new_zeros(span.size, device="cpu")))
                picks.append((part, destination.view(-1)[place]))
        if reads:
            read_and_pick()

    def rank_state(self, rank: int) -> dict[str, Any] | None:
        """What that rank saved of its own, or None if the source has no such rank."""
        return None

    def tensor(self, key: str) -> Tensor:
        """A whole stored tensor, on the CPU."""
        description = self.state["tensors"][key]
        dtype = dtype_named(description["dtype"])
        whole = torch.empty(description["shape"], dtype=dtype, device="cpu")
        self.fill([(key, 0, whole)])
        return whole

    def value(self, encoded: Any, notes: list[str] | None = None) -> Any:
        """Decode a value of `state`, with the tensors that it refers to. `notes` is `decode`'s."""
        return decode(encoded, self.tensor, notes)


class Stored(Source):
    """A checkpoint in our own format. Tensors are trusted, so `verify` comes before `fill`.

    Two passes cost less than they seem: the first keeps nothing, so damage is found before the
    run changes, and the second reads from the page cache straight into the live tensors.
    """

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.state = self._json(f"{manifest.save}.state.json", STATE_BYTES)
        self._rank_files: dict[int, dict[str, Any]] = {}

    def verify(self, names: Sequence[str]) -> None:
        """Raise `DamagedError` unless these files match their checksums."""

        def check(name: str) -> None:
            self.manifest.check(self.folder, name, self.folder.stream(name))

        in_parallel(check, names, self.folder.transfers)

    def share_of_files(self, rank: int, world_size: int) -> list[str]:
        """The files that this rank verifies.

        Files are listed by rank, so at the same world size these are the ones that it will read.
        """
        total, before, mine = sum(size for size, _ in self.manifest.files.values()) + 1, 0, []
        for name, (size, _) in self.manifest.files.items():
            if (before + size // 2) * world_size // total == rank:
                mine.append(name)
            before += size
        return mine

    def files_of(self, keys: Iterable[str]) -> list[str]:
        """The files that hold any element of these tensors."""
        wanted = [(key, Span(0, math.prod(self.state["tensors"][key]["shape"]))) for key in keys]
        return sorted({run[0] for runs in self._runs(wanted) for run in runs})

    def rank_state(self, rank: int) -> dict[str, Any] | None:
        if self._name_of(rank) not in self.manifest.files:
            return None
        own = {key: value for key, value in self._rank_file(rank).items() if key != "runs"}
        state: dict[str, Any] = self.value(own)
        return state

    def fill(self, requests: Sequence[Read]) -> None:
        reads: dict[str, list[tuple[int, torch.dtype, Tensor]]] = collections.defaultdict(list)
        found = self._runs([(key, Span(start, to.numel())) for key, start, to in requests])
        for (key, start, destination), runs in zip(requests, found, strict=True):
            flat, stored = destination.data.view(-1), self.state["tensors"][key]
            dtype, end = dtype_named(stored["dtype"]), start + flat.numel()
            for name, offset, span_start, size in runs:
                first, last = max(start, span_start), min(end, span_start + size)
                if first < last:
                    offset += (first - span_start) * dtype.itemsize
                    is_all = last - first == end - start
                    part = flat if is_all else flat[first - start : last - start]
                    reads[name].append((offset, dtype, part))
        in_parallel(lambda name: self._read(name, reads[name]), reads, self.folder.transfers)

    def _runs(self, wanted: Sequence[tuple[str, Span]]) -> list[list[Run]]:
        """For each span of a tensor, runs that cover it.

        Of a divided index, only the files of the ranks that wrote these elements are read.
        """
        tensors = self.state["tensors"]
        writers = [
            {r for p in tensors[key].get("writers", ()) for r, _ in Progression(*p).within(span)}
            for key, span in wanted
        ]
        unread = set().union(*writers) - self._rank_files.keys()
        in_parallel(self._rank_file, sorted(unread), self.folder.transfers)
        return [
            tensors[key].get("runs")
            or [run for rank in ranks for run in self._rank_files[rank]["runs"][key]]
            for (key, _), ranks in zip(wanted, writers, strict=True)
        ]

    def _name_of(self, rank: int) -> str:
        return f"{self.manifest.save}.rank{rank}.json"

    def _rank_file(self, rank: int) -> dict[str, Any]:
        if rank not in self._rank_files:
            if (name := self._name_of(rank)) not in self.manifest.files:
                raise DamagedError(f"{self.folder / name} is missing from the manifest.")
            self._rank_files[rank] = self._json(name, RANK_BYTES)
        return self._rank_files[rank]

    def _read(self, name: str, reads: list[tuple[int, torch.dtype, Tensor]]) -> None:
        places, staged = [], []
        for offset, dtype, part in reads:
            stage = part
            if not (part.is_cpu and part.dtype == dtype and part.stride() == (1,)):
                stage = torch.empty(len(part), dtype=dtype, device="cpu")
                staged.append((part, stage))
            places.append((offset, memory_of(stage)))
        with damage_named(self.folder, name):
            self.folder.read_into(name, places)
        for part, stage in staged:
            part.copy_(stage)

    def _json(self, name: str, limit: int) -> Any:
        file = self.folder / name
        with damage_named(self.folder, name):
            size = self.folder.size(name)
            self.manifest.check_size(self.folder, name, size)
            check_size(file, size, limit)
            data = self.folder.read(name)
            self.manifest.check(self.folder, name, [data])
            try:
                return parse_json(file, data)
            except ValueError as error:
                raise DamagedError(f"{file} is damaged: it is no JSON.") from error
