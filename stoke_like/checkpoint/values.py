"""Python values as JSON, with no pickle. What JSON lacks is an object with a "$" tag."""

import argparse
import base64
import collections
import math
import pathlib
import types
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from stoke_like.checkpoint import records
from stoke_like.checkpoint.limits import LimitError, check_value
from stoke_like.errors import CheckpointError
from stoke_like.parallel.communicator import as_bytes

_INLINE_BYTES = 2**14
_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_NAMESPACES: dict[str, Any] = {
    "namespace": argparse.Namespace,
    "simple_namespace": types.SimpleNamespace,
}
_TEXT_LIKE: dict[str, Any] = {
    "torch_version": TorchVersion,
    "pure_posix_path": pathlib.PurePosixPath,
    "pure_windows_path": pathlib.PureWindowsPath,
}
_FORMAT_2_TAGS = {kind: tag for tag, kind in (_NAMESPACES | _TEXT_LIKE).items()}
# What a defaultdict may call for a missing key.
_FACTORIES: dict[str, Any] = {
    "none": None,
    **{kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list)},
    **_SEQUENCES,
    **_MAPPINGS,
    "deque": collections.deque,
}
_PLAIN = (bool, int, float, str, bytes, list, tuple, set, frozenset, dict)
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "path": pathlib.Path,
    "device": torch.device,
    "dtype": lambda name: dtype_named(name),  # noqa: PLW0108
    **_TEXT_LIKE,
}


class UnsafeValueError(CheckpointError, TypeError):
    """A value cannot be saved, because only pickle could store it."""


def dtype_name(dtype: torch.dtype) -> str:
    """Return the name under which a checkpoint stores `dtype`, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """Return the dtype for a name from `dtype_name`, or raise if this torch lacks it."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"The checkpoint has a tensor type {name!r} that this torch lacks.")
    return dtype


def encode(
    value: Any,
    where: str,
    store: Callable[[Tensor], str] | None = None,
    require_format: Callable[[int], None] = lambda version: None,
) -> Any:
    """Return `value` as plain JSON values, or raise `UnsafeValueError` or `LimitError`.

    `where` names `value` in that error. `store` takes each large tensor and returns the key under
    which it is saved. Without it, all tensors are written inline. `require_format` is told of each
    value that format 1 lacks.
    """
    check_value(value, where)
    return _Encoder(store, require_format).encode(value, where)


@attrs.frozen
class _Encoder:
    """It goes by exact types, since a subclass would come back as its base."""

    store: Callable[[Tensor], str] | None
    require_format: Callable[[int], None]

    def encode(self, value: Any, where: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return self._items(value, where)
        if kind is dict and all(type(key) is str and key != "$" for key in value):
            return {key: self.encode(item, f"{where}[{key!r}]") for key, item in value.items()}
        if tag := _TAGS.get(kind):
            items = self._items if tag in _SEQUENCES else self._pairs
            return {"$": tag, "items": items(value, where)} | self._versions(value, where)
        if kind is Tensor and _is_plain(value):
            return _encode_tensor(value.detach(), self.store)
        is_scalar = isinstance(value, np.generic) and kind is value.dtype.type
        if (kind is np.ndarray or is_scalar) and value.dtype.kind in "biufcSUMm":
            array = np.asarray(value)
            data = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
            return {
                "$": "array_scalar" if is_scalar else "array",
                "dtype": array.dtype.str,
                "shape": list(value.shape),
                "bytes": _encode_tensor(data, self.store),
            }
        if (tagged := _as_text(value)) is not None:
            return {"$": tagged[0], "text": tagged[1]}
        encoded = self._in_format_2(value, where)
        self.require_format(2)
        return encoded

    def _in_format_2(self, value: Any, where: str) -> dict[str, Any]:
        kind = type(value)
        if tag := _FORMAT_2_TAGS.get(kind):
            if tag in _TEXT_LIKE:
                return {"$": tag, "text": str(value)}
            return {"$": tag, "fields": self._fields(vars(value), where)}
        if kind is nn.Parameter and _is_plain(value):
            tensor = _encode_tensor(value.detach(), self.store)
            return {"$": "parameter", "tensor": tensor, "requires_grad": value.requires_grad}
        if kind is collections.deque:
            return {"$": "deque", "items": self._items(value, where), "maxlen": value.maxlen}
        if kind is collections.defaultdict:
            for name, factory in _FACTORIES.items():
                if factory is value.default_factory:
                    return {
                        "$": "default_dict",
                        "items": self._pairs(value, where),
                        "factory": name,
                    }
        if (tag := records.tag_of(kind)) and (path := records.name_of(kind)):
            fields = self._fields(records.fields_of(value, tag), where)
            return {"$": tag, "class": path, "fields": fields}
        raise UnsafeValueError(f"{where} is a {kind.__name__}{_way_out(value)}")

    def _versions(self, container: Any, where: str) -> dict[str, Any]:
        """A module's state dict has its layers' versions beside its items, for their load code."""
        if (metadata := getattr(container, "_metadata", None)) is None:
            return {}
        return {"metadata": self.encode(metadata, f"{where}._metadata")}

    def _items(self, items: Any, where: str) -> list[Any]:
        return [self.encode(item, f"{where}[{i}]") for i, item in enumerate(items)]

    def _pairs(self, mapping: Any, where: str) -> list[Any]:
        return [
            [self.encode(key, f"a key of {where}"), self.encode(item, f"{where}[{key!r}]")]
            for key, item in mapping.items()
        ]

    def _fields(self, fields: dict[str, Any], where: str) -> list[Any]:
        return [[name, self.encode(item, f"{where}.{name}")] for name, item in fields.items()]


def _way_out(value: Any) -> str:
    """The rest of the sentence that refuses `value`, and what to save in its place."""
    if tag := records.tag_of(type(value)):
        plain = {"enum": "x.name", "named_tuple": "x._asdict()"}.get(tag, "dataclasses.asdict(x)")
        return (
            f", a class that a load could not find by its name. Define it at the top level of a "
            f"module, or save {plain}."
        )
    if type(value) is collections.defaultdict:
        return " whose factory is code. Use a built-in type such as list, or save dict(x)."
    base = next((base for base in _PLAIN if isinstance(value, base)), None)
    if base is not None:
        return f", which would come back as a {base.__name__}. Save {base.__name__}(x)."
    return (
        ", which only pickle could store, and loading a pickle can run any code. Use numbers, "
        "strings, tensors, arrays, lists and dicts: for an object, its state_dict(), vars(x) or "
        "str(x)."
    )


def _is_plain(tensor: Tensor) -> bool:
    special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout == torch.strided and not special


def _as_text(value: Any) -> tuple[str, str] | None:
    """Return the tag and the text of a value that is stored as one string, and else None."""
    if type(value) in (float, complex):
        return type(value).__name__, repr(value)
    if type(value) is bytes:
        return "bytes", base64.b64encode(value).decode()
    if type(value) in (pathlib.PosixPath, pathlib.WindowsPath):
        return "path", str(value)
    if isinstance(value, torch.dtype):
        return "dtype", dtype_name(value)
    return ("device", str(value)) if isinstance(value, torch.device) else None


def _encode_tensor(tensor: Tensor, store: Callable[[Tensor], str] | None) -> dict[str, Any]:
    if store is not None and tensor.nbytes > _INLINE_BYTES:
        return {"$": "stored_tensor", "key": store(tensor)}
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.reshape(-1))
    data = as_bytes(flat).numpy().tobytes() if tensor.numel() else b""
    return {
        "$": "tensor",
        "dtype": dtype_name(tensor.dtype),
        "shape": list(tensor.shape),
        "data": base64.b64encode(data).decode(),
    }


def decode(value: Any, fetch: Callable[[str], Tensor], notes: list[str] | None = None) -> Any:
    """Rebuild a value from what `encode` returned. `fetch` reads a stored tensor by its key.

    A record whose class this process lacks is an error. With `notes`, it comes back without its
    class, and a note says so.
    """

    def walk(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(walk, item))
        if not isinstance(item, dict):
            return item
        parts = dict(zip(item, map(walk, item.values()), strict=True))
        return parts if "$" not in parts else _from_tagged(parts, fetch, notes)

    try:
        return walk(value)
    except RecursionError:
        raise LimitError("The checkpoint has a value that is nested too deeply.") from None


def _from_tagged(
    value: dict[str, Any], fetch: Callable[[str], Tensor], notes: list[str] | None
) -> Any:
    """Rebuild a value from its tagged object, whose parts are already decoded."""
    tag = value["$"]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](value["items"])
    if tag in _MAPPINGS:
        mapping = _MAPPINGS[tag](dict(value["items"]))
        if "metadata" in value:
            mapping._metadata = value["metadata"]
        return mapping
    if tag in _FROM_TEXT:
        return _FROM_TEXT[tag](value["text"])
    if tag in _NAMESPACES:
        vars(namespace := _NAMESPACES[tag]()).update(value["fields"])
        return namespace
    if tag in records.TAGS:
        return _record(tag, value["class"], dict(value["fields"]), notes)
    if tag == "default_dict":
        return collections.defaultdict(_FACTORIES[value["factory"]], value["items"])
    if tag == "deque":
        return collections.deque(value["items"], value["maxlen"])
    if tag == "parameter":
        return nn.Parameter(value["tensor"], value["requires_grad"])
    if tag == "stored_tensor":
        return fetch(value["key"])
    if tag == "tensor":
        data, dtype = bytearray(base64.b64decode(value["data"])), dtype_named(value["dtype"])
        if not data:
            return torch.empty(value["shape"], dtype=dtype, device="cpu")
        return torch.frombuffer(data, dtype=dtype).view(value["shape"]).clone()
    if tag in ("array", "array_scalar"):
        data = bytearray(value["bytes"].numpy())
        array = np.frombuffer(data, value["dtype"]).reshape(value["shape"])
        return array if tag == "array" else array[()]
    raise CheckpointError(f"The checkpoint has a value of the unknown kind {tag!r}.")


def _record(tag: str, name: str, fields: dict[str, Any], notes: list[str] | None) -> Any:
    try:
        return records.rebuild(tag, name, fields)
    except records.MismatchError as error:
        problem = f"It holds a {name.replace(':', '.')}, but {error}."
        if notes is None:
            raise CheckpointError(
                f"{problem} Define or import the class as it was before loading. For extras, "
                f"load(..., strict=False) gives its content without the class."
            ) from None
        plain = records.stand_in(tag, fields)
        if (note := f"{problem} It comes back as a {type(plain).__name__}.") not in notes:
            notes.append(note)
        return plain
