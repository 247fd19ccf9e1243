"""The constructor's arguments and the launcher's flags, each checked on its own."""

# ruff: noqa: RUF009 (`_argument` returns an attrs field, not a shared default)

import numbers
from collections.abc import Mapping
from typing import Any

import attrs

from stoke_like import configs
from stoke_like.catalog import AUTO, BACKEND_OPTIONS, CUT_VARIABLES, PRECISIONS
from stoke_like.configs import checks
from stoke_like.configs.checks import (
    Check,
    ConfigError,
    ConfigTypeError,
    boolean,
    integer,
    one_of,
    optional,
)
from stoke_like.configs.fields import Config, checked_copy
from stoke_like.units import BYTES, quantity
from stoke_like.validation.problems import Problem

#: What `configs` may hold.
CONFIG_CLASSES: tuple[type[Config], ...] = (
    configs.AMPConfig,
    configs.ApexConfig,
    configs.DDPConfig,
    configs.DeepspeedConfig,
    configs.FairscaleFSDPConfig,
    configs.FairscaleOSSConfig,
    configs.FairscaleSDDPConfig,
    configs.FSDP2Config,
    configs.HorovodConfig,
    configs.TensorParallelConfig,
)
#: The arguments of `Stoke` that are the script's own objects, and so no part of a request.
OBJECT_ARGUMENTS = ("model", "optimizer", "loss", "scheduler", "example_batch")
#: The name that `Stoke` has for a field of `Request`, where the two differ.
STOKE_NAMES = {"grad_accum": "grad_accum_steps"}
_CLIP_CLASSES = (configs.ClipGradConfig, configs.ClipGradNormConfig)


class _OffUnlessChosen(int):
    """The default of `activation_checkpointing`: False, but not a False that the script wrote."""

    def __repr__(self) -> str:
        return "False"


OFF_UNLESS_CHOSEN: Any = _OffUnlessChosen()


def _batch_size(value: Any) -> int | str:
    if isinstance(value, str) and (meant := checks.closest(value, [AUTO])):
        if value == AUTO:
            return value
        message = f'must be a whole number or "auto", not {value!r}{checks.did_you_mean(meant)}'
        raise ConfigError(message, meant)
    size: int = integer(1)(value)
    return size


def _memory(value: Any) -> int:
    message = f'must be a size such as "80GB" or "24GiB", or a number of bytes, not {value!r}'
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ConfigTypeError(message)
    if (size := quantity(str(value), BYTES)) is None:
        raise ConfigError(message)
    return size


def _grad_clip(value: Any) -> Any:
    if not isinstance(value, _CLIP_CLASSES):
        raise ConfigTypeError(f"must be a ClipGradConfig or a ClipGradNormConfig, not {value!r}")
    return checked_copy(value)


def _gpu(value: Any) -> bool | str:
    if isinstance(value, str) and value != "auto":
        meant = checks.closest(value, ["auto"])
        message = f'must be True, False or "auto", not {value!r}{checks.did_you_mean(meant)}'
        raise ConfigError(message, meant)
    return "auto" if isinstance(value, str) else boolean(value)


def _gpu_variable(value: str) -> bool | str:
    words: dict[str, bool | str] = {"auto": "auto"}
    words |= dict.fromkeys(["1", "true", "yes"], True) | dict.fromkeys(["0", "false", "no"], False)
    return words[one_of(words)(value.lower())]


def _size_variable(value: str) -> int:
    if not value.strip().isdecimal() or int(value) < 1:
        raise ConfigError(f"must be a whole number of at least 1, not {value!r}")
    return int(value)


def _checkpointing(value: Any) -> Any:
    if value is None or isinstance(value, bool | _OffUnlessChosen):
        return bool(value)
    if isinstance(value, str) and value == "selective":
        return value
    return checks.several(checks.module_class_or_name)(value) or False


def _compile(value: Any) -> dict[str, Any] | None:
    if value is None or isinstance(value, bool):
        return {} if value else None
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return dict(value)
    raise ConfigTypeError(f"must be True or a dict of keywords for torch.compile, not {value!r}")


def _info_rank(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return [integer()(rank) for rank in value]
    return integer()(value)


def _config(value: Any) -> Config:
    if isinstance(value, CONFIG_CLASSES):
        try:
            return checked_copy(value)
        except ConfigError as error:
            raise ConfigError(f"holds a config that is not valid: {error}") from None
    if isinstance(value, type) and issubclass(value, Config):
        raise ConfigTypeError(f"must hold instances, not the class: write {value.__name__}()")
    name = type(value).__name__
    if isinstance(value, _CLIP_CLASSES):
        raise ConfigTypeError(f"cannot hold a {name}, which goes in grad_clip")
    if isinstance(value, Config):
        raise ConfigTypeError(f"cannot hold a {name}, which goes inside a DeepspeedConfig")
    known = ", ".join(kind.__name__ for kind in CONFIG_CLASSES)
    raise ConfigTypeError(f"must hold instances of {known}, not {value!r}")


def _argument(check: Check, default: Any, *, variable: str | None = None) -> Any:
    """A field of `Request`, read from the argument of its name or else from `variable`."""
    return attrs.field(default=default, metadata={"check": check, "variable": variable})


@attrs.frozen(kw_only=True)
class Request:
    """The arguments and the launcher's flags, each checked and converted to its one stored form.

    The values may still contradict one another.
    """

    batch_size_per_device: int | str = _argument(_batch_size, 1)
    grad_accum: int | None = _argument(optional(integer(1)), None)
    grad_clip: configs.ClipGradConfig | configs.ClipGradNormConfig | None = _argument(
        optional(_grad_clip), None
    )
    gpu: bool | str = _argument(_gpu, False)
    fp16: str | None = _argument(optional(one_of(configs.FP16Options)), None)
    distributed: str | None = _argument(optional(one_of(configs.DistributedOptions)), None)
    fairscale_oss: bool = _argument(boolean, False)
    fairscale_sddp: bool = _argument(boolean, False)
    fairscale_fsdp: bool = _argument(boolean, False)
    backend: str | None = _argument(optional(one_of(BACKEND_OPTIONS)), None)
    precision: str | None = _argument(optional(one_of(PRECISIONS)), None)
    global_batch_size: int | None = _argument(optional(integer(1)), None)
    activation_checkpointing: bool | str | tuple[Any, ...] = _argument(_checkpointing, False)
    memory: int | None = _argument(optional(_memory), None)
    chunked_loss: bool = _argument(boolean, False)
    tensor_parallel: int = _argument(integer(1), 1)
    context_parallel: int = _argument(integer(1), 1)
    compile: dict[str, Any] | None = _argument(_compile, None)
    skip_nonfinite: bool = _argument(boolean, False)
    seed: int | None = _argument(optional(integer(0, 2**63 - 1)), None)
    timeout: float = _argument(checks.positive, 600.0)
    ema_weight: float = _argument(checks.fraction, 0.1)
    info_rank: int | list[int] | None = _argument(optional(_info_rank), 0)
    verbose: bool = _argument(boolean, True)

    launcher_backend: str | None = _argument(
        one_of(BACKEND_OPTIONS), None, variable="STOKE_BACKEND"
    )
    launcher_precision: str | None = _argument(one_of(PRECISIONS), None, variable="STOKE_PRECISION")
    launcher_gpu: bool | str | None = _argument(_gpu_variable, None, variable="STOKE_GPU")
    launcher_tensor_parallel: int | None = _argument(
        _size_variable, None, variable=CUT_VARIABLES["tensor_parallel"]
    )
    launcher_context_parallel: int | None = _argument(
        _size_variable, None, variable=CUT_VARIABLES["context_parallel"]
    )

    #: Copies of the configs that were passed, by the class that each counts as.
    given_configs: Mapping[type[Config], Config] = attrs.field(factory=dict)
    #: Whether the script passes `activation_checkpointing`, even as False.
    names_checkpointing: bool = False
    #: The fields whose values come from a config file.
    from_file: frozenset[str] = frozenset()


@attrs.frozen
class CheckedRequest:
    """A request, and the problems that its values have on their own.

    Each bad value is replaced by its remedy, so that the rules can still find the other problems.
    """

    request: Request
    problems: list[Problem]
    wrong_type: bool


def read_request(arguments: Mapping[str, Any], environ: Mapping[str, str]) -> CheckedRequest:
    """Check every argument and launcher variable, without stopping at the first bad one."""
    values: dict[str, Any] = {}
    refused: list[tuple[ConfigError, Problem]] = []
    for field in attrs.fields(Request):
        if not field.metadata:
            continue
        check, variable = field.metadata["check"], field.metadata["variable"]
        if not (environ.get(variable) if variable else field.name in arguments):
            continue
        try:
            values[field.name] = check(environ[variable] if variable else arguments[field.name])
        except ConfigError as error:
            if error.suggestion:
                values[field.name] = check(error.suggestion)
            problem = _bad_value(variable or field.name, error, error.suggestion or field.default)
            refused.append((error, problem))

    copies, errors = _read_configs(arguments.get("configs"))
    for fault in errors:
        changes = {"configs": list(copies.values())}
        remedy = "Correct it, or take it out of configs."
        refused.append((fault, Problem("bad-value", f"configs {fault}.", remedy, changes)))
    is_unset = isinstance(arguments.get("activation_checkpointing"), _OffUnlessChosen | None)
    return CheckedRequest(
        Request(**values, given_configs=copies, names_checkpointing=not is_unset),
        [problem for _, problem in refused],
        any(isinstance(error, TypeError) for error, _ in refused),
    )


def _read_configs(given: Any) -> tuple[dict[type[Config], Config], list[ConfigError]]:
    copies, errors = {}, []
    for item in () if given is None else checks.several(lambda item: item)(given):
        try:
            config = _config(item)
        except ConfigError as error:
            errors.append(error)
        else:
            copies[next(kind for kind in CONFIG_CLASSES if isinstance(config, kind))] = config
    return copies, errors


def _bad_value(name: str, error: ConfigError, replacement: Any) -> Problem:
    shown = STOKE_NAMES.get(name, name)
    if name.isupper():
        remedy = f"Set {name}={replacement}." if replacement else f"Unset {name}."
    elif error.suggestion:
        remedy = f'Pass {shown}="{replacement}".'
    else:
        remedy = f"Pass such a value, or {shown}={replacement!r}."
    reason = f"{shown} {error}" + ("" if error.suggestion else ".")
    return Problem("bad-value", reason, remedy, {name: replacement})
