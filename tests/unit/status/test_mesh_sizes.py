"""The sizes of tensor and context parallelism, from arguments, flags and files of all formats."""

import json

import pytest

from stoke_like import StatusError, StokeWarning, load_config
from stoke_like import configs as c
from stoke_like.cli import main
from stoke_like.configs import ConfigError
from stoke_like.status import BACKENDS
from unit.validation.made_up import TORCHRUN, launched, refusal, remedied, status

pytestmark = pytest.mark.filterwarnings("error")

EIGHT = launched("torch", size=8)
PLAN = {"0": "colwise", "*.down": "rowwise", "blocks.*.up": "colwise"}


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "file"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


def sizes(s):
    return s.tensor_parallel, s.context_parallel


def accelerate(kind="FSDP", **keys):
    section = {f"parallelism_config_{key}": value for key, value in keys.items()}
    return {"distributed_type": kind, "num_processes": 16, "parallelism_config": section}


def test_batches_go_by_the_data_ranks(environ):
    environ |= EIGHT | {"STOKE_CONTEXT_PARALLEL": "2"}
    s = status(tensor_parallel=2, global_batch_size=24)
    assert (*sizes(s), s.grad_accum, s.effective_batch_size) == (2, 2, 3, 24)
    s.set_post_init_values(8)
    assert s.effective_batch_size == 24
    assert "MESH: data 2 x context 2 x tensor 2" in repr(s)
    assert "times 2 data rank(s)" in str(refusal(tensor_parallel=2, global_batch_size=12))


def test_an_uncut_run_prints_no_mesh(environ):
    environ |= EIGHT
    assert "MESH" not in repr(status())


def test_single_runs_one_tensor_group(environ):
    environ |= TORCHRUN
    s = status(backend="single", tensor_parallel=2)
    assert (s.backend, s.effective_batch_size) == ("single", 4)
    configs = [c.DDPConfig(init_method="file:///meet")]
    assert (
        status(backend="single", tensor_parallel=2, configs=configs).init_method == "file:///meet"
    )
    environ |= EIGHT
    arguments = {"backend": "single", "tensor_parallel": 2}
    s = remedied(refusal(**arguments), arguments)
    assert (s.backend, s.tensor_parallel) == ("ddp", 2)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "single"])
def test_a_context_group_runs_on_every_distributed_backend_and_may_span_hosts(environ, backend):
    environ |= TORCHRUN | {"WORLD_SIZE": "4"}
    assert sizes(status(backend=backend, context_parallel=4)) == (1, 4)


def test_a_refusal_offers_both_ways_out(environ):
    environ |= launched("torch", size=6) | {"STOKE_TENSOR_PARALLEL": "2"}
    assert str(refusal(context_parallel=4)) == (
        "the launcher's --tensor-parallel 2 (STOKE_TENSOR_PARALLEL) with context_parallel=4 needs "
        "groups of 8 ranks, but the world size is 6. Start a multiple of 8 processes. Or pass "
        "context_parallel=3."
    )


def test_a_plan_without_a_size_warns(environ):
    environ |= TORCHRUN
    configs = [c.TensorParallelConfig(PLAN)]
    with pytest.warns(StokeWarning, match="nothing is cut"):
        status(configs=configs)
    assert status(configs=configs, tensor_parallel=2).tensor_parallel_config.plan == PLAN


def test_arguments_and_flags_override_a_file(environ, write):
    environ |= EIGHT
    file = write("tensor_parallel: 2\ncontext_parallel: 2")
    assert sizes(status(config=file)) == (2, 2)
    assert sizes(status(config=file, tensor_parallel=4)) == (4, 2)
    environ["STOKE_CONTEXT_PARALLEL"] = "1"
    assert sizes(status(config=file)) == (2, 1)


@pytest.mark.parametrize(("variables", "backend"), [({}, None), (TORCHRUN, "horovod")])
def test_the_remedy_for_a_files_size_overrides_the_file(environ, write, variables, backend):
    environ |= variables
    arguments = {"config": write("tensor_parallel: 2"), "backend": backend}
    error = refusal(**arguments)
    assert "--tensor-parallel 1" in str(error)
    assert sizes(remedied(error, arguments)) == (1, 1)


@pytest.mark.parametrize("section", [{}, {"plan": {"head": "colwise"}}])
def test_a_passed_plan_replaces_the_files(environ, write, section):
    environ |= TORCHRUN
    file = write({"tensor_parallel": 2, "TensorParallelConfig": section})
    s = status(config=file, configs=[c.TensorParallelConfig(PLAN)])
    assert s.tensor_parallel_config.plan == PLAN


def test_a_files_compile_gives_way_to_a_context_cut(environ, write):
    environ |= TORCHRUN
    with pytest.warns(StokeWarning, match="run eagerly"):
        assert status(config=write("compile: true"), context_parallel=2).compile is None


def test_our_own_file_is_read_and_written(write, capsys):
    file = write(
        "tensor_parallel: 2\ncontext_parallel: 4\nTensorParallelConfig:\n  plan:\n"
        "    0: colwise\n    '*.down': rowwise\n    blocks.*.up: colwise\n"
    )
    meant = {"tensor_parallel": 2, "context_parallel": 4, "configs": [c.TensorParallelConfig(PLAN)]}
    assert load_config(file) == meant
    assert main(["config", str(file)]) == 0
    assert load_config(write(capsys.readouterr().out)) == meant


@pytest.mark.parametrize(
    ("content", "meant"),
    [
        (accelerate(tp_size=2, cp_size=4, cp_comm_strategy="alltoall"), ("fsdp2", 2, 4)),
        (accelerate(tp_size=1, cp_size=1, dp_shard_size=16), ("fsdp2", None, None)),
        (accelerate("MULTI_CPU", tp_size=2), ("ddp", 2, None)),
        (accelerate("DEEPSPEED", sp_size=2, sp_backend="deepspeed"), ("deepspeed-zero2", None, 2)),
        ({"distributed_type": "TP", "tp_config": {"tp_size": 4}}, ("ddp", 4, None)),
        ({"tensor_parallel": {"autotp_size": 2}}, ("deepspeed-zero0", 2, None)),
        ({"tensor_parallel": {"autotp_size": 0}}, ("deepspeed-zero0", None, None)),
        ({"tensor_parallel": {"tp": {"tp_size": 2}}}, ("deepspeed-zero0", 2, None)),
        ({"sequence_parallel_size": 2, "data_parallel_size": 4}, ("deepspeed-zero0", None, 2)),
    ],
)
def test_foreign_files_give_the_sizes(write, content, meant):
    settings = load_config(write(content))
    assert tuple(map(settings.get, ("backend", "tensor_parallel", "context_parallel"))) == meant


@pytest.mark.parametrize(
    ("content", "shard_size"),
    [
        (accelerate(tp_size=2, cp_size=2, dp_replicate_size=2, dp_shard_size=2), 4),
        (accelerate(tp_size=2, cp_size=2, dp_replicate_size=2), 4),
        (accelerate(tp_size=2, dp_shard_size=8), None),
        (
            accelerate(tp_size=2)
            | {"num_machines": 2, "fsdp_config": {"fsdp_sharding_strategy": "HYBRID_SHARD"}},
            4,
        ),
    ],
)
def test_accelerate_shards_over_context_ranks_and_not_over_tensor_ranks(
    environ, write, content, shard_size
):
    environ |= EIGHT | {"WORLD_SIZE": "16"}
    assert status(config=write(content)).fsdp2_config.shard_size == shard_size


def test_a_files_micro_batch_follows_from_the_data_ranks(environ, write):
    environ |= EIGHT | {"STOKE_CONTEXT_PARALLEL": "2"}
    content = {"train_batch_size": 32, "gradient_accumulation_steps": 2}
    file = write(content | {"tensor_parallel": {"autotp_size": 2}})
    s = status(batch_size_per_device=None, config=file)
    assert (s.batch_size, s.grad_accum, s.effective_batch_size) == (8, 2, 32)


def test_deepspeeds_own_plan_is_named_in_a_warning(write):
    with pytest.warns(StokeWarning, match="preset_model.*TensorParallelConfig"):
        load_config(write({"tensor_parallel": {"autotp_size": 2, "preset_model": "llama"}}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (accelerate(cp_size=2, sp_size=2), "Keep one"),
        (accelerate(pp_size=2), 'unknown key "parallelism_config.parallelism_config_pp_size"'),
        ({"tensor_parallel": {"autotp_size": 2, "tp": {"tp_size": 4}}}, "disagrees"),
        ({"tensor_parallel": {"autotp_sise": 2}}, 'did you mean "autotp_size"'),
        ("tensor_parallel: 0", "tensor_parallel.*at least 1"),
        ("TensorParallelConfig: {plan: [a, b]}", "must map names of layers"),
    ],
)
def test_a_bad_file_is_refused_by_name(write, content, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write(content))


def test_a_flag_and_an_argument_must_agree(environ):
    environ |= EIGHT | {"STOKE_TENSOR_PARALLEL": "2"}
    assert sizes(status(tensor_parallel=2)) == (2, 1)
    with pytest.raises(StatusError, match=r"--tensor-parallel 2 .* Drop tensor_parallel=4\."):
        status(tensor_parallel=4)
