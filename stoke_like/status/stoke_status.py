"""`StokeStatus`: a request that has passed the rules, as the rest of the package reads it."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Never, Protocol, TypeVar

import attrs
import torch

from stoke_like.config_files.merging import chosen_file, merged, settles_batch_size
from stoke_like.config_files.records import ConfigFile
from stoke_like.configs import (
    AMPConfig,
    ApexConfig,
    ClipGradConfig,
    ClipGradNormConfig,
    DDPConfig,
    DeepspeedConfig,
    DeepspeedFP16Config,
    DistributedOptions,
    FairscaleFSDPConfig,
    FairscaleOSSConfig,
    FairscaleSDDPConfig,
    FP16Options,
    FSDP2Config,
    HorovodConfig,
    TensorParallelConfig,
)
from stoke_like.configs.fairscale import ResolvedFairscaleFSDPConfig
from stoke_like.configs.fields import Config, checked_copy
from stoke_like.errors import StokeWarning
from stoke_like.validation.cautions import find_warnings
from stoke_like.validation.launcher_variables import ALONE, detect_ranks
from stoke_like.validation.machine import detect_machine, has_nvidia_apex
from stoke_like.validation.open_choices import chooses, stand_in
from stoke_like.validation.problems import Problem, StatusError, StatusTypeError
from stoke_like.validation.request import (
    OBJECT_ARGUMENTS,
    OFF_UNLESS_CHOSEN,
    STOKE_NAMES,
    read_request,
)
from stoke_like.validation.resolution import Resolution
from stoke_like.validation.rules import find_problems

#: A module class, or its name, which is all that a file can hold.
_Block = type[torch.nn.Module] | str
_T_co = TypeVar("_T_co", covariant=True)
_C = TypeVar("_C", bound=Config)


class _ReadOnly(Protocol[_T_co]):
    """A read-only property as type checkers need it: `property` does not carry its value's type."""

    def __get__(self, status: Any, owner: type | None = None, /) -> _T_co: ...
    def __set__(self, status: Any, value: Never, /) -> None: ...


def _view(read: Callable[[Resolution], _T_co], doc: str) -> _ReadOnly[_T_co]:
    """A read-only property of `StokeStatus` that `read` takes from its resolution."""
    return property(lambda status: read(status._resolution), doc=doc)


def _config_view(kind: type[_C]) -> _ReadOnly[_C]:
    """A read-only property for a config that is handed out unchanged."""
    return _view(lambda r: r.config(kind), f"The `{kind.__name__}` as passed, or a default one.")


def _resolve(arguments: dict[str, Any], file: ConfigFile | None) -> Resolution:
    """Lay the arguments over the file and apply the rules, raising one error for all problems."""
    has_batch_size = arguments["batch_size_per_device"] is not None
    if not has_batch_size:
        if file is None or not settles_batch_size(file):
            raise _no_batch_size(file)
        del arguments["batch_size_per_device"]
    checked = read_request(arguments, os.environ)
    problems = list(checked.problems)
    try:
        ranks = detect_ranks()
    except StatusError as error:
        ranks = ALONE
        problems += error.problems
    resolution = Resolution(checked.request, detect_machine(ranks))
    if file:
        resolution = merged(resolution, file, has_batch_size=has_batch_size)
    problems += find_problems(stand_in(resolution))
    if problems:
        refusal = (StatusTypeError if checked.wrong_type else StatusError)(problems)
        if file:
            refusal.add_note(f"Settings that the script does not pass come from {file.path}.")
        raise refusal
    return resolution


def _no_batch_size(file: ConfigFile | None) -> StatusTypeError:
    reason = "Stoke needs batch_size_per_device: the samples of one micro-batch."
    remedy = f"Pass it, since {file.path} does not set it." if file else "Pass it."
    return StatusTypeError([Problem("bad-value", reason, remedy, {"batch_size_per_device": 1})])


class StokeStatus:
    """The settings of a run, resolved and checked before anything starts.

    The arguments are those of `Stoke`, with `grad_accum` for `grad_accum_steps`. The file that
    `config` or STOKE_CONFIG names supplies whatever they leave at its default. A request that
    cannot run raises `StatusError`, with all its problems.

    What is "auto" is chosen by `Stoke`, which has the model. A status that is made by hand shows
    the first backend and the smallest micro-batch that could run.

    Every property is read-only. The configs that they hand out are the status's own copies, and
    exist whether or not their feature is active.
    """

    def __init__(
        self,
        batch_size_per_device: int | str | None,
        grad_accum: int | None,
        grad_clip: ClipGradConfig | ClipGradNormConfig | None,
        gpu: bool | str,
        fp16: FP16Options | str | None,
        distributed: DistributedOptions | str | None,
        fairscale_oss: bool,
        fairscale_sddp: bool,
        fairscale_fsdp: bool,
        configs: Sequence[object] | None,
        *,
        backend: str | None = None,
        precision: str | None = None,
        global_batch_size: int | None = None,
        activation_checkpointing: bool | _Block | Sequence[_Block] = OFF_UNLESS_CHOSEN,
        chunked_loss: bool = False,
        tensor_parallel: int = 1,
        context_parallel: int = 1,
        compile: bool | Mapping[str, Any] | None = False,
        skip_nonfinite: bool = False,
        seed: int | None = None,
        timeout: float = 600,
        ema_weight: float = 0.1,
        info_rank: int | Sequence[int] | None = 0,
        verbose: bool = True,
        config: str | os.PathLike[str] | None = None,
        memory: float | str | None = None,
    ) -> None:
        arguments = dict(locals())
        file = chosen_file(config, os.environ)
        self._asked = _resolve(arguments, file)
        self._resolution = stand_in(self._asked)
        self._world_size = -1
        #: What "auto" has chosen and why, as lines of the printed status.
        self._explanation: Mapping[str, str] = {}
        cautions = () if chooses(self._asked) else find_warnings(self._resolution)
        found = [*(file.warnings if file else ()), *map(StokeWarning, cautions)]
        self._warnings = tuple(map(str, found))
        if self.ranks.rank == 0:
            for warning in found:
                warnings.warn(warning, stacklevel=2)

    def set_post_init_values(self, world_size: int) -> None:
        """Record the world size, once the process group has confirmed it."""
        self._world_size = world_size

    @property
    def warnings(self) -> tuple[str, ...]:
        """A message for each setting that was accepted but will not work quite as asked."""
        return self._warnings

    # What runs.

    backend = _view(lambda r: r.backend.name, "The backend's name, a key of `BACKENDS`.")
    precision = _view(lambda r: r.precision.name, "The precision's name, a key of `PRECISIONS`.")
    gpu = _view(lambda r: r.gpu, 'Whether the run is on CUDA, with "auto" and --gpu resolved.')
    zero_stage = _view(lambda r: r.backend.stage, "The ZeRO stage that any backend amounts to.")
    shards_optimizer = _view(lambda r: r.backend.stage >= 1, "Whether optimizer state is sharded.")
    shards_gradients = _view(lambda r: r.backend.stage >= 2, "Whether gradients are sharded.")
    shards_parameters = _view(lambda r: r.backend.stage >= 3, "Whether the weights are sharded.")

    @property
    def apex_implementation(self) -> str | None:
        """Who carries out an Apex level: "nvidia", which needs CUDA, or "torch"."""
        if not self.is_fp16_apex:
            return None
        return "nvidia" if self.gpu and has_nvidia_apex() else "torch"

    @property
    def sync_batch_norm(self) -> bool:
        """Whether any active config asks for synchronized batch norm."""
        return (
            (self.is_distributed_ddp and self.ddp_config.convert_to_sync_batch_norm)
            or (self.is_distributed_horovod and self.horovod_config.convert_to_sync_batch_norm)
            or (self.is_fp16_apex and self.apex_config.convert_to_sync_batch_norm)
        )

    # Training.

    batch_size = _view(lambda r: r.batch_size, "Samples in one rank's micro-batch.")
    grad_accum = _view(lambda r: r.grad_accum, "Micro-batches per update, given or derived.")
    global_batch_size = _view(
        lambda r: r.request.global_batch_size, "Samples per update as given, or None."
    )
    grad_clip = _view(lambda r: r.request.grad_clip, "How gradients are clipped, or None.")
    skip_nonfinite = _view(
        lambda r: r.request.skip_nonfinite or r.precision.scales_loss,
        "Whether an update with a non-finite gradient is skipped. A loss scale always needs it.",
    )
    activation_checkpointing = _view(
        lambda r: r.request.activation_checkpointing,
        """What to checkpoint: False, True or "selective" for the repeated blocks, or a tuple of
        classes and names.""",
    )
    chunked_loss = _view(
        lambda r: r.request.chunked_loss,
        "Whether a language model computes its loss without holding all logits.",
    )
    tensor_parallel = _view(lambda r: r.tensor_parallel, "The ranks that share a block's matrices.")
    context_parallel = _view(lambda r: r.context_parallel, "The ranks that share each sequence.")
    compile = _view(lambda r: r.request.compile, "Keywords for `torch.compile`; None is off.")
    seed = _view(lambda r: r.request.seed, "The seed that each rank's random stream derives from.")
    ema_weight = _view(lambda r: r.request.ema_weight, "The newest loss's weight in `ema_loss`.")
    info_rank = _view(lambda r: r.request.info_rank, "The rank or ranks that print.")
    verbose = _view(lambda r: r.request.verbose, "Whether the settings are printed at the start.")

    @property
    def effective_batch_size(self) -> int:
        """Samples per update. Until `world_size` is set, the launcher's count stands in."""
        return self.batch_size * self.grad_accum * self._data_ranks

    @property
    def _data_ranks(self) -> int:
        world_size = self._world_size if self._world_size > 0 else self.ranks.world_size
        return world_size // (self.tensor_parallel * self.context_parallel)

    # The processes.

    ranks = _view(lambda r: r.machine.ranks, "This process's place, as the launcher gave it.")
    device_index = _view(
        lambda r: r.device_index,
        "This rank's GPU: `DDPConfig.local_rank` where that applies, or else by the local rank.",
    )
    timeout = _view(lambda r: r.request.timeout, "Seconds that a rank waits for the others.")
    cuda = _view(lambda r: r.machine.cuda, "Whether torch has CUDA, used or not.")
    nccl = _view(lambda r: r.machine.nccl, "Whether torch has NCCL, used or not.")

    @property
    def world_size(self) -> int:
        """The number of ranks, or -1 until `set_post_init_values` has confirmed it.

        `ranks.world_size` is known from the start.
        """
        return self._world_size

    @property
    def process_group_backend(self) -> str:
        """The `backend` to pass to `init_process_group`.

        NCCL gets Gloo beside it, for offloaded and control tensors.
        """
        kind = self._resolution.group_kind
        if kind in ("gloo", "mpi"):
            return kind
        on_nccl = self.gpu and self.nccl
        if on_nccl and self.is_distributed_horovod:
            on_nccl = self._resolution.machine.horovod_has_nccl()
        return "cpu:gloo,cuda:nccl" if on_nccl else "gloo"

    @property
    def init_method(self) -> str:
        """The `init_method` to pass to `init_process_group`, from the active config."""
        config = self._resolution.group_config
        return config.init_method if config else "env://"

    @property
    def auto_mpi_discovery(self) -> bool:
        """Whether ranks may come from MPI. Horovod has no such switch, and always takes them."""
        config = self._resolution.group_config
        return config.auto_mpi_discovery if config else self.is_distributed_horovod

    @property
    def distributed_port(self) -> int:
        """The port at which the ranks meet when the launcher names none."""
        config = self.deepspeed_config if self.is_distributed_deepspeed else DeepspeedConfig()
        return config.distributed_port

    # Stoke 0.2's spelling, whichever one the request used.

    fp16 = _view(lambda r: r.precision.fp16, "The `FP16Options` value; None for fp32 and bf16.")
    distributed = _view(
        lambda r: r.backend.distributed,
        'The `DistributedOptions` value; "ddp" for FSDP2 and Fairscale too.',
    )
    oss = _view(
        lambda r: "fairscale_oss" in r.backend.flags,
        "Whether Fairscale's OSS runs, as it does under SDDP.",
    )
    sharded = _view(lambda r: "fairscale_sddp" in r.backend.flags, "Whether Fairscale's SDDP runs.")
    fully_sharded = _view(
        lambda r: "fairscale_fsdp" in r.backend.flags, "Whether Fairscale's FSDP runs."
    )
    is_fairscale = _view(lambda r: r.backend.library == "fairscale", "Whether Fairscale runs.")
    is_distributed_ddp = _view(
        lambda r: r.backend.distributed == "ddp", "Whether DDP, FSDP2 or Fairscale runs."
    )
    is_distributed_deepspeed = _view(
        lambda r: r.backend.distributed == "deepspeed", "Whether DeepSpeed runs, at any ZeRO stage."
    )
    is_distributed_horovod = _view(
        lambda r: r.backend.distributed == "horovod", "Whether Horovod reduces the gradients."
    )
    is_fp16_amp = _view(lambda r: r.precision.fp16 == "amp", 'Whether the precision is "fp16".')
    is_fp16_apex = _view(lambda r: r.precision.apex, "Whether the precision is an Apex level.")
    is_fp16_deepspeed = _view(
        lambda r: r.precision.fp16 == "deepspeed", 'Whether the precision is "deepspeed_fp16".'
    )

    @property
    def zero(self) -> int | None:
        """DeepSpeed's stage. On other backends, that of a `DeepspeedConfig` passed and unused."""
        if self.is_distributed_deepspeed:
            return self.zero_stage
        given = DeepspeedConfig in self._resolution.request.given_configs
        return self._resolution.zero.stage if given else None

    @property
    def status(self) -> dict[str, Any]:
        """The main settings as a dict, with the keys that Stoke 0.2 has."""
        keys = (
            *("cuda", "nccl", "batch_size", "grad_accum", "grad_clip", "gpu", "distributed"),
            *("zero", "oss", "sharded", "fully_sharded", "world_size", "fp16"),
        )
        return {key: getattr(self, key) for key in keys}

    # The configs.

    amp_config = _config_view(AMPConfig)
    apex_config = _config_view(ApexConfig)
    horovod_config = _config_view(HorovodConfig)
    oss_config = _config_view(FairscaleOSSConfig)
    sddp_config = _config_view(FairscaleSDDPConfig)
    fsdp2_config = _config_view(FSDP2Config)
    tensor_parallel_config = _config_view(TensorParallelConfig)

    @property
    def ddp_config(self) -> DDPConfig:
        """The `DDPConfig`, with `local_rank` filled in."""
        config = checked_copy(self._resolution.config(DDPConfig))
        if config.local_rank is None:
            config.local_rank = self.ranks.local_rank
        return config

    @property
    def fsdp_config(self) -> ResolvedFairscaleFSDPConfig:
        """The `FairscaleFSDPConfig`, with a field `mixed_precision` added."""
        given = self._resolution.config(FairscaleFSDPConfig)
        values = {name: getattr(given, name) for name in attrs.fields_dict(FairscaleFSDPConfig)}
        return ResolvedFairscaleFSDPConfig(**values, mixed_precision=self.precision != "fp32")

    @property
    def deepspeed_config(self) -> DeepspeedConfig:
        """The `DeepspeedConfig`, with the stage and any needed fp16 section filled in."""
        config = checked_copy(self._resolution.config(DeepspeedConfig))
        if self.is_distributed_deepspeed:
            config.zero_optimization.stage = self.zero_stage
        if self.is_fp16_deepspeed and config.fp16 is None:
            # From the class's 2**32, the first twenty or so updates would all overflow.
            config.fp16 = DeepspeedFP16Config(initial_scale_power=16)
        return config

    def __repr__(self) -> str:
        lines = {
            "CUDA AVAILABLE": self.cuda,
            "NCCL AVAILABLE": self.nccl,
            "GPU FLAG": self.gpu,
            "FP16 FLAG": self.fp16,
            "DISTRIBUTED BACKEND": self.distributed,
            "FAIRSCALE OSS": self.oss,
            "FAIRSCALE SDDP": self.sharded,
            "FAIRSCALE FSDP": self.fully_sharded,
            "DEEPSPEED ZeRO": self.zero,
            "WORLD SIZE": self.world_size,
            "GRAD ACCUMULATION STEPS": self.grad_accum,
            "BATCH SIZE (PER DEVICE)": self.batch_size,
            "EFFECTIVE BATCH SIZE (ALL DEVICES)": self.effective_batch_size,
            "GRAD CLIP": self.grad_clip,
            "BACKEND": self.backend,
            "PRECISION": self.precision,
        }
        if self.is_fp16_apex:
            lines["APEX IMPLEMENTATION"] = self.apex_implementation
        if self.chunked_loss:
            lines["CHUNKED LOSS"] = True
        if (self.tensor_parallel, self.context_parallel) != (1, 1):
            lines["MESH"] = (
                f"data {self._data_ranks} x context {self.context_parallel} "
                f"x tensor {self.tensor_parallel}"
            )
        lines |= self._explanation
        return "\n".join(["STOKE STATE:", *(f"    {k}: {v}" for k, v in lines.items())])


def status_from_arguments(arguments: Mapping[str, Any]) -> StokeStatus:
    """The status for the arguments of `Stoke.__init__`, given by their names there.

    `self` and the script's own objects, such as the model, are ignored. `Stoke` takes any
    value for `verbose` by its truth, where the status insists on a bool.
    """
    names = {theirs: ours for ours, theirs in STOKE_NAMES.items()}
    settings: dict[str, Any] = {
        names.get(name, name): bool(value) if name == "verbose" else value
        for name, value in arguments.items()
        if name not in ("self", *OBJECT_ARGUMENTS)
    }
    return StokeStatus(**settings)


def as_asked(status: StokeStatus) -> Resolution:
    """The request behind a status, in which "auto" still stands."""
    return status._asked


def with_resolution(
    status: StokeStatus,
    resolution: Resolution,
    explanation: Mapping[str, str] | None = None,
    cautions: Sequence[str] = (),
) -> StokeStatus:
    """A copy of `status` that runs `resolution`. Its warnings are for the caller to give.

    Raises:
        StatusError: The rules refuse it.
    """
    if problems := find_problems(resolution):
        raise StatusError(problems)
    chosen = copy.copy(status)
    chosen._resolution, chosen._explanation = resolution, explanation or {}
    found = [*status.warnings, *find_warnings(resolution), *cautions]
    chosen._warnings = tuple(dict.fromkeys(found))
    return chosen
