"""The checkpoints in a folder: finding them, and deleting what is ours and no longer wanted."""

import attrs

from stoke_like.checkpoint.manifest import (
    MANIFEST,
    OWN_FILE,
    DamagedError,
    Manifest,
    NewerFormatError,
)
from stoke_like.checkpoint.storage import Folder, in_parallel


@attrs.frozen
class Entry:
    """`condition` is "whole" (by its manifest), "damaged", "newer" or "unfinished"."""

    tag: str
    condition: str
    manifest: Manifest | None = None
    problem: str = ""


def examine(root: Folder, tag: str) -> Entry | None:
    """None for what is not ours."""
    folder = root / tag
    try:
        names = folder.names()
    except PermissionError:
        if tag.startswith("stoke-"):
            raise
        return None
    own = [name for name in names if OWN_FILE.fullmatch(name)]
    if not own and not (MANIFEST in names and _may_be_ours(folder, tag)):
        return None
    if MANIFEST not in names and any(name.endswith(".unfinished") for name in own):
        return Entry(tag, "unfinished", problem=f"{folder} is torn: its save did not finish.")
    try:
        return Entry(tag, "whole", Manifest.read(folder))
    except DamagedError as error:
        return Entry(tag, "damaged", problem=str(error))
    except NewerFormatError as error:
        return Entry(tag, "newer", problem=str(error))


def _may_be_ours(folder: Folder, tag: str) -> bool:
    return tag.startswith("stoke-") or b'"format": "stoke_like"' in folder.read(MANIFEST)


def survey(root: Folder) -> list[Entry]:
    """Those of unknown age first, then the whole ones from the newest on."""
    found = in_parallel(lambda tag: examine(root, tag), root.names(), 2 * root.transfers)
    return sorted(
        filter(None, found),
        key=lambda e: (0, 0, "") if e.manifest is None else (-1, e.manifest.sequence, e.tag),
        reverse=True,
    )


def remove_files(folder: Folder, but_of: str | None = None, only_of: str | None = None) -> None:
    """Our files, chosen by the save that wrote them. Markers go last, so that a kill in between
    leaves something that is known to be torn.
    """
    matches = [match for name in folder.names() if (match := OWN_FILE.fullmatch(name))]
    names = [m[0] for m in matches if m["save"] != but_of and only_of in (None, m["save"])]
    for markers in (False, True):
        chosen = [name for name in names if name.endswith(".unfinished") == markers]
        in_parallel(folder.remove, chosen, folder.transfers)
    folder.remove_if_empty()


def prune(root: Folder, earlier: list[Entry], series: str, keep: int) -> None:
    """After a save, which counts as one of `keep`. Damaged ones stay, for a person to look at."""
    same = [(e.tag, e.manifest.save) for e in earlier if e.manifest and e.manifest.series == series]
    for tag, save in same[keep - 1 :]:
        (root / tag).write(f"{save}.unfinished", b"")
        (root / tag).remove(MANIFEST)
        remove_files(root / tag)
    for entry in earlier:
        if entry.condition == "unfinished" and _series_of(root / entry.tag) in (series, None):
            remove_files(root / entry.tag)


def _series_of(torn: Folder) -> str | None:
    """Another series may be another Stoke's, and still being written."""
    marks = [torn.read(name) for name in torn.names() if name.endswith(".unfinished")]
    return next((mark.decode().removeprefix("series:") for mark in marks if mark), None)
