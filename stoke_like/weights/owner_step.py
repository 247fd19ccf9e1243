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
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.parallel.shards import Shard
from stoke_like.runtime.patching import replace, replaced
from stoke_like.training.combined_optimizer import members_of
from stoke_like.training.optimizer_parts import STEP_HOOKS, Group
from stoke_like.training.optimizer_probe import (
    OptimizerSharding,
    groups_needing_whole,
    is_known_elementwise,
    kind_of,
)
from stoke_like.training.window import STEPPING, Window
from stoke_like.weights.watch import WriteWatch


class OwnerStep:
    """The whole matrices of one optimizer. All ranks call its methods together.

    `table` has the masters. In `held`, a copy of it, each matrix is given to its owner alone.
    """

    def __init__(
        self, table: ParameterTable, held: ParameterTable, ranks: Communicator, loads: list[int]
    ) -> None:
        self._table, self._held, self._ranks = table, held, ranks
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
        for entry in self._owners.assign([entries[index] for index in new.values()]):
            master = entry.shard.master
            whole = nn.Parameter(torch.empty(entry.shape, dtype=master.dtype, device=master.device))
            # An optimizer may choose its rule by a flag that the script has put on the parameter.
            flags = vars(entry.original).items()
            vars(whole).update({k: v for k, v in flags if isinstance(v, (int, float, str))})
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
            if window.phase is not STEPPING or not self:
                return plain_step(*args, **kwargs)
            with self._gradients(window.unused), _hooks_outside(optimizer), self.using_copies():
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
    """An `OwnerStep` for each of a run's optimizers that has whole matrices, or may get some.

    It is made before the model is wrapped, and tries the optimizers there.
    """

    def __init__(
        self, optimizer: Optimizer, sharding: OptimizerSharding, backend: str, device: torch.device
    ) -> None:
        self._whole = {
            member: groups_needing_whole(member, sharding, backend, device)
            for member in members_of(optimizer)
        }
        #: For each optimizer that may need owners, the kinds of group that do not.
        self._elementwise = {
            member: set(map(kind_of, member.param_groups)) - set(map(kind_of, whole))
            for member, whole in self._whole.items()
            if sharding is OptimizerSharding.BY_ELEMENT and not is_known_elementwise(member)
        }
        self.of: dict[Optimizer, OwnerStep] = {}

    def assign(self, table: ParameterTable, ranks: Communicator) -> ParameterTable:
        """Choose the owners, and return the table of what the optimizers are to hold."""
        held, loads = table.copy() if self._elementwise else table, [0] * ranks.size
        names = {id(entry.original): name for name, entry in table.items()}
        for member in self._elementwise:
            self.of[member] = OwnerStep(table, held, ranks, loads)
            self.of[member].add({names[id(p)] for g in self._whole[member] for p in g["params"]})
        return held

    def add_group(self, optimizer: Optimizer, group: Group, names: list[str]) -> None:
        """Give a new group's parameters owners, unless it is like a group that needs none."""
        kind = kind_of(optimizer.defaults | group)
        if optimizer in self.of and kind not in self._elementwise[optimizer]:
            self.of[optimizer].add(set(names))

    @contextlib.contextmanager
    def using_copies(self) -> Iterator[None]:
        """See `OwnerStep.using_copies`."""
        with ExitStack() as stack:
            for step in self.of.values():
                stack.enter_context(step.using_copies())
            yield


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
