"""The file whose arrival makes a folder a checkpoint, and the checksums that it holds."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
from attrs.validators import deep_iterable, deep_mapping, ge, instance_of

# The same CRC-32 as the standard library's, several times faster.
from zlib_ng.zlib_ng import crc32

from stoke_like.checkpoint.limits import MANIFEST_BYTES, LimitError, parse_json, read_limited
from stoke_like.checkpoint.storage import Data, Folder, is_unreadable
from stoke_like.errors import CheckpointError

#: The newest format that this release reads. A save writes the oldest one that holds its state.
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
#: The name that a save gives its folder. The first group is the `name` that it was called with.
TAG = re.compile(r"(?s)stoke-(.*)-backward-step-\d+(\..*)?")
#: Every other file of ours starts with the id of the save that wrote it.
OWN_FILE = re.compile(
    r"(?P<save>[0-9a-f]{12})\.(unfinished|manifest|state\.json|rank\d+\.(json|\d+\.safetensors))"
)
#: A manifest says within so many bytes that it is ours, and of which format.
START_BYTES = 2**12
_VERSION = re.compile(rb'"format_version":\s*(\d{1,9})')
_CHECKSUM_ENDING = re.compile(rb',\n "crc32": (\d{1,10})\n}\n\Z')
_TEXT, _INTEGER = instance_of(str), instance_of(int)
_TEXTS = deep_iterable(_TEXT, instance_of(list))
_SEQUENCES = deep_mapping(_TEXT, _INTEGER, instance_of(dict))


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
    """Turn a missing, short or unreadable file in the block into a `DamagedError` that names it."""
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedError(f"{folder / name} is missing.") from error
    except EOFError as error:
        raise DamagedError(f"{folder / name} is damaged: it ends too soon.") from error
    except LimitError as error:
        raise DamagedError(str(error)) from error
    except OSError as error:
        if not is_unreadable(error):
            raise
        raise DamagedError(f"{folder / name} cannot be read: {error.strerror or error}.") from error


@attrs.frozen(kw_only=True)
class Lineage:
    """A save's place in its run, and among other saves. `lineage.py` writes and compares them."""

    leg: str = attrs.field(validator=_TEXT)
    #: Each leg that the state has come through, with the sequence of its last save on that way.
    ancestors: dict[str, int] = attrs.field(factory=dict, validator=_SEQUENCES)
    #: Other saves that belong to the run, such as those that a rollback has left behind.
    adopted: list[str] = attrs.field(factory=list, validator=_TEXTS)
    #: The series that the run has saved so far.
    series: list[str] = attrs.field(factory=list, validator=_TEXTS)
    #: For legs of any run, the highest sequence that is known to have been saved by now.
    seen: dict[str, int] = attrs.field(factory=dict, validator=_SEQUENCES)
    #: `keep` deletes nothing up to this sequence, where the order was in doubt.
    spared: int = attrs.field(default=0, validator=_INTEGER)
    #: A digest of the path that it was saved to, which tells a copy from a job that runs beside.
    place: str = attrs.field(default="", validator=_TEXT)
    #: The host's clock, which decides only where nothing else does.
    nanoseconds: int = attrs.field(default=0, validator=_INTEGER)


@attrs.frozen(kw_only=True)
class Manifest:
    """The content of `manifest.json`: which save a checkpoint is, and which files belong to it."""

    format_version: int = attrs.field(validator=_INTEGER)
    #: The id of the save, with which the names of its files start.
    save: str = attrs.field(validator=_TEXT)
    #: The folder's name when it was saved. Under any other, `keep` leaves it alone.
    tag: str = attrs.field(validator=_TEXT)
    #: Higher than that of any save that the run has seen. Clocks differ, and steps can repeat.
    sequence: int = attrs.field(validator=[_INTEGER, ge(1)])
    #: The same for all checkpoints of a run that `keep` counts together.
    series: str = attrs.field(validator=_TEXT)
    created: str = attrs.field(validator=_TEXT)
    #: For people: backend, precision, ranks and steps.
    summary: dict[str, Any] = attrs.field(validator=instance_of(dict))
    #: The first release wrote none.
    lineage: Lineage | None = None
    #: Each file's size and CRC-32.
    files: dict[str, list[int]] = attrs.field(validator=instance_of(dict))

    @property
    def leg(self) -> str:
        """The id of its leg. A save without a lineage is a leg by itself."""
        return self.lineage.leg if self.lineage else self.save

    @property
    def steps(self) -> int:
        """The micro-batches that the run had made."""
        steps = self.summary.get("backward_steps")
        return steps if isinstance(steps, int) else 0

    def to_bytes(self) -> bytes:
        """Return the file's content: JSON whose last key is the checksum of all before it."""
        fields = {"format": "stoke_like"} | attrs.asdict(self)
        body = json.dumps(fields, indent=1).encode().removesuffix(b"\n}")
        return b'%s,\n "crc32": %d\n}\n' % (body, crc32(body))

    @classmethod
    def read(cls, folder: Folder) -> "Manifest":
        """Read and check the manifest in `folder`. Raises `DamagedError` or `NewerFormatError`."""
        file = folder / MANIFEST
        with damage_named(folder, MANIFEST):
            try:
                data = read_limited(folder, MANIFEST, MANIFEST_BYTES)
            except LimitError:
                _refuse_newer(folder, folder.read_start(MANIFEST, START_BYTES), intact=False)
                raise
            ending = _CHECKSUM_ENDING.search(data, max(0, len(data) - 32))
            intact = bool(ending and crc32(memoryview(data)[: ending.start()]) == int(ending[1]))
            # Before the checksum, which a later format may compute in another way.
            _refuse_newer(folder, data[:START_BYTES], intact=intact)
            if not intact:
                raise DamagedError(f"{file} is damaged: its checksum is wrong.")
            # Parsed, an empty list takes twenty times its bytes. Each of ours has a file's name.
            if data.count(b"[") + data.count(b"{") > START_BYTES + len(data) // 32:
                raise DamagedError(f"{file} is damaged: it has too many lists for its size.")
            try:
                manifest = cls._from_fields(parse_json(file, data))
            except (ValueError, TypeError) as error:
                raise DamagedError(f"{file} is damaged: its keys are no manifest's.") from error
        if not all(OWN_FILE.fullmatch(name) for name in manifest.files):
            raise DamagedError(f"{file} names a file that is no part of a checkpoint.")
        return manifest

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> "Manifest":
        def known(kind: type, given: Any) -> dict[str, Any]:
            return {
                key: item for key, item in dict(given).items() if key in attrs.fields_dict(kind)
            }

        fields = known(cls, fields)
        if fields.get("lineage") is not None:
            fields["lineage"] = Lineage(**known(Lineage, fields["lineage"]))
        manifest = cls(**fields)
        sizes = manifest.files.values()
        if any(type(size) is not int or type(checksum) is not int for size, checksum in sizes):
            raise TypeError
        if f"{manifest.save}.state.json" not in manifest.files:
            raise ValueError
        return manifest

    def check(self, folder: Folder, name: str, content: Iterable[Data]) -> None:
        """Raise `DamagedError` unless `content` is exactly what was written as the file `name`."""
        written, expected = self.files[name]
        size = checksum = 0
        with damage_named(folder, name):
            for piece in content:
                size, checksum = size + len(piece), crc32(piece, checksum)
                if size > written:
                    size = folder.size(name)
                    break
        self.check_size(folder, name, size)
        if checksum != expected:
            raise DamagedError(f"{folder / name} is damaged: its checksum is wrong.")

    def check_size(self, folder: Folder, name: str, size: int) -> None:
        """Raise `DamagedError` unless the file `name` was written with `size` bytes."""
        if size != (written := self.files[name][0]):
            raise DamagedError(f"{folder / name} is damaged: it has {size} of {written} bytes.")


def _refuse_newer(folder: Folder, start: bytes, *, intact: bool) -> None:
    if (match := _VERSION.search(start)) and (version := int(match[1])) > FORMAT_VERSION:
        doubt = "" if intact else f" If no newer one wrote it, its {MANIFEST} is damaged."
        raise NewerFormatError(
            f"{folder} has checkpoint format version {version}, which is newer than the "
            f"{FORMAT_VERSION} that this stoke_like reads. Upgrade stoke_like.{doubt}"
        )
