"""What config classes are made of: a base class, and fields that check what they are given."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from stoke_like.configs.checks import (
    Check,
    ConfigError,
    ConfigTypeError,
    boolean,
    closest,
    did_you_mean,
    one_of,
)

_C = TypeVar("_C", bound="Config")


@attrs.define
class Config:
    """Base of the config classes: mutable, equal by value, checked on assignment too."""

    def __new__(cls: type[_C], *args: Any, **kwargs: Any) -> _C:
        # A subclass with a handwritten __init__ may take keywords that are not fields.
        if "__attrs_attrs__" in vars(cls):
            names = [field.alias for field in attrs.fields(cls)]
            for name in kwargs:
                if name not in names:
                    meant = closest(name, names)
                    message = f'{cls.__name__} has no field "{name}"{did_you_mean(meant)}'
                    raise ConfigTypeError(message, meant)
        return super().__new__(cls)


def setting(check: Check, default: Any = attrs.NOTHING, *, kw_only: bool = False) -> Any:
    """A field whose every value goes through `check`, with errors that name the field."""

    def convert(value: Any, owner: Any, field: Any) -> Any:
        try:
            return check(value)
        except ConfigError as error:
            message = f"{type(owner).__name__}.{field.name} {error}"
            raise type(error)(message, error.suggestion) from None

    converter = attrs.Converter(convert, takes_self=True, takes_field=True)
    return attrs.field(
        default=default, converter=converter, kw_only=kw_only, metadata={"check": check}
    )


def flag(default: bool, *, kw_only: bool = False) -> Any:
    """A field that is True or False."""
    return setting(boolean, default, kw_only=kw_only)


class _Unchosen(str):
    """A default name, which equals the same name when given but can be told from it."""

    __slots__ = ()


def choice(default: str, *others: str) -> Any:
    """A field that holds one of some names. Its default counts as chosen once it is given."""
    among = one_of((default, *others))
    return setting(lambda v: v if isinstance(v, _Unchosen) else among(v), _Unchosen(default))


def section(kind: type[Config]) -> Check:
    """A check for a nested config, given as an instance or as a mapping of its fields."""

    def check(value: Any) -> Config:
        if isinstance(value, kind):
            return value
        if isinstance(value, Mapping):
            try:
                return kind(**value)
            except ConfigError as error:
                raise type(error)(f"is not valid: {error}", error.suggestion) from None
        raise ConfigTypeError(f"must be a {kind.__name__}, not {value!r}")

    return check


def checked_copy(config: _C) -> _C:
    """A deep copy, checked again because a dict inside it can change without an assignment."""
    result = copy.deepcopy(config)
    for field in attrs.fields(type(result)):
        value = getattr(result, field.name)
        setattr(result, field.name, checked_copy(value) if isinstance(value, Config) else value)
    return result


def is_default(config: Config, name: str) -> bool:
    """Whether a field holds its default, which is taken to mean that nobody chose it.

    A `choice` knows better: it is at its default only if it was never given.
    """
    default: Any = attrs.fields_dict(type(config))[name].default
    if isinstance(default, _Unchosen):
        return isinstance(getattr(config, name), _Unchosen)
    return bool(getattr(config, name) == getattr(default, "factory", lambda: default)())
