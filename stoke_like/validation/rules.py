"""The table of refusals, each with its condition, reason and remedy.

docs/compatibility.md is generated from it. In the conditions, `r` is the `Resolution`.
"""

from collections.abc import Callable
from typing import Any

import attrs
import torch

from stoke_like.catalog import AUTO, BACKENDS
from stoke_like.configs import (
    ApexConfig,
    DeepspeedConfig,
    DeepspeedOffloadOptimizerConfig,
    DeepspeedOffloadParamConfig,
    FairscaleFSDPConfig,
    FSDP2Config,
    HorovodConfig,
)
from stoke_like.validation import remedies
from stoke_like.validation.problems import Problem
from stoke_like.validation.remedies import CHOOSE_BACKEND, CHOOSE_PRECISION, Remedy, fixed
from stoke_like.validation.resolution import Choice, Resolution


@attrs.frozen
class Rule:
    """One refusal, made when `condition` holds. `reason` may name the `TERMS` in braces."""

    name: str
    condition: Callable[[Resolution], object]
    reason: str
    remedy: Remedy


def _against(choices: list[Choice], name: str) -> str:
    """The choices that disagree with the backend or precision `name`, in words."""
    return " and ".join(choice.shown for choice in choices if name not in choice.agrees_with)


#: What a reason can say about the request.
TERMS: dict[str, Callable[[Resolution], Any]] = {
    "backend": lambda r: r.backend.name,
    "precision": lambda r: r.precision.name,
    "library": lambda r: r.backend.library,
    "backend_choice": lambda r: r.backend_choices[0].shown,
    "other_backend_choices": lambda r: _against(r.backend_choices, r.backend.name),
    "precision_choice": lambda r: r.precision_choices[0].shown,
    "other_precision_choices": lambda r: _against(r.precision_choices, r.precision.name),
    "fairscale_flags": lambda r: " with ".join(r.fairscale_flags),
    "world_size": lambda r: r.world_size,
    "data_ranks": lambda r: r.data_world_size,
    "gradient_ranks": lambda r: r.gradient_world_size,
    "tensor_choice": lambda r: r.tensor.shown,
    "context_choice": lambda r: r.context.shown,
    "tensor_argument": lambda r: r.tensor.argument,
    "context_argument": lambda r: r.context.argument,
    "cut_choices": lambda r: " with ".join(s.shown for s in (r.tensor, r.context) if s.asked > 1),
    "group_size": lambda r: r.tensor.asked * r.context.asked,
    "rank": lambda r: r.machine.ranks.rank,
    "local_rank": lambda r: r.machine.ranks.local_rank,
    "local_processes": lambda r: r.local_processes,
    "gpu_count": lambda r: r.machine.gpu_count,
    "device_index": lambda r: r.device_index,
    "batch_size": lambda r: r.batch_size,
    "grad_accum_steps": lambda r: r.request.grad_accum,
    "global_batch_size": lambda r: r.request.global_batch_size,
    "shard_size": lambda r: r.config(FSDP2Config).shard_size,
    "own_optimizer_keys": lambda r: " and ".join(r.keys_for_deepspeeds_optimizer),
    "group_keys": lambda r: " and ".join(r.keys_for_deepspeeds_groups),
}


def _by_flags(resolution: Resolution) -> bool:
    """Whether Stoke 0.2's Fairscale flags choose the backend.

    Beside a backend's name they only have to agree with it.
    """
    return bool(resolution.fairscale_flags) and not resolution.named_backend


def _on_gpu(resolution: Resolution) -> bool:
    return resolution.gpu and resolution.machine.cuda


def _too_few_gpus(resolution: Resolution) -> bool:
    if (
        resolution.chosen_device_index is not None
        or "local_rank" in resolution.machine.ranks.assumed
    ):
        return False
    # Whether srun's tasks share a GPU shows only once they have met.
    return resolution.sees_too_few_gpus and resolution.machine.ranks.launcher != "slurm"


def _horovod_lacks_gpu_support(resolution: Resolution) -> bool:
    machine = resolution.machine
    in_use = resolution.backend.name == "horovod" and machine.has_library("horovod")
    return in_use and not machine.horovod_has_gpu_support()


def _starts_group(resolution: Resolution) -> bool:
    return not resolution.machine.group_started


def _mpi_undiscovered(resolution: Resolution) -> bool:
    config = resolution.group_config
    under_mpi = resolution.machine.ranks.launcher == "mpi" and resolution.world_size > 1
    # In DDPConfig, off is the default and so no choice.
    switched_off = isinstance(config, DeepspeedConfig) and not config.auto_mpi_discovery
    return under_mpi and _starts_group(resolution) and switched_off


def _accumulation_chosen(resolution: Resolution) -> bool:
    return (resolution.request.grad_accum or 1) > 1


def _global_batch_missed(resolution: Resolution, grad_accum: int | None) -> bool:
    return resolution.request.global_batch_size not in (
        None,
        (grad_accum or 1) * resolution.global_micro_batch,
    )


def _deepspeed(resolution: Resolution, *stages: int) -> bool:
    return resolution.backend.library == "deepspeed" and resolution.backend.stage in stages


def _offloads(
    section: DeepspeedOffloadOptimizerConfig | DeepspeedOffloadParamConfig | None,
) -> bool:
    return section is not None and section.device != "none"


def _divides_early(config: DeepspeedConfig) -> bool:
    return config.prescale_gradients or config.gradient_predivide_factor != 1


def _two_communication_types(config: DeepspeedConfig) -> bool:
    return config.fp32_allreduce and config.extra.get("communication_data_type", "fp32") != "fp32"


def _fsdp(resolution: Resolution) -> FairscaleFSDPConfig:
    """Fairscale's FSDP config where that backend runs, or the default, which breaks no rule."""
    active = resolution.backend.name == "fairscale-fsdp"
    return resolution.config(FairscaleFSDPConfig) if active else FairscaleFSDPConfig()


def _scale_range_empty(config: ApexConfig) -> bool:
    return (config.min_loss_scale or 0) > config.max_loss_scale


def _predivides_without_average(config: HorovodConfig) -> bool:
    return config.gradient_predivide_factor != 1 and config.op != "Average"


_APEX_BACKENDS = [name for name, backend in BACKENDS.items() if backend.takes_apex]

RULES: tuple[Rule, ...] = (
    # Names, Stoke 0.2's flags and the launcher's flags that disagree.
    Rule(
        "backend-disagrees",
        lambda r: r.named_backend and _against(r.backend_choices, r.backend.name),
        "{backend_choice} disagrees with {other_backend_choices}: a run has one backend.",
        CHOOSE_BACKEND,
    ),
    Rule(
        "precision-disagrees",
        lambda r: _against(r.precision_choices, r.precision.name),
        "{precision_choice} disagrees with {other_precision_choices}: a run has one precision.",
        CHOOSE_PRECISION,
    ),
    Rule(
        "gpu-disagrees",
        lambda r: r.request.gpu is True and r.request.launcher_gpu is False,
        "gpu=True disagrees with STOKE_GPU, which asks for the CPU.",
        fixed("Drop gpu=True, or unset STOKE_GPU.", {"gpu": False}),
    ),
    Rule(
        "tensor-parallel-disagrees",
        lambda r: r.tensor.disagrees,
        "{tensor_choice} disagrees with tensor_parallel={tensor_argument}: a run has one mesh.",
        remedies.CHOOSE_SIZES,
    ),
    Rule(
        "context-parallel-disagrees",
        lambda r: r.context.disagrees,
        "{context_choice} disagrees with context_parallel={context_argument}: a run has one mesh.",
        remedies.CHOOSE_SIZES,
    ),
    Rule(
        "fairscale-with-deepspeed",
        lambda r: _by_flags(r) and r.request.distributed == "deepspeed",
        '{fairscale_flags} cannot be combined with distributed="deepspeed": Fairscale and '
        "DeepSpeed would both shard the optimizer.",
        CHOOSE_BACKEND,
    ),
    Rule(
        "fairscale-without-ddp",
        lambda r: _by_flags(r) and r.request.distributed in (None, "horovod"),
        '{fairscale_flags} needs distributed="ddp": Fairscale shards over torch\'s process group.',
        CHOOSE_BACKEND,
    ),
    Rule(
        "sddp-without-oss",
        lambda r: _by_flags(r) and r.request.fairscale_sddp and not r.request.fairscale_oss,
        "fairscale_sddp needs fairscale_oss: sharded DDP sends each gradient to the rank that "
        "owns its optimizer state.",
        CHOOSE_BACKEND,
    ),
    Rule(
        "fsdp-with-oss-or-sddp",
        lambda r: _by_flags(r) and r.request.fairscale_fsdp and len(r.fairscale_flags) > 1,
        "fairscale_fsdp cannot be combined with fairscale_oss or fairscale_sddp: it shards "
        "optimizer state and gradients itself.",
        CHOOSE_BACKEND,
    ),
    # What a backend can do.
    Rule(
        "apex-with-sharding",
        lambda r: r.precision.apex and not r.precision.runs_on(r.backend),
        "{precision} cannot run on {backend}: Apex works on whole weights and gradients, so it "
        f"runs only on {', '.join(_APEX_BACKENDS[:-1])} and {_APEX_BACKENDS[-1]}.",
        CHOOSE_PRECISION,
    ),
    Rule(
        "deepspeed-fp16-without-deepspeed",
        lambda r: r.precision.library and not r.precision.runs_on(r.backend),
        "{precision_choice} cannot run on {backend}: it is the DeepSpeed engine's own fp16, and "
        'needs distributed="deepspeed" or one of the deepspeed-zero backends.',
        CHOOSE_PRECISION,
    ),
    Rule(
        "compile-unsupported",
        lambda r: r.request.compile is not None and not r.backend.compiles,
        "compile is not supported with {backend}, which takes over the parameters' storage "
        "and hooks.",
        fixed('Pass compile=False, or shard with backend="fsdp2".', {"compile": False}),
    ),
    # Tensor and context parallelism.
    Rule(
        "tensor-parallel-unsupported",
        lambda r: r.tensor.asked > 1 and not r.usable_backend.cuts_tensors,
        "{tensor_choice} is not supported with Fairscale or Horovod, which run here on all ranks "
        "and not on those that hold the same piece.",
        remedies.CUT_ELSEWHERE,
    ),
    Rule(
        "mesh-indivisible",
        lambda r: r.world_size % (r.tensor.asked * r.context.asked),
        "{cut_choices} needs groups of {group_size} ranks, but the world size is {world_size}.",
        remedies.FILL_MESH,
    ),
    Rule(
        "tensor-group-across-hosts",
        lambda r: r.world_size % r.tensor.asked == 0 and r.host_divisor % r.tensor.asked,
        "{tensor_choice} would put a group on several hosts, though its ranks exchange activations "
        "in every block: rank {rank} is number {local_rank} of {local_processes} on its host.",
        remedies.FILL_HOSTS,
    ),
    Rule(
        "tensor-parallel-with-deepspeeds-groups",
        lambda r: (
            r.tensor_parallel > 1 and _deepspeed(r, 0, 1, 2, 3) and r.keys_for_deepspeeds_groups
        ),
        "{tensor_choice} cannot be combined with {group_keys}, for which DeepSpeed shards among "
        "neighbouring ranks. Those hold different pieces here.",
        remedies.DROP_GROUP_KEYS,
    ),
    Rule(
        "fullgraph-with-tensor-parallel",
        lambda r: (
            r.tensor_parallel > r.context_parallel == 1
            and r.backend.compiles
            and (r.request.compile or {}).get("fullgraph")
        ),
        "compile cannot make one full graph with {tensor_choice}: the cut blocks run outside it.",
        remedies.DROP_FULLGRAPH,
    ),
    Rule(
        "compile-with-context-parallel",
        lambda r: r.request.compile is not None and r.backend.compiles and r.context_parallel > 1,
        "compile is not supported with {context_choice}: blocks whose sequence is cut run eagerly.",
        fixed("Pass compile=False, or do without context_parallel.", {"compile": False}),
    ),
    # The machine and the launcher.
    Rule(
        "library-missing",
        lambda r: r.backend.library and not r.machine.has_library(r.backend.library),
        "{backend} needs the package {library}, which is not installed.",
        remedies.INSTALL,
    ),
    Rule(
        "single-in-several-processes",
        lambda r: r.backend.distributed is None and r.gradient_world_size > 1,
        "The backend single cannot run in {world_size} processes, unless they are one group of "
        "tensor_parallel: they would train {gradient_ranks} separate models.",
        CHOOSE_BACKEND,
    ),
    Rule(
        "horovodrun-without-horovod",
        lambda r: r.machine.ranks.launcher == "horovod" and r.backend.name != "horovod",
        "{backend} cannot run under horovodrun, which sets up only Horovod. The other backends "
        "start with `stoke-like launch` or torchrun.",
        CHOOSE_BACKEND,
    ),
    Rule(
        "mpirun-without-discovery",
        _mpi_undiscovered,
        "MPI started {world_size} processes, but auto_mpi_discovery is off, so they cannot find "
        "one another.",
        remedies.DISCOVER_MPI,
    ),
    Rule(
        "gpu-without-cuda",
        lambda r: r.gpu and not r.machine.cuda,
        "A GPU was asked for, but CUDA is not available to torch.",
        remedies.USE_CPU,
    ),
    Rule(
        "gpu-without-local-rank",
        lambda r: (
            _on_gpu(r) and r.chosen_device_index is None and "local_rank" in r.machine.ranks.assumed
        ),
        "LOCAL_RANK is not set, so this process cannot tell which GPU is its own.",
        remedies.SET_LOCAL_RANK,
    ),
    Rule(
        "more-ranks-than-gpus",
        lambda r: _on_gpu(r) and _too_few_gpus(r),
        "This host runs {local_processes} processes but has {gpu_count} visible GPU(s).",
        remedies.FEWER_RANKS,
    ),
    Rule(
        "no-such-gpu",
        lambda r: _on_gpu(r) and (r.chosen_device_index or -1) >= r.machine.gpu_count,
        "DDPConfig.local_rank is {device_index}, but this host has {gpu_count} visible GPU(s).",
        fixed("Leave local_rank at None, to use the launcher's.", {"DDPConfig.local_rank": None}),
    ),
    Rule(
        "nccl-missing",
        lambda r: _on_gpu(r) and _starts_group(r) and r.group_kind == "nccl" and not r.machine.nccl,
        "{backend} on GPUs uses NCCL, which this build of torch lacks.",
        remedies.USE_GLOO,
    ),
    Rule(
        "horovod-without-gpu-support",
        lambda r: _on_gpu(r) and _horovod_lacks_gpu_support(r),
        "This Horovod was built for the CPU, and would abort the process at the first gradient "
        "on a GPU.",
        remedies.REBUILD_HOROVOD,
    ),
    Rule(
        "mpi-missing",
        lambda r: _starts_group(r) and r.group_kind == "mpi" and not r.machine.mpi,
        'An "mpi" process group was asked for, which this build of torch lacks.',
        remedies.USE_GLOO,
    ),
    # Batch sizes.
    Rule(
        "auto-batch-without-global-batch",
        lambda r: r.request.batch_size_per_device == AUTO and r.request.global_batch_size is None,
        'batch_size_per_device="auto" needs global_batch_size, without which the choice would '
        "change what an update is.",
        fixed(
            "Pass global_batch_size, or a number as batch_size_per_device.",
            {"batch_size_per_device": 1},
        ),
    ),
    Rule(
        "global-batch-disagrees",
        lambda r: _accumulation_chosen(r) and _global_batch_missed(r, r.request.grad_accum),
        "global_batch_size={global_batch_size} disagrees with grad_accum_steps={grad_accum_steps}"
        ", at {batch_size} samples on each of {data_ranks} data rank(s).",
        fixed("Drop grad_accum_steps, which global_batch_size derives.", {"grad_accum": None}),
    ),
    Rule(
        "global-batch-indivisible",
        lambda r: _global_batch_missed(r, r.grad_accum),
        "global_batch_size={global_batch_size} is not a multiple of "
        "batch_size_per_device={batch_size} times {data_ranks} data rank(s).",
        remedies.ROUND_GLOBAL_BATCH,
    ),
    # The active configs.
    Rule(
        "shard-size-indivisible",
        lambda r: (
            r.backend.name == "fsdp2"
            and r.gradient_world_size % (r.config(FSDP2Config).shard_size or 1)
        ),
        "FSDP2Config.shard_size={shard_size} does not divide {gradient_ranks}, which is the world "
        "size over any tensor_parallel.",
        remedies.DIVIDE_WORLD,
    ),
    Rule(
        "offload-optimizer-unsharded",
        lambda r: _deepspeed(r, 0) and _offloads(r.zero.offload_optimizer),
        "offload_optimizer needs ZeRO stage 1 or above: {backend} would ignore it.",
        fixed(
            "Set offload_optimizer=None, or use deepspeed-zero1 or above.",
            {"DeepspeedConfig.zero_optimization.offload_optimizer": None},
        ),
    ),
    Rule(
        "offload-param-unsharded",
        lambda r: _deepspeed(r, 0, 1, 2) and _offloads(r.zero.offload_param),
        "offload_param needs ZeRO stage 3: {backend} would ignore it.",
        fixed(
            "Set offload_param=None, or use deepspeed-zero3.",
            {"DeepspeedConfig.zero_optimization.offload_param": None},
        ),
    ),
    Rule(
        "offload-optimizer-to-nvme",
        lambda r: (
            _deepspeed(r, 1, 2, 3) and getattr(r.zero.offload_optimizer, "device", 0) == "nvme"
        ),
        "offload_optimizer to NVMe updates one part of the model at a time, but clipping and "
        "the overflow check need all gradients before the first part is updated.",
        fixed(
            'Set its device to "cpu".',
            {"DeepspeedConfig.zero_optimization.offload_optimizer.device": "cpu"},
        ),
    ),
    Rule(
        "offload-needs-deepspeeds-optimizer",
        lambda r: r.backend.library == "deepspeed" and r.keys_for_deepspeeds_optimizer,
        "With {own_optimizer_keys} DeepSpeed updates the weights by its own Adam, but here the "
        "optimizer that the script passes makes every update.",
        remedies.DROP_OWN_OPTIMIZER_KEYS,
    ),
    Rule(
        "predivide-with-reduce-scatter",
        lambda r: (
            _deepspeed(r, 2, 3)
            and r.zero.reduce_scatter
            and _divides_early(r.config(DeepspeedConfig))
        ),
        "{backend} does not support prescale_gradients or gradient_predivide_factor together "
        "with reduce_scatter.",
        fixed(
            "Set reduce_scatter=False in DeepspeedZeROConfig, or leave both at their defaults.",
            {"DeepspeedConfig.zero_optimization.reduce_scatter": False},
        ),
    ),
    Rule(
        "allgather-bucket-odd",
        lambda r: _deepspeed(r, 1, 2) and r.zero.allgather_bucket_size % 2,
        "allgather_bucket_size must be even under {backend}, which aligns its partitions.",
        remedies.EVEN_BUCKET,
    ),
    Rule(
        "communication-type-disagrees",
        lambda r: _deepspeed(r, 0, 1, 2, 3) and _two_communication_types(r.config(DeepspeedConfig)),
        "fp32_allreduce disagrees with the communication_data_type in DeepspeedConfig.extra.",
        fixed("Set fp32_allreduce=False.", {"DeepspeedConfig.fp32_allreduce": False}),
    ),
    Rule(
        "fsdp-compute-dtype",
        lambda r: _fsdp(r).compute_dtype not in (None, r.precision.dtype),
        "FairscaleFSDPConfig.compute_dtype contradicts the precision, {precision}.",
        fixed(
            "Leave compute_dtype at None, and choose the type with precision.",
            {"FairscaleFSDPConfig.compute_dtype": None},
        ),
    ),
    Rule(
        "fsdp-buffer-dtype",
        lambda r: _fsdp(r).buffer_dtype not in (None, torch.float32, r.precision.dtype),
        "FairscaleFSDPConfig.buffer_dtype is neither float32 nor the type of the precision, "
        "{precision}.",
        fixed(
            "Leave buffer_dtype at None, or pass the precision that matches it.",
            {"FairscaleFSDPConfig.buffer_dtype": None},
        ),
    ),
    Rule(
        "fsdp-reduce-scatter-unmixed",
        lambda r: _fsdp(r).fp32_reduce_scatter and r.precision.dtype == torch.float32,
        "FairscaleFSDPConfig.fp32_reduce_scatter needs a mixed precision: in fp32 the gradients "
        "are reduced in fp32 anyway.",
        fixed(
            'Set fp32_reduce_scatter=False, or pass precision="bf16" or "fp16".',
            {"FairscaleFSDPConfig.fp32_reduce_scatter": False},
        ),
    ),
    Rule(
        "fsdp-offload-disagrees",
        lambda r: r.gpu and _fsdp(r).move_grads_to_cpu not in (None, _fsdp(r).move_params_to_cpu),
        "FairscaleFSDPConfig.move_grads_to_cpu differs from move_params_to_cpu: on a GPU, each "
        "gradient has to be where its parameter is.",
        fixed(
            "Leave move_grads_to_cpu at None, which follows move_params_to_cpu.",
            {"FairscaleFSDPConfig.move_grads_to_cpu": None},
        ),
    ),
    Rule(
        "horovod-predivide-without-average",
        lambda r: (
            r.backend.name == "horovod" and _predivides_without_average(r.config(HorovodConfig))
        ),
        'HorovodConfig.gradient_predivide_factor needs op="Average": it splits the division '
        "that only an average has.",
        fixed(
            'Set gradient_predivide_factor=1.0, or op="Average".',
            {"HorovodConfig.gradient_predivide_factor": 1.0},
        ),
    ),
    Rule(
        "apex-scale-range",
        lambda r: r.precision.apex and _scale_range_empty(r.config(ApexConfig)),
        "ApexConfig.min_loss_scale is above max_loss_scale.",
        fixed("Lower min_loss_scale, or leave it at None.", {"ApexConfig.min_loss_scale": None}),
    ),
)


class _Terms(dict[str, Any]):
    """The values of `TERMS` for one resolution, for `str.format_map`.

    A term is worked out only when a reason names it, since not all have a value for every request.
    """

    def __init__(self, resolution: Resolution) -> None:
        self._resolution = resolution

    def __missing__(self, name: str) -> Any:
        return TERMS[name](self._resolution)


def find_problems(resolution: Resolution) -> list[Problem]:
    """A problem for each rule that the resolution breaks."""
    return [
        Problem(
            rule.name, rule.reason.format_map(_Terms(resolution)), *rule.remedy.advise(resolution)
        )
        for rule in RULES
        if rule.condition(resolution)
    ]
