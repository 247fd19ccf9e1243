"""Weighting, unscaling, the overflow check and clipping: one norm and one multiplication."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_like.configs import ClipGradConfig, ClipGradNormConfig
from stoke_like.parallel.communicator import Communicator
from stoke_like.runtime import transfers


class GradientClipper:
    """Scales, checks and clips this rank's gradients, which the `model` ranks complete to a whole.

    `masters_device` is where the master weights are: on the host, if they are offloaded. `repeats`
    are the masters that another of those ranks has too, and counts in the norm.
    """

    def __init__(
        self,
        clip: ClipGradConfig | ClipGradNormConfig | None,
        check_finite: bool,
        model: Communicator,
        masters_device: torch.device,
        repeats: Iterable[Tensor] = (),
    ) -> None:
        self._clip = clip
        self._check_finite = check_finite
        self._group = model.group if model.size > 1 else None
        self._repeats = set(map(id, repeats))
        # The norm of offloaded gradients stays on the host, which spares two waits for the device.
        on_host = masters_device.type == "cpu" and model.host_group is model.group
        self._device = masters_device if on_host else model.device

    def scale_and_clip(
        self, masters: Sequence[Tensor], factor: float
    ) -> tuple[bool, Tensor | None]:
        """Multiply the gradients by `factor` and clip them, in place.

        Returns whether they are finite, which is true unless checked, and their norm before
        clipping, if it was needed.
        """
        clip, norm = self._clip, None
        if clip is None and factor == 1 and not self._check_finite:
            return True, None
        gradients = [
            plain_values(master) if gradient.is_sparse or gradient.is_conj() else gradient
            for master in masters
            if (gradient := master.grad) is not None
        ]
        by_norm = clip if isinstance(clip, ClipGradNormConfig) else None
        if by_norm is not None or self._check_finite:
            counted = self._without_repeats(masters, gradients) if self._repeats else gradients
            norm = self._norm(counted, by_norm.norm_type if by_norm else 2.0)
            if factor != 1:
                norm = norm * factor
            if self._check_finite and not math.isfinite(norm):
                return False, norm
        if not gradients:
            return True, norm
        # Both use torch's formula, with its constant.
        if by_norm is not None and norm is not None and transfers.is_read_without_a_wait(norm):
            ratio = by_norm.max_norm / (norm.item() + 1e-6)
            if (factor := factor if ratio > 1 else factor * ratio) != 1:
                torch._foreach_mul_(gradients, factor)
        elif by_norm is not None and norm is not None:
            coefficient = (norm + 1e-6).reciprocal_().mul_(by_norm.max_norm).clamp_(max=1.0)
            coefficient = coefficient if factor == 1 else coefficient * factor
            torch._foreach_mul_(gradients, coefficient.to(gradients[0].device))
        elif factor != 1:
            torch._foreach_mul_(gradients, factor)
        if isinstance(clip, ClipGradConfig):
            torch._foreach_clamp_min_(gradients, -clip.clip_value)
            torch._foreach_clamp_max_(gradients, clip.clip_value)
        return True, norm

    def _without_repeats(self, masters: Sequence[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        used = (master for master in masters if master.grad is not None)
        return [g for m, g in zip(used, gradients, strict=True) if id(m) not in self._repeats]

    def _norm(self, gradients: Sequence[Tensor], order: float) -> Tensor:
        if gradients:
            norms = torch.stack(torch._foreach_norm(list(gradients), order))
            norm: Tensor = torch.linalg.vector_norm(norms, order)
        else:
            norm = torch.zeros((), device=self._device)
        if self._group is None:
            return norm
        total = norm.to(self._device, torch.float64)
        if math.isinf(order):
            # A maximum may lose a NaN.
            total = total.nan_to_num(math.inf, math.inf)
            dist.all_reduce(total, dist.ReduceOp.MAX, self._group)
            return total.to(norm.dtype)
        total = total**order
        dist.all_reduce(total, group=self._group)
        return (total ** (1 / order)).to(norm.dtype)


def plain_values(master: Tensor) -> Tensor:
    """The values of a sparse or lazily conjugated gradient, through which it can be scaled."""
    assert master.grad is not None
    if not master.grad.is_sparse:
        master.grad = master.grad.resolve_conj()
        return master.grad
    master.grad = master.grad.coalesce()
    return master.grad._values()
