"""Writes settings as our own YAML."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import attrs
import torch
import yaml

from stoke_like.config_files.records import LaunchSettings
from stoke_like.config_files.scalars import guess
from stoke_like.configs.deepspeed_keys import RENAMED
from stoke_like.configs.fields import Config, is_default


class _Dumper(yaml.SafeDumper):
    """A YAML writer whose output our reader takes for the same types."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote what PyYAML takes for text but our reader would not, such as 1e-4."""
        style = None if isinstance(guess(text), str) and text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(settings: Mapping[str, Any], launch: LaunchSettings) -> str:
    """Return the settings as YAML, backend and precision first, without default fields."""
    tree = {key: settings[key] for key in ("backend", "precision") if key in settings}
    tree |= {key: value for key, value in settings.items() if key != "configs"}
    tree |= {type(config).__name__: config for config in settings.get("configs") or ()}
    if section := attrs.asdict(launch, filter=lambda f, v: v is not None and f.name != "gpu"):
        tree["launch"] = section
    return yaml.dump(_plain(tree), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _plain(value: Any) -> Any:
    if isinstance(value, Config):
        # An offload section is hard to read without its device.
        fields = attrs.fields_dict(type(value))
        names = [name for name in fields if name == "device" or not is_default(value, name)]
        return {RENAMED.get(name, name): _plain(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Enum):
        return value.value
    return value.__name__ if isinstance(value, type) else value
