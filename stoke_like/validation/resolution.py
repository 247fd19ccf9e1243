"""Works out what a request would run: one backend, one precision, a device and batch sizes.

A backend or precision may be named, spelled with Stoke 0.2's flags, or given to the launcher. A
contradictory request has a resolution too. It is then the best guess at what was meant, and every
remedy steers towards that same guess, so that remedies never undo one another.
"""

import math
from functools import cached_property
from typing import Any, TypeVar, cast

import attrs

from stoke_like.catalog import (
    AUTO,
    BACKENDS,
    FAIRSCALE_FLAGS,
    PRECISIONS,
    BackendInfo,
    PrecisionInfo,
)
from stoke_like.configs import DDPConfig, DeepspeedConfig, DeepspeedZeROConfig
from stoke_like.configs.fields import Config
from stoke_like.validation.cut_sizes import CutSize, largest_divisor
from stoke_like.validation.machine import Machine
from stoke_like.validation.request import Request

_C = TypeVar("_C", bound=Config)

STAGE_PATH = "DeepspeedConfig.zero_optimization.stage"


@attrs.frozen
class Choice:
    """Something the user set, and the backends or precisions that agree with it."""

    #: What was set, as a key of `Problem.changes`.
    key: str
    #: The same in words, for a message.
    shown: str
    agrees_with: frozenset[str]
    #: The value of `key` that chooses nothing.
    neutral: Any = None


def _named(argument: str, value: str | None, from_launcher: str | None) -> list[Choice]:
    """The choices made by the launcher's flag and by the argument, in that order.

    "auto" is none, since it agrees with every name.
    """
    variable = f"STOKE_{argument.upper()}"
    choices = []
    if from_launcher and from_launcher != AUTO:
        shown = f"the launcher's --{argument} {from_launcher} ({variable})"
        choices.append(Choice(variable, shown, frozenset([from_launcher])))
    if value and value != AUTO:
        choices.append(Choice(argument, f'{argument}="{value}"', frozenset([value])))
    return choices


@attrs.frozen(slots=False)
class Resolution:
    """What a request amounts to on a machine. The rules and `StokeStatus` both read it."""

    request: Request
    machine: Machine
    _defaults: dict[type[Config], Config] = attrs.field(factory=dict, init=False, eq=False)

    def config(self, kind: type[_C]) -> _C:
        """The config of this class that was passed, or a default one."""
        config = self.request.given_configs.get(kind, self._defaults.get(kind))
        if config is None:
            config = self._defaults[kind] = kind()
        return cast(_C, config)

    @property
    def zero(self) -> DeepspeedZeROConfig:
        """The ZeRO section of the `DeepspeedConfig`, as it was passed."""
        return self.config(DeepspeedConfig).zero_optimization

    @property
    def keys_for_deepspeeds_optimizer(self) -> list[str]:
        """The keys in the ZeRO section's `extra`s that work only with DeepSpeed's own optimizer."""
        keys = [key for key in ("reflow", "zenflow") if self.zero.extra.get(key) is not None]
        if (offload := self.zero.offload_optimizer) is not None:
            at_stage_3 = self.backend.stage == 3
            ignored = at_stage_3 and offload.device == "none"
            keys += ["ratio"] if offload.extra.get("ratio", 1) != 1 and not ignored else []
            keys += ["super_offload"] if offload.extra.get("super_offload") and at_stage_3 else []
        return keys

    @property
    def keys_for_deepspeeds_groups(self) -> list[str]:
        """The keys in the ZeRO section's `extra` for which DeepSpeed groups the ranks by itself."""
        off = {"zero_hpz_partition_size": 1, "mics_shard_size": 0, "zero_quantized_gradients": 0}
        values = self.zero.extra
        return [k for k, v in off.items() if isinstance(values.get(k), int) and values[k] > v]

    @property
    def world_size(self) -> int:
        """The number of processes that were started."""
        return self.machine.ranks.world_size

    @cached_property
    def tensor(self) -> CutSize:
        """What was said about `tensor_parallel`."""
        return CutSize.of(self.request, "tensor_parallel")

    @cached_property
    def context(self) -> CutSize:
        """What was said about `context_parallel`."""
        return CutSize.of(self.request, "context_parallel")

    @property
    def host_divisor(self) -> int:
        """The largest group of neighbouring ranks that never reaches beyond this host."""
        ranks = self.machine.ranks
        return math.gcd(ranks.world_size, ranks.local_world_size, ranks.rank - ranks.local_rank)

    @property
    def tensor_parallel(self) -> int:
        """The ranks that share each block's matrices: as asked, or else the most that can."""
        can_cut = self.backend.cuts_tensors and self.machine.ranks.launcher != "horovod"
        return largest_divisor(self.host_divisor, self.tensor.asked) if can_cut else 1

    @property
    def gradient_world_size(self) -> int:
        """The number of ranks whose gradients the backend averages."""
        return self.world_size // self.tensor_parallel

    @property
    def context_parallel(self) -> int:
        """The ranks that share each sequence: as asked, or else the most that can."""
        return largest_divisor(self.gradient_world_size, self.context.asked)

    @property
    def data_world_size(self) -> int:
        """The number of ranks that see different samples."""
        return self.gradient_world_size // self.context_parallel

    @property
    def fairscale_flags(self) -> list[str]:
        """The names of Stoke 0.2's Fairscale flags that were passed as true."""
        return [flag for flag in FAIRSCALE_FLAGS if getattr(self.request, flag)]

    @property
    def named_backend(self) -> str | None:
        """The backend given by name rather than by Stoke 0.2's flags."""
        names = (self.request.launcher_backend, self.request.backend)
        return next((name for name in names if name not in (None, AUTO)), None)

    @property
    def chooses_backend(self) -> bool:
        """Whether the argument or the launcher's flag is "auto"."""
        return AUTO in (self.request.launcher_backend, self.request.backend)

    @property
    def permitted_backends(self) -> list[str]:
        """The backends that agree with all that was said about it, the usual one first."""
        names = dict.fromkeys([self._default_backend, *BACKENDS])
        return [n for n in names if all(n in c.agrees_with for c in self.backend_choices)]

    @cached_property
    def backend(self) -> BackendInfo:
        """The backend that is meant.

        A name wins over Stoke 0.2's flags, and those win over the way the job was started. For
        "auto" it is the first that could run the precision, until a choice takes its place.
        """
        distributed = self.request.distributed
        if self.named_backend:
            return BACKENDS[self.named_backend]
        if self.chooses_backend:
            for name in self.permitted_backends:
                if self.precision.runs_on(BACKENDS[name]):
                    return BACKENDS[name]
        if distributed == "deepspeed":
            return BACKENDS[f"deepspeed-zero{self.zero.stage}"]
        if self.fairscale_flags and distributed != "horovod":
            return BACKENDS[self.fairscale_flags[-1].replace("_", "-")]
        return BACKENDS[distributed or self._default_backend]

    @property
    def _default_backend(self) -> str:
        if self.machine.ranks.launcher == "horovod":
            return "horovod"
        return "ddp" if self.world_size > 1 else "single"

    @cached_property
    def backend_choices(self) -> list[Choice]:
        """Everything that was said about the backend, the strongest first."""
        request, infos = self.request, BACKENDS.values()
        choices = _named("backend", request.backend, request.launcher_backend)
        if family := request.distributed:
            names = frozenset(b.name for b in infos if b.distributed == family and b.in_stoke)
            choices.append(Choice("distributed", f'distributed="{family}"', names))
        for flag in self.fairscale_flags:
            names = frozenset(b.name for b in infos if flag in b.flags)
            choices.append(Choice(flag, f"{flag}=True", names, False))
        if stage := self.zero.stage:
            # Other backends ignore a DeepspeedConfig, so its stage agrees with them all.
            names = frozenset(b.name for b in infos if b.library != "deepspeed" or b.stage == stage)
            choices.append(Choice(STAGE_PATH, f"DeepspeedZeROConfig(stage={stage})", names, 0))
        return choices

    @cached_property
    def precision_choices(self) -> list[Choice]:
        """Everything that was said about the precision, the strongest first."""
        choices = _named("precision", self.request.precision, self.request.launcher_precision)
        if fp16 := self.request.fp16:
            names = frozenset(p.name for p in PRECISIONS.values() if p.fp16 == fp16)
            choices.append(Choice("fp16", f'fp16="{fp16}"', names))
        return choices

    @cached_property
    def precision(self) -> PrecisionInfo:
        """The precision that is meant: the strongest choice, or fp32 where there is none."""
        (name,) = self.precision_choices[0].agrees_with if self.precision_choices else ("fp32",)
        return PRECISIONS[name]

    @property
    def usable_backend(self) -> BackendInfo:
        """The backend for remedies to suggest: the one meant, if this launcher can run it."""
        lacks_averaging = self.backend.distributed is None and self.gradient_world_size > 1
        if self.machine.ranks.launcher == "horovod" or lacks_averaging:
            return BACKENDS[self._default_backend]
        return self.backend

    @property
    def usable_precision(self) -> PrecisionInfo:
        """The precision for remedies to suggest: the one meant, if the backend can run it.

        Otherwise it is fp16, since every precision that a backend can lack is a form of fp16.
        """
        usable = all(map(self.precision.runs_on, (self.backend, self.usable_backend)))
        return self.precision if usable else PRECISIONS["fp16"]

    @property
    def gpu(self) -> bool:
        """Whether to run on CUDA. `gpu=False` is the default, so the launcher may override it."""
        argument, launcher = self.request.gpu, self.request.launcher_gpu
        if isinstance(launcher, bool):
            return launcher
        return argument is True or ("auto" in (argument, launcher) and self.machine.cuda)

    @property
    def local_processes(self) -> int:
        """The number of processes that this host is known to run."""
        ranks = self.machine.ranks
        known = "local_world_size" not in ranks.assumed
        return ranks.local_world_size if known else ranks.local_rank + 1

    @property
    def sees_too_few_gpus(self) -> bool:
        """Whether this host runs more processes than this one sees GPUs."""
        return self.gpu and self.local_processes > self.machine.gpu_count

    @property
    def chosen_device_index(self) -> int | None:
        """The GPU that `DDPConfig.local_rank` names, if it applies.

        DeepSpeed and Horovod otherwise ignore that config, and take it only where the local rank
        cannot choose the GPU.
        """
        applies = self._takes_ddp_config or self.sees_too_few_gpus
        return self.config(DDPConfig).local_rank if applies else None

    @property
    def device_index(self) -> int:
        """The GPU that this rank would take."""
        if self.chosen_device_index is not None:
            return self.chosen_device_index
        ranks = self.machine.ranks
        if ranks.launcher == "slurm" and self.gpu and self.machine.gpu_count:
            # srun may show each task only its own GPUs, numbered from 0.
            return ranks.local_rank % self.machine.gpu_count
        return ranks.local_rank

    @property
    def batch_size(self) -> int:
        """The samples in one rank's micro-batch. For "auto", the fewest that it can come to."""
        request = self.request
        if isinstance(request.batch_size_per_device, int):
            return request.batch_size_per_device
        if (steps := request.grad_accum or 1) == 1:
            return 1
        return max(1, (request.global_batch_size or 0) // (steps * self.data_world_size))

    @property
    def global_micro_batch(self) -> int:
        """The samples in one micro-batch of every data rank."""
        return self.batch_size * self.data_world_size

    @property
    def grad_accum(self) -> int:
        """Micro-batches per update."""
        if self.request.global_batch_size is None:
            return self.request.grad_accum or 1
        return max(1, self.request.global_batch_size // self.global_micro_batch)

    @property
    def group_config(self) -> DDPConfig | DeepspeedConfig | None:
        """The config that says how to start the process group."""
        if self.backend.distributed == "deepspeed":
            return self.config(DeepspeedConfig)
        return self.config(DDPConfig) if self._takes_ddp_config else None

    @property
    def _takes_ddp_config(self) -> bool:
        is_tensor_group = self.backend.distributed is None and self.tensor_parallel > 1
        return self.backend.distributed == "ddp" or is_tensor_group

    @property
    def group_kind(self) -> str | None:
        """The kind of process group that `group_config` asks for."""
        config = self.group_config
        if isinstance(config, DeepspeedConfig):
            return config.dist_backend
        return config.backend if config else None
