"""The file whose arrival makes a folder a checkpoint, and the checksums that it holds."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

# The same CRC-32 as the standard library's, several times faster.
from zlib_ng.zlib_ng import crc32

from stoke_like.checkpoint.storage import Data, Folder
from stoke_like.errors import CheckpointError

#: The newest format that this release reads. A save writes the oldest one that holds its state.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
#: Every other file of ours starts with the id of the save that wrote it.
OWN_FILE = re.compile(
    r"(?P<save>[0-9a-f]{12})\.(unfinished|manifest|state\.json|rank\d+\.(json|\d+\.safetensors))"
)
_CHECKSUM_ENDING = re.compile(rb'(?s)(.*),\n "crc32": (\d+)\n}\n')


class DamagedError(CheckpointError):
    """A checkpoint's files are missing, or are not what was written."""


class NewerFormatError(CheckpointError):
    """A checkpoint has a later format version than this release reads."""


def size_and_checksum(pieces: Iterable[Data]) -> list[int]:
    """Return the size and the CRC-32 of a file that is given in pieces."""
    size = checksum = 0
    for piece in pieces:
        size, checksum = size + len(piece), crc32(piece, checksum)
    return [size, checksum]


@contextlib.contextmanager
def damage_named(folder: Folder, name: str) -> Iterator[None]:
    """Turn a missing or short file within the block into a `DamagedError` that names it."""
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedError(f"{folder / name} is missing.") from error
    except EOFError as error:
        raise DamagedError(f"{folder / name} is damaged: it ends too soon.") from error


@attrs.frozen(kw_only=True)
class Manifest:
    """The content of `manifest.json`: which save a checkpoint is, and which files belong to it."""

    format_version: int
    #: The id of the save, with which the names of its files start.
    save: str
    #: The folder's name when it was saved. Under any other, `keep` leaves it alone.
    tag: str
    #: Counts up within a folder of checkpoints. Clocks differ between hosts, and steps can repeat.
    sequence: int
    #: The same for all checkpoints that `keep` counts together.
    series: str
    created: str
    #: For people: backend, precision, ranks and steps.
    summary: dict[str, Any]
    #: Each file's size and CRC-32.
    files: dict[str, list[int]]

    def to_bytes(self) -> bytes:
        """Return the file's content: JSON whose last key is the checksum of all before it."""
        fields = {"format": "stoke_like"} | attrs.asdict(self)
        body = json.dumps(fields, indent=1).encode().removesuffix(b"\n}")
        return b'%s,\n "crc32": %d\n}\n' % (body, crc32(body))

    @classmethod
    def read(cls, folder: Folder) -> "Manifest":
        """Read and check the manifest in `folder`. Raises `DamagedError` or `NewerFormatError`."""
        with damage_named(folder, MANIFEST):
            data = folder.read(MANIFEST)
        try:
            fields = dict(json.loads(data))
        except (ValueError, TypeError):
            fields = {}
        version, ending = fields.get("format_version"), _CHECKSUM_ENDING.fullmatch(data)
        intact = ending is not None and crc32(ending[1]) == int(ending[2])
        # Before the checksum, which a later format may compute in another way.
        if isinstance(version, int) and version > FORMAT_VERSION:
            doubt = "" if intact else f" If no newer one wrote it, its {MANIFEST} is damaged."
            raise NewerFormatError(
                f"{folder} has checkpoint format version {version}, which is newer than the "
                f"{FORMAT_VERSION} that this stoke_like reads. Upgrade stoke_like.{doubt}"
            )
        if not intact or not attrs.fields_dict(cls).keys() <= fields.keys():
            raise DamagedError(f"{folder / MANIFEST} is damaged: its checksum is wrong.")
        manifest = cls(**{name: fields[name] for name in attrs.fields_dict(cls)})
        if not all(OWN_FILE.fullmatch(name) for name in manifest.files):
            raise DamagedError(f"{folder / MANIFEST} names a file that is no part of a checkpoint.")
        return manifest

    def check(self, folder: Folder, name: str, content: Iterable[Data]) -> None:
        """Raise `DamagedError` unless `content` is exactly what was written as the file `name`."""
        with damage_named(folder, name):
            (size, checksum), (written, expected) = size_and_checksum(content), self.files[name]
        if size != written:
            raise DamagedError(f"{folder / name} is damaged: it has {size} of {written} bytes.")
        if checksum != expected:
            raise DamagedError(f"{folder / name} is damaged: its checksum is wrong.")
