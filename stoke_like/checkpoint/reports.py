"""What the command line says of a checkpoint, as JSON values."""

import math
from typing import Any

from stoke_like.checkpoint.inventory import FolderEntry
from stoke_like.checkpoint.manifest import DamagedError
from stoke_like.checkpoint.reading import Stored
from stoke_like.checkpoint.storage import Folder, in_parallel, printable

_LONGEST_VALUE = 200


def summary(root: Folder, entry: FolderEntry) -> dict[str, Any]:
    """Describe a checkpoint from its manifest alone, for `checkpoint list`."""
    folder, manifest = root / entry.tag, entry.manifest
    report = {
        "tag": printable(folder.path.rpartition("/")[2]),
        "path": str(folder),
        "condition": entry.condition,
        "problems": [entry.problem] if entry.problem else [],
    }
    if manifest is None:
        return report
    size = sum(size for size, _ in manifest.files.values())
    return report | {"created": manifest.created, "bytes": size} | manifest.summary


def verified(root: Folder, entry: FolderEntry) -> dict[str, Any]:
    """Describe a checkpoint after checking every byte, for `checkpoint verify`.

    It names every damaged file, where a load stops at the first.
    """
    folder, manifest, report = root / entry.tag, entry.manifest, summary(root, entry)
    if manifest is None:
        return report

    def problem(name: str) -> str | None:
        try:
            manifest.check(folder, name, folder.stream(name))
        except DamagedError as error:
            return str(error)
        return None

    problems = list(filter(None, in_parallel(problem, manifest.files, folder.transfers)))
    return report | {"condition": "damaged" if problems else "whole", "problems": problems}


def details(root: Folder, entry: FolderEntry, *, with_tensors: bool) -> dict[str, Any]:
    """Describe the training state in a whole checkpoint, for `checkpoint inspect`.

    `with_tensors` adds the type and shape of each of the model's tensors.
    """
    assert entry.manifest is not None
    state = Stored(root / entry.tag, entry.manifest).state
    tensors, loaders = state["tensors"], state["data"]["loaders"]
    optimizer = state.get("optimizer", {"class": None, "groups": []})
    report = summary(root, entry) | {
        "format_version": entry.manifest.format_version,
        "files": len(entry.manifest.files),
        "model_elements": sum(math.prod(tensors[k]["shape"]) for k in set(state["model"].values())),
        "trainable_only": state["trainable_only"],
        "optimizer": optimizer["class"],
        "learning_rates": [_brief(g["options"].get("lr")) for g in optimizer["groups"]],
        "scheduler": state["scheduler"] and state["scheduler"]["class"],
        "averages": [{"updates": average["updates"]} for average in state.get("averages", [])],
        "loss_scales": [scale["scale"] for scale in state["loss_scales"]],
        "samples_into_window": state["window"]["samples"],
        "loaders": [
            {"dataset": loader["dataset"]} | {k: loader["state"][k] for k in ("epoch", "position")}
            for loader in loaders
        ],
        "extras": _brief(state["extras"]),
    }
    forms = {
        key: {"dtype": tensors[stored]["dtype"], "shape": tensors[stored]["shape"]}
        for key, stored in state["model"].items()
    }
    return report | ({"tensors": forms} if with_tensors else {})


def _brief(encoded: Any) -> Any:
    """An encoded value, with a word in place of whatever is long or no JSON."""
    if isinstance(encoded, dict) and "$" not in encoded:
        return {key: _brief(item) for key, item in encoded.items()}
    if isinstance(encoded, dict) and "class" in encoded:
        return f"<{encoded['class'].rpartition(':')[2]}>"
    if isinstance(encoded, dict):
        return f"<{encoded['$'].removeprefix('stored_')}>"
    if len(str(encoded)) > _LONGEST_VALUE:
        return f"<{type(encoded).__name__}>"
    return [_brief(item) for item in encoded] if isinstance(encoded, list) else encoded
