"""Writing a checkpoint so that it exists whole, or not at all."""

import contextlib
import datetime
import itertools
import json
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import attrs
import torch

import stoke_like
from stoke_like.checkpoint import inventory, limits, pruning
from stoke_like.checkpoint.collective_steps import nothing, run_everywhere, run_on_main
from stoke_like.checkpoint.index import Census, Index, Run
from stoke_like.checkpoint.lineage import RunHistory
from stoke_like.checkpoint.manifest import MANIFEST, Manifest, size_and_checksum
from stoke_like.checkpoint.regrouping import regroup
from stoke_like.checkpoint.snapshot import Part, RankSnapshot, in_files
from stoke_like.checkpoint.storage import Data, Folder, in_parallel
from stoke_like.checkpoint.tensor_files import lay_out, memory_of
from stoke_like.errors import CheckpointError
from stoke_like.parallel.communicator import Communicator

_SECONDS_TO_APPEAR = 5.0


@attrs.frozen
class Target:
    """Where a save goes, and which older checkpoints it then deletes."""

    root: Folder
    tag: str
    series: str
    keep: int | None
    #: Tags that do not count among those kept.
    damaged: frozenset[str]
    #: The save's id, with which the name of each of its files starts.
    save: str
    history: RunHistory

    @property
    def folder(self) -> Folder:
        """The checkpoint's own folder."""
        return self.root / self.tag


@attrs.define
class Outcome:
    """What the user is to be told of a save that is whole."""

    deleted: list[str] = attrs.Factory(list)
    warnings: list[str] = attrs.Factory(list)


def write(communicator: Communicator, target: Target, snapshot: RankSnapshot) -> Outcome:
    """Write all ranks' snapshots as one checkpoint.

    Files carry their save's id, so an existing checkpoint is untouched until the manifest, which
    names the new files, replaces its own.
    """
    doing, folder = f"Saving {target.folder}", target.folder
    try:
        census = run_everywhere(communicator, doing, lambda: _begin(target, snapshot), Census.merge)
        own = partial(_write_own, communicator, target, snapshot, census.needs_divided_index)
        index = run_everywhere(communicator, doing, own, Index.merge, nothing)
        describe = partial(_describe, target, snapshot, index)
        described = run_on_main(communicator, doing, describe, nothing)
    except CheckpointError:
        if communicator.rank == 0:
            # The disk may be full, and these are of no use.
            with contextlib.suppress(Exception):
                pruning.remove_files(folder, only_of=target.save)
        raise
    # Nothing is removed if this fails: the manifest may have arrived all the same.
    return run_on_main(communicator, doing, lambda: _commit(target, *described))


def _begin(target: Target, snapshot: RankSnapshot) -> Census:
    if snapshot.rank == 0:
        target.folder.create()
        pruning.mark(target.folder, target.save, target.series, target.history.leg)
    return Census.of(snapshot)


def _wait_for_folder(target: Target) -> None:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not pruning.is_marked(target.folder, target.save):
        if time.monotonic() > deadline:
            raise CheckpointError(
                "it does not see the folder that rank 0 made. The hosts do not share this path: "
                "save to a shared file system, or to a URL such as s3://."
            )
        time.sleep(0.1)
        # NFS remembers that a name was absent, until its folder is listed.
        target.root.names()
        target.folder.names()


def _write_own(
    ranks: Communicator, target: Target, snapshot: RankSnapshot, is_divided: bool
) -> Index:
    folder, prefix = target.folder, f"{target.save}.rank{ranks.rank}"
    names = (f"{prefix}.{number}.safetensors" for number in itertools.count())
    written = {}
    with regroup(ranks, snapshot) as regrouped:
        _wait_for_folder(target)
        for part in regrouped:
            name = next(names)
            written[name] = _write_part(folder, name, part)
    parts = {next(names): part for part in in_files(snapshot.spans, ranks.size)}
    results = in_parallel(lambda n: _write_part(folder, n, parts[n]), parts, folder.transfers)
    written |= zip(parts, results, strict=True)
    files = {name: checksum for name, (checksum, _) in written.items()}
    runs: dict[str, list[Run]] = {}
    for _, spans in written.values():
        for key, run in spans:
            runs.setdefault(key, []).append(run)
    own = snapshot.own | ({"runs": runs} if is_divided else {})
    files[f"{prefix}.json"] = _write_json(folder, f"{prefix}.json", own, limits.RANK_BYTES)
    folder.sync()
    return Index.of(snapshot, files, runs, is_divided=is_divided)


def _write_part(folder: Folder, name: str, part: Part) -> tuple[list[int], list[tuple[str, Run]]]:
    spans = {f"{key}@{start}": span for key, start, span in part}
    header, offsets = lay_out({label: (span.dtype, span.shape) for label, span in spans.items()})
    checksum = _write(folder, name, [header, *(memory_of(spans[label]) for label in offsets)])
    return checksum, [
        (k, (name, offsets[f"{k}@{start}"], start, span.numel())) for k, start, span in part
    ]


def _write(folder: Folder, name: str, pieces: list[Data]) -> list[int]:
    folder.write(name, pieces)
    return size_and_checksum(pieces)


def _write_json(folder: Folder, name: str, value: Any, limit: int) -> list[int]:
    data = json.dumps(value, separators=(",", ":")).encode()
    limits.check_size(name, len(data), limit)
    return _write(folder, name, [data])


def _describe(
    target: Target, snapshot: RankSnapshot, index: Index
) -> tuple[Manifest, list[inventory.FolderEntry], Outcome]:
    """Write `state.json`. Returns the manifest, the folder's checkpoints, and any warnings."""
    folder, state = target.folder, snapshot.common
    index.check()
    files, state["tensors"] = index.files, index.tensors
    # A run without an optimizer has no such key.
    state.get("optimizer", {})["state"] = index.optimizer_state
    name = f"{target.save}.state.json"
    files[name] = _write_json(folder, name, state, limits.STATE_BYTES)
    entries = inventory.survey(target.root)
    beside, outcome = inventory.manifests_of(entries), Outcome()
    strays = target.history.strays(target.root, target.series, beside)
    outcome.warnings += _warnings(target, entries, strays)
    sequence, lineage = target.history.add_save(
        target.root, target.tag, target.series, beside, in_doubt=bool(strays)
    )
    versions = {"stoke_like": stoke_like.__version__, "torch": str(torch.__version__)}
    manifest = Manifest(
        format_version=index.format_version,
        save=target.save,
        tag=target.tag,
        sequence=sequence,
        series=target.series,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        summary=state["set_up"] | state["counters"] | versions,
        lineage=lineage,
        files=files,
    )
    limits.check_size(MANIFEST, len(manifest.to_bytes()), limits.MANIFEST_BYTES)
    if not pruning.is_marked(folder, target.save):
        raise CheckpointError("another process deleted its files while they were written.")
    return manifest, entries, outcome


def _warnings(
    target: Target, entries: list[inventory.FolderEntry], strays: list[Manifest]
) -> Iterator[str]:
    if strays:
        yield (
            f"{target.root / strays[0].tag} is of another branch of this run, and was copied here, "
            f"so the order is in doubt. {target.tag} now counts as the newest, and keep deletes "
            f"none of the checkpoints that were here before it."
        )
    for entry in entries:
        replaced = entry.manifest if entry.tag == target.tag else None
        if replaced and not target.history.may_replace(replaced):
            yield (
                f"{target.folder} has replaced another run's checkpoint of the same name and "
                f"step. To keep both, give each run its own name or folder."
            )


def _commit(
    target: Target, manifest: Manifest, entries: list[inventory.FolderEntry], outcome: Outcome
) -> Outcome:
    folder = target.folder
    folder.replace(MANIFEST, manifest.to_bytes(), f"{target.save}.manifest")
    try:
        pruning.unmark(folder, target.save)
        pruning.remove_files(folder, but_of=target.save)
        if target.keep is not None:
            beside = [entry for entry in entries if entry.tag not in target.damaged]
            for gone in pruning.prune(target.root, manifest, beside, target.history, target.keep):
                outcome.deleted.append(str(gone))
    except Exception as error:
        outcome.warnings.append(f"{folder} is saved, but older files could not be deleted: {error}")
    return outcome
