"""The cut of a model's matrices."""

import fnmatch
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from stoke_like.cutting.base import Cut
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.regions import Piece, Span
from stoke_like.runtime.patching import replace
from stoke_like.status import StokeStatus


class TensorCut(Cut):
    """Makes the planned layers compute with pieces. The caller cuts the parameters themselves."""

    def __init__(self, module: nn.Module, status: StokeStatus, mesh: Mesh, undo: ExitStack) -> None:
        self._ranks = ranks = mesh.tensor
        #: This rank's piece of each cut parameter, by its first name in the model.
        self.pieces: dict[str, Piece] = {}
        plan = status.tensor_parallel_config.plan or module.tp_plan
        for name, layer in module.named_modules():
            style = next((s for p, s in plan.items() if fnmatch.fnmatch(name, p)), None)
            if style not in ("colwise", "rowwise") or not isinstance(layer, nn.Linear):
                continue
            dim = int(style == "rowwise")
            for key, parameter in layer.named_parameters():
                if parameter.ndim > dim:
                    size = parameter.shape[dim] // ranks.size
                    kept = (Span(ranks.rank * size, size),)
                    self.pieces[f"{name}.{key}"] = Piece(tuple(parameter.shape), dim, kept)
            replace(layer, "forward", lambda x, m=layer, d=dim: self._linear(m, d, x), undo)

    def _linear(self, layer: nn.Linear, dim: int, x: Tensor) -> Tensor:
        if not self.is_active:
            return F.linear(x, layer.weight, layer.bias)
        if dim == 0:
            return F.linear(_Sum.apply(x, self._ranks.group, False), layer.weight, layer.bias)
        total = _Sum.apply(F.linear(x, layer.weight), self._ranks.group, True)
        return total if layer.bias is None else total + layer.bias


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, now: bool) -> Tensor:
        ctx.group, ctx.now, x = group, now, x.clone()
        if now:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if not ctx.now:
            gradient = gradient.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(gradient, group=ctx.group)
        return gradient, None, None
