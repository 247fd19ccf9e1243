"""The file whose arrival makes a folder a checkpoint, and the checksums that it holds."""

import json
import re
import zlib
from typing import Any

import attrs

from stoke_like.checkpoint.storage import Folder
from stoke_like.errors import CheckpointError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
#: Every other file of ours starts with the id of the save that wrote it.
OWN_FILE = re.compile(
    r"(?P<save>[0-9a-f]{12})\.(unfinished|manifest|state\.json|rank\d+\.(json|\d+\.safetensors))"
)
_SEAL = re.compile(rb'(?s)(.*),\n "crc32": (\d+)\n}\n')


class DamagedError(CheckpointError):
    """The files are not what was written."""


class NewerFormatError(CheckpointError):
    pass


def fingerprint(data: bytes) -> list[int]:
    return [len(data), zlib.crc32(data)]


@attrs.frozen(kw_only=True)
class Manifest:
    save: str
    #: Counts up within a folder of checkpoints. Clocks differ between hosts, and steps can repeat.
    sequence: int
    #: Checkpoints that `keep` counts together.
    series: str
    created: str
    #: For people: backend, precision, ranks and steps.
    summary: dict[str, Any]
    #: Each file's size and CRC-32.
    files: dict[str, list[int]]

    def to_bytes(self) -> bytes:
        head = {"format": "stoke_like", "format_version": FORMAT_VERSION}
        body = json.dumps(head | attrs.asdict(self), indent=1).encode().removesuffix(b"\n}")
        return b'%s,\n "crc32": %d\n}\n' % (body, zlib.crc32(body))

    @classmethod
    def read(cls, folder: Folder) -> "Manifest":
        data = _read(folder, MANIFEST)
        try:
            fields = dict(json.loads(data))
        except (ValueError, TypeError):
            fields = {}
        version = fields.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{folder} has checkpoint format version {version}, which is newer than the "
                f"{FORMAT_VERSION} that this stoke_like reads. Upgrade stoke_like."
            )
        sealed = _SEAL.fullmatch(data)
        if not sealed or zlib.crc32(sealed[1]) != int(sealed[2]) or not fields:
            raise DamagedError(f"{folder / MANIFEST} is damaged: its checksum is wrong.")
        manifest = cls(**{name: fields[name] for name in attrs.fields_dict(cls)})
        if not all(OWN_FILE.fullmatch(name) for name in manifest.files):
            raise DamagedError(f"{folder / MANIFEST} names a file that is no part of a checkpoint.")
        return manifest

    def read_file(self, folder: Folder, name: str) -> bytes:
        """The file, if it is exactly what was written."""
        data, (size, checksum) = _read(folder, name), self.files[name]
        if len(data) != size:
            raise DamagedError(f"{folder / name} is damaged: it has {len(data)} of {size} bytes.")
        if zlib.crc32(data) != checksum:
            raise DamagedError(f"{folder / name} is damaged: its checksum is wrong.")
        return data


def _read(folder: Folder, name: str) -> bytes:
    try:
        return folder.read(name)
    except FileNotFoundError as error:
        raise DamagedError(f"{folder / name} is missing.") from error
