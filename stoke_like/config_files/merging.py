"""Merges a config file with the arguments and the launcher's flags, both of which override it."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import attrs

from stoke_like.catalog import AUTO, CUT_VARIABLES
from stoke_like.config_files.records import ConfigFile
from stoke_like.configs import AMPConfig, DeepspeedConfig
from stoke_like.configs.fields import Config, is_default
from stoke_like.errors import StokeWarning
from stoke_like.validation.problems import Problem, StatusError
from stoke_like.validation.request import Request, read_request
from stoke_like.validation.resolution import Resolution
from stoke_like.validation.rules import find_problems

#: Rules that a sound file breaks once its backend or precision is overridden. Their remedies
#: are then applied to the file's settings, with a warning.
_OVERRIDABLE_RULES = (
    "apex-with-sharding",
    "compile-unsupported",
    "deepspeed-fp16-without-deepspeed",
    "fsdp-buffer-dtype",
    "fsdp-compute-dtype",
    "fsdp-reduce-scatter-unmixed",
    "offload-optimizer-unsharded",
    "offload-param-unsharded",
    "predivide-with-reduce-scatter",
)


def chosen_file(argument: Any, environ: Mapping[str, str]) -> ConfigFile | None:
    """Read the file that `config` or the launcher's --config names, if either does."""
    launched = environ.get("STOKE_CONFIG") or None
    path = launched if argument is None else argument
    if path is None:
        return None
    from stoke_like.config_files.reading import read_file  # On use, as it loads PyYAML.

    file = read_file(path)
    if launched and os.path.realpath(os.path.expanduser(launched)) != os.path.realpath(file.path):
        reason = (
            f"the launcher's --config {launched} (STOKE_CONFIG) disagrees with "
            f'config="{file.path}": a run has one config file.'
        )
        raise StatusError([Problem("config-disagrees", reason, "Drop one.", {"config": None})])
    return file


def settles_batch_size(file: ConfigFile) -> bool:
    """Whether the file has the micro-batch's size, or the two numbers that it follows from."""
    keys = file.settings.keys()
    return "batch_size_per_device" in keys or keys >= {"global_batch_size", "grad_accum_steps"}


def merged(given: Resolution, file: ConfigFile, *, has_batch_size: bool) -> Resolution:
    """Return `given` with the file's value wherever nothing was chosen. Adds to `file.warnings`."""
    settings = copy.deepcopy(file.settings)
    _override_backend(settings, given)
    if given.precision_choices:
        settings.pop("precision", None)
    for name in ("gpu", *CUT_VARIABLES):
        if getattr(given.request, f"launcher_{name}") is not None:
            settings.pop(name, None)
    _override_batch_sizes(settings, given, has_batch_size)
    _drop_unsupported(settings, _laid_over(given, settings), file)
    _carry_loss_scale(settings, _laid_over(given, settings), file)

    resolution = _laid_over(given, settings)
    steps, total = (file.settings.get(key) for key in ("grad_accum_steps", "global_batch_size"))
    resized = has_batch_size and total and total == resolution.request.global_batch_size
    is_open = resolution.request.batch_size_per_device == AUTO
    if resized and not is_open and steps not in (None, 1, resolution.grad_accum):
        _warn(
            file,
            f"with batch_size_per_device={resolution.request.batch_size_per_device}, its global "
            f"batch of {total} takes {resolution.grad_accum} accumulation steps, "
            f"and not its {steps}.",
        )
    if file.expects_gpu and "gpu" in settings and not resolution.gpu:
        _warn(file, "it asks for GPUs, but CUDA is not available, so training runs on the CPU.")
    return resolution


def _warn(file: ConfigFile, text: str) -> None:
    file.warnings.append(StokeWarning(f"{file.path}: {text}"))


def _deepspeed_config(settings: Mapping[str, Any]) -> DeepspeedConfig:
    configs = (c for c in settings.get("configs", ()) if isinstance(c, DeepspeedConfig))
    return next(configs, DeepspeedConfig())


def _override_backend(settings: dict[str, Any], given: Resolution) -> None:
    """Keep the file's backend only where it agrees with the arguments and the flags.

    Those may be less exact than the file: `distributed="deepspeed"` agrees with every stage.
    """
    name = settings.pop("backend", None)
    is_overridden = given.named_backend or given.chooses_backend
    if is_overridden or (name and name.startswith("deepspeed")):
        _deepspeed_config(settings).zero_optimization.stage = 0  # The name has the stage.
    if name is None or is_overridden:
        return
    if name == AUTO:
        if not (given.request.distributed or given.fairscale_flags):
            settings["backend"] = name
    elif all(name in choice.agrees_with for choice in given.backend_choices):
        settings["backend"] = name
    elif given.request.distributed is None:
        # A stage or a Fairscale flag alone leaves the rest of its spelling to the file.
        settings["distributed"] = "ddp" if given.fairscale_flags else "deepspeed"
        settings["fairscale_oss"] = given.request.fairscale_sddp


def _override_batch_sizes(
    settings: dict[str, Any], given: Resolution, has_batch_size: bool
) -> None:
    """Drop the file's batch sizes that the arguments displace.

    Any two of the three sizes settle the third, so an argument may displace a key of another name.
    """
    request = given.request
    steps, total = settings.pop("grad_accum_steps", None), settings.get("global_batch_size")
    if has_batch_size:
        settings.pop("batch_size_per_device", None)
    elif "batch_size_per_device" not in settings and total and steps:
        ranks = _laid_over(given, settings).data_world_size
        settings["batch_size_per_device"] = max(1, total // (steps * ranks))

    if (request.grad_accum or 1) > 1:
        settings.pop("global_batch_size", None)
    elif request.global_batch_size is None and not (has_batch_size and total):
        settings["grad_accum"] = steps


def _drop_unsupported(settings: dict[str, Any], resolution: Resolution, file: ConfigFile) -> None:
    """Replace, with a warning, what the file sets and an overriding backend or precision lacks."""
    backend = AUTO if resolution.chooses_backend else resolution.backend.name
    names = {"backend": backend, "precision": resolution.precision.name}
    is_overridden = any(file.settings.get(key, name) != name for key, name in names.items())
    rules = [*_OVERRIDABLE_RULES] if is_overridden else []
    if "compile" in resolution.request.from_file:
        rules.append("compile-with-context-parallel")  # `compile=False` overrides no file.
    for problem in find_problems(resolution) if rules else ():
        if problem.rule in rules:
            problem.apply(settings, {})
            changes = ", ".join(f"{key}={value!r}" for key, value in problem.changes.items())
            _warn(file, f"{problem.reason} In place of the file's setting, {changes} is used.")


def _carry_loss_scale(settings: dict[str, Any], resolution: Resolution, file: ConfigFile) -> None:
    """Where our fp16 takes the place of the engine's, the loss scale becomes an `AMPConfig`."""
    meant_for_engine = file.settings.get("precision") in (None, "deepspeed_fp16")
    if resolution.precision.name == "deepspeed_fp16" or not meant_for_engine:
        return
    config = _deepspeed_config(settings)
    scale, config.fp16 = config.fp16, None
    if scale is None or resolution.precision.name != "fp16":
        return
    if scale.loss_scale:
        _warn(file, 'its fixed loss_scale is only the first: precision="fp16" scales dynamically.')
    first = scale.loss_scale or 2.0 ** min(scale.initial_scale_power, 64)
    amp = AMPConfig(init_scale=first, growth_interval=scale.loss_scale_window)
    settings["configs"].insert(0, amp)  # An AMPConfig of the file's own comes later, and wins.


def _laid_over(given: Resolution, settings: Mapping[str, Any]) -> Resolution:
    """The resolution of `given`, with `settings` in the place of each unchosen value."""
    request, lower = given.request, read_request(settings, {}).request
    values = {
        field.name: getattr(lower, field.name)
        for field in attrs.fields(Request)
        if field.name in settings and _is_unchosen(request, field)
    }
    configs = {**lower.given_configs}
    for kind, config in request.given_configs.items():
        configs[kind] = _filled(config, configs.get(kind))
    request = attrs.evolve(request, **values, given_configs=configs, from_file=frozenset(values))
    return Resolution(request, given.machine)


def _is_unchosen(request: Request, field: Any) -> bool:
    """Whether a field of the request is at its default, which overrides nothing."""
    value = getattr(request, field.name)
    return bool(value == field.default or (field.name == "grad_accum" and value == 1))


def _filled(config: Config, lower: Config | None) -> Config:
    """A copy of `config` whose fields at their defaults have the values of `lower`."""
    if lower is None:
        return config
    result = copy.copy(config)
    for name in attrs.fields_dict(type(lower)):
        value, below = getattr(config, name), getattr(lower, name)
        if is_default(config, name):
            setattr(result, name, below)
        elif isinstance(value, Config):
            setattr(result, name, _filled(value, below))
        elif isinstance(value, dict) and name != "plan":  # Two halves of plans make no plan.
            setattr(result, name, below | value)
    return result
