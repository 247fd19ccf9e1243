"""Deleting checkpoints and parts of them, so that a kill at any point leaves a known condition."""

import os
from collections.abc import Iterator, Sequence

from stoke_like.checkpoint.inventory import MARKER, FolderEntry
from stoke_like.checkpoint.lineage import RunHistory
from stoke_like.checkpoint.manifest import MANIFEST, OWN_FILE, Manifest
from stoke_like.checkpoint.storage import Folder

_MARKER_BYTES = 2**12


def mark(folder: Folder, save: str, series: str, leg: str) -> None:
    """Write the marker which says that this save's files are no checkpoint without a manifest."""
    folder.write(save + MARKER, os.fsencode(f"series:{series}\nleg:{leg}"))
    folder.sync()


def is_marked(folder: Folder, save: str) -> bool:
    """Whether this process sees the marker of `save` in `folder`."""
    return (folder / (save + MARKER)).exists()


def unmark(folder: Folder, save: str) -> None:
    """Delete the marker of `save`, once its manifest is in place."""
    folder.remove(save + MARKER)


def remove_files(folder: Folder, but_of: str | None = None, only_of: str | None = None) -> None:
    """Delete our files in `folder`: all, all `but_of` one save, or `only_of` one save.

    Markers go last, so that a kill in between leaves something that is known to be torn. The folder
    goes too if it is then empty.
    """
    matches = [match for name in folder.names() if (match := OWN_FILE.fullmatch(name))]
    names = [m[0] for m in matches if m["save"] != but_of and only_of in (None, m["save"])]
    for markers in (False, True):
        folder.remove_all([name for name in names if name.endswith(MARKER) == markers])
    folder.remove_if_empty()


def prune(
    root: Folder, new: Manifest, beside: Sequence[FolderEntry], history: RunHistory, keep: int
) -> Iterator[Folder]:
    """Delete this run's oldest checkpoints of the series of `new`, and its torn saves.

    `new` counts as one of `keep`. It yields each folder that it has deleted. What a person has
    renamed, copied or linked is theirs, and one with a damaged manifest stays for them to look at.
    """
    beside = [entry for entry in beside if not (root / entry.tag).is_link()]
    in_place = [e.manifest for e in beside if e.manifest and e.manifest.tag == e.tag]
    surplus = history.surplus(new, in_place, keep)
    history.rotated(root, new, surplus)
    for manifest in surplus:
        folder = root / manifest.tag
        remove_files(folder, but_of=manifest.save)
        mark(folder, manifest.save, new.series, history.leg)
        folder.remove(MANIFEST)
        folder.sync()
        remove_files(folder)
        yield folder
    for entry in (entry for entry in beside if entry.tag != new.tag):
        folder = root / entry.tag
        over = [save for save in entry.torn if _is_over(folder, save, new.series, history)]
        for save in over:
            remove_files(folder, only_of=save)
        if over:
            yield folder


def _is_over(folder: Folder, save: str, series: str, history: RunHistory) -> bool:
    """Whether a torn save is of this series and run. Another's may still be being written."""
    try:
        text = os.fsdecode(folder.read_start(save + MARKER, _MARKER_BYTES))
    except OSError:
        return False
    its_series, _, leg = text.removeprefix("series:").partition("\nleg:")
    return (not text or its_series == series) and history.has_ended(save, leg)
