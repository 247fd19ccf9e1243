"""Reads the YAML that `accelerate config` writes."""

from typing import Any

from stoke_like.config_files import accelerate_deepspeed, accelerate_fsdp, parallelism
from stoke_like.config_files.native import COMPILE_CHECKS, read_launch
from stoke_like.config_files.scalars import untyped
from stoke_like.config_files.section import Section
from stoke_like.configs.checks import boolean, one_of

_BACKENDS = {"NO": "single", "MULTI_CPU": "ddp", "MULTI_GPU": "ddp", "FSDP": "fsdp2", "TP": "ddp"}
_OTHER_HARDWARE = "only CUDA and the CPU are supported. Use MULTI_GPU or MULTI_CPU"
_NO_MEGATRON = (
    f"Megatron-LM brings its own models, and {parallelism.NO_PIPELINE}. Use FSDP or DEEPSPEED, "
    "with the sizes in parallelism_config"
)
_NO_FP8 = "is not supported, since its results depend on how a batch is split"
_REFUSED = {
    **dict.fromkeys(["TPU", "XLA"], f"it is for TPUs, and {_OTHER_HARDWARE}"),
    **{
        f"MULTI_{d}": _OTHER_HARDWARE
        for d in ("HPU", "MLU", "MUSA", "NEURON", "NPU", "SDAA", "XPU")
    },
    "MEGATRON_LM": _NO_MEGATRON,
}
_LAUNCH = {
    "processes": "num_processes",
    "machines": "num_machines",
    "main_address": "main_process_ip",
    "main_port": "main_process_port",
}
_ON_EACH_HOST = "run `stoke-like launch` on each host"
#: Keys that are left out, with a warning -> why, and the way out.
_IGNORED = {
    "downcast_bf16": 'it is for TPUs. Set mixed_precision: "bf16"',
    "fp8_config": f"fp8 {_NO_FP8}. Remove the section",
    "ipex_config": "Intel's extension is not applied. Remove the section",
    "megatron_lm_config": f"{_NO_MEGATRON}, and remove the section",
    "mpirun_config": f"start the script with mpirun yourself, or {_ON_EACH_HOST}",
}
_SKIPPED = (
    *("command_file", "commands", "debug", "enable_cpu_affinity", "main_training_function"),
    *("rdzv_backend", "same_network", "tpu_env", "tpu_name", "tpu_use_cluster", "tpu_use_sudo"),
    *("tpu_vm", "tpu_zone"),
)
_DYNAMO = {
    "dynamo_mode": "mode",
    "dynamo_use_fullgraph": "fullgraph",
    "dynamo_use_dynamic": "dynamic",
}

KEYS = frozenset(
    [
        *(*_LAUNCH.values(), *_IGNORED, *_SKIPPED, "compute_environment", "deepspeed_config"),
        *("distributed_type", "dynamo_backend", "dynamo_config", "fp16", "fsdp_config", "gpu_ids"),
        *("machine_rank", "mixed_precision", "parallelism_config", "tp_config", "use_cpu"),
    ]
)


def other_platform(top: Section) -> list[str]:
    """Why the file is of no use here, if it is for a service and not for this machine."""
    if str(top.values.get("compute_environment")).strip().upper() != "AMAZON_SAGEMAKER":
        return []
    return [
        '"compute_environment" is AMAZON_SAGEMAKER, and jobs cannot be submitted to SageMaker. '
        "Use a LOCAL_MACHINE config, and run `stoke-like launch` inside the SageMaker job."
    ]


def read(top: Section) -> None:
    """Read an Accelerate file into `top.file`."""
    top.allow(KEYS)
    top.get("compute_environment", one_of(["LOCAL_MACHINE"]))
    kind = _distributed_type(top)
    precision = _precision(top)
    file = top.file
    # Accelerate writes -1 for a count that is left to the command line.
    unset = [key for key in _LAUNCH.values() if untyped(top.values.get(key)) in (-1, "-1", "")]
    file.launch = read_launch(top.without(*unset), _LAUNCH)

    if kind in _BACKENDS:
        file.settings["backend"] = _BACKENDS[kind]
    if precision:
        file.settings["precision"] = precision
    on_cpu = top.get("use_cpu", boolean) or kind == "MULTI_CPU"
    file.settings["gpu"] = False if on_cpu else "auto"
    file.expects_gpu = kind == "MULTI_GPU" and not on_cpu

    shard_size = parallelism.read_accelerate(top, kind)
    fsdp = top.child("fsdp_config", accelerate_fsdp.KEYS)
    deepspeed = top.child("deepspeed_config", accelerate_deepspeed.KEYS)
    if kind == "FSDP":
        accelerate_fsdp.read(fsdp, shard_size)
    elif kind == "DEEPSPEED":
        accelerate_deepspeed.read(top, deepspeed, precision)
    for needed in ("FSDP", "DEEPSPEED", "TP"):
        key = f"{needed.lower()}_config"
        if kind != needed and top.is_on(key):
            top.warn(key, f"is ignored. To use it, set distributed_type: {needed}")
    _read_dynamo(top)

    for key, instead in _IGNORED.items():
        value = top.values.get(key)
        if any(map(top.child(key).is_on, value)) if isinstance(value, dict) else top.is_on(key):
            top.warn(key, f"is ignored: {instead}")
    if (ids := top.get("gpu_ids", _gpu_ids, "all")) not in ("all", ""):
        top.warn("gpu_ids", f"is ignored. Set CUDA_VISIBLE_DEVICES={ids} to use those GPUs")
    top.skip(*_SKIPPED)


def _word(names: list[str]) -> Any:
    """A check for one of `names`, which takes false for the first.

    A YAML library that rewrote the file has turned a bare NO into false.
    """
    check = one_of(names)
    return lambda value: names[0] if value is False else check(value)


def _distributed_type(top: Section) -> str | None:
    kind: str | None = top.get("distributed_type", _word([*_BACKENDS, "DEEPSPEED", *_REFUSED]))
    if kind in _REFUSED:
        raise top.error("distributed_type", f"cannot be {kind}: {_REFUSED[kind]}")
    return kind


def _precision(top: Section) -> str | None:
    name: str | None = top.get("mixed_precision", _word(["no", "fp16", "bf16", "fp8"]))
    if name == "fp8":
        raise top.error("mixed_precision", f"cannot be fp8, which {_NO_FP8}. Use bf16")
    if top.has("fp16"):
        top.deprecate("fp16", '"mixed_precision"')
        old = "fp16" if top.get("fp16", boolean) else None
        if old and name not in (None, old):
            raise top.error("fp16", f"disagrees with mixed_precision: {name}. Remove it")
        name = name or old
    return "fp32" if name == "no" else name


def _gpu_ids(value: Any) -> str:
    ids = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return ids.strip("[] ").lower()


def _read_dynamo(top: Section) -> None:
    known = [*_DYNAMO, "dynamo_backend", "dynamo_use_regional_compilation"]
    section = top.child("dynamo_config", known)
    section.skip("dynamo_use_regional_compilation")
    owner = section if section.has("dynamo_backend") else top
    if not owner.is_on("dynamo_backend"):
        return
    if top.file.settings.get("backend", "").startswith("deepspeed"):
        owner.warn("dynamo_backend", "is ignored: DeepSpeed runs uncompiled. Use FSDP to compile")
        return
    keywords = {"backend": owner.get("dynamo_backend", COMPILE_CHECKS["backend"])}
    for key, name in _DYNAMO.items():
        if section.has(key):
            keywords[name] = section.get(key, COMPILE_CHECKS[name])
    top.file.settings["compile"] = keywords
