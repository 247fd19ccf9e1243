"""Accelerate's YAML and DeepSpeed's JSON."""

import json

import pytest

from stoke_like import StokeWarning, load_config
from stoke_like import configs as c
from stoke_like.configs import ConfigError
from stoke_like.configs.files import LaunchSettings, launch_settings

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def write(tmp_path):
    def write(content, name="settings"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


def zero(**fields):
    return {"zero_optimization": fields}


def zero_of(settings):
    return settings["configs"][0].zero_optimization


# DeepSpeed.


def test_a_whole_deepspeed_file(write):
    path = write("""{
        "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2,
        "train_batch_size": 16, "gradient_clipping": 0.5, "steps_per_print": 50,
        "fp16": {"enabled": true, "loss_scale_window": 200}, "bf16": {"enabled": false},
        "zero_optimization": {
            "stage": 3, "reduce_bucket_size": 2e8, "stage3_prefetch_bucket_size": "auto",
            "offload_optimizer": {"device": "cpu", "ratio": 0.5},
            "offload_param": {"device": "none"},
            "stage3_gather_16bit_weights_on_model_save": true, "zero_hpz_partition_size": 2,
            "leaf_module": {"classes": ["Experts"]}
        },
        "aio": {"intra_op_parallelism": 2}, "flops_profiler": {"enabled": false},
        "csv_monitor": {"enabled": true}, "communication_data_type": "float32",
        "zero_allow_untested_optimizer": true, "elasticity": {"enabled": false}
    }""")
    section = c.DeepspeedZeROConfig(
        stage=3,
        reduce_bucket_size=200_000_000,
        offload_optimizer=c.DeepspeedOffloadOptimizerConfig(extra={"ratio": 0.5}),
        stage3_gather_fp16_weights_on_model_save=True,
        leaf_module=c.DeepspeedLeafModuleConfig(classes=["Experts"]),
        extra={"zero_hpz_partition_size": 2},
    )
    engine = c.DeepspeedConfig(
        zero_optimization=section,
        fp16=c.DeepspeedFP16Config(initial_scale_power=16, loss_scale_window=200),
        aio=c.DeepspeedAIOConfig(thread_count=2),
        steps_per_print=50,
        extra={"csv_monitor": {"enabled": True}, "communication_data_type": "fp32"},
    )
    assert load_config(path) == {
        "backend": "deepspeed-zero3",
        "precision": "deepspeed_fp16",
        "batch_size_per_device": 4,
        "grad_accum_steps": 2,
        "global_batch_size": 16,
        "grad_clip": c.ClipGradNormConfig(0.5),
        "configs": [engine],
    }
    assert launch_settings(path) == LaunchSettings()


def test_auto_is_left_to_the_script(write):
    content = dict.fromkeys(["train_batch_size", "gradient_clipping"], "auto")
    content |= {"fp16": {"enabled": "auto", "loss_scale": 0}, "bf16": {"enabled": "AUTO"}}
    assert load_config(write(content | zero(reduce_bucket_size="auto"))) == {
        "backend": "deepspeed-zero0",
        "configs": [c.DeepspeedConfig()],
    }


@pytest.mark.parametrize(
    ("content", "precision"),
    [
        ({"bf16": {"enabled": True}, "fp16": {"enabled": "auto"}}, "bf16"),
        ({"fp16": {"enabled": False}}, "fp32"),
        ({"torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"}}, "bf16"),
    ],
)
def test_deepspeed_precisions(write, content, precision):
    assert load_config(write(content))["precision"] == precision


CPU = {"device": "cpu"}


@pytest.mark.parametrize(
    ("old", "new", "keys"),
    [
        ({"zero_optimization": False}, zero(stage=0), ["zero_optimization"]),
        (
            {"zero_optimization": True, "allgather_size": 2e8},
            zero(stage=1, allgather_bucket_size=2e8),
            ["zero_optimization", "allgather_size"],
        ),
        (zero(stage=2, cpu_offload=False), zero(stage=2), ["cpu_offload"]),
        (zero(stage=2, cpu_offload=True), zero(stage=2, offload_optimizer=CPU), ["cpu_offload"]),
        (
            zero(stage=3, cpu_offload_params=True, cpu_offload_use_pin_memory=True),
            zero(stage=3, offload_param=CPU | {"pin_memory": True}),
            ["cpu_offload_use_pin_memory", "cpu_offload_params"],
        ),
        (
            zero(stage3_gather_fp16_weights_on_model_save=True, max_live_parameters=7),
            zero(stage3_gather_16bit_weights_on_model_save=True, stage3_max_live_parameters=7),
            ["max_live_parameters", "stage3_gather_fp16_weights_on_model_save"],
        ),
        ({"bfloat16": {"enabled": True}}, {"bf16": {"enabled": True}}, ["bfloat16"]),
        ("fp16: true\nuse_cpu: no", "mixed_precision: fp16", ["fp16"]),
    ],
)
def test_an_old_spelling_works_and_warns(write, old, new, keys):
    with pytest.warns(FutureWarning) as caught:
        settings = load_config(write(old))
    assert settings == load_config(write(new))
    for key, warning in zip(keys, caught, strict=True):
        assert f'{key}" is a deprecated spelling' in str(warning.message)


# Accelerate.


@pytest.mark.parametrize(
    ("content", "backend", "precision", "gpu"),
    [
        ("distributed_type: NO\nmixed_precision: no", "single", "fp32", "auto"),
        ("distributed_type: false\nmixed_precision: BF16\nuse_cpu: true", "single", "bf16", False),
        ("distributed_type: multi_gpu\nmixed_precision: fp16", "ddp", "fp16", "auto"),
        ('{"distributed_type": "MULTI_CPU", "mixed_precision": "no"}', "ddp", "fp32", False),
    ],
)
def test_distributed_types(write, content, backend, precision, gpu):
    assert load_config(write(content)) == {"backend": backend, "precision": precision, "gpu": gpu}


def test_what_accelerate_writes_by_default_draws_no_warning(write):
    path = write(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\ndowncast_bf16: 'no'\n"
        "gpu_ids: all\nfsdp_config: {}\ndeepspeed_config: {}\nmegatron_lm_config: {}\n"
        "dynamo_config: {dynamo_backend: 'NO'}\ntpu_env: []\ntpu_name: spare\n"
        "main_process_ip: null\nnum_processes: -1\nipex_config: {ipex: false}"
    )
    assert load_config(path) == {"backend": "single", "gpu": "auto"}
    assert launch_settings(path) == LaunchSettings(gpu="auto")


def test_launch_settings(write):
    path = write(
        "distributed_type: MULTI_CPU\nnum_processes: '6'\nnum_machines: 3\nmachine_rank: 2\n"
        "main_process_ip: head.invalid\nmain_process_port: 2950"
    )
    assert launch_settings(path) == LaunchSettings(
        processes=6,
        machines=3,
        machine_rank=2,
        main_address="head.invalid",
        main_port=2950,
        gpu=False,
    )


def fsdp(**keys):
    section = {f"fsdp_{key}": value for key, value in keys.items()}
    return {
        "distributed_type": "FSDP",
        "num_processes": 8,
        "num_machines": 2,
        "fsdp_config": section,
    }


REPLICAS = {"parallelism_config": {"parallelism_config_dp_replicate_size": 4}}


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        (fsdp(sharding_strategy="full_shard", use_orig_params=True), {}),
        (fsdp(sharding_strategy=2), {"reshard_after_forward": False}),
        (fsdp(version=2, reshard_after_forward=False), {"reshard_after_forward": False}),
        (fsdp(reshard_after_forward="HYBRID_SHARD"), {"shard_size": 4}),
        (fsdp() | REPLICAS, {"shard_size": 2}),
        (fsdp(auto_wrap_policy="NO_WRAP", offload_params=True), {"wrap": (), "cpu_offload": True}),
        (fsdp(transformer_layer_cls_to_wrap="Block, Head"), {"wrap": ("Block", "Head")}),
    ],
)
def test_the_fsdp_section(write, content, fields):
    settings = load_config(write(content))
    assert (settings["backend"], settings["configs"]) == ("fsdp2", [c.FSDP2Config(**fields)])


def test_unsharded_fsdp_with_checkpointing_and_dynamo(write):
    content = fsdp(
        sharding_strategy="NO_SHARD",
        activation_checkpointing=True,
        transformer_layer_cls_to_wrap="B",
    )
    content["dynamo_config"] = {"dynamo_backend": "INDUCTOR", "dynamo_use_fullgraph": True}
    assert load_config(write(content)) == {
        "backend": "ddp",
        "gpu": "auto",
        "activation_checkpointing": ("B",),
        "compile": {"backend": "inductor", "fullgraph": True},
    }


def with_deepspeed(precision="no", **keys):
    return {"distributed_type": "DEEPSPEED", "mixed_precision": precision, "deepspeed_config": keys}


def test_the_inline_deepspeed_section(write):
    content = with_deepspeed(
        "fp16",
        gradient_accumulation_steps=4,
        gradient_clipping=0.5,
        offload_optimizer_device="nvme",
        offload_optimizer_nvme_path="/scratch",
        offload_param_device="none",
        zero3_init_flag=False,
    )
    settings = load_config(write(content))
    assert (settings["backend"], settings["precision"]) == ("deepspeed-zero2", "deepspeed_fp16")
    assert (settings["grad_accum_steps"], settings["grad_clip"].max_norm) == (4, 0.5)
    assert zero_of(settings) == c.DeepspeedZeROConfig(
        stage=2, offload_optimizer={"device": "nvme", "nvme_path": "/scratch"}
    )


def test_the_json_is_looked_for_beside_the_yaml_first(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(with_deepspeed(deepspeed_config_file="ds.json"), "sub/accelerate.yaml")
    with pytest.raises(ConfigError, match=f"there is no {tmp_path}/sub/ds.json or {tmp_path}/ds"):
        load_config(path)
    write(zero(stage=1), "ds.json")
    assert load_config(path)["backend"] == "deepspeed-zero1"
    write(zero(stage=3), "sub/ds.json")
    assert load_config(path)["backend"] == "deepspeed-zero3"


def test_the_yaml_fills_what_the_json_leaves_open(write):
    write(
        {"bf16": {"enabled": "auto"}, "gradient_clipping": "auto"} | zero(stage="auto"), "ds.json"
    )
    content = with_deepspeed(
        "bf16", deepspeed_config_file="ds.json", gradient_clipping=2, zero_stage=1
    )
    settings = load_config(write(content))
    assert (settings["backend"], settings["precision"]) == ("deepspeed-zero1", "bf16")
    assert settings["grad_clip"] == c.ClipGradNormConfig(2)


@pytest.mark.parametrize(
    ("inner", "outer", "message"),
    [
        ({"fp16": {"enabled": True}}, {"precision": "bf16"}, '"mixed_precision" disagrees'),
        (zero(stage=2), {"zero_stage": 3}, '"deepspeed_config.zero_stage" disagrees .* is 2 in'),
        (zero(stagee=2), {}, 'ds.json: unknown key "zero_optimization.stagee"'),
        ('{"aio": {}, "aio": {}}', {}, 'ds.json: the key "aio" is repeated'),
    ],
)
def test_faults_across_the_two_files(write, inner, outer, message):
    write(inner, "ds.json")
    with pytest.raises(ConfigError, match=message):
        load_config(write(with_deepspeed(deepspeed_config_file="ds.json", **outer)))


# What cannot be honoured.


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {"optimizer": {"type": "Lamb", "params": {"lr": 0.5, "eps": "auto"}}},
            r"\(Lamb, lr=0.5\)",
        ),
        ({"scheduler": {"type": "WarmupLR"}}, r"Stoke\(scheduler=...\)"),
        ({"curriculum_learning": {"enabled": True}}, '"curriculum_learning" is ignored'),
        ({"dataloader_drop_last": True}, "drop_last=True"),
        ({"comms_config": {"enabled": True, "verbose": True}}, '"comms_logger"'),
        ({"monitor_config": {"csv_monitor": {"enabled": True}}}, "to the top level"),
        ({"amp": {"enabled": True, "opt_level": "O1"}}, 'precision="fp16" is used'),
        ({"bf16": {"enabled": True, "bf16_optimizer_states": True}}, "stay in fp32"),
        ({"fp16": {"enabled": True, "min_loss_scale": 0}}, "is taken as 1"),
        (zero(stage=2, offload_param=CPU), "is ignored at stage 2"),
        (zero(stage=3, mics_shard_size=4), "shard_size"),
        (zero(stage="auto"), "taken as 2"),
        (fsdp(auto_wrap_policy="SIZE_BASED_WRAP", min_num_params=10), "cannot wrap by size"),
        (fsdp(ignored_modules="head"), "every module is sharded"),
        (fsdp(version=2) | {"distributed_type": "MULTI_GPU"}, "set distributed_type: FSDP"),
        (with_deepspeed() | {"dynamo_backend": "INDUCTOR"}, "runs uncompiled"),
        (with_deepspeed(deepspeed_hostfile="hosts"), "on each host"),
        ("use_cpu: no\ndowncast_bf16: 'yes'", "it is for TPUs"),
    ],
)
def test_what_is_left_out_is_named_in_a_warning(write, content, message):
    for read in (load_config, launch_settings):
        with pytest.warns(StokeWarning, match=message) as caught:
            read(write(content))
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("compute_environment: AMAZON_SAGEMAKER\nimage: x\nimage: x", "SageMaker.*is repeated"),
        ("distributed_type: MEGATRON_LM", "Megatron-LM .* FSDP or DEEPSPEED"),
        ("distributed_type: XLA", "for TPUs"),
        ("mixed_precision: fp8", "cannot be fp8.* Use bf16"),
        ("use_cpu: no\ncolour: red\nshape: round", '(?s)key "colour".*key "shape"'),
        (fsdp(ofload_params=True), 'did you mean "fsdp_offload_params"'),
        (with_deepspeed(zero_stag=1), 'did you mean "zero_stage"'),
        ({"expert_parallel": {"autoep_size": 2}}, "its own experts"),
        ({"gradient_allreduce_op": "sum"}, "cannot be sum"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both enabled"),
        ({"fp16": {"enable": True}}, '"fp16.enable"; did you mean "enabled"'),
        ({"wandb": {"projekt": "a"}}, '"wandb.projekt"; did you mean "project"'),
        (zero(stage=4), "from 0 to 3"),
        (zero(max_live_parameters=1, stage3_max_live_parameters=2), "disagrees"),
    ],
)
def test_what_cannot_run_is_named_in_an_error(write, content, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write(content))
