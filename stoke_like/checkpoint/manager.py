"""`save`, `load` and `resume`, as all ranks go through them together."""

import os
import re
import uuid
import warnings
from typing import Any

import attrs

from stoke_like.checkpoint import catalog, writing
from stoke_like.checkpoint.background import BackgroundSaves
from stoke_like.checkpoint.downloads import local_path
from stoke_like.checkpoint.foreign import ForeignFile
from stoke_like.checkpoint.manifest import MANIFEST, DamagedError, NewerFormatError
from stoke_like.checkpoint.reading import Source, Stored
from stoke_like.checkpoint.restore import Restoration
from stoke_like.checkpoint.snapshot import Share, Training, assign_writers, take_share
from stoke_like.checkpoint.storage import Folder, RemoteFolder, open_folder
from stoke_like.checkpoint.together import on_all, on_main
from stoke_like.errors import CheckpointError, StokeWarning

Location = str | os.PathLike[str]
_STOKES_OWN = re.compile(r"stoke-.*-backward-step-(\d+)\.\w+")


class NoCheckpointError(CheckpointError, FileNotFoundError):
    pass


@attrs.frozen
class Loaded:
    where: str
    extras: Any


class Checkpoints:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._communicator = training.backend.communicator
        self.background = BackgroundSaves(self._communicator)

    def save(
        self,
        path: Location,
        name: str | None,
        extension: str,
        create_directory: bool,
        extras: Any,
        keep: int | None,
        blocking: bool,
        trainable_only: bool,
    ) -> str:
        check_options(name, extension, keep)
        training, communicator = self._training, self._communicator
        self.background.wait()
        root, doing = self._agreed_folder(path), f"Saving to {path}"
        if not create_directory and not on_main(communicator, doing, root.exists):
            raise NoCheckpointError(f"{root} does not exist, and create_directory is False.")
        label = uuid.uuid4().hex[:8] if name is None else name
        tag = f"stoke-{label}-backward-step-{training.window.backward_steps}"
        tag += f".{extension.lstrip('.')}" if extension else ""
        target = writing.Target(root, tag, re.sub(r"\d+(\.\d+)?", "#", str(name or "")), keep)
        tag, series, save = communicator.broadcast((target.tag, target.series, target.save))
        target = attrs.evolve(target, tag=tag, series=series, save=save)
        names, window = assign_writers(training, trainable_only), training.window.state_dict()
        shares: list[Share] = []

        def take() -> None:
            shares.append(take_share(training, names, window, extras, trainable_only))
            if not blocking:
                shares[0].runs = [(k, i, run.to("cpu", copy=True)) for k, i, run in shares[0].runs]

        on_all(communicator, doing, take)
        if blocking:
            writing.write(communicator, target, shares[0])
        else:
            self.background.start(lambda own: writing.write(own, target, shares.pop()))
        return target.tag

    def load(self, path: Location, tag: str | None, strict: bool) -> Loaded:
        loaded = (
            self.load_newest(path, strict) if tag is None else self._load_tag(path, tag, strict)
        )
        if loaded is None:
            raise NoCheckpointError(f"There is no checkpoint in {path}.")
        return loaded

    def _load_tag(self, path: Location, tag: str, strict: bool) -> Loaded:
        self.background.wait()
        root = self._agreed_folder(path)

        def find() -> tuple[str, bool]:
            # Under DeepSpeed, Stoke's tags had no extension.
            for name in (tag, f"{tag}.pt"):
                if (root / name).exists():
                    return name, (root / name).is_file()
            found = ", ".join(entry.tag for entry in catalog.survey(root)[:5]) or "none"
            raise NoCheckpointError(f"it does not exist. The checkpoints there: {found}.")

        name, is_file = on_main(self._communicator, f"Loading {root / tag}", find)
        return self._restore(root / name, is_file, strict)

    def load_newest(self, path: Location, strict: bool) -> Loaded | None:
        """`path` may also be a checkpoint itself, or a file."""
        self.background.wait()
        root = self._agreed_folder(path)
        direct, entries = on_main(self._communicator, f"Searching {root}", lambda: _search(root))
        if direct is not None:
            return self._restore(root / direct if direct else root, not entries, strict)
        damaged, passed = False, []
        for entry in entries:
            if entry.condition == "newer":
                raise NewerFormatError(entry.problem)
            try:
                if entry.condition == "whole":
                    return self._restore(root / entry.tag, False, strict, passed)
                passed.append(entry.problem)
            except DamagedError as error:
                passed.append(str(error))
            damaged |= entry.condition != "unfinished"
        if damaged:
            raise DamagedError(
                f"Every checkpoint in {root} is damaged. To start from scratch, move them away. "
                + " ".join(passed)
            )
        self._report([f"Passed over: {problem}" for problem in passed])
        return None

    def _restore(
        self, place: Folder, is_file: bool, strict: bool, passed: list[str] | None = None
    ) -> Loaded:
        training, communicator, doing = self._training, self._communicator, f"Loading {place}"
        prepared: list[Restoration] = []

        def prepare() -> None:
            if communicator.rank and not place.exists():
                raise CheckpointError(
                    "rank 0 sees it and this rank does not. The hosts do not share this path."
                )
            source: Source
            if is_file:
                remote = isinstance(place, RemoteFolder)
                source = ForeignFile(
                    str(local_path(str(place)) if remote else place), training.layout
                )
            else:
                source = Stored(place)
                source.verify(communicator.rank, communicator.world_size)
            prepared.append(Restoration(training, source, strict))

        on_all(communicator, doing, prepare)
        (restoration,) = prepared
        training.window.discard()
        training.window.count = 0
        try:
            on_all(communicator, doing, restoration.read_tensors)
        except DamagedError as error:
            raise CheckpointError(f"{error} It changed while it was read; load again.") from error
        restoration.finish()
        self._report([f"Passed over: {problem}" for problem in passed or ()])
        self._report([f"Loaded {place}. {note}" for note in restoration.notes])
        return Loaded(str(place), restoration.extras)

    def _agreed_folder(self, path: Location) -> Folder:
        given = on_all(
            self._communicator, f"Opening {path}", lambda: open_folder(path) and str(path)
        )
        if len(set(given)) > 1:
            raise CheckpointError(
                f"The ranks were given different paths: {', '.join(sorted(set(given))[:3])}. All "
                f"use one; share rank 0's with s.broadcast(path)."
            )
        return open_folder(path)

    def _report(self, notes: list[str]) -> None:
        for note in notes if self._communicator.rank == 0 else ():
            warnings.warn(note, StokeWarning, stacklevel=5)


def _search(root: Folder) -> tuple[str | None, list[Any]]:
    """A name within `root` to load directly ("" for itself), or else the checkpoints in it.

    With a direct name, the list is empty for a file.
    """
    if root.is_file():
        return "", []
    names = root.names()
    if catalog.examine(root, ".") if MANIFEST in names else None:
        return "", [MANIFEST]
    entries = catalog.survey(root)
    older = {int(match[1]): name for name in names if (match := _STOKES_OWN.fullmatch(name))}
    older = {step: name for step, name in older.items() if (root / name).is_file()}
    if older and all(entry.condition == "unfinished" for entry in entries):
        return older[max(older)], []
    return None, entries


def check_options(name: str | None, extension: str, keep: int | None) -> None:
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ValueError(f"keep must be 1 or more, or None to keep all; got {keep!r}.")
    if re.search(r"[/\\\0]", f"{name}{extension}"):
        raise ValueError(f"name and extension cannot hold a slash: {name!r}, {extension!r}.")
