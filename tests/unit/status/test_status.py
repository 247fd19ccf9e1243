"""What `StokeStatus` reports for a request that it accepts."""

import copy
import inspect
import pydoc

import attrs
import pytest
import torch

from stoke_like import Stoke
from stoke_like import configs as c
from stoke_like.status import (
    StokeStatus,
    stoke_status,
)
from unit.validation.made_up import (
    DDP,
    FSDP,
    HOROVODRUN,
    OSS,
    SDDP,
    TORCHRUN,
    TWO_GPUS,
    launched,
    status,
    zero,
)


@pytest.mark.parametrize(
    ("arguments", "variables", "backend"),
    [
        ({}, {}, "single"),
        ({}, launched("torch", size=1), "single"),
        ({}, TORCHRUN, "ddp"),
        ({}, HOROVODRUN, "horovod"),
        ({}, {"STOKE_BACKEND": ""}, "single"),
        ({}, {"STOKE_BACKEND": "fsdp2"}, "fsdp2"),
        ({"distributed": c.DistributedOptions.horovod}, TORCHRUN, "horovod"),
        (DDP | OSS, {}, "fairscale-oss"),
        (DDP | OSS | SDDP, {}, "fairscale-sddp"),
        (DDP | FSDP, {}, "fairscale-fsdp"),
        (DDP, {"STOKE_BACKEND": "fairscale-fsdp"}, "fairscale-fsdp"),
        (SDDP | {"backend": "fairscale-sddp"}, {}, "fairscale-sddp"),
        ({"distributed": "deepspeed"}, {}, "deepspeed-zero0"),
        ({"distributed": "deepspeed", "configs": zero(stage=2)}, {}, "deepspeed-zero2"),
        ({"distributed": "deepspeed", "backend": "deepspeed-zero3"}, {}, "deepspeed-zero3"),
        ({"backend": "deepspeed-zero1", "configs": zero(stage=0)}, {}, "deepspeed-zero1"),
        ({"backend": "ddp", "configs": zero(stage=3)}, {"STOKE_BACKEND": "ddp"}, "ddp"),
    ],
)
def test_backend_resolution(environ, arguments, variables, backend):
    environ |= variables
    assert status(**arguments).backend == backend


@pytest.mark.parametrize(
    ("backend", "distributed", "flags", "stage", "zero_flag"),
    [
        ("single", None, (False, False, False), 0, None),
        ("ddp", "ddp", (False, False, False), 0, None),
        ("fsdp2", "ddp", (False, False, False), 3, None),
        ("fairscale-oss", "ddp", (True, False, False), 1, None),
        ("fairscale-sddp", "ddp", (True, True, False), 2, None),
        ("fairscale-fsdp", "ddp", (False, False, True), 3, None),
        ("deepspeed-zero0", "deepspeed", (False, False, False), 0, 0),
        ("deepspeed-zero2", "deepspeed", (False, False, False), 2, 2),
        ("horovod", "horovod", (False, False, False), 0, None),
    ],
)
def test_a_named_backend_reads_back_as_stoke_02_flags(
    backend, distributed, flags, stage, zero_flag
):
    s = status(backend=backend)
    assert (s.distributed, s.zero_stage, s.zero) == (distributed, stage, zero_flag)
    assert (s.oss, s.sharded, s.fully_sharded) == flags
    assert s.is_fairscale == any(flags)
    assert [s.shards_optimizer, s.shards_gradients, s.shards_parameters] == [
        stage >= level for level in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    ("fp16", "precision"),
    [
        (None, "fp32"),
        ("amp", "fp16"),
        ("apex_O1", "apex_O1"),
        ("apex_O2", "apex_O2"),
        ("deepspeed", "deepspeed_fp16"),
    ],
)
def test_the_spellings_of_a_precision_agree(fp16, precision):
    backend = "deepspeed-zero1" if fp16 == "deepspeed" else "single"
    member = fp16 and c.FP16Options(fp16)
    for spelling in ({"fp16": fp16}, {"precision": precision}, {"fp16": member}):
        s = status(backend=backend, **spelling)
        assert (s.fp16, s.precision, s.skip_nonfinite) == (fp16, precision, fp16 is not None)


def test_bf16_needs_no_loss_scale(environ):
    environ["STOKE_PRECISION"] = "bf16"
    s = status()
    assert (s.precision, s.fp16, s.is_fp16_amp, s.skip_nonfinite) == ("bf16", None, False, False)


@pytest.mark.parametrize(
    ("argument", "variable", "cuda", "expected"),
    [
        ("auto", "", False, False),
        ("auto", "", True, True),
        ("auto", "0", True, False),
        (False, "", True, False),
        (False, "1", True, True),
        (False, "auto", True, True),
        (True, "auto", True, True),
    ],
)
def test_gpu_resolution(environ, hardware, argument, variable, cuda, expected):
    environ["STOKE_GPU"] = variable
    hardware |= TWO_GPUS if cuda else {}
    assert status(gpu=argument).gpu is expected


@pytest.mark.parametrize("grad_accum", [None, 1, 3])
def test_global_batch_size_derives_the_accumulation(environ, grad_accum):
    environ |= TORCHRUN
    s = status(global_batch_size=24, grad_accum=grad_accum)
    assert (s.grad_accum, s.effective_batch_size) == (3, 24)
    assert (s.global_batch_size, status(grad_accum=grad_accum).global_batch_size) == (24, None)


def test_every_property_is_read_only_and_explained_by_help():
    s, page = status(), pydoc.plaintext.document(StokeStatus)
    for name in {name for name in dir(s) if name[0] != "_"} - {"set_post_init_values"}:
        assert inspect.getdoc(getattr(StokeStatus, name)).splitlines()[0] in page
        with pytest.raises(AttributeError):
            setattr(s, name, getattr(s, name))


def test_stokes_own_arguments_give_a_status():
    given = inspect.signature(Stoke.__init__).bind(*[object()] * 4, 4, 3, verbose="", seed=7)
    given.apply_defaults()
    s = stoke_status.status_from_arguments(given.arguments)
    assert (s.batch_size, s.grad_accum, s.verbose, s.seed) == (4, 3, False, 7)


def test_stoke_02s_members():
    clip = c.ClipGradConfig(0.5)
    s = StokeStatus(4, None, clip, False, "amp", "ddp", True, False, False, zero(stage=2))
    assert s.world_size == -1
    s.set_post_init_values(world_size=3)
    assert s.status == {
        "cuda": False,
        "nccl": False,
        "batch_size": 4,
        "grad_accum": 1,
        "grad_clip": clip,
        "gpu": False,
        "distributed": "ddp",
        "zero": 2,
        "oss": True,
        "sharded": False,
        "fully_sharded": False,
        "world_size": 3,
        "fp16": "amp",
    }
    assert repr(s).startswith("STOKE STATE:\n    CUDA AVAILABLE: False\n")
    assert "EFFECTIVE BATCH SIZE (ALL DEVICES): 12\n" in repr(s)


def test_compile_and_checkpointing_have_one_stored_form():
    assert [status(compile=v).compile for v in (False, True, {"dynamic": True})] == [
        None,
        {},
        {"dynamic": True},
    ]
    given = (False, True, torch.nn.Linear, [torch.nn.Linear])
    assert [status(activation_checkpointing=v).activation_checkpointing for v in given] == [
        False,
        True,
        (torch.nn.Linear,),
        (torch.nn.Linear,),
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"backend": "ddp"}, "gloo"),
        ({"backend": "fsdp2", "gpu": True}, "cpu:gloo,cuda:nccl"),
        ({"backend": "deepspeed-zero2", "gpu": True}, "cpu:gloo,cuda:nccl"),
        ({"backend": "horovod", "gpu": True}, "cpu:gloo,cuda:nccl"),
        ({"backend": "ddp", "gpu": True, "configs": [c.DDPConfig(backend="gloo")]}, "gloo"),
        ({"backend": "ddp", "configs": [c.DeepspeedConfig(dist_backend="mpi")]}, "gloo"),
        ({"backend": "deepspeed-zero0", "configs": [c.DeepspeedConfig(dist_backend="mpi")]}, "mpi"),
    ],
)
def test_process_group_backend(hardware, arguments, expected):
    hardware |= TWO_GPUS | {"mpi": True}
    assert status(**arguments).process_group_backend == expected


def test_only_active_configs_are_read():
    configs = [
        c.DDPConfig(1, convert_to_sync_batch_norm=True, init_method="file:///ddp"),
        c.DeepspeedConfig(init_method="file:///deepspeed", distributed_port=1234),
    ]
    expected = {
        "fairscale-oss": ("file:///ddp", 29500, False, True, 1),
        "deepspeed-zero1": ("file:///deepspeed", 1234, True, False, 0),
        "horovod": ("env://", 29500, True, False, 0),
    }
    for backend, values in expected.items():
        s = status(backend=backend, configs=configs)
        read = s.init_method, s.distributed_port, s.auto_mpi_discovery, s.sync_batch_norm
        assert (*read, s.device_index) == values
    apex = [c.ApexConfig(convert_to_sync_batch_norm=True)]
    assert status(backend="ddp", precision="apex_O1", configs=apex).sync_batch_norm
    assert not status(backend="ddp", configs=apex).sync_batch_norm


def test_defaults_are_filled_into_copies(environ):
    environ |= launched("torch", rank=1)
    configs = [c.DDPConfig(), c.DeepspeedConfig(), c.AMPConfig()]
    before = copy.deepcopy(configs)
    s = status(backend="deepspeed-zero2", precision="deepspeed_fp16", configs=configs)
    assert s.ddp_config.local_rank == 1
    assert s.deepspeed_config.zero_optimization.stage == 2
    assert s.deepspeed_config.fp16 == c.DeepspeedFP16Config(initial_scale_power=16)
    assert configs == before
    configs[2].init_scale = 8
    assert s.amp_config == c.AMPConfig()


def test_subclasses_count_and_the_last_duplicate_wins():
    @attrs.define
    class Mine(c.FairscaleFSDPConfig):
        note: str = ""

    given = [c.FairscaleFSDPConfig(1), Mine(2)]
    config = status(backend="fairscale-fsdp", precision="bf16", configs=given).fsdp_config
    assert isinstance(config, c.FairscaleFSDPConfig)
    assert (config.bucket_cap_mb, config.mixed_precision) == (2, True)
    assert not status(backend="fairscale-fsdp").fsdp_config.mixed_precision


def test_the_chunked_loss_is_a_setting_that_is_printed_when_it_is_on():
    assert not status().chunked_loss and "CHUNKED" not in repr(status())
    assert "CHUNKED LOSS: True" in repr(status(chunked_loss=True))
    with pytest.raises(TypeError, match="chunked_loss"):
        status(chunked_loss=256)
