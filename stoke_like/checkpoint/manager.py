"""`save`, `load` and `resume`, as all ranks go through them together."""

import contextlib
import os
import re
import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from stoke_like.checkpoint import inventory, writing
from stoke_like.checkpoint.background import BackgroundSaves
from stoke_like.checkpoint.collective_steps import run_everywhere, run_on_main
from stoke_like.checkpoint.downloads import Location
from stoke_like.checkpoint.foreign import ForeignFile
from stoke_like.checkpoint.inventory import FolderEntry
from stoke_like.checkpoint.limits import LimitError, check_value
from stoke_like.checkpoint.lineage import RunHistory
from stoke_like.checkpoint.manifest import MANIFEST, DamagedError, Manifest, NewerFormatError
from stoke_like.checkpoint.parts.base import Loading, LoadOptions, Saved
from stoke_like.checkpoint.reading import Source, Stored
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.checkpoint.storage import Folder, open_folder
from stoke_like.errors import CheckpointError, StokeWarning
from stoke_like.model.state_keys import StateKeys
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.status import StokeStatus
from stoke_like.training.update import NO_SIGNALS, Signal, StepResult, UpdateHook
from stoke_like.weights.reading import with_whole_values

_ONLY_WEIGHTS = (
    "It is no checkpoint, but only weights, such as an earlier run's export: it has no optimizer, "
    "steps or place in the data. To start from them on purpose, call load. To start from "
    "scratch, move them away."
)


class NoCheckpointError(CheckpointError, FileNotFoundError):
    """There is no checkpoint where one was asked for."""


@attrs.frozen
class Loaded:
    """Where a load found its checkpoint, and the script's own values in it."""

    where: str
    extras: Any


@attrs.frozen
class SaveOptions:
    """The arguments of `Stoke.save` that say how to save. They are checked here."""

    name: str | None = None
    extension: str = ""
    create_directory: bool = True
    keep: int | None = None
    blocking: bool = True
    trainable_only: bool = False

    def __attrs_post_init__(self) -> None:
        name, extension, keep = self.name, self.extension, self.keep
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep must be 1 or more, or None to keep all; got {keep!r}.")
        if re.search(r"[/\\\0]", f"{name}{extension}"):
            raise ValueError(f"name and extension cannot hold a slash: {name!r}, {extension!r}.")


class Checkpoints(UpdateHook):
    """Saves and loads the `parts` of one run, with all ranks going through each step together.

    As a hook of the update, it raises the error of a failed background save on all ranks at once.
    """

    def __init__(
        self,
        parts: Sequence[Saved],
        status: StokeStatus,
        mesh: Mesh,
        table: ParameterTable,
        keys: StateKeys,
    ) -> None:
        self._parts = parts
        self._status = status
        self._communicator = mesh.world
        self._table = table
        self._keys = keys
        #: Tags whose tensors a load has found damaged. `keep` must not count them.
        self._damaged: set[str] = set()
        self._history = RunHistory()
        self._background = BackgroundSaves(mesh)

    def signals(self) -> frozenset[Signal]:
        return frozenset({Signal.SAVE_FAILED}) if self._background.failed else NO_SIGNALS

    def after_update(self, result: StepResult, signals: frozenset[Signal]) -> None:
        if signals and Signal.SAVE_FAILED in signals:
            self.wait()

    def wait(self) -> None:
        """Wait for the background save, if there is one, and raise its error."""
        self._background.wait()

    def save(
        self,
        path: Location,
        backward_steps: int,
        extras: Any,
        options: SaveOptions,
        announce: Callable[[str], None] = lambda message: None,
    ) -> str:
        """Write a checkpoint into the folder `path`, or start doing so. Returns its tag.

        `announce` is told of each checkpoint that `keep` deletes.
        """
        communicator = self._communicator
        # What is beyond the limits cannot be walked. It is refused below, on all ranks together.
        with contextlib.suppress(LimitError):
            check_value(extras, "extras")
            extras = with_whole_values(extras)
        self.wait()
        root, doing = self._agreed_folder(path), f"Saving to {path}"
        if not options.create_directory and not run_on_main(communicator, doing, root.exists):
            raise NoCheckpointError(f"{root} does not exist, and create_directory is False.")
        target = self._agreed_target(root, backward_steps, options)
        is_cut = self._status.tensor_parallel > 1
        snapshot = RankSnapshot(communicator.rank, options.trainable_only, is_cut)
        for part in self._parts:
            part.prepare(snapshot)

        def collect() -> None:
            for part in self._parts:
                part.collect(snapshot)
            if communicator.rank == 0:
                snapshot.common["set_up"] = self._set_up()
                snapshot.common["extras"] = snapshot.encode(extras, "extras")
            if not options.blocking:
                snapshot.copy_to_host()

        def write(ranks: Communicator) -> None:
            outcome = writing.write(ranks, target, snapshot)
            for folder in outcome.deleted:
                announce(f"Deleted {folder} (keep={options.keep})")
            self._report(outcome.warnings)

        run_everywhere(communicator, doing, collect)
        if options.blocking:
            write(communicator)
        else:
            self._background.start(write)
        return target.tag

    def _agreed_target(self, root: Folder, steps: int, options: SaveOptions) -> writing.Target:
        """Where to write, with the names and the id that rank 0 has chosen."""
        name, extension = options.name, options.extension
        tag = f"stoke-{uuid.uuid4().hex[:8] if name is None else name}-backward-step-{steps}"
        tag += f".{extension.lstrip('.')}" if extension else ""
        series = re.sub(r"\d+(\.\d+)?", "#", str(name or ""))
        tag, series, save = self._communicator.broadcast((tag, series, uuid.uuid4().hex[:12]))
        self._damaged.discard(tag)
        damaged = frozenset(self._damaged)
        return writing.Target(root, tag, series, options.keep, damaged, save, self._history)

    def _set_up(self) -> dict[str, Any]:
        status = self._status
        return {
            "backend": status.backend,
            "precision": status.precision,
            "device": self._communicator.device.type,
            "world_size": status.world_size,
            "tensor_parallel": status.tensor_parallel,
            "context_parallel": status.context_parallel,
            "batch_size": status.batch_size,
            "grad_accum": status.grad_accum,
        }

    def load(self, path: Location, tag: str | None, options: LoadOptions) -> Loaded:
        """Like `load_if_any`, but raise where there is no checkpoint."""
        loaded = self._load(path, tag, options, resuming=False)
        if loaded is None:
            raise NoCheckpointError(f"There is no checkpoint in {open_folder(path) / (tag or '')}.")
        return loaded

    def load_if_any(self, path: Location, tag: str | None, options: LoadOptions) -> Loaded | None:
        """Load `path/tag`, or else the newest checkpoint in `path` that is not damaged.

        `path` may also be a checkpoint itself, an export, or a file of weights.
        """
        return self._load(path, tag, options, resuming=True)

    def _load(
        self, path: Location, tag: str | None, options: LoadOptions, *, resuming: bool
    ) -> Loaded | None:
        self.wait()
        root = self._agreed_folder(path)
        if tag is not None:
            root /= run_on_main(
                self._communicator, f"Loading {root / tag}", lambda: _named(root, tag)
            )
        entries, beside = run_on_main(
            self._communicator, f"Searching {root}", lambda: _search(root), _without_files
        )
        self._history.found_torn(save for entry in beside for save in entry.torn)
        passed = []
        for place, entry in enumerate(entries):
            if entry.condition == "newer":
                raise NewerFormatError(entry.problem)
            try:
                if entry.problem:
                    raise DamagedError(entry.problem)
                loading = self._restore(root / entry.tag, entry, options)
            except DamagedError as error:
                if not entry.tag:
                    raise
                passed.append(str(error))
                if entry.manifest is not None:
                    self._damaged.add(entry.tag)
                continue
            self._report([f"Passed over: {problem}" for problem in passed])
            if entry.manifest is not None:
                doubt = inventory.doubt(root, entries[place:])
                others = inventory.manifests_of(beside)
                self._history.go_on_from(entry.manifest, others, in_doubt=doubt is not None)
                loading.notes += [f"{doubt} keep deletes none that is there now."] if doubt else []
            else:
                self._history.start_over()
                if resuming and "counters" not in loading.state:
                    loading.notes.append(_ONLY_WEIGHTS)
            self._report([f"Loaded {root / entry.tag}. {note}" for note in loading.notes])
            return Loaded(str(root / entry.tag), loading.extras)
        if any(entry.condition != "unfinished" for entry in entries):
            raise DamagedError(
                f"Every checkpoint in {root} is damaged. To start from scratch, move them away. "
                + " ".join(passed)
            )
        self._report([f"Passed over: {problem}" for problem in passed])
        return None

    def _restore(self, place: Folder, entry: FolderEntry, options: LoadOptions) -> Loading:
        """Load one checkpoint. All checks come before the first change."""
        communicator, doing = self._communicator, f"Loading {place}"
        sources: list[Source] = []
        loadings: list[Loading] = []

        def examine() -> None:
            manifest = _as_seen_here(place, entry.manifest) if communicator.rank else entry.manifest
            if manifest is None:
                sources.append(ForeignFile(place, self._table, self._keys))
            else:
                sources.append(stored := Stored(place, manifest))
                stored.verify(stored.share_of_files(communicator.rank, communicator.size))

        def check() -> None:
            (source,) = sources
            notes: list[str] = []
            extras = source.value(source.state.get("extras"), None if options.strict else notes)
            loadings.append(Loading(source, options, extras, notes))
            for part in self._parts:
                part.check(loadings[0])

        def read() -> None:
            for part in self._parts:
                part.request(loading)
            loading.read()

        run_everywhere(communicator, doing, examine)
        run_everywhere(communicator, doing, check)
        (loading,) = loadings
        for part in self._parts:
            part.attempt(loading, doing)
        for part in self._parts:
            part.clear()
        try:
            run_everywhere(communicator, doing, read)
        except DamagedError as error:
            raise CheckpointError(f"{error} It changed while it was read; load again.") from error
        for part in self._parts:
            part.finish(loading)
        loading.notes += loading.state.get("notes", [])
        return loading

    def _agreed_folder(self, path: Location) -> Folder:
        def check() -> list[str]:
            open_folder(path)
            return [os.fspath(path)]

        given = run_everywhere(
            self._communicator, f"Opening {path}", check, lambda a, b: sorted({*a, *b})[:3]
        )
        if len(given) > 1:
            raise CheckpointError(
                f"The ranks were given different paths: {', '.join(given)}. All "
                f"use one; share rank 0's with s.broadcast(path)."
            )
        return open_folder(path)

    def _report(self, notes: list[str]) -> None:
        for note in notes if self._communicator.rank == 0 else ():
            warnings.warn(note, StokeWarning, stacklevel=5)


def _search(root: Folder) -> tuple[list[FolderEntry], list[FolderEntry]]:
    """Return what to try loading, and the checkpoints that the run then comes after."""
    entries = inventory.search(root)
    chosen = bool(entries and entries[0].manifest and not entries[0].tag)
    return entries, inventory.beside(root) if chosen else entries


def _without_files(found: tuple[list[FolderEntry], ...]) -> tuple[list[FolderEntry], ...]:
    """What the other ranks are told of a search. Each reads the files of the one that it loads."""

    def brief(entry: FolderEntry) -> FolderEntry:
        manifest = entry.manifest and attrs.evolve(entry.manifest, files={})
        return attrs.evolve(entry, manifest=manifest)

    return tuple([*map(brief, entries)] for entries in found)


def _named(root: Folder, tag: str) -> str:
    # Under DeepSpeed, Stoke 0.2's tags had no extension.
    for name in (tag, f"{tag}.pt"):
        if (root / name).exists():
            return name
    found = ", ".join(entry.tag for entry in inventory.survey(root)[:5]) or "none"
    raise NoCheckpointError(f"it does not exist. The checkpoints there: {found}.")


def _as_seen_here(place: Folder, manifest: Manifest | None) -> Manifest | None:
    """Read the manifest that rank 0 has found. Two hosts may each have a checkpoint of one name."""
    if manifest is None:
        if place.exists():
            return None
    elif (place / MANIFEST).exists() and (own := Manifest.read(place)).save == manifest.save:
        return own
    raise CheckpointError(
        "this rank does not see what rank 0 sees. The hosts do not share this path."
    )
