"""Reads what Accelerate's and DeepSpeed's files say about tensor and context parallelism.

Both call the cut of a sequence "sequence parallelism" when it is DeepSpeed's. In all its forms the
ranks of a group share their samples and count as one in the batch size, as they do here.
"""

from stoke_like.config_files.section import Section
from stoke_like.configs.checks import integer, one_of

NO_PIPELINE = (
    "there is no pipeline parallelism, whose schedule would have to replace the script's loop"
)

_PREFIX = "parallelism_config_"
_SIZES = {
    "tp_size": "tensor_parallel",
    "cp_size": "context_parallel",
    "sp_size": "context_parallel",
}
#: Accelerate's keys for how the ranks exchange a sequence, which does not change the result.
_EXCHANGE = (
    *("cp_backend", "cp_comm_strategy", "sp_backend", "sp_attn_implementation", "sp_seq_length"),
    "sp_seq_length_is_variable",
)
_ACCELERATE_KEYS = (*_SIZES, *_EXCHANGE, "dp_replicate_size", "dp_shard_size")

#: DeepSpeed's keys for which layers are cut.
_PLANS = (
    *("injection_policy_tuple", "partition_config", "preset_model", "vocab_parallel_embedding"),
    "vocab_parallel_lm_head",
)
_TUNING = (
    *("keep_module_on_host", "kernel_inject", "replace_with_kernel_inject", "tp_grain_size"),
    *("tp_overlap_comm", "vocab_parallel_ce_backend"),
)
_TENSOR_SIZES = ("autotp_size", "tp_size")
DEEPSPEED_KEYS = ("tensor_parallel", "sequence_parallel_size", "data_parallel_size")


def _take_size(section: Section, key: str, name: str) -> None:
    """Make the size under `key` the setting `name`. Both libraries take 0 and 1 for off."""
    size = section.get(key, integer(), 1)
    if size > 1 and (earlier := section.file.settings.setdefault(name, size)) != size:
        raise section.error(key, f"disagrees with another key, which sets {name} to {earlier}")


def read_accelerate(top: Section, kind: str | None) -> int | None:
    """Read `parallelism_config`, and the older `tp_config` where `kind` is TP, into `top.file`.

    Returns the ranks in a shard group, where the file asks for replicas of them.
    """
    if kind == "TP":
        _take_size(top.child("tp_config", ["tp_size"]), "tp_size", "tensor_parallel")
    section = top.child("parallelism_config", [_PREFIX + key for key in _ACCELERATE_KEYS])
    if all(section.get(_PREFIX + key, integer(), 1) > 1 for key in ("cp_size", "sp_size")):
        raise section.error(
            f"{_PREFIX}sp_size", f'cuts the sequence, as "{_PREFIX}cp_size" does. Keep one of them'
        )
    for key, name in _SIZES.items():
        _take_size(section, _PREFIX + key, name)
    section.get(f"{_PREFIX}cp_comm_strategy", one_of(["allgather", "alltoall"]))
    section.skip(*(_PREFIX + key for key in _EXCHANGE))

    settings = top.file.settings
    replicas: int = section.get(f"{_PREFIX}dp_replicate_size", integer(1), 1)
    left = (top.file.launch.processes or 0) // (replicas * settings.get("tensor_parallel", 1))
    # Accelerate shards over its context ranks too, and leaves them out of this size.
    shards = section.get(f"{_PREFIX}dp_shard_size", integer(1), 0)
    size: int = shards * settings.get("context_parallel", 1) or left
    return size if size and replicas > 1 else None


def read_deepspeed(top: Section) -> None:
    """Read `DEEPSPEED_KEYS` into `top.file`."""
    _take_size(top, "sequence_parallel_size", "context_parallel")
    top.get("data_parallel_size", integer(1))
    top.skip("data_parallel_size")  # It follows from the world size.
    section = top.child("tensor_parallel", (*_TENSOR_SIZES, *_PLANS, *_TUNING, "dtype", "tp"))
    for part in (section, section.child("tp", (*_TENSOR_SIZES, "tp_grain_size"))):
        for key in _TENSOR_SIZES:
            _take_size(part, key, "tensor_parallel")
        part.skip(*_TUNING)
    for key in filter(section.is_on, _PLANS):
        section.warn(
            key,
            "is ignored: the model's own plan says which layers are cut. For another, pass "
            "TensorParallelConfig(plan=...) in configs",
        )
    if section.is_on("dtype"):
        section.warn("dtype", 'is ignored: the sections "bf16" and "fp16" choose the precision')
