"""The config classes: Stoke 0.2's shapes, and values checked when built and when assigned."""

import copy
import inspect
import math
import pickle
import re
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from harness.commands import ROOT

from stoke_like import configs as c
from stoke_like.configs.fields import Config, checked_copy, is_default

CLASSES = [
    kind
    for kind in (getattr(c, name) for name in c.__all__)
    if isinstance(kind, type) and issubclass(kind, Config)
]
REQUIRED = {c.ClipGradConfig: (1.0,), c.ClipGradNormConfig: (1.0,)}

# Programs for Stoke 0.2 pass fields by position, so this order is part of the interface.
POSITIONAL = {
    c.AMPConfig: "backoff_factor growth_factor growth_interval init_scale",
    c.ApexConfig: "cast_model_outputs convert_to_sync_batch_norm max_loss_scale min_loss_scale "
    "scaler_per_loss verbosity",
    c.ClipGradConfig: "clip_value",
    c.ClipGradNormConfig: "max_norm norm_type",
    c.DDPConfig: "local_rank auto_mpi_discovery convert_to_sync_batch_norm backend "
    "broadcast_buffers bucket_cap_mb find_unused_parameters gradient_as_bucket_view init_method "
    "no_sync static_graph",
    c.FSDP2Config: "wrap reshard_after_forward shard_size cpu_offload keep",
    c.TensorParallelConfig: "plan",
    c.HorovodConfig: "compression convert_to_sync_batch_norm gradient_predivide_factor op "
    "use_fork_server",
    c.FairscaleOSSConfig: "broadcast_fp16 force_broadcast_object",
    c.FairscaleSDDPConfig: "auto_refresh_trainable broadcast_buffers reduce_buffer_size "
    "reduce_fp16 sync_models_at_startup warn_on_trainable_params_changed",
    c.FairscaleFSDPConfig: "bucket_cap_mb buffer_dtype clear_autocast_cache compute_dtype "
    "disable_reshard_on_root flatten_parameters force_input_to_fp32 fp32_reduce_scatter "
    "gradient_predivide_factor gradient_postdivide_factor move_grads_to_cpu move_params_to_cpu "
    "no_broadcast_optim_state reshard_after_forward verbose",
    c.DeepspeedConfig: "activation_checkpointing aio auto_mpi_discovery disable_allgather "
    "dist_backend distributed_port dump_state flops_profiler fp16 fp32_allreduce "
    "gradient_predivide_factor init_method prescale_gradients progressive_layer_drop "
    "sparse_gradients steps_per_print tensorboard verbose wall_clock_breakdown zero_optimization",
    c.DeepspeedZeROConfig: "allgather_bucket_size allgather_partitions contiguous_gradients "
    "grad_hook ignore_unused_parameters legacy_stage1 offload_optimizer offload_param "
    "overlap_comm reduce_bucket_size reduce_scatter round_robin_gradients stage "
    "stage3_max_live_parameters stage3_max_reuse_distance stage3_prefetch_bucket_size "
    "stage3_param_persistence_threshold stage3_gather_fp16_weights_on_model_save sub_group_size",
    c.DeepspeedFP16Config: "hysteresis initial_scale_power loss_scale loss_scale_window "
    "min_loss_scale",
    c.DeepspeedOffloadOptimizerConfig: "buffer_count device fast_init nvme_path pin_memory "
    "pipeline pipeline_read pipeline_write",
    c.DeepspeedOffloadParamConfig: "buffer_count buffer_size device max_in_cpu nvme_path "
    "pin_memory",
    c.DeepspeedAIOConfig: "block_size ignore_unused_parameters overlap_events queue_depth "
    "single_submit thread_count",
    c.DeepspeedActivationCheckpointingConfig: "contiguous_memory_optimization cpu_checkpointing "
    "number_checkpoints partition_activations profile synchronize_checkpoint_boundary",
    c.DeepspeedFlopsConfig: "detailed module_depth output_file profile_step top_modules",
    c.DeepspeedPLDConfig: "theta gamma",
    c.DeepspeedTensorboardConfig: "output_path job_name",
    c.DeepspeedLeafModuleConfig: "",
}


def build(kind, **fields):
    required = dict(zip(POSITIONAL[kind].split(), REQUIRED.get(kind, ()), strict=False))
    return kind(**required | fields)


@pytest.mark.parametrize("kind", CLASSES)
def test_positional_order(kind):
    assert [f.name for f in attrs.fields(kind) if not f.kw_only] == POSITIONAL[kind].split()


@pytest.mark.parametrize("kind", CLASSES)
def test_a_config_survives_copying_and_plain_data(kind):
    config = build(kind)
    assert copy.deepcopy(config) == config
    assert pickle.loads(pickle.dumps(config)) == config
    assert kind(**attrs.asdict(config)) == config


@pytest.mark.parametrize("kind", CLASSES)
def test_every_field_is_checked_when_built_and_when_assigned(kind):
    config = build(kind)
    for field in attrs.fields(kind):
        named = re.escape(f"{kind.__name__}.{field.name} must")
        with pytest.raises(ValueError, match=named):
            build(kind, **{field.name: object()})
        with pytest.raises(ValueError, match=named):
            setattr(config, field.name, object())
    assert config == build(kind)


@pytest.mark.parametrize(
    ("kind", "field", "given", "stored"),
    [
        (c.DDPConfig, "local_rank", "0", 0),
        (c.DDPConfig, "local_rank", np.int64(3), 3),
        (c.DDPConfig, "local_rank", -1, None),
        (c.DDPConfig, "backend", c.BackendOptions.mpi, "mpi"),
        (c.DDPConfig, "no_sync", 0, False),
        (c.HorovodConfig, "op", c.HorovodOps.Adasum, "Adasum"),
        (c.DeepspeedZeROConfig, "reduce_bucket_size", 2e8, 200_000_000),
        (c.DeepspeedZeROConfig, "sub_group_size", "1e9", 10**9),
        (c.DeepspeedOffloadParamConfig, "device", c.OffloadDevice.nvme, "nvme"),
        (c.DeepspeedOffloadParamConfig, "nvme_path", Path("/fast"), "/fast"),
        (c.DeepspeedConfig, "zero_optimization", None, c.DeepspeedZeROConfig()),
        (c.DeepspeedConfig, "zero_optimization", {"stage": 2}, c.DeepspeedZeROConfig(stage=2)),
        (c.DeepspeedLeafModuleConfig, "classes", torch.nn.GRU, ("torch.nn.modules.rnn.GRU",)),
        (c.ClipGradNormConfig, "norm_type", "inf", math.inf),
        (c.ClipGradNormConfig, "max_norm", 3, 3.0),
        (c.ApexConfig, "cast_model_outputs", "bf16", torch.bfloat16),
        (c.ApexConfig, "cast_model_outputs", torch.half, torch.float16),
        (c.FSDP2Config, "wrap", "Block", ("Block",)),
        (c.FSDP2Config, "wrap", torch.nn.Linear, (torch.nn.Linear,)),
        (c.FSDP2Config, "wrap", [torch.nn.Linear, "layers.0"], (torch.nn.Linear, "layers.0")),
    ],
)
def test_values_are_stored_in_one_form(kind, field, given, stored):
    assigned = build(kind)
    setattr(assigned, field, given)
    for config in (build(kind, **{field: given}), assigned):
        assert getattr(config, field) == stored
        assert type(getattr(config, field)) is type(stored)


@pytest.mark.parametrize(
    ("kind", "field", "value", "message"),
    [
        (c.AMPConfig, "growth_interval", True, "whole number"),
        (c.AMPConfig, "growth_interval", 1.5, "whole number"),
        (c.AMPConfig, "growth_interval", math.inf, "whole number"),
        (c.AMPConfig, "growth_factor", 1, "above 1"),
        (c.AMPConfig, "backoff_factor", 1, "between 0 and 1"),
        (c.AMPConfig, "init_scale", 10**400, "finite"),
        (c.ClipGradConfig, "clip_value", True, "above 0"),
        (c.ClipGradNormConfig, "max_norm", math.nan, "above 0"),
        (c.ClipGradNormConfig, "norm_type", 0, "above 0, or inf"),
        (c.ClipGradNormConfig, "norm_type", -math.inf, "above 0, or inf"),
        (c.DDPConfig, "no_sync", "false", "True or False"),
        (c.DDPConfig, "backend", "glo", 'did you mean "gloo"'),
        (c.DDPConfig, "bucket_cap", 1, 'did you mean "bucket_cap_mb"'),
        (c.HorovodConfig, "op", "average", 'did you mean "Average"'),
        (c.HorovodConfig, "op", c.BackendOptions.gloo, "Average, Sum, Adasum"),
        (c.ApexConfig, "cast_model_outputs", torch.int8, "float32"),
        (c.FSDP2Config, "wrap", [torch.nn.ReLU()], "not a ReLU instance"),
        (c.DeepspeedZeROConfig, "stage", 4, "from 0 to 3"),
        (c.DeepspeedConfig, "fp16", True, "must be a DeepspeedFP16Config"),
        (c.DeepspeedConfig, "zero_optimization", {"stag": 1}, 'did you mean "stage"'),
    ],
)
def test_bad_values_are_explained(kind, field, value, message):
    with pytest.raises(ValueError, match=message):
        build(kind, **{field: value})


@pytest.mark.parametrize(
    ("kind", "key", "way_out"),
    [
        (c.DeepspeedConfig, "train_batch_size", "global_batch_size"),
        (c.DeepspeedConfig, "train_micro_batch_size_per_gpu", "batch_size_per_device"),
        (c.DeepspeedConfig, "gradient_accumulation_steps", "grad_accum_steps"),
        (c.DeepspeedConfig, "gradient_clipping", "grad_clip="),
        (c.DeepspeedConfig, "optimizer", "pass optimizer"),
        (c.DeepspeedConfig, "scheduler", "pass scheduler"),
        (c.DeepspeedConfig, "fp16", "precision="),
        (c.DeepspeedConfig, "bf16", "precision="),
        (c.DeepspeedConfig, "torch_autocast", "precision="),
        (c.DeepspeedConfig, "zero_optimization", "the field zero_optimization"),
        (c.DeepspeedZeROConfig, "stage", "backend="),
        (c.DeepspeedZeROConfig, "cpu_offload", "the field offload_optimizer"),
        (c.DeepspeedZeROConfig, "max_live_parameters", "the field stage3_max_live_parameters"),
    ],
)
def test_extra_refuses_keys_that_are_decided_elsewhere(kind, key, way_out):
    with pytest.raises(ValueError, match=f'cannot hold "{key}".*{way_out}'):
        kind(extra={key: 1})


def test_defaults_are_not_shared():
    changed = c.DeepspeedConfig()
    changed.zero_optimization.stage = 3
    changed.zero_optimization.extra["zero_hpz_partition_size"] = 2
    changed.aio.queue_depth = 1
    changed.activation_checkpointing.profile = True
    changed.extra["memory_breakdown"] = True
    fresh = c.DeepspeedConfig()
    assert fresh.zero_optimization == c.DeepspeedZeROConfig()
    assert (fresh.aio.queue_depth, fresh.activation_checkpointing.profile) == (8, False)
    assert fresh.extra == fresh.zero_optimization.extra == {}


def test_a_misspelt_assignment_is_not_swallowed():
    with pytest.raises(AttributeError, match="no_synk"):
        c.DDPConfig().no_synk = False


def test_a_subclass_may_take_its_own_keywords():
    class Wide(c.DDPConfig):
        def __init__(self, *, factor):
            super().__init__(bucket_cap_mb=25 * factor)

    assert Wide(factor=2).bucket_cap_mb == 50


def test_enum_values_are_their_names_and_members_are_not_strings():
    enums = (c.DistributedOptions, c.FP16Options, c.BackendOptions, c.HorovodOps, c.OffloadDevice)
    for member in (member for enum in enums for member in enum):
        assert member.value == member.name != member


@pytest.mark.parametrize("kind", CLASSES)
def test_the_reference_lists_every_field_in_order(kind):
    page = (ROOT / "docs" / "config-classes.md").read_text()
    section = page.split(f"### {kind.__name__}\n")[1].split("\n##")[0]
    listed = re.findall(r"^\| `(\w+)`(\*?) \|", section, flags=re.MULTILINE)
    assert listed == [(f.name, "*" if f.kw_only else "") for f in attrs.fields(kind)]


@pytest.mark.parametrize("kind", CLASSES)
def test_help_explains_every_field_in_order(kind):
    explained = re.findall(r"(?m)^    (\w+): \S", inspect.getdoc(kind).split("Attributes:")[1])
    assert explained == list(attrs.fields_dict(kind))


def test_a_keep_that_was_given_is_told_from_one_that_was_not():
    unset, given = c.FSDP2Config(), c.FSDP2Config(keep="nothing")
    assert unset == given and unset.keep == "nothing"
    assert is_default(checked_copy(unset), "keep") and not is_default(checked_copy(given), "keep")
    with pytest.raises(c.ConfigError, match='keep must be one of .*did you mean "gradients"'):
        c.FSDP2Config(keep="gradient")
