"""The sizes of a module, as the formula needs them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from stoke_like.backends.fsdp2.units import choose_units
from stoke_like.configs import FSDP2Config
from stoke_like.cutting.tensor.plan import plan_pieces
from stoke_like.errors import StokeError
from stoke_like.memory.job import Model
from stoke_like.memory.traffic import sent_per_token
from stoke_like.model.widening import SIXTEEN_BITS
from stoke_like.parallel.regions import Piece


def sizes_of(module: nn.Module, tensor: int = 1, context: int = 1) -> Model:
    """Measure a module, or with `tensor` above 1 the largest piece that its own plan leaves."""
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ValueError("the model has lazy parameters. Run one forward in the function.")
    try:
        pieces = plan_pieces(module, None, tensor) if tensor > 1 else {}
    except StokeError as error:
        hint = "To this command, give a hand-written plan as the tp_plan of a function's model."
        raise ValueError(f"{error} {hint}") from error
    model = measured(module, pieces)
    if not model.trainable:
        raise ValueError("the model has no trainable parameter.")
    return replace(model, sent_per_token=sent_per_token(module, pieces, tensor, context))


def measured(module: nn.Module, pieces: Mapping[str, Piece]) -> Model:
    """The sizes, with the blocks that FSDP2 would choose. Tied weights count once."""
    size = {
        p: (pieces[name].own_shape if name in pieces else p.shape).numel()
        for name, p in module.named_parameters()
    }
    tensors = tuple(size[p] for p in module.parameters() if p.requires_grad)
    frozen = [p for p in module.parameters() if not p.requires_grad]
    units = choose_units(module, FSDP2Config()).values()
    blocks = [sum(size[p] for p in unit.parameters()) for unit in units]
    inside = {p for unit in units or [module] for p in unit.parameters()}
    return Model(
        trainable=sum(tensors),
        block=max(blocks, default=0),
        root=sum(size[p] for p in module.parameters()) - sum(blocks),
        frozen=sum(size[p] for p in frozen),
        frozen_bytes=sum(size[p] * p.element_size() for p in frozen),
        frozen_bf16=sum(size[p] for p in frozen if p.dtype == torch.bfloat16),
        frozen_fp16=sum(size[p] for p in frozen if p.dtype == torch.float16),
        trains_16_bits=any(
            p.requires_grad and p.dtype in SIXTEEN_BITS for p in module.parameters()
        ),
        tensors=tensors,
        matrices=tuple(size[p] for p in size if p in inside and p.requires_grad and p.ndim == 2),
        uncut=measured(module, {}) if pieces else None,
    )
