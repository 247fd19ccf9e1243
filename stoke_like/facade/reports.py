"""A `Stoke`'s losses and messages."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoke_like.configs import ParamNormalize
from stoke_like.facade.ranks import Collectives
from stoke_like.training.losses import LossTracker

_PREFIX = "Stoke -- "
Loss = Tensor | Sequence[Tensor]


class Reports(Collectives):
    """Losses are this rank's own. Methods with `synced` in their name average over all ranks."""

    _losses: LossTracker

    @property
    def step_loss(self) -> Any:
        """The latest loss: a float, or a list for a list of losses. It waits for the device."""
        return self._losses.last

    @property
    def ema_loss(self) -> Any:
        """The moving average of the training losses, in the form of `step_loss`."""
        return self._losses.ema

    @property
    def num_model_parameters(self) -> int:
        """The elements of all trainable parameters, however they are sharded."""
        return sum(shape.numel() for shape in self._trainable_shapes().values())

    def reset_ema(self) -> None:
        self._losses.reset_ema()

    def detach_and_sync_loss(self, loss: Loss, device: Any = None) -> Any:
        """The mean over ranks, as a float or the same container of floats."""
        losses = [loss] if isinstance(loss, (Tensor, float, int)) else loss
        values = [torch.as_tensor(item).detach().reshape(()).to(device).double() for item in losses]
        means = self._mean_over_ranks(torch.stack(values))
        return type(loss)(means) if losses is loss else means[0]  # type: ignore[call-arg]

    def print(self, msg: Any, single_line: bool = False) -> None:
        """Print on the ranks of `info_rank`. A list or tuple takes a line for each item."""
        self._print(msg, self._status.info_rank, single_line)

    def print_on_devices(self, msg: Any, rank: int | Sequence[int] | None = 0) -> None:
        self._print(msg, rank, single_line=False)

    def print_ema_loss(
        self, prepend_msg: str = "Current EMA Loss", single_line: bool = False
    ) -> None:
        self._print_losses(prepend_msg, self.ema_loss, single_line)

    def print_synced_loss(
        self,
        loss: Loss,
        prepend_msg: str = "Step Synced Loss",
        device: Any = None,
        single_line: bool = False,
    ) -> None:
        self._print_losses(prepend_msg, self.detach_and_sync_loss(loss, device), single_line)

    def print_mean_accumulated_synced_loss(
        self,
        prepend_msg: str = "Mean Accumulated & Synced Loss",
        pre_backwards: bool = True,
        single_line: bool = False,
    ) -> None:
        """The window's mean loss, on its last micro-batch, before or after its `backward`."""
        if self._run.window.count != self.grad_accum - pre_backwards:
            return
        total, count = self._losses.accumulated
        sums = self.all_reduce(torch.tensor([*total, count], dtype=torch.float64), "sum")
        means = self._losses.in_form((sums[:-1] / sums[-1].clamp(min=1)).tolist())
        self._print_losses(prepend_msg, means, single_line)

    def print_num_model_parameters(
        self, normalize: ParamNormalize | str = ParamNormalize.MILLION
    ) -> None:
        unit = ParamNormalize[normalize.upper()] if isinstance(normalize, str) else normalize
        count = self.num_model_parameters / unit.value
        self.print(f"Total Trainable Model Parameters: {count:.3f} {unit.name}")

    def dump_model_parameter_info(self) -> None:
        shards = self._run.backend.shards
        self.print("Trainable model parameters:")
        self.print(
            [
                f"Name: {name}, Shape: {shape}, Device: {self.device}, "
                f"dtype: {shards[name].master.dtype}"
                for name, shape in self._trainable_shapes().items()
            ]
        )

    def _trainable_shapes(self) -> dict[str, torch.Size]:
        layout, parameters = self._run.layout, self._run.backend.parameters
        return {n: layout.shapes[n] for n in layout.trainable if parameters[n].requires_grad}

    def _mean_over_ranks(self, values: Tensor) -> list[float]:
        counted = torch.cat([values, values.new_ones(1)])
        sums = self.all_reduce(torch.zeros_like(counted) if self.is_filler else counted, "sum")
        means: list[float] = (sums[:-1] / sums[-1]).tolist()
        return means

    def _announce(self, msg: Any) -> None:
        if self._status.verbose:
            self.print(msg)

    def _print_losses(self, heading: str, losses: Any, single_line: bool) -> None:
        if isinstance(losses, (list, tuple)):
            self.print([f"{heading} {i}: {loss:.3f}" for i, loss in enumerate(losses)], single_line)
        else:
            self.print(f"{heading}: {losses:.3f}")

    def _print(self, msg: Any, ranks: int | Sequence[int] | None, single_line: bool) -> None:
        chosen = [ranks] if isinstance(ranks, int) else ranks or ()
        if self.distributed is not None and self.rank not in chosen:
            return
        items = [str(item) for item in (msg if isinstance(msg, (list, tuple)) else [msg])]
        lines = [", ".join(items)] if single_line else items
        # One write, so that the ranks' lines do not run into each other.
        print("".join(f"{_PREFIX}{line}\n" for line in lines), end="", flush=True)
