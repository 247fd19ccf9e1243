"""`Section`, through which every reader takes values from a file."""

from collections.abc import Collection, Mapping
from typing import Any, get_args

import attrs

from stoke_like.config_files.records import ConfigFile, OldSpellingWarning
from stoke_like.config_files.scalars import guess, is_auto, read_as
from stoke_like.configs.checks import Check, ConfigError, boolean, closest
from stoke_like.configs.deepspeed_keys import RENAMED
from stoke_like.configs.fields import Config
from stoke_like.errors import StokeWarning

_UNKNOWN_KEYS_SHOWN = 5


@attrs.frozen
class Section:
    """One mapping in a file, with errors and warnings that name the file and the key.

    Results and warnings go to `file`. `source` is the path of the file that holds the mapping,
    which may be one that `file` refers to, and `prefix` is the mapping's dotted path in it.
    """

    values: dict[str, Any]
    file: ConfigFile
    source: str
    prefix: str = ""
    #: Whether "auto" means that the value is left to the script.
    takes_auto: bool = False

    def has(self, key: str) -> bool:
        """Whether `key` has a value: neither null, nor an "auto" that stands for none."""
        value = self.values.get(key)
        return value is not None and not (self.takes_auto and is_auto(value))

    def is_on(self, key: str) -> bool:
        """Whether a key asks for anything: it is not false, empty or `enabled: false`."""
        value = self.values[key] if self.has(key) else None
        if isinstance(value, dict) and "enabled" in value:
            return bool(self.child(key).get("enabled", boolean))
        return bool(guess(value) if isinstance(value, str) else value)

    def get(self, key: str, check: Check, default: Any = None) -> Any:
        """The checked value, or `default` where there is none."""
        if not self.has(key):
            return default
        try:
            return read_as(check, self.values[key])
        except ConfigError as error:
            raise self.error(key, f"{error!s:.400}", error.suggestion) from None

    def pick(self, checks: Mapping[str, Check]) -> dict[str, Any]:
        """The checked values of the keys that are there. A null counts where None is valid."""
        return {
            key: self.get(key, check)
            for key, check in checks.items()
            if self.has(key) or (self.values.get(key, ...) is None and _takes_none(check))
        }

    def child(self, key: str, known: Collection[str] | None = None) -> "Section":
        """The section under `key`, which is empty if it is missing."""
        values = self.values[key] if self.has(key) else {}
        if not isinstance(values, dict):
            raise self.error(key, f"must be a section of keys and values, not {values!r:.80}")
        child = attrs.evolve(self, values=values, prefix=f"{self.prefix}{key}.")
        if known is not None:
            child.allow(known)
        return child

    def allow(self, known: Collection[str]) -> None:
        """Refuse any other key: a misspelt one would leave its setting at the default."""
        unknown = [key for key in self.values if key not in known]
        if not unknown:
            return
        meant = {key[:80]: _meant(key[:80], known) for key in unknown[:_UNKNOWN_KEYS_SHOWN]}
        parts = [
            f'unknown key "{self.prefix}{key}"' + (f'; did you mean "{name}"?' if name else ".")
            for key, name in meant.items()
        ]
        if len(unknown) > _UNKNOWN_KEYS_SHOWN:
            parts.append(f"There are {len(unknown) - _UNKNOWN_KEYS_SHOWN} more.")
        if not all(meant.values()):
            parts.append(f"The keys here are: {', '.join(sorted(known))}.")
        raise ConfigError(f"{self.source}: " + "\n  ".join(parts), next(iter(meant.values())))

    def fields_of(self, kind: type[Config]) -> dict[str, Any]:
        """Keyword arguments for a config class, from the keys that are named as its fields."""
        values = {}
        for field in attrs.fields(kind):
            inner = _nested_class(field.type)
            if inner and self.has(field.name):
                values[field.name] = self.child(field.name).build(inner)
            else:
                values |= self.pick({field.name: field.metadata["check"]})
        return values

    def build(self, kind: type[Config]) -> Any:
        """The config that this section spells out, field by field.

        A field that DeepSpeed has renamed may also go by today's key.
        """
        fields = attrs.fields_dict(kind)
        renamed = {RENAMED[name]: name for name in fields if name in RENAMED}
        self.allow([*fields, *renamed])
        values = self.fields_of(kind)
        for key, name in renamed.items():
            value = self.get(key, fields[name].metadata["check"])
            if self.has(key) and values.setdefault(name, value) != value:
                raise self.error(name, f'disagrees with "{key}". Remove it')
        for field in attrs.fields(kind):
            if field.default is attrs.NOTHING and field.name not in values:
                raise self.error(field.name, "is missing")
        return kind(**values)

    def without(self, *keys: str) -> "Section":
        """The same section, less some keys that have been dealt with."""
        return attrs.evolve(self, values={k: v for k, v in self.values.items() if k not in keys})

    def skip(self, *keys: str) -> None:
        """Record keys that cannot change training, for `stoke-like config` to list."""
        self.file.skipped += [self.prefix + key for key in keys if self.is_on(key)]

    def error(self, key: str, text: str, suggestion: str | None = None) -> ConfigError:
        """The error to raise for a key. `text` continues a sentence that begins with the key."""
        return ConfigError(self._sentence(key, text), suggestion)

    def warn(self, key: str, text: str) -> None:
        """Record a warning for a key that does not take effect as written."""
        self.file.warnings.append(StokeWarning(self._sentence(key, text)))

    def deprecate(self, key: str, instead: str) -> None:
        """Record a warning for an old spelling, which still takes effect."""
        message = self._sentence(key, f"is a deprecated spelling. Write {instead}")
        self.file.warnings.append(OldSpellingWarning(message))

    def _sentence(self, key: str, text: str) -> str:
        return f'{self.source}: "{self.prefix}{key}" {text}{"" if text.endswith("?") else "."}'


def _takes_none(check: Check) -> bool:
    try:
        return check(None) is None
    except ConfigError:
        return False


def _nested_class(annotation: Any) -> type[Config] | None:
    kinds = (annotation, *get_args(annotation))
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, Config)), None)


def _meant(key: str, known: Collection[str]) -> str | None:
    """The closest name, or else the shortest that has `key` in it, as "DDPConfig" has "ddp"."""
    longer = [name for name in known if len(key) > 2 and key.lower() in name.lower()]
    return closest(key, known) or min(longer, key=len, default=None)
