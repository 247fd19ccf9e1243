"""The members that `Stoke` has only so that programs written for Stoke 0.2 keep working."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stoke_like import configs
from stoke_like.configs import ParamNormalize
from stoke_like.data.focus import FOCUS
from stoke_like.facade.run import Run
from stoke_like.training.loss_scale import LossScale

Loss = Tensor | Sequence[Tensor]
_PREFIX = "Stoke -- "


def read_only(path: str, doc: str) -> Any:
    """A property of `Stoke` that gives the attribute at `path` of its run."""
    read = operator.attrgetter(f"_run.{path}")

    def getter(self: object) -> Any:
        return read(self)

    return property(getter, doc=doc)


def _config(name: str, in_use: str) -> Any:
    def getter(self: "Stoke02Aliases") -> Any:
        return getattr(self._run.status, name) if getattr(self, in_use) else None

    return property(getter, doc=f"The config in effect if `{in_use}` is true, and else None.")


class Stoke02Aliases:
    """Stoke 0.2's flags, configs, counters and helpers for printing."""

    _run: Run
    all_reduce: Callable[..., Any]

    cuda: bool = read_only("status.cuda", "Whether torch has CUDA, used or not.")
    nccl: bool = read_only("status.nccl", "Whether torch has NCCL, used or not.")
    fp16: str | None = read_only("status.fp16", "The precision as an `FP16Options` value, or None.")
    distributed: str | None = read_only(
        "status.distributed", 'The backend\'s family: "ddp", "deepspeed", "horovod" or None.'
    )
    is_amp: bool = read_only("status.is_fp16_amp", 'Whether the precision is "fp16".')
    is_apex: bool = read_only("status.is_fp16_apex", "Whether the precision is an Apex level.")
    is_ddp: bool = read_only(
        "status.is_distributed_ddp", "Whether the backend is DDP, FSDP2 or one of Fairscale's."
    )
    is_horovod: bool = read_only("status.is_distributed_horovod", "Whether the backend is Horovod.")
    is_deepspeed: bool = read_only(
        "status.is_distributed_deepspeed", "Whether the backend is DeepSpeed, at any stage."
    )
    oss: bool = read_only("status.oss", "Whether Fairscale's OSS is in use, alone or under SDDP.")
    sharded: bool = read_only("status.sharded", "Whether Fairscale's sharded DDP is in use.")
    fully_sharded: bool = read_only("status.fully_sharded", "Whether Fairscale's FSDP is in use.")

    amp_config: configs.AMPConfig | None = _config("amp_config", "is_amp")
    apex_config: configs.ApexConfig | None = _config("apex_config", "is_apex")
    ddp_config: configs.DDPConfig | None = _config("ddp_config", "is_ddp")
    deepspeed_config: configs.DeepspeedConfig | None = _config("deepspeed_config", "is_deepspeed")
    horovod_config: configs.HorovodConfig | None = _config("horovod_config", "is_horovod")
    oss_config: configs.FairscaleOSSConfig | None = _config("oss_config", "oss")
    sddp_config: configs.FairscaleSDDPConfig | None = _config("sddp_config", "sharded")
    fsdp_config: configs.FairscaleFSDPConfig | None = _config("fsdp_config", "fully_sharded")

    # Programs read these private names, because Stoke 0.2 had no public counters.
    _grad_accum_counter: int = read_only("window.count", "The micro-batches in this window.")
    _backward_steps: int = read_only("window.backward_steps", "The micro-batches so far.")
    _optimizer_steps: int = read_only("window.optimizer_steps", "The applied updates so far.")

    @property
    def scaler(self) -> LossScale | None:
        """Under `precision="fp16"`, an object with `get_scale()` and `state_dict()`; else None."""
        return self._run.scaling.scale if self.is_amp else None

    @property
    def fp16_state_dict(self) -> dict[str, Any] | None:
        """The state of `scaler`, or None if there is none."""
        return None if self.scaler is None else self.scaler.state_dict()

    @property
    def num_model_parameters(self) -> int:
        """The elements of all trainable parameters, however they are sharded or cut."""
        trainable = self._run.uncut.trainable
        return sum(entry.shape.numel() for entry in trainable if entry.parameter.requires_grad)

    def detach_and_sync_loss(self, loss: Loss, device: Any = None) -> Any:
        """The mean of `loss` over the ranks, as a float or the same container of floats.

        All ranks call it together. One whose batch is a filler is left out of the mean.
        """
        losses = [loss] if isinstance(loss, (Tensor, float, int)) else loss
        values = [torch.as_tensor(item).detach().reshape(()).to(device).double() for item in losses]
        counted = torch.stack([*values, values[0].new_ones(())])
        sums = self.all_reduce(torch.zeros_like(counted) if FOCUS.is_filler() else counted, "sum")
        means = (sums[:-1] / sums[-1]).tolist()
        return type(loss)(means) if losses is loss else means[0]  # type: ignore[call-arg]

    def print(self, msg: Any, single_line: bool = False) -> None:
        """Print on the ranks of `info_rank`. A list or tuple takes a line for each item."""
        self._print(msg, self._run.status.info_rank, single_line)

    def print_on_devices(self, msg: Any, rank: int | Sequence[int] | None = 0) -> None:
        """Print on the rank or ranks that `rank` names."""
        self._print(msg, rank, single_line=False)

    def print_ema_loss(
        self, prepend_msg: str = "Current EMA Loss", single_line: bool = False
    ) -> None:
        """Print the moving average of this rank's training losses."""
        self._print_losses(prepend_msg, self._run.losses.ema, single_line)

    def print_synced_loss(
        self,
        loss: Loss,
        prepend_msg: str = "Step Synced Loss",
        device: Any = None,
        single_line: bool = False,
    ) -> None:
        """Print the mean of `loss` over the ranks. All ranks call it together."""
        self._print_losses(prepend_msg, self.detach_and_sync_loss(loss, device), single_line)

    def print_mean_accumulated_synced_loss(
        self,
        prepend_msg: str = "Mean Accumulated & Synced Loss",
        pre_backwards: bool = True,
        single_line: bool = False,
    ) -> None:
        """Print the window's mean loss over the ranks, if this is its last micro-batch.

        All ranks call it together: before `backward`, or with `pre_backwards=False` after it.
        """
        run = self._run
        if run.window.count != run.status.grad_accum - pre_backwards:
            return
        total, count = run.losses.accumulated
        sums = self.all_reduce(torch.tensor([*total, count], dtype=torch.float64), "sum")
        means = run.losses.in_form((sums[:-1] / sums[-1].clamp(min=1)).tolist())
        self._print_losses(prepend_msg, means, single_line)

    def print_num_model_parameters(
        self, normalize: ParamNormalize | str = ParamNormalize.MILLION
    ) -> None:
        """Print `num_model_parameters`, in the unit `normalize`."""
        unit = ParamNormalize[normalize.upper()] if isinstance(normalize, str) else normalize
        count = self.num_model_parameters / unit.value
        self.print(f"Total Trainable Model Parameters: {count:.3f} {unit.name}")

    def dump_model_parameter_info(self) -> None:
        """Print the name, whole shape, device and type of each trainable parameter."""
        self.print("Trainable model parameters:")
        self.print(
            [
                f"Name: {entry.name}, Shape: {entry.shape}, Device: {self._run.mesh.device}, "
                f"dtype: {entry.shard.master.dtype}"
                for entry in self._run.uncut.trainable
                if entry.parameter.requires_grad
            ]
        )

    def _print_losses(self, heading: str, losses: Any, single_line: bool) -> None:
        if isinstance(losses, (list, tuple)):
            self.print([f"{heading} {i}: {loss:.3f}" for i, loss in enumerate(losses)], single_line)
        else:
            self.print(f"{heading}: {losses:.3f}")

    def _print(self, msg: Any, ranks: int | Sequence[int] | None, single_line: bool) -> None:
        chosen = [ranks] if isinstance(ranks, int) else ranks or ()
        is_alone = self.distributed is None and self._run.mesh.world.size == 1
        if not is_alone and self._run.mesh.world.rank not in chosen:
            return
        items = [str(item) for item in (msg if isinstance(msg, (list, tuple)) else [msg])]
        lines = [", ".join(items)] if single_line else items
        # One write, so that the ranks' lines do not run into each other.
        print("".join(f"{_PREFIX}{line}\n" for line in lines), end="", flush=True)
