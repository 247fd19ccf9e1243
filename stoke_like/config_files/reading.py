"""Recognizes a file's format, and hands the file to that format's reader."""

import os
from collections.abc import Collection
from typing import Any

import attrs

from stoke_like.config_files import accelerate, deepspeed, native
from stoke_like.config_files.parsing import parse_file
from stoke_like.config_files.records import ConfigFile
from stoke_like.config_files.section import Section
from stoke_like.configs.checks import ConfigError, ConfigTypeError, closest

#: In a tie, the first wins.
_READERS = {"stoke_like": native, "Accelerate": accelerate, "DeepSpeed": deepspeed}
_KEYS_COMPARED = 50


def read_file(path: str | os.PathLike[str]) -> ConfigFile:
    """Read a file of any format. Its warnings are recorded, and left to the caller to emit."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigTypeError(
            f"config must be the path of a file, not a {type(path).__name__}. "
            "Config objects go in configs, and a dict of arguments after **."
        )
    name = os.path.expanduser(os.fsdecode(path))
    document = parse_file(name)
    file = ConfigFile(name, _format_of(document.values))
    top = Section(document.values, file, name)
    # Both at once: mending a repeated key is wasted on a file that cannot be used anyway.
    if causes := [*accelerate.other_platform(top), *document.repeated]:
        raise ConfigError(f"{name}: " + " Also, ".join(causes))
    _READERS[file.format].read(top)
    file.launch = attrs.evolve(file.launch, gpu=file.settings.get("gpu"))
    return file


def _format_of(values: dict[str, Any]) -> str:
    """The format that knows most of the keys, so that a misspelt one gets the right advice."""
    keys = [key[:80] for key in list(values)[:_KEYS_COMPARED]]
    # We have arguments of these names too, but only DeepSpeed has such sections.
    shared = ("fp16", "activation_checkpointing", "tensor_parallel")
    sections = {key for key in shared if isinstance(values.get(key), dict)}
    for key in ("optimizer", "scheduler"):
        if isinstance(values.get(key), dict) and values[key].keys() & {"type", "params"}:
            sections.add(key)

    def score(name: str) -> tuple[int, int]:
        known: Collection[str] = _READERS[name].KEYS - (set() if name == "DeepSpeed" else sections)
        return sum(key in known for key in keys), sum(_resemblance(key, known) for key in keys)

    return max(_READERS, key=score)


def _resemblance(key: str, known: Collection[str]) -> int:
    """The number of letter pairs that `key` shares with its closest name."""
    name = (key if key in known else closest(key, known)) or ""
    return sum(key[i : i + 2].lower() in name.lower() for i in range(len(key) - 1))
