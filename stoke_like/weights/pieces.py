"""Marking the tensors of which this rank has only a piece, so that a script cannot mistake them.

Under tensor parallelism the norm of a cut parameter would be that of its piece, and `weight[0] = 0`
would clear a row on every rank. So a piece carries a `Mark`, and a plain one is given a class that
passes each operation to `piece_operations`. A sharded one has such a class already.
"""

import enum
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch
from torch import Tensor

from stoke_like.cutting.tensor.cut import TensorCut
from stoke_like.errors import StokeError, StokeWarning
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.regions import Piece
from stoke_like.runtime.nests import tensors_in
from stoke_like.weights.reading import PIECE_MARK, as_the_script

#: For each class that guards pieces, the one that they had before.
OWN_CLASSES: dict[type[Tensor], type[Tensor]] = {}


class Kind(enum.Enum):
    """What a marked tensor is to its parameter."""

    PARAMETER = enum.auto()
    #: It shares the parameter's memory, as `.data` does.
    ALIAS = enum.auto()
    #: The gradient, or the result of an element-wise operation.
    DERIVED = enum.auto()


@attrs.define(eq=False, slots=False)
class Holders:
    """The ranks that have the other pieces, and what the marks of one run have in common."""

    #: None once the Stoke is closed.
    ranks: Communicator | None
    #: The `id` of each of the model's layers.
    layers: set[int]
    cut: TensorCut
    #: Inside `unsharded`, the whole parameters by name.
    wholes: dict[str, Tensor] = attrs.Factory(dict)
    #: True while the script's code runs within a call of ours, as its hooks and scheduler do.
    in_hook: bool = False
    #: True while an operation is being passed on, to be run on the pieces as they are.
    is_passing: bool = False

    @property
    def are_working(self) -> bool:
        """Whether it is the package that is using the pieces now."""
        in_call = self.ranks is not None and self.ranks.is_in_call
        return self.is_passing or (in_call and not self.in_hook)


@attrs.frozen(eq=False)
class Mark:
    """Says that a tensor is this rank's `piece` of one that is shaped like parameter `name`."""

    holders: Holders
    name: str
    piece: Piece
    kind: Kind

    def of_kind(self, kind: Kind) -> "Mark":
        """The mark for another tensor of the same piece."""
        return Mark(self.holders, self.name, self.piece, kind)

    def whole(self, tensor: Tensor, use: str) -> Tensor:
        """A copy with all ranks' pieces, through which gradients flow. All ranks call it."""
        ranks = self.holders.ranks
        if ranks is None:
            raise closed_error(self.name)
        with_gradient = torch.is_grad_enabled()
        name = f"{use} of {self.name!r}, which is cut (see s.unsharded())"
        # Outside inference mode, so that the copy counts the writes to it.
        with ranks.call(name), torch.inference_mode(False), torch.set_grad_enabled(with_gradient):
            own = self.on_pieces(_plain_copy, tensor)
            whole: Tensor = _Joined.apply(own, self.piece, ranks)  # type: ignore[no-untyped-call]
        return whole

    def on_pieces(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `func` for the script, with each piece as the tensor that the backend has."""
        classes = [(t, type(t)) for t in tensors_in((args, kwargs)) if type(t) in OWN_CLASSES]
        before, self.holders.is_passing = self.holders.is_passing, True
        try:
            unguard(tensor for tensor, _ in classes)
            return as_the_script(func, *args, **kwargs)
        finally:
            for tensor, guarded in classes:
                tensor.__class__ = guarded
            self.holders.is_passing = before

    def warn_of_pickling(self) -> None:
        """Say that what is being pickled is only a piece."""
        if not self.holders.are_working:
            warnings.warn(
                f"Only this rank's piece of {self.name!r} is pickled, because tensor_parallel has "
                f"cut it. s.full_state_dict() has the whole weights.",
                StokeWarning,
                stacklevel=4,
            )

    def __deepcopy__(self, memo: Any) -> "Mark":
        return self.of_kind(Kind.DERIVED)

    def __reduce__(self) -> tuple[Any, ...]:
        self.warn_of_pickling()
        return type(None), ()


def mark_of(tensor: object) -> Mark | None:
    """The mark of a piece, and None for anything else."""
    return vars(tensor).get(PIECE_MARK) if isinstance(tensor, Tensor) else None


def unguard(tensors: Iterable[Tensor]) -> None:
    """Give guarded tensors their own classes back. They keep their marks."""
    for tensor in tensors:
        tensor.__class__ = OWN_CLASSES.get(type(tensor), type(tensor))


def closed_error(name: str) -> StokeError:
    """The refusal of a use of a model that a closed Stoke has left cut."""
    return StokeError(
        f"Parameter {name!r} was cut by a Stoke that is closed, so this rank has only a piece of "
        f"it. Before s.close(), call copy.deepcopy(model) on all ranks or s.full_state_dict()."
    )


def stray_error(name: str, use: str) -> StokeError:
    """The refusal of a forward that uses a piece outside the layers that are cut for it."""
    return StokeError(
        f"A forward or a forward hook uses parameter {name!r} ({use}) without calling its layer, "
        f"but tensor_parallel has cut it, so a rank has only a piece. Call the layer, or pass a "
        f"TensorParallelConfig whose plan leaves it out. In place of an L2 penalty, use the "
        f"optimizer's weight_decay."
    )


def _plain_copy(tensor: Tensor) -> Tensor:
    """A piece's values in a plain tensor, even if the backend has sharded it."""
    form = {name: as_the_script(getattr, tensor, name) for name in ("dtype", "device")}
    own = torch.empty(as_the_script(Tensor.size, tensor), **form)
    copy: Tensor = as_the_script(Tensor.copy_, own, tensor)
    return copy


class _Joined(torch.autograd.Function):
    """The whole of the ranks' pieces. All of them then compute the same with it."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, piece: Piece, ranks: Communicator) -> Tensor:
        ctx.piece, whole = piece, own.new_zeros(piece.shape)
        piece.write(whole, own)
        ranks.sum_bytes(whole)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.piece.read(gradient), None, None
