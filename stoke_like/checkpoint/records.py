"""Instances of a script's own Enums, dataclasses and named tuples, stored as their fields.

A file names the class, but nothing is imported for it. The class is looked up among the modules
that the script has imported, and must be of the kind that the file says. An instance gets its
fields directly, so neither `__init__` nor `__setstate__` runs.
"""

import dataclasses
import enum
import sys
import types
from typing import Any

TAGS = ("enum", "named_tuple", "dataclass")


class MismatchError(Exception):
    """This process has no class that the stored fields fit."""


def tag_of(kind: type) -> str | None:
    """Return the tag under which instances of `kind` are stored, if they are records."""
    if issubclass(kind, enum.Enum):
        return "enum"
    if hasattr(kind, "__del__"):
        return None
    if issubclass(kind, tuple):
        return "named_tuple" if hasattr(kind, "_fields") and hasattr(kind, "_make") else None
    # Another constructor means state outside the attributes, as in a subclass of dict.
    plain = kind.__new__ is object.__new__
    return "dataclass" if dataclasses.is_dataclass(kind) and plain else None


def name_of(kind: type) -> str | None:
    """Return the name by which a load finds `kind`, or None if it would not."""
    # A spawned process has the script under both names.
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__
    name = f"{module}:{kind.__qualname__}"
    return name if _find(name) is kind else None


def fields_of(value: Any, tag: str) -> dict[str, Any]:
    """Return all the state of a record."""
    if tag == "enum":
        named = type(value).__members__.get(value.name) is value
        return {"name": value.name} if named else {"value": value.value}
    if tag == "named_tuple":
        fields = dict(zip(value._fields, value, strict=True))
    else:
        fields = {
            name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)
        }
    return fields | getattr(value, "__dict__", {})


def rebuild(tag: str, name: str, fields: dict[str, Any]) -> Any:
    """Return the record of the class `name` with these fields, or raise `MismatchError`."""
    kind = _find(name)
    if kind is None or tag_of(kind) != tag:
        raise MismatchError(f"no imported module defines that {tag.replace('_', ' ')}")
    if tag == "enum":
        return _member(kind, fields)
    fields = _defaults(kind, fields) | fields
    if tag == "named_tuple":
        record = tuple.__new__(kind, [fields.pop(field) for field in kind._fields])
    else:
        record = object.__new__(kind)
        for field, slot in _slots(kind).items():
            if field in fields:
                slot.__set__(record, fields.pop(field))
    if fields:
        if not kind.__dictoffset__:
            raise MismatchError(f"the class no longer has the field {next(iter(fields))}")
        vars(record).update(fields)
    return record


def stand_in(tag: str, fields: dict[str, Any]) -> Any:
    """Return a record's content without its class."""
    if tag == "dataclass":
        return types.SimpleNamespace(**fields)
    return tuple(fields.values()) if tag == "named_tuple" else next(iter(fields.values()))


def _find(name: str) -> Any:
    """Return the class of that name, or None. `getattr` could import, as in a lazy package."""
    module, _, path = name.partition(":")
    owner: Any = sys.modules.get(module)
    for part in path.split("."):
        if not issubclass(type(owner), (type, types.ModuleType)):
            return None
        owner = object.__getattribute__(owner, "__dict__").get(part)
    return owner if issubclass(type(owner), type) else None


def _slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _member(kind: Any, fields: dict[str, Any]) -> Any:
    if fields.get("name") in kind.__members__:
        return kind.__members__[fields["name"]]
    if issubclass(kind, enum.Flag) and type(fields.get("value")) is int:
        try:
            # Flags that were combined. This makes no new member, and so runs no `__init__`.
            return kind(fields["value"])
        except ValueError:
            pass
    raise MismatchError(f"the class has no member {next(iter(fields.values()))!r}")


def _defaults(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the values of the fields that the class has gained since the save."""
    if issubclass(kind, tuple):
        needed, defaults = kind._fields, kind._field_defaults
    else:
        new = [field for field in dataclasses.fields(kind) if field.name not in stored]
        needed = [field.name for field in new if field.init]
        defaults = {f.name: f.default for f in new if f.default is not dataclasses.MISSING}
        for field in new:
            if factory := next((f for f in (list, dict, set) if f is field.default_factory), None):
                defaults[field.name] = factory()
    if missing := [name for name in needed if name not in stored and name not in defaults]:
        raise MismatchError(f"the class has a new field {missing[0]} without a plain default")
    return dict(defaults)
