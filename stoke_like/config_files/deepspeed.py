"""Reads DeepSpeed's JSON into `Stoke`'s arguments and a `DeepspeedConfig`."""

from typing import Any

import attrs

from stoke_like.config_files import deepspeed_precision, deepspeed_zero, parallelism
from stoke_like.config_files.deepspeed_precision import data_type
from stoke_like.config_files.scalars import is_auto, untyped
from stoke_like.config_files.section import Section
from stoke_like.configs import (
    ClipGradNormConfig,
    DeepspeedActivationCheckpointingConfig,
    DeepspeedAIOConfig,
    DeepspeedConfig,
    DeepspeedFlopsConfig,
    DeepspeedPLDConfig,
    DeepspeedTensorboardConfig,
)
from stoke_like.configs.checks import Check, boolean, integer, non_negative, one_of, real, text
from stoke_like.configs.fields import Config

_BATCH = {
    "train_micro_batch_size_per_gpu": "batch_size_per_device",
    "gradient_accumulation_steps": "grad_accum_steps",
    "train_batch_size": "global_batch_size",
}
#: Keys that are fields of `DeepspeedConfig` as they stand.
_FIELDS = (
    *("disable_allgather", "dump_state", "fp32_allreduce", "gradient_predivide_factor"),
    *("prescale_gradients", "sparse_gradients", "steps_per_print", "wall_clock_breakdown"),
)
#: Sections that a config class turns on by being there.
_SWITCHED: dict[str, type[Config]] = {
    "flops_profiler": DeepspeedFlopsConfig,
    "progressive_layer_drop": DeepspeedPLDConfig,
    "tensorboard": DeepspeedTensorboardConfig,
}


def _as_it_is(value: Any) -> Any:
    return value


#: Keys and sections that reach the engine through `extra`.
_PASSED_ON: dict[str, Check] = {
    "communication_data_type": data_type,
    "disable_python_gc": boolean,
    "log_level": text,
    "memory_breakdown": boolean,
}
_SECTIONS_PASSED_ON: dict[str, dict[str, Check]] = {
    "comet": dict.fromkeys(["enabled", "online"], boolean)
    | dict.fromkeys(["api_key", "experiment_key", "experiment_name", "mode"], text)
    | {"project": text, "workspace": text, "samples_log_interval": integer(1)},
    "comms_logger": dict.fromkeys(["enabled", "verbose", "prof_all", "debug"], boolean)
    | {"prof_ops": _as_it_is},
    "csv_monitor": {"enabled": boolean, "output_path": text, "job_name": text},
    "data_types": dict.fromkeys(["grad_accum_dtype", "param_dtype", "buffer_dtype"], data_type)
    | {"keep_in_fp32_modules": _as_it_is},
    "timers": {"throughput": _as_it_is},
    "wandb": {"enabled": boolean, "group": text, "team": text, "project": text},
}

_OWN_CHECKPOINTS = "checkpoints are written by Stoke.save, in one format for every backend"
_OWN_DATA = "Stoke.DataLoader feeds the model. Put the schedule in your dataset or sampler"
_NO_COMPRESSION = "the model trains uncompressed. Compress it in the script, before or after"
#: Features that are left out, with a warning -> what happens instead, and the way out.
_IGNORED = {
    "autotuning": "nothing is tuned. Run DeepSpeed's autotuner, and pass the file that it writes",
    "checkpoint": _OWN_CHECKPOINTS,
    "comms_config": 'DeepSpeed does not read it either. Name the section "comms_logger"',
    "compile": 'the model is not compiled. Pass compile=True with backend="fsdp2" or "ddp"',
    "compression_training": _NO_COMPRESSION,
    "curriculum_learning": _OWN_DATA,
    "data_efficiency": _OWN_DATA,
    "dataloader_drop_last": "pass drop_last=True to Stoke.DataLoader",
    "datastates": _OWN_CHECKPOINTS,
    "deterministic_mode": "pass seed to Stoke, and call torch.use_deterministic_algorithms(True)",
    "eigenvalue": _NO_COMPRESSION,
    "elasticity": "the batch size is fixed. Set train_batch_size, which holds at any world size",
    "graph_harvesting": "DeepSpeed has removed it. Remove the key",
    "hybrid_engine": "generate inside `with stoke.unsharded()`",
    "monitor_config": "DeepSpeed does not read it either. Move its sections to the top level",
    "nebula": _OWN_CHECKPOINTS,
    "pipeline": f"{parallelism.NO_PIPELINE}. Use ZeRO stage 3 or tensor_parallel",
    "quantize_training": _NO_COMPRESSION,
    "sparse_attention": "DeepSpeed has removed it. Build the attention into the model",
    "weight_quantization": _NO_COMPRESSION,
}
_SKIPPED = (
    *("managed_gradient_accumulation", "seq_parallel_communication_data_type"),
    *("use_data_before_expert_parallelism", "zero_allow_untested_optimizer"),
    "zero_force_ds_cpu_optimizer",
)

KEYS = frozenset(
    [
        *(*_BATCH, *_FIELDS, *_SWITCHED, *_PASSED_ON, *_SECTIONS_PASSED_ON, *_IGNORED, *_SKIPPED),
        *(*parallelism.DEEPSPEED_KEYS, *deepspeed_precision.KEYS, "expert_parallel"),
        *("activation_checkpointing", "aio", "allgather_size", "gradient_allreduce_op"),
        *("gradient_clipping", "optimizer", "scheduler", "zero_optimization"),
    ]
)


def read(top: Section) -> None:
    """Read a DeepSpeed file into `top.file`."""
    top = attrs.evolve(top, takes_auto=True)
    top.allow(KEYS)
    _refuse_unsupported(top)
    _warn_of_ignored(top)
    top.skip(*_SKIPPED)

    zero = deepspeed_zero.read(top)
    precision, fp16 = deepspeed_precision.read(top)
    fields = attrs.fields_dict(DeepspeedConfig)
    config = DeepspeedConfig(
        **top.pick({key: fields[key].metadata["check"] for key in _FIELDS}),
        **{key: _switched(top.child(key), kind) for key, kind in _SWITCHED.items()},
        activation_checkpointing=top.child("activation_checkpointing").build(
            DeepspeedActivationCheckpointingConfig
        ),
        aio=_aio(top.child("aio")),
        fp16=fp16,
        zero_optimization=zero,
        extra=_extra(top),
    )

    settings = top.file.settings
    settings["backend"] = f"deepspeed-zero{zero.stage}"
    if precision:
        settings["precision"] = precision
    settings |= {ours: top.get(key, integer(1)) for key, ours in _BATCH.items() if top.has(key)}
    if top.has("train_batch_size") and len(_BATCH.keys() & top.values) == 1:
        settings["grad_accum_steps"] = 1  # As DeepSpeed does, which settles the micro-batch.
    if max_norm := top.get("gradient_clipping", non_negative):
        settings["grad_clip"] = ClipGradNormConfig(max_norm)
    parallelism.read_deepspeed(top)
    settings["configs"] = [config]


def _refuse_unsupported(top: Section) -> None:
    experts = top.child("expert_parallel")
    if any(experts.get(size, integer(), 1) > 1 for size in ("autoep_size", "ep_size")):
        raise top.error(
            "expert_parallel",
            "gives each rank its own experts, which is not supported. Remove it, and shard the "
            "experts with ZeRO stage 3",
        )
    if top.is_on("expert_parallel"):
        top.warn("expert_parallel", "is ignored: it is not supported. Remove the section")
    if top.get("gradient_allreduce_op", one_of(["mean", "sum"])) == "sum":
        raise top.error(
            "gradient_allreduce_op",
            "cannot be sum: gradients are averaged. Multiply the loss by the world size instead",
        )


def _warn_of_ignored(top: Section) -> None:
    for key, instead in _IGNORED.items():
        if top.is_on(key):
            top.warn(key, f"is ignored: {instead}")
    for key in ("optimizer", "scheduler"):
        section = top.child(key, ("type", "params", "legacy_fusion"))
        if section.values:
            params = untyped(section.child("params").values)
            shown = [section.get("type", text, "no type")]
            shown += [f"{name}={v!r:.40}" for name, v in params.items() if not is_auto(v)]
            top.warn(
                key,
                f"({', '.join(shown)}) is ignored: only the {key} that the script passes to Stoke "
                f"runs. Put these values in Stoke({key}=...), and remove the section",
            )


def _switched(section: Section, kind: type[Config]) -> Any:
    """The config of a section that has `enabled`, or None where it is off."""
    section.allow([*attrs.fields_dict(kind), "enabled", "recompute_fwd_factor"])
    if section.get("recompute_fwd_factor", real("a number", lambda x: x >= 0)):
        section.skip("recompute_fwd_factor")
    config = kind(**section.fields_of(kind))
    return config if section.get("enabled", boolean) else None


def _aio(section: Section) -> DeepspeedAIOConfig:
    section.allow([*attrs.fields_dict(DeepspeedAIOConfig), "intra_op_parallelism", "use_gds"])
    section.skip("use_gds")
    values = section.fields_of(DeepspeedAIOConfig)
    if section.has("thread_count"):
        section.deprecate("thread_count", '"intra_op_parallelism"')
    if section.has("intra_op_parallelism"):
        values["thread_count"] = section.get("intra_op_parallelism", integer(1))
    return DeepspeedAIOConfig(**values)


def _extra(top: Section) -> dict[str, Any]:
    extra = top.pick(_PASSED_ON)
    for key, checks in _SECTIONS_PASSED_ON.items():
        values = top.child(key, checks).pick(checks)
        extra[key] = {name: value for name, value in values.items() if value is not None}
    return {key: value for key, value in extra.items() if value != {}}
