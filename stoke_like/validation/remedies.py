"""Ways out of a refusal, each worked out for the request at hand."""

from collections.abc import Callable
from typing import Any

import attrs

from stoke_like.configs import DeepspeedConfig, FSDP2Config
from stoke_like.validation.resolution import Choice, Resolution

#: A sentence for the user, and the same as `Problem.changes`.
Advice = tuple[str, dict[str, Any]]


@attrs.frozen
class Remedy:
    """The way out of a refusal.

    `advise` words it for one request. `summary` is for the docs, which have no request to advise
    on.
    """

    summary: str
    advise: Callable[[Resolution], Advice]


def fixed(text: str, changes: dict[str, Any]) -> Remedy:
    """A remedy that is the same for every request."""
    return Remedy(text, lambda resolution: (text, dict(changes)))


def _settle(argument: str, name: str, choices: list[Choice]) -> Advice:
    """Leave `name` as the one value chosen for `argument`."""
    variable = f"STOKE_{argument.upper()}"
    against = [choice for choice in choices if name not in choice.agrees_with]
    launched = any(choice.key == variable for choice in choices)
    key = variable if launched else argument
    dropped = [choice for choice in against if choice.key != key]
    already = any(choice.key == key for choice in choices if choice not in against)

    steps = []
    if not already:
        steps.append(f"launch with --{argument} {name}" if launched else f'pass {key}="{name}"')
    if dropped:
        steps.append("drop " + " and ".join(choice.shown for choice in dropped))
    text = " and ".join(steps)
    changes = {choice.key: choice.neutral for choice in dropped} | {key: name}
    return text[:1].upper() + text[1:], changes


def _choose_precision(resolution: Resolution) -> Advice:
    text, changes = _settle(
        "precision", resolution.usable_precision.name, resolution.precision_choices
    )
    return f"{text}.", changes


def _choose_backend(resolution: Resolution) -> Advice:
    backend = resolution.usable_backend
    text, changes = _settle("backend", backend.name, resolution.backend_choices)
    if len(changes) == 1 and len(backend.flags) == 2:
        text += ", which sets both"
    if backend != resolution.backend and not resolution.precision.runs_on(backend):
        more_text, more_changes = _choose_precision(resolution)
        return f"{text}. {more_text}", changes | more_changes
    return f"{text}.", changes


def _use_cpu(resolution: Resolution) -> Advice:
    if resolution.request.launcher_gpu is None:
        return "Pass gpu=False to run on the CPU.", {"gpu": False}
    text = "Launch without --gpu (STOKE_GPU) and leave gpu=False to run on the CPU."
    return text, {"gpu": False, "STOKE_GPU": None}


def _or_use_cpu(text: str) -> Remedy:
    """A remedy that gives `text`, and offers the CPU as the other way out.

    `text` asks for something beyond the request, so only the CPU can be given as `changes`.
    """

    def advise(resolution: Resolution) -> Advice:
        other, changes = _use_cpu(resolution)
        return f"{text} Or {other[0].lower()}{other[1:]}", changes

    return Remedy(f"{text} Or run on the CPU.", advise)


def _set_local_rank(resolution: Resolution) -> Advice:
    text = "Set LOCAL_RANK to this process's GPU, or start it with `stoke-like launch`."
    return text, {
        "LOCAL_RANK": str(resolution.machine.ranks.rank % max(1, resolution.machine.gpu_count))
    }


def _use_gloo(resolution: Resolution) -> Advice:
    deepspeed = isinstance(resolution.group_config, DeepspeedConfig)
    owner, field = ("DeepspeedConfig", "dist_backend") if deepspeed else ("DDPConfig", "backend")
    return f'Pass {owner}({field}="gloo") in configs.', {f"{owner}.{field}": "gloo"}


def _discover_mpi(resolution: Resolution) -> Advice:
    text = "Pass DeepspeedConfig(auto_mpi_discovery=True) in configs."
    return text, {"DeepspeedConfig.auto_mpi_discovery": True}


def _round_global_batch(resolution: Resolution) -> Advice:
    size = resolution.grad_accum * resolution.global_micro_batch
    text = f"Pass global_batch_size={size} or {size + resolution.global_micro_batch}."
    return text, {"global_batch_size": size}


def _divide_world(resolution: Resolution) -> Advice:
    ranks = resolution.gradient_world_size
    wanted = min(resolution.config(FSDP2Config).shard_size or 1, ranks)
    size = next(n for n in range(wanted, ranks + 1) if ranks % n == 0)
    return f"Pass FSDP2Config(shard_size={size}).", {"FSDP2Config.shard_size": size}


def _fit_sizes(resolution: Resolution) -> Advice:
    """Leave the sizes of tensor and context parallelism that this job can run."""
    steps, changes = resolution.tensor.changed_to(resolution.tensor_parallel)
    more_steps, more_changes = resolution.context.changed_to(resolution.context_parallel)
    text = " and ".join(steps + more_steps)
    return f"{text[:1].upper()}{text[1:]}.", changes | more_changes


def _or_fit_sizes(summary: str, word: Callable[[Resolution], str]) -> Remedy:
    """A remedy that offers smaller sizes after another way out, which keeps those asked for."""

    def advise(resolution: Resolution) -> Advice:
        other, changes = _fit_sizes(resolution)
        return f"{word(resolution)} Or {other[0].lower()}{other[1:]}", changes

    return Remedy(summary, advise)


def _drop_group_keys(resolution: Resolution) -> Advice:
    keys = resolution.keys_for_deepspeeds_groups
    extra = {key: value for key, value in resolution.zero.extra.items() if key not in keys}
    text = f"Remove {' and '.join(keys)} from the ZeRO section's extra."
    return text, {"DeepspeedConfig.zero_optimization.extra": extra}


def _drop_fullgraph(resolution: Resolution) -> Advice:
    keywords = (resolution.request.compile or {}) | {"fullgraph": False}
    return f"Pass compile={keywords}.", {"compile": keywords}


def _even_bucket(resolution: Resolution) -> Advice:
    size = resolution.zero.allgather_bucket_size + 1
    path = "DeepspeedConfig.zero_optimization.allgather_bucket_size"
    return f"Set allgather_bucket_size={size}.", {path: size}


def _drop_own_optimizer_keys(resolution: Resolution) -> Advice:
    keys, zero = resolution.keys_for_deepspeeds_optimizer, resolution.zero
    path = "DeepspeedConfig.zero_optimization"
    sections = {path: zero, f"{path}.offload_optimizer": zero.offload_optimizer}
    changes = {
        f"{name}.extra": {key: value for key, value in section.extra.items() if key not in keys}
        for name, section in sections.items()
        if section is not None
    }
    return f"Remove {' and '.join(keys)}. Offload works without.", changes


CHOOSE_BACKEND = Remedy("Name one `backend`, and drop what disagrees with it.", _choose_backend)
CHOOSE_PRECISION = Remedy(
    'Name one `precision` that the backend has ("fp16" runs on all), and drop the others.',
    _choose_precision,
)
INSTALL = Remedy(
    "Run the backend's install command.",
    lambda resolution: (f"Install it with: {resolution.backend.install_hint}", {}),
)
USE_CPU = Remedy("Run on the CPU.", _use_cpu)
FEWER_RANKS = _or_use_cpu(
    "Start at most one process per GPU. If each process is shown only its own, pass "
    "DDPConfig(local_rank=0) in configs, on any backend."
)
REBUILD_HOROVOD = _or_use_cpu("Run `stoke-like install-horovod --force` on this machine.")
DROP_OWN_OPTIMIZER_KEYS = Remedy("Remove these keys from `extra`.", _drop_own_optimizer_keys)
DROP_GROUP_KEYS = Remedy("Remove these keys from `extra`.", _drop_group_keys)
DROP_FULLGRAPH = Remedy("Leave `fullgraph` off.", _drop_fullgraph)
SET_LOCAL_RANK = Remedy("Set `LOCAL_RANK`, or use a launcher.", _set_local_rank)
USE_GLOO = Remedy('Ask for "gloo" in the active config.', _use_gloo)
DISCOVER_MPI = Remedy("Set `auto_mpi_discovery=True` in the active config.", _discover_mpi)
ROUND_GLOBAL_BATCH = Remedy("Pass the nearest multiple.", _round_global_batch)
DIVIDE_WORLD = Remedy("Pass a divisor of that number.", _divide_world)
CHOOSE_SIZES = Remedy("Drop the argument.", _fit_sizes)
FILL_MESH = _or_fit_sizes(
    "Start a multiple of their product, or ask for sizes that divide the world size.",
    lambda r: f"Start a multiple of {r.tensor.asked * r.context.asked} processes.",
)
FILL_HOSTS = _or_fit_sizes(
    "Start a multiple of it on each host, numbered host by host, or ask for a smaller size.",
    lambda r: (
        f"Start a multiple of {r.tensor.asked} processes on each host, numbered host by host. "
        "A context group may span hosts."
    ),
)
_CUTTING = 'Use "ddp", "fsdp2" or a DeepSpeed backend.'
CUT_ELSEWHERE = _or_fit_sizes(f"{_CUTTING} Or leave `tensor_parallel` at 1.", lambda r: _CUTTING)
EVEN_BUCKET = Remedy("Add 1.", _even_bucket)
