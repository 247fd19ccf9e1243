"""The checkpoints in a folder: finding them among whatever else is there, and their order."""

import re
from collections.abc import Iterable
from typing import Literal

import attrs

from stoke_like.checkpoint.lineage import latest, newest_first
from stoke_like.checkpoint.manifest import (
    MANIFEST,
    OWN_FILE,
    START_BYTES,
    TAG,
    DamagedError,
    Manifest,
    NewerFormatError,
)
from stoke_like.checkpoint.storage import Folder, in_parallel, is_unreadable, printable
from stoke_like.errors import CheckpointError

#: Hugging Face's names for a model's weights, which an export has too.
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MARKER = ".unfinished"
_STOKE_02_FILE = re.compile(r"stoke-.*-backward-step-(\d+)(\.\w+)?")


@attrs.frozen
class FolderEntry:
    """A checkpoint or a foreign file that a search has found, and its condition.

    `tag` is its name, or "" for the searched path itself. "whole" goes by the manifest alone: the
    other files have not been read.
    """

    tag: str
    condition: Literal["whole", "damaged", "newer", "unfinished", "foreign"]
    manifest: Manifest | None = None
    problem: str = ""
    #: The ids of the saves in an unfinished one.
    torn: tuple[str, ...] = ()


def search(path: Folder) -> list[FolderEntry]:
    """Return what `path` is, or else what it holds, in the order in which to try loading."""
    if path.is_file():
        return [FolderEntry("", "foreign")]
    if itself := _examine(path, ""):
        return [itself]
    entries = survey(path)
    if all(entry.condition == "unfinished" for entry in entries) and (name := _foreign_in(path)):
        entries.append(FolderEntry(name, "foreign"))
    return entries


def survey(root: Folder, *, renamed: bool = True) -> list[FolderEntry]:
    """Return the checkpoints in `root`: those of unknown age, then the whole ones, newest first.

    Without `renamed`, only folders that are named like a checkpoint are looked into.
    """
    tags = [name for name in reversed(root.names()) if renamed or TAG.fullmatch(name)]
    found = [*filter(None, in_parallel(lambda t: _examine(root, t), tags, 2 * root.transfers))]
    places = {save: place for place, save in enumerate(newest_first(manifests_of(found)))}
    return sorted(found, key=lambda entry: places[entry.manifest.save] if entry.manifest else -1)


def beside(checkpoint: Folder) -> list[FolderEntry]:
    """Return the checkpoints in the folder that holds `checkpoint`, if that may be listed."""
    try:
        return survey(checkpoint.parent, renamed=False) if checkpoint.parent.path else []
    except Exception:
        # Each store's client has its own error for a listing that it refuses.
        return []


def manifests_of(entries: Iterable[FolderEntry]) -> list[Manifest]:
    """Return the manifests of the whole ones among `entries`."""
    return [entry.manifest for entry in entries if entry.manifest]


def doubt(root: Folder, entries: list[FolderEntry]) -> str | None:
    """Return a warning if the first whole one of `entries` is not known to be the newest."""
    saves = {manifest.save for manifest in latest(manifests_of(entries))}
    if len(saves) < 2:
        return None
    tags = [printable(e.tag) for e in entries if e.manifest and e.manifest.save in saves]
    return (
        f"It is in doubt which checkpoint in {root} is the newest: {tags[0]} counts as that, but "
        f"{', '.join(tags[1:4])} may be later, as they were saved without knowledge of each "
        f"other. To use another, give its own path."
    )


def _examine(root: Folder, tag: str) -> FolderEntry | None:
    """Return the entry for `root / tag`, or None if that is no checkpoint of ours."""
    folder = root / tag
    try:
        names = folder.names()
        # A manifest on its way is never alone, and a user's "202401011200.manifest" looks like one.
        own = (OWN_FILE.fullmatch(name) for name in names if not name.endswith(".manifest"))
        saves = {match["save"] for match in own if match}
        if not saves and not (MANIFEST in names and _may_be_ours(folder, tag)):
            return None
    except OSError as error:
        if not is_unreadable(error) or not tag:
            raise
        problem = f"{folder} cannot be read: {error.strerror or error}."
        return FolderEntry(tag, "damaged", problem=problem) if TAG.fullmatch(tag) else None
    # Files without a marker were part of a whole checkpoint once.
    if MANIFEST not in names and all(save + MARKER in names for save in saves):
        problem = f"{folder} is torn: its save did not finish."
        return FolderEntry(tag, "unfinished", problem=problem, torn=tuple(saves))
    try:
        return FolderEntry(tag, "whole", Manifest.read(folder))
    except DamagedError as error:
        return FolderEntry(tag, "damaged", problem=str(error))
    except NewerFormatError as error:
        return FolderEntry(tag, "newer", problem=str(error))


def _may_be_ours(folder: Folder, tag: str) -> bool:
    if TAG.fullmatch(tag):
        return True
    try:
        return b'"format": "stoke_like"' in folder.read_start(MANIFEST, START_BYTES)
    except OSError as error:
        if not is_unreadable(error):
            raise
        return False


def _foreign_in(root: Folder) -> str | None:
    """Return the name of Stoke 0.2's file with the most steps, or else of exported weights."""
    names = root.names()
    steps = {name: int(match[1]) for name in names if (match := _STOKE_02_FILE.fullmatch(name))}
    for name in sorted(steps, key=steps.__getitem__, reverse=True):
        if (root / name).is_file():
            return name
        if any(inner.endswith("_model_states.pt") for inner in (root / name).names()):
            raise CheckpointError(
                f"{root / name} is a folder of DeepSpeed's own. Turn it into one file with "
                f"DeepSpeed's zero_to_fp32.py, and load that."
            )
    others = ("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.safetensors")
    return next((n for n in (WEIGHTS, INDEX, *others) if n in names and (root / n).is_file()), None)
