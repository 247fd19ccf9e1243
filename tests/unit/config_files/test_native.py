"""Our own format, and what all formats share: sloppy files, bad files and the command."""

import json
import time

import attrs
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoke_like import configs as c
from stoke_like import load_config
from stoke_like.cli import main
from stoke_like.configs import ConfigError
from stoke_like.configs.fields import Config
from stoke_like.configs.files import LaunchSettings, dump_config, launch_settings
from stoke_like.status import BACKENDS, PRECISIONS
from stoke_like.validation.request import CONFIG_CLASSES

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = """\
backend: fsdp2
precision: bf16
gpu: auto
verbose: false
batch_size_per_device: 16
ema_weight: 0.0001
grad_clip:
  max_norm: 0.5
FSDP2Config:
  wrap: [Block]
  reshard_after_forward: false
"""
MEANING = {
    "backend": "fsdp2",
    "precision": "bf16",
    "gpu": "auto",
    "verbose": False,
    "batch_size_per_device": 16,
    "ema_weight": 1e-4,
    "grad_clip": c.ClipGradNormConfig(0.5),
    "configs": [c.FSDP2Config(["Block"], False)],
}
JSON = '{\n  "zero_optimization": {"stage": 2},\n  "bf16": {"enabled": true}\n}\n'


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "settings.cfg"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


SLOPPY = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1 comment": f"# réglages\n{CLEAN}".encode("latin-1"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "comments": "---\n# {top}\n" + CLEAN.replace("\n", "  # why: not\n") + "...\n",
    "upper case": CLEAN.replace("fsdp2", "FSDP2").replace("bf16", "BF16").replace("auto", "Auto"),
    "bare NO": CLEAN.replace("false", "NO"),
    "quoted booleans": CLEAN.replace("false", '"False"'),
    "exponents": CLEAN.replace("0.0001", "1e-4").replace(": 16", ": 1.6E1"),
    "quoted numbers": CLEAN.replace(": 16", ': "16"').replace("0.5", "'0.5'"),
    "leading zero": CLEAN.replace(": 16", ": 016"),
    "tabs": CLEAN.replace("  ", "\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "code fence": f"```yaml\n{CLEAN}```\n",
    "empty values": CLEAN + "seed:\ntimeout: null\n",
    "merge key": CLEAN.replace("  max_norm: 0.5", "  <<: {max_norm: 9}\n  max_norm: 0.5"),
    "grouped": CLEAN.replace("FSDP2Config:\n  ", "configs:\n FSDP2Config:\n  "),
}


@pytest.mark.parametrize("content", SLOPPY.values(), ids=SLOPPY)
def test_yaml_as_people_save_it(write, content):
    assert load_config(write(content)) == MEANING


@pytest.mark.parametrize(
    "content",
    [
        JSON.replace("\n", "\r\n").encode("utf-8-sig"),
        "// top\n" + JSON.replace("},", "}, /* two\nlines */ # more"),
        JSON.replace("2}", "2,}").replace("true}", "true},"),
        JSON.replace("2}", '"2"}').replace("true", '"TRUE"'),
        JSON.replace("  ", "\t"),
        repr(json.loads(JSON)),
    ],
)
def test_json_as_people_save_it(write, content):
    assert load_config(write(JSON)) == load_config(write(content))


def test_comment_marks_inside_json_strings_are_text(write):
    path = write('{"tensorboard": {"enabled": true, "output_path": "s3://a/#b,}"}} // logs')
    assert load_config(path)["configs"][0].tensorboard.output_path == "s3://a/#b,}"


def test_a_text_field_keeps_what_looks_like_another_type(write):
    path = write("DeepspeedConfig: {tensorboard: {job_name: 1.10, output_path: no}}")
    assert load_config(path)["configs"][0].tensorboard == c.DeepspeedTensorboardConfig("no", "1.10")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("distributed: DDP\nfp16: amp", {"backend": "ddp", "precision": "fp16"}),
        ("{distributed: ddp, fairscale_oss: yes}", {"backend": "fairscale-oss"}),
        ("precision: APEX_o2", {"precision": "apex_O2"}),
        ("grad_clip: {clip_value: 1}", {"grad_clip": c.ClipGradConfig(1)}),
        ("activation_checkpointing: Yes", {"activation_checkpointing": True}),
        ("activation_checkpointing: Block", {"activation_checkpointing": ("Block",)}),
        ("compile: {fullgraph: 'no'}", {"compile": {"fullgraph": False}}),
        ("info_rank: null", {"info_rank": None}),
        ("{}", {}),
    ],
)
def test_arguments(write, content, expected):
    assert load_config(write(content)) == expected


def test_the_stage_spells_the_backend(write):
    path = write("distributed: deepspeed\nDeepspeedConfig: {zero_optimization: {stage: 3}}")
    assert load_config(path)["backend"] == "deepspeed-zero3"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("bakend: ddp", 'unknown key "bakend"; did you mean "backend"?'),
        ("ddp: {}", 'did you mean "DDPConfig"?'),
        ("distributed_typ: FSDP", 'did you mean "distributed_type"?'),
        ('{"zero_optimisation": {}}', 'did you mean "zero_optimization"?'),
        (
            "DeepspeedConfig: {zero_optimization: {offload_param: {devise: cpu}}}",
            '"DeepspeedConfig.zero_optimization.offload_param.devise"; did you mean "device"?',
        ),
        ("compile: {fullgrap: true}", '"compile.fullgrap"; did you mean "fullgraph"?'),
        ("DDPConfig:\n  no_sync: no\n  no_sync: no", '"DDPConfig.no_sync" is repeated'),
        ('{"fp16": {"enabled": true, "enabled": false}}', '"fp16.enabled" is repeated'),
        ("DDPConfig: {}\nconfigs: {DDPConfig: {}}", '"configs.DDPConfig" is repeated'),
        ("backend: fsdp", 'did you mean "fsdp2"?'),
        ("batch_size_per_device: 1.5", '"batch_size_per_device" must be a whole number'),
        ("verbose: maybe", '"verbose" must be True or False'),
        ("DDPConfig: true", '"DDPConfig" must be a section'),
        ("grad_clip: 1.0", "{max_norm: 1.0}"),
        ("grad_clip: {norm_type: 1}", '"grad_clip.max_norm" is missing'),
        ("grad_clip: {max_norm: 1, clip_value: 1}", "cannot have a norm"),
        ("backend: ddp\noptimizer: Adam", '"optimizer" cannot come from a file'),
        ("backend: ddp\ndistributed: horovod", 'disagrees with distributed="horovod"'),
        ("launch: {machines: 2, machine_rank: 2}", "must be below machines"),
        ("# nothing", "it is empty"),
        ("- ddp", "it holds a list"),
        ("seed: 1\n---\nseed: 2", "several YAML documents"),
        ("launch:\n  processes: 1\n\tmachines: 1", "line 3"),
        ('{"a": 1\n "b": 2}', "line 2, column 2: not valid JSON"),
        ("seed: !!python/name:math.pi ''", "is not supported"),
        ("seed: &a [*a]", "the alias *a"),
        (b"launch: {main_address: h\xf4te}", "Save the file as UTF-8"),
        (b"PK\x03\x04\x01\x02", "not YAML or JSON"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(write, content, message):
    path = write(content)
    with pytest.raises(ConfigError) as caught:
        load_config(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert message in str(caught.value)


def test_what_is_not_a_file(tmp_path):
    with pytest.raises(ConfigError, match="missing.yaml: cannot read it: No such file"):
        load_config(tmp_path / "missing.yaml")
    with pytest.raises(ConfigError, match="Is a directory"):
        load_config(tmp_path)
    with pytest.raises(TypeError, match="must be the path of a file, not a dict"):
        load_config({"backend": "ddp"})


def chain(item, length):
    lines = (f"a{n + 1}: &a{n + 1} {item.replace('*', f'*a{n}')}" for n in range(length))
    return "\n".join(["a0: &a0 {x: 1}", *lines])


OVERSIZED = {
    "large": ("seed: 1\n#" + "x" * 1_000_000, "larger than 1 MB"),
    "deep yaml": ("a: " + "[" * 200_000, "32 levels"),
    "deep json": ('{"a":' * 100_000, "32 levels"),
    "33 levels": ('{"a":' * 33 + "1" + "}" * 33, "32 levels"),
    "deep by aliases": (chain("[*]", 40), "32 levels"),
    "aliases": (chain("[*, *, *, *, *, *, *, *]", 12), "aliases"),
    "merge keys": (chain("{<<: [*, *, *, *]}", 12), "aliases"),
    "long aliases": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]", "aliases"),
    "many values": ("a: [" + "1," * 400_000 + "]", "20,000 values"),
}


@pytest.mark.parametrize(("content", "message"), OVERSIZED.values(), ids=OVERSIZED)
def test_an_oversized_file_is_refused_quickly(write, content, message):
    path, start = write(content), time.process_time()
    with pytest.raises(ConfigError, match=message):
        load_config(path)
    assert time.process_time() - start < 2


TEXT = st.sampled_from(
    ["no", "1e-4", "null", "", "007", "auto", "a: b", " #x", "a\n\tb"]
) | st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), max_size=8)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("on"), inner),
    max_leaves=3,
)
CANDIDATES = [None, True, False, 0, 1, 3, 2**40, 1e-8, 0.5, 2.5, float("inf"), torch.bfloat16]
CANDIDATES += ["gloo", "Adasum", "nvme", "none", (), ("no", "1e3", "Block")]


def accepts(check, value):
    try:
        check(value)
    except ConfigError:
        return False
    return True


def instances(kind):
    """Every field gets values that its own check accepts, so a new field is covered too."""
    fields = {}
    for field in attrs.fields(kind):
        check = field.metadata["check"]
        values = [st.just(value) for value in CANDIDATES if accepts(check, value)]
        inner = getattr(field.type, "__args__", (field.type,))[0]
        if field.name == "extra":
            values = [st.dictionaries(st.sampled_from(["wandb", "yes"]), DATA)]
        elif isinstance(inner, type) and issubclass(inner, Config):
            values.append(instances(inner))
        elif inner is str and accepts(check, "any text"):
            values.append(TEXT)
        fields[field.name] = st.one_of(values)
    fields.pop("stage", None)  # It would have to agree with the backend.
    needed = {f.name: fields.pop(f.name) for f in attrs.fields(kind) if f.default is attrs.NOTHING}
    return st.fixed_dictionaries(needed, optional=fields).map(lambda values: kind(**values))


COUNT = st.integers(1, 10**6)
ARGUMENTS = st.fixed_dictionaries(
    {"configs": st.lists(st.one_of(*map(instances, CONFIG_CLASSES)), min_size=1, unique_by=type)},
    optional={
        "backend": st.sampled_from(list(BACKENDS)),
        "precision": st.sampled_from(list(PRECISIONS)),
        **dict.fromkeys(["batch_size_per_device", "grad_accum_steps", "global_batch_size"], COUNT),
        **dict.fromkeys(["verbose", "skip_nonfinite", "chunked_loss"], st.booleans()),
        "grad_clip": instances(c.ClipGradConfig) | instances(c.ClipGradNormConfig),
        "gpu": st.sampled_from([True, False, "auto"]),
        "seed": st.integers(0, 2**63 - 1),
        "timeout": st.floats(1e-9, 1e30),
        "ema_weight": st.floats(0, 1),
        "info_rank": st.none() | COUNT | st.lists(COUNT, max_size=2),
        "activation_checkpointing": st.booleans() | st.just(("Block", "no")),
        "compile": st.sampled_from([True, False, {}, {"dynamic": None, "options": {"a": 1e-4}}]),
    },
)
LAUNCH = st.builds(LaunchSettings, processes=st.none() | COUNT, main_address=st.none() | TEXT)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
@given(arguments=ARGUMENTS, launch=LAUNCH)
def test_any_config_survives_writing_and_reading(write, arguments, launch):
    path = write(dump_config(arguments, launch))
    assert load_config(path) == arguments
    assert launch_settings(path) == attrs.evolve(launch, gpu=arguments.get("gpu"))


def test_the_command_prints_a_file_that_means_the_same(write, capsys):
    path = write(
        "distributed_type: DEEPSPEED\nnum_processes: 4\nrdzv_backend: static\ngpu_ids: 2,3\n"
        "deepspeed_config: {zero_stage: 3, offload_param_device: cpu, gradient_clipping: 0.5}"
    )
    with pytest.warns(UserWarning, match="gpu_ids"):
        expected = load_config(path), launch_settings(path)
    assert main(["config", str(path)]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("# Left out, with no effect on training: rdzv_backend.\nbackend: deep")
    assert "CUDA_VISIBLE_DEVICES=2,3" in err
    assert (load_config(write(out)), launch_settings(path)) == expected


def test_the_command_prints_no_old_spelling(write, capsys):
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    path = write(json.dumps({"zero_optimization": zero, "aio": {"intra_op_parallelism": 2}}))
    expected = load_config(path)
    assert main(["config", str(path)]) == 0
    out = capsys.readouterr().out
    assert "16bit_weights_on_model_save: true" in out and "intra_op_parallelism: 2" in out
    assert load_config(write(out)) == expected
    with pytest.raises(ConfigError, match='disagrees with "intra_op_parallelism"'):
        load_config(write("DeepspeedConfig: {aio: {thread_count: 1, intra_op_parallelism: 2}}"))


def test_the_command_refuses_a_bad_file_without_a_traceback(write, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["config", str(write("bakend: ddp"))])
    assert 'did you mean "backend"?' in capsys.readouterr().err
