"""A cache of remote files on this host's disk."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import overload

from stoke_like.checkpoint.storage import Folder, RemoteFolder, in_parallel, open_folder, retried
from stoke_like.errors import CheckpointError
from stoke_like.runtime.host import cache_folder, lock_file

Location = str | os.PathLike[str]
_DOWNLOADS = 8
_WEB = ("http://", "https://")
# A run that was given an older copy may still open it.
_SECONDS_TO_KEEP_OLDER = 7 * 24 * 3600
# What the various stores call the things that change with a file's content.
_VERSION_KEYS = {"size", "etag", "generation", "md5hash", "content-md5", "digest", "mtime"} | {
    "lastmodified",
    "last_modified",
    "created",
}


@overload
def local_path(urls: Location, *, cache_dir: Location | None = None) -> Path: ...  # type: ignore[overload-overlap]
@overload
def local_path(urls: Iterable[Location], *, cache_dir: Location | None = None) -> list[Path]: ...
def local_path(
    urls: Location | Iterable[Location], *, cache_dir: Location | None = None
) -> Path | list[Path]:
    """Return the path of a local copy of the file at a URL, or a list of paths for several.

    A file is downloaded once per host, and again when the source changes. Copies are kept in
    `cache_dir`, by default `stoke_like/downloads` in the user's cache folder. Any rank may call it
    alone. A local path is returned without a copy.
    """
    if isinstance(urls, (str, os.PathLike)):
        return fetch(open_folder(urls), cache_dir)
    return in_parallel(lambda url: fetch(open_folder(url), cache_dir), urls, _DOWNLOADS)


def fetch(source: Folder, cache_dir: Location | None = None) -> Path:
    """The local path of one file: its own, or that of an up-to-date copy in the cache."""
    if not isinstance(source, RemoteFolder):
        if not source.exists():
            raise FileNotFoundError(f"{source} does not exist.")
        return Path(source.path)
    cache = cache_folder("downloads") if cache_dir is None else Path(cache_dir).expanduser()
    # The options hold the host or account, where the path does not.
    home = cache / _digest(f"{source} {source.filesystem.storage_options}")
    home.mkdir(parents=True, exist_ok=True)
    # Only on the web does a question mark begin a query.
    path = source.path.partition("?")[0] if source.path.startswith(_WEB) else source.path
    name = path.rpartition("/")[2].rstrip(".") or "file"
    with open(home / "lock", "w") as lock:
        lock_file(lock)
        for _ in range(3):
            version = _version(source)
            target = home / version / name
            if target.exists():
                os.utime(target.parent)
                return target
            retried(source.filesystem.get_file, source.path, str(home / "partial"))
            if _version(source) == version:
                _publish(home / "partial", target)
                return target
    raise CheckpointError(f"{source} kept changing while it was downloaded. Try again later.")


def _version(source: RemoteFolder) -> str:
    """Return a name for the remote file's present content, from its size, ETag and times."""
    source.filesystem.invalidate_cache()
    try:
        info = retried(source.filesystem.info, source.path)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{source} does not exist.") from error
    if info["type"] == "directory":
        raise IsADirectoryError(f"{source} is a folder. Pass the URLs of its files.")
    return _digest(repr(sorted((k, str(v)) for k, v in info.items() if k.lower() in _VERSION_KEYS)))


def _publish(partial: Path, target: Path) -> None:
    """Move a finished download into place, and delete versions that have long been unused."""
    with open(partial, "rb") as file:
        os.fsync(file.fileno())
    for older in partial.parent.iterdir():
        if older.is_dir() and time.time() - older.stat().st_mtime > _SECONDS_TO_KEEP_OLDER:
            shutil.rmtree(older)
    target.parent.mkdir(exist_ok=True)
    partial.replace(target)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
