"""Reads Accelerate's `fsdp_config`. Both versions of FSDP run as `fsdp2`."""

from typing import Any

from stoke_like.config_files.section import Section
from stoke_like.configs import FSDP2Config
from stoke_like.configs.checks import boolean, integer, one_of, several, text

#: In the order of the numbers, from 1, that older files have in their place.
_STRATEGIES = ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"]
_POLICIES = ["TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"]
_SKIPPED = (
    *("fsdp_activation_checkpointing_offload", "fsdp_backward_prefetch"),
    *("fsdp_backward_prefetch_policy", "fsdp_cpu_ram_efficient_loading", "fsdp_forward_prefetch"),
    *("fsdp_min_num_params", "fsdp_state_dict_type", "fsdp_sync_module_states"),
    *("fsdp_use_orig_params", "min_num_params"),
)

KEYS = (
    *(*_SKIPPED, "fsdp_activation_checkpointing", "fsdp_auto_wrap_policy", "fsdp_ignored_modules"),
    *("fsdp_offload_params", "fsdp_reshard_after_forward", "fsdp_sharding_strategy"),
    *("fsdp_transformer_layer_cls_to_wrap", "fsdp_version", "offload_params", "sharding_strategy"),
)


def read(section: Section, shard_size: int | None) -> None:
    """Read the section into `section.file`. `shard_size` comes from `parallelism_config`."""
    settings, launch = section.file.settings, section.file.launch
    section.get("fsdp_version", integer(1, 2))
    section.skip(*_SKIPPED)
    if section.is_on("fsdp_ignored_modules"):
        section.warn(
            "fsdp_ignored_modules",
            "is ignored: every module is sharded, and trains unless its requires_grad is off",
        )

    wrap = _wrap(section)
    if section.get("fsdp_activation_checkpointing", boolean):
        settings["activation_checkpointing"] = wrap or True
    key, strategy = _strategy(section)
    offload = section.get(_spelling(section, "offload_params"), boolean, False)
    if strategy == "NO_SHARD" and not offload:
        settings["backend"] = "ddp"
        return
    if strategy == "NO_SHARD":
        shard_size = 1
    elif strategy.startswith("HYBRID") and not shard_size:
        if launch.processes:
            on_a_host = launch.processes // (launch.machines or 1)
            shard_size = max(1, on_a_host // settings.get("tensor_parallel", 1))
        else:
            section.warn(key, "shards over all ranks. To shard by host, set num_processes")
    reshard = strategy not in ("SHARD_GRAD_OP", "HYBRID_SHARD_ZERO2")
    settings["configs"] = [FSDP2Config(wrap, reshard, shard_size, offload)]


def _spelling(section: Section, old: str) -> str:
    """The key under which a setting is given: `fsdp_` and its name, or in old files the name."""
    key = f"fsdp_{old}"
    if not section.has(old):
        return key
    if section.has(key):
        raise section.error(old, f'is repeated as "{key}". Remove it')
    section.deprecate(old, f'"{key}"')
    return old


def _strategy_name(value: Any) -> str:
    if isinstance(value, bool):  # Version 2 asks only whether to reshard.
        return "FULL_SHARD" if value else "SHARD_GRAD_OP"
    if isinstance(value, int):
        number: int = integer(1, len(_STRATEGIES))(value)
        return _STRATEGIES[number - 1]
    return str(one_of(_STRATEGIES)(value))


def _strategy(section: Section) -> tuple[str, str]:
    key, newer = _spelling(section, "sharding_strategy"), "fsdp_reshard_after_forward"
    if not section.has(key):
        key = newer
    strategy = section.get(key, _strategy_name, "FULL_SHARD")
    if section.get(newer, _strategy_name, strategy) != strategy:
        section.warn(newer, f'is ignored in favour of "{key}". Keep one of them')
    return key, strategy


def _class_names(value: Any) -> tuple[str, ...]:
    names = (name.strip() for item in several(text)(value) for name in item.split(","))
    return tuple(filter(None, names))


def _wrap(section: Section) -> tuple[str, ...] | None:
    policy = section.get("fsdp_auto_wrap_policy", one_of(_POLICIES))
    names: tuple[str, ...] = section.get("fsdp_transformer_layer_cls_to_wrap", _class_names, ())
    if policy == "SIZE_BASED_WRAP":
        section.warn(
            "fsdp_auto_wrap_policy",
            "cannot wrap by size (fsdp_min_num_params), so the model's repeated blocks are "
            "wrapped. To choose them, name their classes in fsdp_transformer_layer_cls_to_wrap",
        )
    return () if policy == "NO_WRAP" else names or None
