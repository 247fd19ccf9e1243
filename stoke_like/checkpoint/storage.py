"""Folders of whole files, on a disk or behind any fsspec URL."""

import contextlib
import errno
import glob
import io
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from stoke_like.errors import CheckpointError

T = TypeVar("T")
U = TypeVar("U")
Data = bytes | memoryview
#: A whole file, at once or in pieces. A piece is valid until the next is asked for.
Content = bytes | Iterable[Data]

# Small enough to stay in the processor's cache between the read and the checksum.
_CHUNK = 2**18
# Seconds to wait before each retry of a request.
_PAUSES = (0.2, 1.0, 5.0)
_PERMANENT_ERRORS = (
    FileNotFoundError,
    PermissionError,
    NotADirectoryError,
    IsADirectoryError,
    TypeError,
)
# A deletion only waits for a server, so that many can be under way, if there are more than a few.
_DELETIONS, _FEW = 16, 64
_CLIENTS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
# What a path answers that is no readable file or folder, however often it is asked.
_UNREADABLE = {errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO, errno.ENODEV, errno.ENOTCONN}


class Folder:
    """A path on a disk, with the operations that checkpoints need on the files in it.

    What is written is synced, so it survives the loss of the host. `folder / name` is the path of
    an entry, which may be a file.
    """

    #: How many files a rank reads or writes at once.
    transfers = 2

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return printable(self.path)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(os.path.join(self.path, name)) if name else self

    @property
    def parent(self) -> "Folder":
        """The folder that holds this one."""
        return Folder(os.path.dirname(self.path))

    def create(self) -> None:
        """Make the folder and any missing parents, and sync their entries to the disk."""
        path = Path(self.path).absolute()
        new = [path, *(folder for folder in path.parents if not folder.exists())]
        path.mkdir(parents=True, exist_ok=True)
        for folder in new:
            # A parent may let us pass through it, and not read it.
            with contextlib.suppress(PermissionError):
                Folder(str(folder.parent)).sync()

    def exists(self) -> bool:
        """Whether there is a folder or a file at this path."""
        return os.path.exists(self.path)

    def is_file(self) -> bool:
        """Whether this path is a file and not a folder."""
        return os.path.isfile(self.path)

    def is_link(self) -> bool:
        """Whether this path is a symbolic link."""
        return os.path.islink(self.path)

    def names(self) -> list[str]:
        """Return the sorted names of the entries, or none if this path is no folder."""
        try:
            return sorted(os.listdir(self.path))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return []
            raise

    def size(self, name: str) -> int:
        """Return the number of bytes in the file `name`."""
        return os.path.getsize(os.path.join(self.path, name))

    def read(self, name: str) -> bytes:
        """Return the whole content of the file `name`."""
        with self._open(name) as file:
            return file.read()

    def read_start(self, name: str, count: int) -> bytes:
        """Return the first `count` bytes of the file `name`, or all if it has fewer."""
        with self._open(name) as file:
            return file.read(count)

    def stream(self, name: str) -> Iterator[Data]:
        """Yield the file `name` in pieces, each valid until the next is asked for."""
        buffer = memoryview(bytearray(_CHUNK))
        with self._open(name) as file:
            while size := file.readinto(buffer):
                yield buffer[:size]

    def read_into(self, name: str, places: Sequence[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its offset in the file, or raise `EOFError` past its end."""
        with self._open(name) as file:
            for offset, buffer in places:
                file.seek(offset)
                if file.readinto(buffer) != len(buffer):
                    raise EOFError

    def write(self, name: str, data: Content) -> None:
        """Write the file `name` and sync it. A crash may leave part of it: see `replace`."""
        with open(os.path.join(self.path, name), "wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())

    def replace(self, name: str, data: Content, scratch: str) -> None:
        """Write the file `name` atomically, by way of the file `scratch`.

        A reader sees the old file or the new one. The new one appears only after all that was
        written to this folder before it.
        """
        self.write(scratch, data)
        self.sync()
        os.replace(os.path.join(self.path, scratch), os.path.join(self.path, name))
        self.sync()

    def sync(self) -> None:
        """Flush the folder's list of entries to the disk, so that a crash does not undo it."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network and FUSE file systems cannot sync a folder.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)

    def remove(self, name: str) -> None:
        """Delete the file `name`, if it exists."""
        Path(self.path, name).unlink(missing_ok=True)

    def remove_all(self, names: Sequence[str]) -> None:
        """Delete those of these files that exist, in any order."""
        in_parallel(self.remove, names, _DELETIONS if len(names) > _FEW else self.transfers)

    def remove_if_empty(self) -> None:
        """Delete the folder if nothing is in it, and ignore a failure."""
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def _open(self, name: str) -> io.BufferedReader:
        """Open a regular file. Reading a pipe or a device might never end."""
        path = os.path.join(self.path, name)
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError(errno.ENXIO, "Not a regular file", path)
        return open(path, "rb")


class RemoteFolder(Folder):
    """A `Folder` on an fsspec file system. Requests are retried, and listings are never cached.

    A file system with an asynchronous client is taken for an object store, which has no folders.
    """

    transfers = 4

    def __init__(self, filesystem: Any, path: str) -> None:
        super().__init__(path.rstrip("/"))
        self.filesystem = filesystem

    def __str__(self) -> str:
        return printable(self.filesystem.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self.filesystem, f"{self.path}/{name}") if name else self

    @property
    def parent(self) -> "RemoteFolder":
        """The folder that holds this one, on the same file system."""
        return RemoteFolder(self.filesystem, self.path.rpartition("/")[0])

    def create(self) -> None:
        """Make the folder and any missing parents, except on an object store."""
        # Object stores have no folders, and would try to make the bucket.
        if not self.filesystem.async_impl:
            retried(self.filesystem.makedirs, self.path, exist_ok=True)

    def exists(self) -> bool:
        """Whether the server has a folder or a file at this path."""
        return bool(self._uncached(self.filesystem.exists))

    def is_file(self) -> bool:
        """Whether the server has a file, and not a folder, at this path."""
        try:
            return bool(self._uncached(self.filesystem.info)["type"] == "file")
        except FileNotFoundError:
            return False

    def is_link(self) -> bool:
        """Return False: links are looked for only on a disk."""
        return False

    def names(self) -> list[str]:
        """Return the sorted names of the entries, or none if this path is no folder."""
        try:
            paths = self._uncached(self.filesystem.ls, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        inner = {path.rstrip("/") for path in paths} - {self.path}
        return sorted(path.rpartition("/")[2] for path in inner)

    def size(self, name: str) -> int:
        """Ask the server for the number of bytes in the file `name`."""
        info = (self / name)._uncached(self.filesystem.info)
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "Not a regular file", str(self / name))
        # A web server need not say it.
        return len(self.read(name)) if info["size"] is None else int(info["size"])

    def read_start(self, name: str, count: int) -> bytes:
        """Download the first `count` bytes of the file `name`, or all if it has fewer."""
        # Stores refuse a range of an empty file.
        if self.size(name) <= count:
            return self.read(name)
        return bytes(retried(self.filesystem.cat_file, f"{self.path}/{name}", start=0, end=count))

    def read(self, name: str) -> bytes:
        """Download the whole file `name`."""
        return bytes(retried(self.filesystem.cat_file, f"{self.path}/{name}"))

    def stream(self, name: str) -> Iterator[Data]:
        """Yield the file `name` as one piece."""
        yield self.read(name)

    def read_into(self, name: str, places: Sequence[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its offset in the file, or raise `EOFError` past its end.

        One request fetches all, since a request costs more than the bytes between them.
        """
        start = min(offset for offset, _ in places)
        end = max(offset + len(buffer) for offset, buffer in places)
        data = retried(self.filesystem.cat_file, f"{self.path}/{name}", start=start, end=end)
        if len(data) != end - start:
            raise EOFError
        for offset, buffer in places:
            buffer[:] = memoryview(data)[offset - start : offset - start + len(buffer)]

    def write(self, name: str, data: Content) -> None:
        """Upload the file `name`, joined in memory first so that the upload can be retried."""
        whole = io.BytesIO()
        whole.writelines([data] if isinstance(data, bytes) else data)
        retried(self.filesystem.pipe_file, f"{self.path}/{name}", whole.getvalue())

    def replace(self, name: str, data: Content, scratch: str) -> None:
        """Write the file `name` atomically: as one object, or else by renaming `scratch`."""
        if self.filesystem.async_impl:
            # An object appears whole or not at all.
            self.write(name, data)
            return
        from fsspec import AbstractFileSystem

        self.write(scratch, data)
        paths = f"{self.path}/{scratch}", f"{self.path}/{name}"
        if getattr(self.filesystem.mv, "__func__", None) is AbstractFileSystem.mv:
            # That one copies and deletes too, but takes its paths for glob patterns.
            retried(self.filesystem.cp_file, *paths)
            self.remove(scratch)
        else:
            retried(self.filesystem.mv, *paths)

    def sync(self) -> None:
        """Do nothing, since fsspec has no way to sync a folder."""

    def remove(self, name: str) -> None:
        """Delete the file `name`, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            retried(self.filesystem.rm_file, f"{self.path}/{name}")

    def remove_all(self, names: Sequence[str]) -> None:
        """Delete those of these files that exist, on an object store in bulk.

        A client may keep quiet about the objects that a bulk request has failed to delete. So what
        is left is deleted one by one, which raises the error.
        """
        paths = [f"{self.path}/{name}" for name in names]
        # `rm` takes its paths for glob patterns, which could match a copy in another folder.
        if self.filesystem.async_impl and len(paths) > 1 and not any(map(glob.has_magic, paths)):
            # Azure's client would first ask about each path.
            options = {"expand_path": False} if "abfs" in self.filesystem.protocol else {}
            with contextlib.suppress(Exception):
                self.filesystem.rm(paths, **options)
            names = sorted(set(names).intersection(self.names()))
        threads = _DELETIONS if self.filesystem.async_impl else self.transfers
        in_parallel(self.remove, names, threads)

    def remove_if_empty(self) -> None:
        """Delete the folder if nothing is in it, except on an object store."""
        if not self.filesystem.async_impl and not self.names():
            with contextlib.suppress(OSError):
                self.filesystem.rmdir(self.path)

    def _uncached(self, ask: Callable[..., T], **options: object) -> T:
        """Call `ask` on this path without fsspec's cache: other ranks and runs write here too."""
        self.filesystem.invalidate_cache()
        return retried(ask, self.path, **options)


def open_folder(location: str | os.PathLike[str]) -> Folder:
    """Return the `Folder` for a local path or an fsspec URL. It need not exist."""
    text = os.fspath(location)
    protocol, separator, rest = text.partition("://")
    if not separator:
        if protocol.partition(":/")[0] in _CLIENTS and ":/" in text:
            raise CheckpointError(f"{text!r} is a URL that pathlib has mangled. Pass it as a str.")
        return Folder(os.path.abspath(os.path.expanduser(text)))
    if protocol in ("file", "local"):
        return open_folder(rest)
    import fsspec

    try:
        return RemoteFolder(*fsspec.url_to_fs(text))
    except ImportError as error:
        hint = f"Run `pip install {_CLIENTS[protocol]}`." if protocol in _CLIENTS else error
        raise CheckpointError(f"{protocol}:// needs a package that is missing. {hint}") from error
    except ValueError as error:
        raise CheckpointError(f"Cannot open {text}: {error}") from error


def printable(path: str) -> str:
    """Return `path` with escapes for any bytes that are no UTF-8, which `print` would refuse."""
    return path.encode(errors="backslashreplace").decode()


def is_unreadable(error: OSError) -> bool:
    """Whether `error` comes from what is at a path, and not from a failing disk or network."""
    return isinstance(error, _PERMANENT_ERRORS) or error.errno in _UNREADABLE


def retried(call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Return `call(*args, **kwargs)`, trying up to four times with growing pauses.

    Each client has its own errors for a passing fault, so all are retried but those that are known
    to be permanent.
    """
    for pause in _PAUSES:
        try:
            return call(*args, **kwargs)
        except _PERMANENT_ERRORS:
            raise
        except Exception:
            time.sleep(pause)
    return call(*args, **kwargs)


def in_parallel(work: Callable[[T], U], items: Iterable[T], threads: int) -> list[U]:
    """Return `work(item)` for each item, in order, computed on up to `threads` threads.

    An error cancels the work that has not begun.
    """
    items = list(items)
    if len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        try:
            return list(pool.map(work, items))
        except BaseException:
            pool.shutdown(cancel_futures=True)
            raise
