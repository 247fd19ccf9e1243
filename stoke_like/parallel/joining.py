"""Joining one tensor of all ranks on dimension 0, with padding and gradients."""

import numbers
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from stoke_like.errors import StokeError

if TYPE_CHECKING:
    from stoke_like.parallel.communicator import Communicator


class Form(NamedTuple):
    """What one rank contributes to a joined tensor. A rank that is left out has no rows."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool
    requires_grad: bool


def _pad_value(value: Any) -> float | None:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is not None and not isinstance(value, numbers.Real):
        raise TypeError(f"pad must be the number to fill with, such as 0, not {value!r}.")
    return value  # type: ignore[return-value]


@attrs.frozen
class GatherOptions:
    """The keywords of `Stoke.gather`. They are checked here."""

    pad: float | None = attrs.field(default=None, converter=_pad_value)
    grad: bool = False

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.grad, bool):
            raise TypeError(f"grad must be True or False, not {self.grad!r}.")

    @property
    def call(self) -> str:
        """The name of the call, which tells ranks with different keywords apart."""
        keywords = [f"pad={self.pad}"] * (self.pad is not None) + ["grad=True"] * self.grad
        return f"gather({', '.join(keywords)})"


def whole_form(forms: list[Form], pad: float | None, path: str) -> Form:
    """The form of the joined tensor, which is at `path` in its nest. Raises if there is none."""
    # An empty contribution need not have the others' shape, type or device.
    given = [form for form in forms if form.shape[0]] or forms[:1]
    first, widths = given[0], {form.shape[1:] for form in given}
    can_pad = len({(len(form.shape), form.dtype) for form in given}) == 1
    if not can_pad or (len(widths) > 1 and pad is None):
        way_out = ", or pass pad=0 or another value to fill up with" if can_pad else ""
        raise StokeError(
            f"gather joins on dimension 0, but the ranks' tensors differ otherwise: {path} is "
            f"{[form[:2] for form in forms]}. Give them one width and dtype{way_out}."
        )
    if len(widths) > 1 and pad is not None and not _can_hold(first.dtype, pad):
        raise ValueError(
            f"{path} is {first.dtype}, which cannot hold pad={pad}. Gather it by itself, with "
            f"another value."
        )
    shape = (sum(form.shape[0] for form in forms), *map(max, zip(*widths, strict=True)))
    return first._replace(shape=shape, requires_grad=any(form.requires_grad for form in forms))


def join(
    ranks: "Communicator", pad: float | None, tensor: Tensor, forms: list[Form], path: str
) -> Tensor:
    """All ranks' rows in one tensor. They call it together, within a `call`."""
    share = _Share(ranks, [form.shape[0] for form in forms], whole_form(forms, pad, path), path)
    if not share.whole.requires_grad:
        return share.joined(tensor.detach(), pad)
    if not tensor.requires_grad:
        # The other ranks' backward needs this one's.
        tensor = tensor.detach().to(share.whole.dtype).requires_grad_()
    if ranks.size == 1:
        return tensor[: share.own_rows].clone()
    joined: Tensor = _Gather.apply(tensor, share, pad)  # type: ignore[no-untyped-call]
    return joined


def brings_others_gradients(node: Any) -> bool:
    """Whether this autograd node gives this rank's rows the gradients of other ranks' losses."""
    share = getattr(node, "share", None)
    return isinstance(share, _Share) and share.own_rows > 0


@attrs.frozen
class _Share:
    """This rank's place in one joined tensor."""

    ranks: "Communicator"
    #: How many rows each rank contributes.
    rows: list[int]
    whole: Form
    path: str

    @property
    def own_rows(self) -> int:
        return self.rows[self.ranks.rank]

    def joined(self, tensor: Tensor, pad: float | None) -> Tensor:
        shape, device = self.whole.shape, "cpu" if self.whole.on_host else self.ranks.device
        own = torch.empty((max(self.rows), *shape[1:]), dtype=self.whole.dtype, device=device)
        if not own.numel():
            return own.new_zeros(shape)
        own.fill_(pad if pad and self.own_rows and tensor.shape[1:] != shape[1:] else 0)
        if self.own_rows:
            own[_corner(tensor.shape)] = tensor
        if self.ranks.size == 1:
            return own
        parts = self.ranks.all_gather(own)
        return torch.cat([part[:count] for part, count in zip(parts, self.rows, strict=True)])

    def own_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor | None:
        """The sum over ranks of the gradient of this rank's rows, or None if it has none.

        Each rank's gradient already carries its micro-batch's weight. So the sum is right whether
        all ranks compute the same loss, or each the loss of its own rows.
        """
        wide = torch.promote_types(gradient.dtype, torch.float32)
        total = gradient.to(wide, memory_format=torch.contiguous_format, copy=True)
        with self.ranks.call(f"the backward of gather(), for {self.path} {self.whole.shape}"):
            if total.numel():
                dist.all_reduce(total, group=self.ranks.group_for(total))
        start = sum(self.rows[: self.ranks.rank])
        return total[start:][_corner(shape)] if self.own_rows else None


class _Gather(torch.autograd.Function):
    """A differentiable all-gather.

    A filler's tensor stays its input and gets zeros, since that rank's backward must still run
    through the model, in step with the others'.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, share: _Share, pad: float | None) -> Tensor:
        ctx.share, ctx.shape = share, tensor.shape
        ctx.kind = {"dtype": tensor.dtype, "device": tensor.device}
        return share.joined(tensor, pad)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise StokeError(
                "create_graph=True differentiates gather(grad=True) twice, which it cannot do. "
                "Compute that term from this rank's own rows, before the gather."
            )
        own = ctx.share.own_gradient(gradient, ctx.shape)
        return torch.zeros(ctx.shape, **ctx.kind) if own is None else own.to(**ctx.kind), None, None


def _corner(shape: torch.Size) -> tuple[slice, ...]:
    """The index of a tensor of this shape within a larger one."""
    return tuple(map(slice, shape))


def _can_hold(dtype: torch.dtype, value: float) -> bool:
    try:
        held = torch.empty(1, dtype=dtype, device="cpu").fill_(value)
    except RuntimeError:
        return False
    return dtype.is_floating_point or dtype.is_complex or held.item() == value
