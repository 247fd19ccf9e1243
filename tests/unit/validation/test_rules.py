"""Each refusal, and that its remedy works."""

import itertools
import pickle
import re
import runpy

import pytest
import torch
from harness.commands import ROOT

from stoke_like import configs as c
from stoke_like.status import (
    BACKENDS,
    PRECISIONS,
    StatusError,
)
from stoke_like.validation.rules import RULES
from unit.validation.made_up import (
    DDP,
    FSDP,
    HOROVODRUN,
    MPIRUN,
    OSS,
    SDDP,
    TORCHRUN,
    TWO_GPUS,
    launched,
    refusal,
    remedied,
    status,
    zero,
)


def case(*rules, variables=None, facts=None, **arguments):
    return pytest.param(list(rules), arguments, variables or {}, facts or {}, id=rules[0])


def fsdp(**fields):
    return {"backend": "fairscale-fsdp", "configs": [c.FairscaleFSDPConfig(**fields)]}


ON_TWO = {"variables": TORCHRUN}
REFUSALS = [
    case("backend-disagrees", backend="ddp", variables={"STOKE_BACKEND": "fsdp2"}),
    case("backend-disagrees", backend="horovod", **DDP),
    case("backend-disagrees", backend="fairscale-oss", **SDDP),
    case("backend-disagrees", backend="deepspeed-zero3", configs=zero(stage=2)),
    case("precision-disagrees", precision="bf16", fp16="amp"),
    case("precision-disagrees", precision="fp32", variables={"STOKE_PRECISION": "bf16"}),
    case("gpu-disagrees", gpu=True, variables={"STOKE_GPU": "0"}),
    *(
        case(
            f"{kind}-parallel-disagrees",
            variables=TORCHRUN | {f"STOKE_{kind.upper()}_PARALLEL": "1"},
            **{f"{kind}_parallel": 2},
        )
        for kind in ("tensor", "context")
    ),
    case("tensor-parallel-unsupported", tensor_parallel=2, variables=TORCHRUN, **DDP, **OSS),
    case("tensor-parallel-unsupported", variables=HOROVODRUN | {"STOKE_TENSOR_PARALLEL": "2"}),
    case(
        "tensor-parallel-with-deepspeeds-groups",
        backend="deepspeed-zero3",
        tensor_parallel=2,
        configs=zero(extra={"zero_hpz_partition_size": 2, "zero_quantized_gradients": True}),
        variables=TORCHRUN,
    ),
    case("compile-with-context-parallel", compile=True, context_parallel=2, variables=TORCHRUN),
    case(
        "fullgraph-with-tensor-parallel",
        compile={"fullgraph": True},
        tensor_parallel=2,
        variables=TORCHRUN,
    ),
    case("mesh-indivisible", tensor_parallel=2),
    case("mesh-indivisible", tensor_parallel=2, context_parallel=2, variables=TORCHRUN),
    case("tensor-group-across-hosts", tensor_parallel=4, variables=TORCHRUN | {"WORLD_SIZE": "4"}),
    # Ranks that are dealt to the hosts in turn.
    case(
        "tensor-group-across-hosts",
        tensor_parallel=2,
        variables=TORCHRUN | {"WORLD_SIZE": "4", "RANK": "1"},
    ),
    case("single-in-several-processes", backend="single", context_parallel=2, variables=TORCHRUN),
    case(
        "shard-size-indivisible",
        backend="fsdp2",
        tensor_parallel=2,
        configs=[c.FSDP2Config(shard_size=4)],
        variables=launched("torch", size=4),
    ),
    case("bad-value", tensor_parallel=0),
    case("bad-value", context_parallel=True),
    case("bad-value", variables={"STOKE_TENSOR_PARALLEL": "two"}),
    case("bad-value", variables={"STOKE_CONTEXT_PARALLEL": "0"}),
    case("fairscale-with-deepspeed", distributed="deepspeed", **OSS),
    case("fairscale-without-ddp", **OSS),
    case("fairscale-without-ddp", distributed="horovod", **FSDP),
    case("sddp-without-oss", **DDP, **SDDP),
    case("fsdp-with-oss-or-sddp", **DDP, **OSS, **FSDP),
    case("apex-with-sharding", fp16="apex_O1", **DDP, **OSS),
    case("apex-with-sharding", fp16="apex_O2", distributed="deepspeed"),
    case("apex-with-sharding", backend="fsdp2", variables={"STOKE_PRECISION": "apex_O1"}),
    case("deepspeed-fp16-without-deepspeed", fp16="deepspeed", **DDP),
    case("compile-unsupported", backend="deepspeed-zero0", compile=True),
    case("compile-unsupported", backend="fairscale-fsdp", compile={"dynamic": True}),
    case("single-in-several-processes", backend="single", variables=TORCHRUN),
    case("horovodrun-without-horovod", backend="ddp", variables=HOROVODRUN),
    case(
        "mpirun-without-discovery",
        backend="deepspeed-zero1",
        configs=[c.DeepspeedConfig(auto_mpi_discovery=False)],
        variables=MPIRUN,
    ),
    case("gpu-without-cuda", gpu=True),
    case("gpu-without-cuda", variables={"STOKE_GPU": "1"}),
    case(
        "gpu-without-local-rank",
        gpu=True,
        variables={"RANK": "1", "WORLD_SIZE": "2"},
        facts=TWO_GPUS,
    ),
    case("more-ranks-than-gpus", gpu="auto", variables=launched("torch", size=3), facts=TWO_GPUS),
    case("no-such-gpu", gpu=True, configs=[c.DDPConfig(2)], facts=TWO_GPUS, **DDP),
    case("nccl-missing", gpu=True, backend="deepspeed-zero1", facts=TWO_GPUS | {"nccl": False}),
    case(
        "horovod-without-gpu-support",
        gpu=True,
        backend="horovod",
        facts=TWO_GPUS | {"horovod_has_gpu_support": lambda: False},
    ),
    case("fsdp-offload-disagrees", gpu=True, facts=TWO_GPUS, **fsdp(move_grads_to_cpu=True)),
    case(
        "fsdp-offload-disagrees",
        gpu=True,
        facts=TWO_GPUS,
        **fsdp(move_params_to_cpu=True, move_grads_to_cpu=False),
    ),
    *(
        case(
            "offload-needs-deepspeeds-optimizer", backend=f"deepspeed-zero{stage}", configs=configs
        )
        for stage, configs in [
            (3, zero(offload_optimizer={"extra": {"ratio": 0.5}})),
            (2, zero(offload_optimizer={"extra": {"ratio": 0.5}})),
            (3, zero(offload_optimizer={"extra": {"super_offload": True}})),
            (3, zero(offload_optimizer={}, extra={"reflow": {}})),
            (2, zero(extra={"zenflow": {}})),
        ]
    ),
    case("mpi-missing", configs=[c.DDPConfig(backend="mpi")], **DDP),
    case("auto-batch-without-global-batch", batch_size_per_device="auto"),
    case("bad-value", memory="lots"),
    case("bad-value", memory=0),
    case("bad-value", variables={"STOKE_BACKEND": "Auto"}),
    case("compile-unsupported", backend="auto", distributed="deepspeed", compile=True),
    case("global-batch-indivisible", batch_size_per_device="auto", global_batch_size=3, **ON_TWO),
    case("global-batch-disagrees", global_batch_size=16, grad_accum=2),
    case("global-batch-indivisible", global_batch_size=12, variables=TORCHRUN),
    case("global-batch-indivisible", global_batch_size=1),
    case(
        "shard-size-indivisible",
        backend="fsdp2",
        configs=[c.FSDP2Config(shard_size=4)],
        variables=launched("torch", size=6),
    ),
    case(
        "offload-optimizer-unsharded", distributed="deepspeed", configs=zero(offload_optimizer={})
    ),
    case(
        "offload-optimizer-to-nvme",
        backend="deepspeed-zero3",
        configs=zero(offload_optimizer={"device": "nvme"}),
    ),
    case("offload-param-unsharded", backend="deepspeed-zero2", configs=zero(offload_param={})),
    case(
        "predivide-with-reduce-scatter",
        backend="deepspeed-zero2",
        configs=[c.DeepspeedConfig(prescale_gradients=True)],
    ),
    case(
        "predivide-with-reduce-scatter",
        backend="deepspeed-zero3",
        configs=[c.DeepspeedConfig(gradient_predivide_factor=2)],
    ),
    case("allgather-bucket-odd", backend="deepspeed-zero1", configs=zero(allgather_bucket_size=7)),
    case(
        "communication-type-disagrees",
        distributed="deepspeed",
        configs=[c.DeepspeedConfig(fp32_allreduce=True, extra={"communication_data_type": "bf16"})],
    ),
    case("fsdp-compute-dtype", precision="bf16", **fsdp(compute_dtype=torch.float16)),
    case("fsdp-buffer-dtype", **fsdp(buffer_dtype=torch.float16)),
    case("fsdp-reduce-scatter-unmixed", **fsdp(fp32_reduce_scatter=True)),
    case(
        "horovod-predivide-without-average",
        backend="horovod",
        configs=[c.HorovodConfig(gradient_predivide_factor=2, op="Sum")],
    ),
    case("apex-scale-range", fp16="apex_O2", configs=[c.ApexConfig(min_loss_scale=2.0**25)]),
    case("launcher-variables", variables={"RANK": "0"}),
    case("bad-value", batch_size_per_device=0),
    case("bad-value", grad_accum=True),
    case("bad-value", timeout=0),
    case("bad-value", seed=-1),
    case("bad-value", ema_weight=2),
    case("bad-value", info_rank=["first"]),
    case("bad-value", gpu="cuda"),
    case("bad-value", compile="yes"),
    case("bad-value", activation_checkpointing=3.5),
    case("bad-value", variables={"STOKE_GPU": "maybe"}),
    case("bad-value", variables={"STOKE_BACKEND": "deepspeed_zero2"}),
    case(
        "bad-value",
        "sddp-without-oss",
        "apex-with-sharding",
        "gpu-without-cuda",
        batch_size_per_device=-1,
        gpu=True,
        fp16="apex_O1",
        **DDP,
        **SDDP,
    ),
]


@pytest.mark.parametrize(("rules", "arguments", "variables", "facts"), REFUSALS)
def test_a_refusal_has_a_remedy_that_works(environ, hardware, rules, arguments, variables, facts):
    environ |= variables
    hardware |= facts
    error = refusal(**arguments)
    assert [problem.rule for problem in error.problems] == rules
    assert all(p.reason in str(error) and p.remedy in str(error) for p in error.problems)
    assert remedied(error, arguments).backend in BACKENDS


def test_every_rule_has_a_case():
    covered = {rule for param in REFUSALS for rule in param.values[0]} | {"library-missing"}
    assert {rule.name for rule in RULES} <= covered


def test_configs_that_would_be_refused_are_ignored_when_inactive():
    configs = [config for param in REFUSALS for config in param.values[1].get("configs", [])]
    assert [status(configs=[config]).warnings for config in configs] == [()] * len(configs)


def assert_says_what_it_changes(problem, before):
    """A user who follows the sentence makes the changes that are known to work."""
    for key, value in problem.changes.items():
        name, words = key.rpartition(".")[2], re.findall(r"[\w-]+", problem.remedy)
        if before.get(key) != value:
            flag = f"--{name.removeprefix('STOKE_').lower().replace('_', '-')}"
            assert name in words or flag in words, problem
            assert not isinstance(value, str) or value in words, problem


def sweep(environ, start, options):
    """Every combination is accepted, at once or after one round of remedies."""
    accepted = set()
    for values in itertools.product(*options.values()):
        chosen = dict(zip(options, values, strict=True))
        environ.clear()
        environ |= start | {key: value for key, value in chosen.items() if key.isupper()}
        arguments = {key: value for key, value in chosen.items() if not key.isupper()}
        try:
            result = status(**arguments)
        except StatusError as error:
            for problem in error.problems:
                assert_says_what_it_changes(problem, chosen)
            result = remedied(error, arguments)
        accepted.add((result.backend, result.precision))
    return accepted


STOKE_02_FLAGS = {
    "distributed": [None, "ddp", "deepspeed", "horovod"],
    "fairscale_oss": [False, True],
    "fairscale_sddp": [False, True],
    "fairscale_fsdp": [False, True],
    "fp16": [None, "amp", "apex_O1", "apex_O2", "deepspeed"],
}
LAUNCHES = pytest.mark.parametrize(
    "start", [{}, TORCHRUN, HOROVODRUN], ids=["alone", "torchrun", "horovodrun"]
)


@LAUNCHES
def test_sweep_over_stoke_02s_flags_and_the_backend(environ, start):
    options = STOKE_02_FLAGS | {"backend": [None, *BACKENDS], "configs": [None, zero(stage=2)]}
    backends = {backend for backend, _ in sweep(environ, start, options)}
    if start is HOROVODRUN:
        assert backends == {"horovod"}
    else:
        assert backends == set(BACKENDS) - ({"single"} if start else set())


@LAUNCHES
def test_sweep_over_the_names_and_the_launchers_flags(environ, start):
    options = {
        "backend": [None, *BACKENDS],
        "precision": [None, *PRECISIONS],
        "STOKE_BACKEND": ["", "single", "fairscale-fsdp", "deepspeed-zero2", "horovod"],
        "STOKE_PRECISION": ["", "apex_O2", "deepspeed_fp16"],
        "fp16": [None, "amp"],
    }
    accepted = sweep(environ, start, options)
    assert all(PRECISIONS[precision].runs_on(BACKENDS[name]) for name, precision in accepted)


@LAUNCHES
def test_sweep_over_auto(environ, start):
    options = {
        "backend": ["auto", "fsdp2"],
        "STOKE_BACKEND": ["", "auto", "deepspeed-zero2"],
        "distributed": [None, "deepspeed"],
        "fairscale_oss": [False, True],
        "precision": [None, "apex_O2", "deepspeed_fp16"],
    }
    assert sweep(environ, start, options)


def test_sweep_over_devices_clipping_and_compilation(environ):
    options = STOKE_02_FLAGS | {
        "gpu": [False, True],
        "compile": [False, True],
        "grad_clip": [None, c.ClipGradConfig(1), c.ClipGradNormConfig(1)],
    }
    assert ("fairscale-fsdp", "fp16") in sweep(environ, TORCHRUN, options)


@pytest.mark.parametrize(
    "start",
    [{}, launched("torch", size=6), TORCHRUN | {"WORLD_SIZE": "8"}, HOROVODRUN],
    ids=["alone", "six", "four hosts", "horovodrun"],
)
def test_sweep_over_the_mesh(environ, start):
    options = {
        "backend": ["single", "fsdp2", "fairscale-oss"],
        "tensor_parallel": [1, 2, 4],
        "context_parallel": [1, 3],
        "STOKE_TENSOR_PARALLEL": ["", "1", "6"],
        "STOKE_CONTEXT_PARALLEL": ["", "2"],
        "global_batch_size": [None, 12],
        "configs": [None, [c.FSDP2Config(shard_size=4)]],
    }
    assert sweep(environ, start, options)


def test_the_message_reads_as_advice():
    assert str(refusal(**DDP, **SDDP)) == (
        "fairscale_sddp needs fairscale_oss: sharded DDP sends each gradient to the rank that "
        'owns its optimizer state. Pass backend="fairscale-sddp", which sets both.'
    )


def test_a_disagreement_names_both_sides(environ):
    environ["STOKE_BACKEND"] = "fsdp2"
    assert str(refusal(backend="ddp")) == (
        'the launcher\'s --backend fsdp2 (STOKE_BACKEND) disagrees with backend="ddp": '
        'a run has one backend. Drop backend="ddp".'
    )


@pytest.mark.parametrize(
    ("argument", "given", "meant"),
    [
        ("backend", "deepspeed_zero2", "deepspeed-zero2"),
        ("precision", "BF16", "bf16"),
        ("fp16", "apex_01", "apex_O1"),
        ("distributed", "horovd", "horovod"),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(argument, given, meant):
    error = refusal(**{argument: given})
    assert f'did you mean "{meant}"?' in str(error)
    assert getattr(remedied(error, {argument: given}), argument) == meant


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ({"grad_clip": 1.0}, "ClipGradNormConfig"),
        ({"configs": [{"stage": 2}]}, "instances of AMPConfig"),
        ({"configs": [c.DDPConfig]}, "write DDPConfig()"),
        ({"configs": [c.ClipGradConfig(1)]}, "goes in grad_clip"),
        ({"configs": [c.DeepspeedZeROConfig()]}, "inside a DeepspeedConfig"),
    ],
)
def test_a_wrong_type_is_a_type_error_too(arguments, hint):
    error = refusal(**arguments)
    assert isinstance(error, TypeError) and isinstance(error, ValueError)
    assert hint in str(error)
    assert remedied(error, arguments).backend == "single"


def test_a_key_added_to_extra_in_place_is_caught():
    config = c.DeepspeedConfig()
    config.zero_optimization.extra["stage"] = 3
    assert 'cannot hold "stage"' in str(refusal(configs=[config]))


def test_the_error_can_be_sent_to_another_process():
    error = refusal(gpu=True, **SDDP)
    assert pickle.loads(pickle.dumps(error)).problems == error.problems


@pytest.mark.parametrize(
    ("backend", "command"),
    [
        ("deepspeed-zero1", 'pip install "stoke_like[deepspeed]"'),
        ("fairscale-oss", 'pip install "stoke_like[fairscale]"'),
        ("horovod", "stoke-like install-horovod"),
    ],
)
def test_a_missing_library_gives_its_install_command(hardware, backend, command):
    hardware["has_library"] = lambda name: False
    assert str(refusal(backend=backend)).endswith(command)
    assert status(backend="fsdp2").backend == "fsdp2"


def test_the_compatibility_page_is_current():
    page = ROOT / "docs" / "compatibility.md"
    render = runpy.run_path(page.with_name("make_compatibility.py"))["render"]
    assert page.read_text() == render(), (
        "run: python docs/make_compatibility.py > docs/compatibility.md"
    )
