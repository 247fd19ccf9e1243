"""Writing a checkpoint so that it exists whole, or not at all."""

import contextlib
import datetime
import json
import time
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import attrs
import safetensors.torch
import torch
from torch import Tensor

from stoke_like.checkpoint import catalog
from stoke_like.checkpoint.manifest import MANIFEST, Manifest, fingerprint
from stoke_like.checkpoint.snapshot import Share
from stoke_like.checkpoint.storage import Folder, in_parallel
from stoke_like.checkpoint.together import on_all, on_main
from stoke_like.errors import CheckpointError, StokeWarning
from stoke_like.runtime.communicator import Communicator

# Files in flight are the only extra memory, so they are a small part of a rank's share.
_FILES_PER_RANK = 32
_SMALLEST_FILE, _LARGEST_FILE = 2**21, 2**27
_SECONDS_TO_APPEAR = 5.0

Part = list[tuple[str, int, Tensor]]


@attrs.frozen
class Target:
    root: Folder
    tag: str
    series: str
    keep: int | None
    save: str = attrs.Factory(lambda: uuid.uuid4().hex[:12])

    @property
    def folder(self) -> Folder:
        return self.root / self.tag


def write(communicator: Communicator, target: Target, share: Share) -> None:
    """Files carry their save's id, so an existing checkpoint is untouched until the manifest,
    which names the new files, replaces its own.
    """
    doing, folder = f"Saving {target.folder}", target.folder
    try:
        on_main(communicator, doing, lambda: _begin(target))
        results = on_all(communicator, doing, lambda: _write_own(communicator.rank, target, share))
    except CheckpointError:
        if communicator.rank == 0:
            # The disk may be full, and these are of no use.
            with contextlib.suppress(Exception):
                catalog.remove_files(folder, only_of=target.save)
        raise
    on_main(communicator, doing, lambda: _commit(target, share, results))


def _begin(target: Target) -> None:
    target.folder.create()
    target.folder.write(f"{target.save}.unfinished", f"series:{target.series}".encode())


def _write_own(rank: int, target: Target, share: Share) -> dict[str, Any]:
    folder, prefix = target.folder, f"{target.save}.rank{rank}"
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not (folder / f"{target.save}.unfinished").exists():
        if time.monotonic() > deadline:
            raise CheckpointError(
                "it does not see the folder that rank 0 made. The hosts do not share this path: "
                "save to a shared file system, or to a URL such as s3://."
            )
        time.sleep(0.1)

    def write_part(item: tuple[str, Part]) -> list[int]:
        name, part = item
        runs = {f"{key}@{start}": _storable(run) for key, start, run in part}
        return _write(folder, name, safetensors.torch.save(runs))

    parts = {f"{prefix}.{n}.safetensors": part for n, part in enumerate(_parts(share.runs))}
    files = dict(zip(parts, in_parallel(write_part, parts.items(), folder.transfers), strict=True))
    files[f"{prefix}.json"] = _write(folder, f"{prefix}.json", json.dumps(share.own).encode())
    folder.sync()
    return {
        "files": files,
        "tensors": share.tensors,
        "optimizer_state": share.optimizer_state,
        "runs": [(k, name, start, len(run)) for name, p in parts.items() for k, start, run in p],
    }


def _storable(run: Tensor) -> Tensor:
    """The library refuses views of one storage, which shards of a flat partition are."""
    on_host = run.cpu().contiguous().view(torch.uint8)
    return torch.from_numpy(on_host.numpy()).view(run.dtype)


def _write(folder: Folder, name: str, data: bytes) -> list[int]:
    folder.write(name, data)
    return fingerprint(data)


def _parts(runs: Part) -> Iterator[Part]:
    total = sum(run.nbytes for _, _, run in runs)
    limit = min(max(total // _FILES_PER_RANK, _SMALLEST_FILE), _LARGEST_FILE)
    part: Part = []
    room = limit
    for key, start, run in runs:
        rest = run.reshape(-1)
        while len(rest):
            piece = rest[: max(1, room // rest.element_size())]
            part.append((key, start, piece))
            start, rest, room = start + len(piece), rest[len(piece) :], room - piece.nbytes
            if room <= 0:
                yield part
                part, room = [], limit
    if part:
        yield part


def _commit(target: Target, share: Share, results: list[dict[str, Any]]) -> None:
    folder, state = target.folder, share.common
    files: dict[str, list[int]] = {}
    state["tensors"], state["optimizer"]["state"] = {}, {}
    for result in results:
        files |= result["files"]
        state["optimizer"]["state"] |= result["optimizer_state"]
        for key, description in result["tensors"].items():
            state["tensors"].setdefault(key, description | {"runs": []})
        for key, *run in result["runs"]:
            state["tensors"][key]["runs"].append(run)
    name = f"{target.save}.state.json"
    files[name] = _write(folder, name, json.dumps(state).encode())
    entries = catalog.survey(target.root)
    manifest = Manifest(
        save=target.save,
        sequence=1 + max((e.manifest.sequence for e in entries if e.manifest), default=0),
        series=target.series,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        summary=state["set_up"] | state["counters"],
        files=files,
    )
    folder.replace(MANIFEST, manifest.to_bytes(), f"{target.save}.manifest")
    try:
        folder.remove(f"{target.save}.unfinished")
        catalog.remove_files(folder, but_of=target.save)
        if target.keep is not None:
            earlier = [entry for entry in entries if entry.tag != target.tag]
            catalog.prune(target.root, earlier, target.series, target.keep)
    except OSError as error:
        message = f"{folder} is saved, but older files could not be deleted: {error}"
        warnings.warn(message, StokeWarning, stacklevel=2)
