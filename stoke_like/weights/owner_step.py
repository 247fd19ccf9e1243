"""Stepping each matrix on one rank, for optimizers such as Muon that cannot work on a part of it.

The optimizer holds a whole copy of each matrix that this rank owns, and nothing of the others, so
its state is still divided among the ranks. The backend's shards stay the masters. A copy takes
their values before every use, which keeps it right after a load or an edit of any kind.
"""

import contextlib
import functools
import types
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.owners import Owners
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.parallel.shards import Shard
from stoke_like.runtime.patching import replace, replaced
from stoke_like.status import StokeStatus
from stoke_like.training.combined_optimizer import members_of
from stoke_like.training.optimizer_binding import Divider
from stoke_like.training.optimizer_parts import STEP_HOOKS, Group, filling_empty_groups
from stoke_like.training.optimizer_probe import (
    OptimizerSharding,
    is_known_elementwise,
    kind_of,
    needs_of,
)
from stoke_like.training.window import STEPPING, Window
from stoke_like.weights.watch import WriteWatch, watch_of


class OwnerStep:
    """The whole matrices of one optimizer. All ranks call its methods together.

    `table` has the masters. In `held`, a copy of it, each matrix is given to its owner alone.
    With `placeholders`, the optimizer steps within `filling_empty_groups`.
    """

    def __init__(
        self,
        table: ParameterTable,
        held: ParameterTable,
        ranks: Communicator,
        loads: list[int],
        *,
        placeholders: bool,
    ) -> None:
        self._table, self._held, self._ranks = table, held, ranks
        self._placeholders = placeholders
        self._owners = Owners(ranks, loads)
        self._device = table.trainable[0].shard.master.device
        #: Each matrix's index among the trainable parameters.
        self._indices: dict[str, int] = {}
        self._copies: dict[str, WriteWatch] = {}
        self._in_use = False

    def __bool__(self) -> bool:
        return bool(self._indices)

    def add(self, names: Collection[str]) -> None:
        """Give these parameters owners, unless they are frozen or empty."""
        entries = self._table.trainable
        new = {e.name: i for i, e in enumerate(entries) if e.name in names and e.shape.numel()}
        if not new:
            return
        self._indices |= new
        for name in new:
            self._held[name].shard = Shard.nothing(self._table[name].shard.master)
            self._held[name].is_repeat = False
        for entry in self._owners.assign([entries[index] for index in new.values()]):
            master = entry.shard.master
            whole = nn.Parameter(torch.empty(entry.shape, dtype=master.dtype, device=master.device))
            self._held[entry.name].shard = Shard.of(whole)
            self._copies[entry.name] = WriteWatch(entry.name, whole, pinned=True)
        with self._ranks.call("the choice of owners"):
            self._fetch_weights()

    def refuse_edits(self) -> None:
        """Raise if the script has written to a copy, since the next use would overwrite that."""
        for watch in () if self._in_use else filter(WriteWatch.take, self._copies.values()):
            raise StokeError(
                f"Parameter {watch.name!r} was edited through the optimizer's groups, which hold "
                f"only the copy that its owner rank steps. Edit the model's own parameter."
            )

    @contextlib.contextmanager
    def using_copies(self) -> Iterator[None]:
        """A context in which the copies have the weights, and after which the masters follow."""
        if self._in_use or not self:
            yield
            return
        self.refuse_edits()
        with self._ranks.call("a use of the optimizer's whole matrices"):
            self._fetch_weights()
            self._in_use = True
            try:
                yield
            finally:
                self._in_use = False
                self._forget_writes()
            self._owners.to_shards(self._master, self._copy, self._device)

    def take_over_step(self, optimizer: Optimizer, window: Window, undo: ExitStack) -> None:
        """Make the optimizer's `step` bring the gradients in, and send the new weights out."""
        plain_step = optimizer.step

        @functools.wraps(plain_step)
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if window.phase is not STEPPING:
                return plain_step(*args, **kwargs)
            with ExitStack() as stack:
                stack.callback(_take_assignments, optimizer)
                if self or self._placeholders:
                    stack.enter_context(self._gradients(window.unused))
                    stack.enter_context(_hooks_outside(optimizer))
                    stack.enter_context(self.using_copies())
                if self._placeholders:
                    stack.enter_context(filling_empty_groups(optimizer, self._device))
                return plain_step(*args, **kwargs)

        # A bound method, because a scheduler that wraps it takes it apart.
        replace(optimizer, "step", types.MethodType(step, optimizer), undo)

    @contextlib.contextmanager
    def _gradients(self, unused: Collection[int]) -> Iterator[None]:
        """A context in which each copy has its gradient, unless no rank has used the matrix."""
        shards = {name: _gradient_of(self._master(name)) for name in self._indices}
        wholes = {name: torch.empty_like(self._copy(name)) for name in self._copies}
        self._owners.to_owners(shards.__getitem__, wholes.__getitem__, self._device)
        left_out = set(unused)
        for name, gradient in wholes.items():
            self._copy(name).grad = None if self._indices[name] in left_out else gradient
        try:
            yield
        finally:
            for name in wholes:
                self._copy(name).grad = None

    def _fetch_weights(self) -> None:
        self._owners.to_owners(self._master, self._copy, self._device)
        self._forget_writes()

    def _forget_writes(self) -> None:
        for watch in self._copies.values():
            watch.take()

    def _master(self, name: str) -> Tensor:
        return self._table[name].shard.master

    def _copy(self, name: str) -> Tensor:
        return self._copies[name].tensor


class OwnerSteps:
    """An `OwnerStep` for each of a run's divided optimizers, other than torch's element-wise ones.

    It is made before the model is wrapped, and tries the optimizers there. `sharding` is the
    backend's. Tensor parallelism divides the cut matrices under any backend.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        sharding: OptimizerSharding,
        status: StokeStatus,
        device: torch.device,
    ) -> None:
        #: Whether each rank keeps all of a parameter that is not cut, and so steps it by itself.
        self._keeps_uncut = sharding is OptimizerSharding.NONE
        self._sharding = OptimizerSharding.BY_ELEMENT if status.tensor_parallel > 1 else sharding
        self._divider = divider = Divider(status.backend, status.tensor_parallel)
        #: Whether an optimizer may hold less than all parameters, or only parts of them.
        self.is_divided = self._sharding is not OptimizerSharding.NONE
        unknown = [member for member in members_of(optimizer) if not is_known_elementwise(member)]
        divided = unknown if self.is_divided else []
        self._needs = {each: needs_of(each, self._sharding, divider, device) for each in divided}
        #: For each of them, the kinds of group that need no owners.
        self._elementwise = {
            member: set(map(kind_of, member.param_groups)) - set(map(kind_of, needs.whole))
            for member, needs in self._needs.items()
        }
        #: What the script has put on each parameter, by `id`, before a library adds its own.
        self._attributes = {
            id(p): dict(vars(p)) for each in unknown for g in each.param_groups for p in g["params"]
        }
        self.of: dict[Optimizer, OwnerStep] = {}

    def assign(self, table: ParameterTable, ranks: Communicator) -> ParameterTable:
        """Choose the owners, and return the table of what the optimizers are to hold.

        `table` is the uncut one, and `ranks` are the mesh's `model` axis.
        """
        self._divided = {
            name for name, e in table.items() if e.shard.region.is_cut or not self._keeps_uncut
        }
        may_own = self._needs and self._sharding is OptimizerSharding.BY_ELEMENT
        self._held = held = table.copy() if may_own else table
        names, loads = {id(entry.original): name for name, entry in table.items()}, [0] * ranks.size
        for member, needs in self._needs.items():
            whole = {names[id(p)] for group in needs.whole for p in group["params"]}
            if needs.steps_frozen:
                self._refuse_cut_frozen(member, [table[name] for name in whole], ranks)
            self.of[member] = OwnerStep(table, held, ranks, loads, placeholders=needs.placeholders)
            self.of[member].add(whole & self._divided)
        for key, attributes in self._attributes.items():
            _give(held[names[key]].shard.master, attributes)
        return held

    def add_group(self, optimizer: Optimizer, group: Group, names: list[str]) -> None:
        """Give a new group's parameters owners, unless it is like a group that needs none."""
        may_own = optimizer in self.of and self._sharding is OptimizerSharding.BY_ELEMENT
        if may_own and kind_of(optimizer.defaults | group) not in self._elementwise[optimizer]:
            self.of[optimizer].add(set(names) & self._divided)
        for entry in (self._held[name] for name in names):
            # By now a library's own objects are among them.
            attributes = (vars(entry.original) | vars(entry.parameter)).items()
            flags = {k: v for k, v in attributes if isinstance(v, (int, float, str))}
            _give(entry.shard.master, {} if is_known_elementwise(optimizer) else flags)

    def _refuse_cut_frozen(
        self, optimizer: Optimizer, entries: list[ParameterEntry], ranks: Communicator
    ) -> None:
        cut = [e.name for e in entries if not e.trainable and e.shard.master.shape != e.shape]
        if names := sorted(name for of_rank in ranks.gather_objects(cut) for name in of_rank):
            raise StokeError(
                f"{type(optimizer).__name__} also steps parameters that have no gradient, such as "
                f"the frozen {names[0]!r}, of which {self._divider} gives a rank only a flat part. "
                f"Give the optimizer only the parameters that require a gradient."
            )

    @contextlib.contextmanager
    def using_copies(self) -> Iterator[None]:
        """See `OwnerStep.using_copies`."""
        with ExitStack() as stack:
            for step in self.of.values():
                stack.enter_context(step.using_copies())
            yield


def _give(held: Tensor, attributes: dict[str, Any]) -> None:
    """Put a parameter's attributes on what stands for it, since an optimizer may go by them."""
    vars(held).update(attributes | vars(held))


def _take_assignments(optimizer: Optimizer) -> None:
    """Copy what a step has assigned to `.data` into the memory that the backend sends on."""
    for group in optimizer.param_groups:
        for watch in filter(None, map(watch_of, group["params"])):
            if watch.take():
                watch.count_as_written()


def _gradient_of(master: Tensor) -> Tensor:
    return torch.zeros_like(master) if master.grad is None else master.grad.contiguous()


@contextlib.contextmanager
def _hooks_outside(optimizer: Optimizer) -> Iterator[None]:
    """Run the optimizer's step hooks around this context, and not within its `step`.

    They may read or edit the model, whose masters are out of date while the copies are in use.
    """
    before, after = (list(vars(optimizer).get(name, {}).values()) for name in STEP_HOOKS)
    for hook in before:
        hook(optimizer, (optimizer,), {})
    with replaced(optimizer, STEP_HOOKS[0], {}), replaced(optimizer, STEP_HOOKS[1], {}):
        yield
    for hook in after:
        hook(optimizer, (optimizer,), {})
