"""The interface that each library implements: wrap the model, reduce gradients, expose masters.

Weighting, loss scaling and clipping are not a backend's business. They are in `training`.
"""

import contextlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_like.backends.parameter_types import ParameterTypes, check_parameter_types
from stoke_like.errors import StokeError
from stoke_like.model.forwards import compile_forward
from stoke_like.model.precision import Precision
from stoke_like.model.weights import InitialWeights
from stoke_like.parallel import rendezvous
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.runtime.autograd import Backward, requiring_grad
from stoke_like.status import StokeStatus
from stoke_like.training.edit_guard import GradientEditGuard
from stoke_like.training.gradient_tracker import GradientTracker
from stoke_like.training.optimizer_probe import OptimizerSharding
from stoke_like.training.reducer import BackwardCall, Reducer
from stoke_like.weights.edits import Homes, WeightEdits
from stoke_like.weights.whole import WholeModelEdits


@attrs.frozen
class Setup:
    """What a backend starts from."""

    #: The user's model. Its parameters are not yet on the device; `weights` puts them there.
    module: nn.Module
    status: StokeStatus
    mesh: Mesh
    #: To be corrected wherever a master is not simply the parameter.
    table: ParameterTable
    precision: Precision
    weights: InitialWeights
    #: To be told of each gradient's arrival.
    tracker: GradientTracker
    edit_guard: GradientEditGuard
    #: Takes the reversal of whatever is changed in the module. It runs when the Stoke closes.
    undo: ExitStack
    #: Whether a tensor cut has given the ranks pieces of different sizes.
    uneven_pieces: bool = False


class Backend(Reducer):
    """A library's way of training one module on the ranks of a mesh.

    The constructor, which all ranks run together, places the weights, wraps the module, installs
    the precision, attaches the tracker and fills in the table. `Replicated` does all of that for
    a backend that keeps the model whole. The methods that an update needs are those of `Reducer`.
    """

    #: Whether a process group is needed, even in one process.
    needs_process_group: ClassVar[bool] = True
    optimizer_sharding: ClassVar[OptimizerSharding] = OptimizerSharding.NONE
    #: Whether it can reduce sparse gradients.
    sparse_gradients: ClassVar[bool] = False
    #: Which types of parameter it can hold.
    parameter_types: ClassVar[ParameterTypes] = ParameterTypes.ANY
    #: Whether parameters may keep a memory format such as channels-last.
    keeps_strides: ClassVar[bool] = False
    #: How the processes find each other, before there is a process group.
    open_store = staticmethod(rendezvous.open_store)

    def __init__(self, setup: Setup) -> None:
        self.module = setup.module
        self.status = setup.status
        self.table = setup.table
        self.precision = setup.precision
        self.tracker = setup.tracker
        self.undo = setup.undo
        #: The ranks whose gradients are averaged. Its `group` is torch's process group.
        self.communicator = setup.mesh.gradient
        #: The tensors that gradients arrive at, in the order of `table.trainable`.
        self.leaves: list[Tensor] = [entry.parameter for entry in self.table.trainable]
        #: What the script gets as `model_access`.
        self.user_module: nn.Module = setup.module
        #: Whether all ranks take rank 0's buffers after each update.
        self.shares_buffers = True
        #: Whether loaders start their workers from a fork server, as a library may need.
        self.wants_fork_server = False
        #: Whether a rank may see the other ranks' weights rounded to 16 bits.
        self._rounds_weights = False
        layers = setup.module.modules() if self.communicator.uses_nccl else ()
        self._norms_over_nccl = [layer for layer in layers if isinstance(layer, nn.SyncBatchNorm)]
        self._buckets_differ_over_nccl = self.communicator.uses_nccl and setup.uneven_pieces
        self._autograd = Backward()
        self._compiled: set[nn.Module] = set()

    @classmethod
    def check_module(cls, module: nn.Module, status: StokeStatus) -> None:
        """Refuse a model that this backend cannot train. It runs before anything has changed."""
        check_parameter_types(module.named_parameters(), cls.parameter_types, status.backend)
        for name, layer in module.named_modules():
            if has_sparse_gradient(layer) and not cls.sparse_gradients:
                raise StokeError(
                    f"{repr(name) if name else 'The model'} has sparse gradients, which "
                    f"{status.backend} cannot reduce. Build it with sparse=False, or pass "
                    f'backend="ddp".'
                )

    @classmethod
    def shard_size(cls, status: StokeStatus, ranks: int) -> int:
        """How many of the ranks share one copy of the masters: the mesh's `shard` axis."""
        return 1 if cls.optimizer_sharding is OptimizerSharding.NONE else ranks

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """The optimizer to show and to step, given the user's, which now holds the masters."""
        return optimizer

    def follow_edits(self, mesh: Mesh) -> WeightEdits:
        """Start to watch the weights for a script's edits. It is the last step of the set-up."""
        if not WholeModelEdits.are_needed(self.table, mesh):
            return WeightEdits()
        return WholeModelEdits(self._homes(mesh))

    def forward(self, args: Any, kwargs: dict[str, Any], backward_pending: bool) -> Any:
        """Call the module. `backward_pending` says that some forward still awaits its backward."""
        return self.module(*args, **kwargs)

    def copy_masters_to_model(self) -> None:
        """Bring the module up to date. Where it reads the masters, only copies are out of date."""
        self.reshard()

    def reshard(self) -> None:
        """Drop any gathered copies of the parameters."""

    def unsharded(self) -> AbstractContextManager[None]:
        """A context with the whole model on every rank, and forwards that do not communicate."""
        return contextlib.nullcontext()

    def shows_whole_parameters(self) -> bool:
        """Whether the module's parameters have all their values at this moment."""
        return True

    def frozen(self) -> AbstractContextManager[None]:
        """A context in which no parameter requires a gradient."""
        return requiring_grad(self.leaves, False)

    def _homes(self, mesh: Mesh) -> Homes:
        publish = self.copy_masters_to_model
        return Homes(self.module, self.table, mesh, publish, self._rounds_weights, self.undo)

    def _run_backward(self, call: BackwardCall) -> None:
        """Run autograd, which adds to each leaf's `.grad`."""
        self._autograd(call.loss, call.factor, call.keep_graph)

    def _may_overlap(self, call: BackwardCall) -> bool:
        """Whether gradients may be sent while the backward is still running.

        After several forwards, a parameter's first gradient may not be its last. And NCCL hangs
        unless all ranks launch the collectives of all groups in one order, which the gradients'
        and batch norm's do not have when ranks take different routes through the model.
        Nor do the gradients' and a tensor cut's, when uneven pieces fill buckets at other moments.
        """
        if self._buckets_differ_over_nccl or not call.single_forward:
            return False
        return not any(layer.training for layer in self._norms_over_nccl)

    def _track_leaves(self) -> None:
        for index, leaf in enumerate(self.leaves):
            self.tracker.attach(leaf, index)

    def _compile(self, *modules: nn.Module) -> None:
        if self.status.compile is not None:
            for module in modules:
                compile_forward(module, partial(torch.compile, **self.status.compile), self.undo)
                self._compiled.update(module.modules())

    def _require_fp32(self, entries: Iterable[ParameterEntry]) -> None:
        for entry in entries:
            if entry.parameter.element_size() < torch.float32.itemsize:
                raise StokeError(
                    f"{self.status.backend} keeps weights in fp32, but parameter {entry.name!r} is "
                    f"{entry.parameter.dtype}. Call model.float() and choose the type with "
                    f'`precision`, or pass backend="ddp".'
                )


def has_sparse_gradient(layer: nn.Module) -> bool:
    """Whether this is an embedding that is trained with sparse gradients."""
    is_embedding = isinstance(layer, (nn.Embedding, nn.EmbeddingBag))
    return is_embedding and bool(layer.sparse) and bool(layer.weight.requires_grad)
