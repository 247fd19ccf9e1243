"""Reads our own format, which has `Stoke`'s argument names and a section for each config class."""

import inspect
from collections.abc import Mapping
from typing import Any

import attrs
import torch

from stoke_like.catalog import AUTO, FAIRSCALE_FLAGS
from stoke_like.config_files.records import LaunchSettings
from stoke_like.config_files.scalars import guess, untyped
from stoke_like.config_files.section import Section
from stoke_like.configs import ClipGradConfig, ClipGradNormConfig
from stoke_like.configs.checks import Check, ConfigError, boolean, integer, one_of, optional, text
from stoke_like.validation.launcher_variables import ALONE
from stoke_like.validation.machine import Machine
from stoke_like.validation.request import (
    CONFIG_CLASSES,
    OBJECT_ARGUMENTS,
    STOKE_NAMES,
    Request,
    read_request,
)
from stoke_like.validation.resolution import Resolution
from stoke_like.validation.rules import find_problems

_CLASSES = {kind.__name__: kind for kind in CONFIG_CLASSES}
_ARGUMENTS: dict[str, Check] = {
    STOKE_NAMES.get(field.name, field.name): field.metadata["check"]
    for field in attrs.fields(Request)
    if field.metadata and not field.metadata["variable"]
}
_STOKE_02_FLAGS = ("distributed", "fp16", *FAIRSCALE_FLAGS)
#: The rules on names and Stoke 0.2's flags. The others wait for the arguments and the machine.
_SPELLING_RULES = (
    "backend-disagrees",
    "precision-disagrees",
    "fairscale-with-deepspeed",
    "fairscale-without-ddp",
    "sddp-without-oss",
    "fsdp-with-oss-or-sddp",
)

KEYS = frozenset([*_ARGUMENTS, *_CLASSES, *OBJECT_ARGUMENTS, "configs", "launch"])
LAUNCH_CHECKS: dict[str, Check] = {
    "processes": integer(1),
    "machines": integer(1),
    "machine_rank": integer(),
    "main_address": text,
    "main_port": integer(0, 65535),
}
COMPILE_CHECKS: dict[str, Check] = {
    "backend": lambda value: text(value).strip().lower(),
    "mode": optional(
        one_of(["default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
    ),
    "fullgraph": boolean,
    "dynamic": optional(boolean),
    "disable": boolean,
}


def read(top: Section) -> None:
    """Read a file of our own format into `top.file`."""
    for key in OBJECT_ARGUMENTS:
        if key in top.values:
            raise top.error(key, "cannot come from a file. Pass it to Stoke in the script")
    top.allow(KEYS - set(OBJECT_ARGUMENTS))
    checks = _ARGUMENTS | {"activation_checkpointing": _checkpointing}
    settings = top.without("grad_clip", "compile").pick(checks)
    # A null says something only where the default is not None already.
    settings = {k: v for k, v in settings.items() if v is not None or k == "info_rank"}
    if top.has("grad_clip"):
        settings["grad_clip"] = _grad_clip(top)
    if top.has("compile"):
        settings["compile"] = _compile(top)
    if configs := _configs(top):
        settings["configs"] = configs
    top.file.settings = _by_name(settings, top.source)
    top.file.launch = read_launch(top.child("launch", LAUNCH_CHECKS), {})


def read_launch(section: Section, keys: Mapping[str, str]) -> LaunchSettings:
    """Read the launcher's settings.

    `keys` has the file's name for a field, where it is not ours.
    """
    key = {name: keys.get(name, name) for name in LAUNCH_CHECKS}
    launch = LaunchSettings(**{n: section.get(key[n], c) for n, c in LAUNCH_CHECKS.items()})
    if launch.machines and (launch.machine_rank or 0) >= launch.machines:
        raise section.error(
            key["machine_rank"], f"counts from 0, so it must be below {key['machines']}"
        )
    return launch


def _checkpointing(value: Any) -> Any:
    """Check `activation_checkpointing`. Booleans come first, as any word could name a class."""
    meant = guess(value) if isinstance(value, str) else value
    if isinstance(meant, int):
        return boolean(meant)
    return _ARGUMENTS["activation_checkpointing"](meant)


def _grad_clip(top: Section) -> Any:
    if not isinstance(top.values["grad_clip"], dict):
        raise top.error("grad_clip", "must be a section, {max_norm: 1.0} or {clip_value: 1.0}")
    clip = top.child("grad_clip", ("max_norm", "norm_type", "clip_value"))
    if "clip_value" in clip.values and len(clip.values) > 1:
        raise clip.error("clip_value", "clips by value, so it cannot have a norm beside it")
    return clip.build(ClipGradConfig if "clip_value" in clip.values else ClipGradNormConfig)


def _compile(top: Section) -> Any:
    if not isinstance(top.values["compile"], dict):
        return top.get("compile", boolean)
    keywords = set(inspect.signature(torch.compile).parameters) - {"model"}
    section = top.child("compile", keywords)
    return untyped(section.values) | section.pick(COMPILE_CHECKS)


def _configs(top: Section) -> list[Any]:
    """Build the config of each class's section, at the top of the file or under `configs`."""
    grouped = top.child("configs", _CLASSES)
    for name in grouped.values:
        if name in top.values:
            raise grouped.error(name, "is repeated at the top of the file. Keep one of them")
    return [
        section.child(name).build(_CLASSES[name])
        for section in (top, grouped)
        for name in section.values
        if name in _CLASSES
    ]


def _by_name(settings: dict[str, Any], source: str) -> dict[str, Any]:
    """Turn Stoke 0.2's flags into `backend` and `precision`, by the constructor's own rules."""
    request = read_request(settings, {}).request
    resolution = Resolution(
        request, Machine(ranks=ALONE, cuda=False, gpu_count=0, nccl=False, mpi=False)
    )
    if problems := [str(p) for p in find_problems(resolution) if p.rule in _SPELLING_RULES]:
        raise ConfigError(f"{source}: {' '.join(problems)}")
    names = {}
    if request.backend == AUTO and not (request.distributed or resolution.fairscale_flags):
        names["backend"] = AUTO
    elif request.backend or request.distributed:
        names["backend"] = resolution.backend.name
    if resolution.precision_choices:
        names["precision"] = resolution.precision.name
    return names | {key: value for key, value in settings.items() if key not in _STOKE_02_FLAGS}
