"""`FSDP2Config.keep`: holding whole weights, and whole gradients, for the length of a window.

FSDP2 has switches that leave a unit gathered, but the script would then find other parameters on
its model, and nothing would notice when they are out of date. So a unit is resharded when it always
is, and only its memory is held, as a cache that the next gather looks at first.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from stoke_like.backends.fsdp2 import internals
from stoke_like.backends.fsdp2.internals import memory_of
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.parameters import ParameterEntry
from stoke_like.runtime.patching import call_before
from stoke_like.runtime.torch_internals import backward_id
from stoke_like.weights.watch import CopyWatch


class Keeping:
    """What the backend tells of a window's course. This class keeps nothing."""

    #: Whether some gradients have yet to be reduced.
    has_deferred = False

    def before_forward(self) -> None:
        """The model's forward starts. All ranks call it together."""

    def backward(self, closes_window: bool) -> contextlib.AbstractContextManager[None]:
        """A context for one of the window's backwards. All ranks enter it together."""
        return contextlib.nullcontext()

    def before_unit_backward(self) -> None:
        """A unit's backward starts, which may be part of another model's."""

    def is_set_aside(self, entry: ParameterEntry) -> bool:
        """Whether the gathered parameter has its memory only because that is kept."""
        return False

    def master_written(self, entry: ParameterEntry, *, by_model: bool) -> None:
        """Take note that what is kept of this parameter may be out of date."""

    def remark_on(self, unit: nn.Module) -> str:
        """What ranks must also have in common for the unit's next forward to pair up."""
        return ""

    def drop_weights(self) -> None:
        """Free the kept weights, and keep none until the next forward with gradients."""

    def reduce_deferred(self) -> None:
        """Add the whole gradients' mean to the shards'. All ranks call it together."""

    def drop_deferred(self) -> None:
        """Forget the gradients that have not been reduced."""


class _KeptUnit:
    """One unit's gathered memory, and what tells whether it still has the masters' values."""

    def __init__(
        self,
        unit: nn.Module,
        entries: Sequence[ParameterEntry],
        watches: Callable[[], Sequence[CopyWatch]],
        window_is_open: Callable[[], bool],
    ) -> None:
        self.entries = entries
        self._watches, self._window_is_open = watches, window_is_open
        self.memory = internals.GatheredMemory(unit, self._after_gather, self._may_keep)
        #: This rank's own opinion, on which it must not act alone.
        self.is_suspect = False
        #: Whether the model's own code has edited it since its last gather.
        self.was_edited = False
        #: The parameters whose shards `to_local()` has given out. A write there leaves no trace.
        self.given_out: dict[str, ParameterEntry] = {}
        self._is_dropped = False
        self._versions = 0
        _follow_to_local()
        _owners.update({memory_of(entry.parameter): self for entry in entries})

    def may_be_stale(self) -> bool:
        """Whether this rank has seen a write to the shards or the copies since the gather."""
        return self.is_suspect or self._versions != self._count_writes() or self._values_differ()

    def has_gradient_hook(self) -> bool:
        """Whether the script has a hook that runs when a sharded gradient has been added to."""
        return any(entry.parameter._post_accumulate_grad_hooks for entry in self.entries)

    def drop(self) -> None:
        """Free the memory now, or if the unit is gathered, when it is next resharded."""
        self._is_dropped = True
        self.memory.free()

    def _after_gather(self) -> None:
        self.is_suspect = self.was_edited = self._is_dropped = False
        self._versions = self._count_writes()

    def _may_keep(self) -> bool:
        if self._is_dropped or not self._window_is_open():
            return False
        # A checkpoint's second forward repeats a layer's writes, which no master gets.
        with torch._C.DisableTorchFunctionSubclass():
            self.is_suspect |= bool(sum(map(CopyWatch.take, self._watches())))
        return True

    def _count_writes(self) -> int:
        """Counts also those that are not reported, as a library's operations on the shards."""
        shards = [entry.parameter for entry in self.entries]
        with torch._C.DisableTorchFunctionSubclass():
            return sum(p._version + internals.local_tensor(p)._version for p in shards)

    def _values_differ(self) -> bool:
        """Compare the shards that were given out with their copies. It waits for the device."""
        for watch in self._watches() if self.given_out else ():
            entry = self.given_out.get(watch.name)
            if entry is not None and watch.tensor.untyped_storage().nbytes():
                copy = entry.shard.part_of(watch.tensor.detach())
                if not torch.equal(copy, entry.shard.master.detach().to(copy)):
                    return True
        return False


# By the memory of each shard, which its unit keeps alive.
_owners: "weakref.WeakValueDictionary[int, _KeptUnit]" = weakref.WeakValueDictionary()


@functools.cache
def _follow_to_local() -> None:
    call_before(DTensor, "to_local", _note_given_out)


def _note_given_out(tensor: Tensor, **_: object) -> None:
    if torch.compiler.is_compiling() or (unit := _owners.get(memory := memory_of(tensor))) is None:
        return
    unit.given_out |= {e.name: e for e in unit.entries if memory_of(e.parameter) == memory}


class KeepingWhole(Keeping):
    """Gathers each unit once in a window, and with `gradients` also reduces it once.

    A rank may learn alone that a copy is out of date. So before each forward and backward the
    `ranks` tell each other, in one small message on the host, which units to gather anew.
    """

    def __init__(
        self,
        root: nn.Module,
        entries: Mapping[nn.Module, Mapping[str, ParameterEntry]],
        watches: Mapping[nn.Module, Sequence[CopyWatch]],
        ranks: Communicator,
        *,
        gradients: bool,
    ) -> None:
        self._root, self._ranks = root, ranks
        self._is_open = self._in_own_backward = False
        self._agreed_in = -1

        def kept(unit: nn.Module) -> _KeptUnit:
            own = list(entries[unit].values())
            return _KeptUnit(unit, own, lambda: watches.get(unit, ()), lambda: self._is_open)

        self._units = {unit: kept(unit) for unit in entries if entries[unit]}
        self._unit_of = {entry.name: u for u in self._units.values() for entry in u.entries}
        # One rank sends nothing, and its script can read the sum so far.
        deferring = self._units if gradients and ranks.size > 1 else ()
        self._deferred = [internals.DeferredGradients(unit) for unit in deferring]

    @property
    def has_deferred(self) -> bool:  # type: ignore[override]
        return any(gradients.are_held for gradients in self._deferred)

    def before_forward(self) -> None:
        if self._is_open:
            self._agree()
        self._is_open |= torch.is_grad_enabled()

    @contextlib.contextmanager
    def backward(self, closes_window: bool) -> Iterator[None]:
        hooked = self._agree()
        self._is_open, self._in_own_backward = not closes_window, True
        # A script's hook expects each backward's gradient on the sharded parameter.
        for gradients, has_hook in zip(self._deferred, hooked, strict=False):
            gradients.defer(not (closes_window or has_hook))
        try:
            yield
        finally:
            self._in_own_backward = False
            for gradients in self._deferred:
                gradients.defer(False)
        if closes_window:
            self.reduce_deferred()
            self.drop_weights()

    def before_unit_backward(self) -> None:
        if self._is_open and not self._in_own_backward and self._agreed_in != backward_id():
            self._agreed_in = backward_id()
            self._agree()

    def is_set_aside(self, entry: ParameterEntry) -> bool:
        return self._unit_of[entry.name].memory.is_set_aside

    def master_written(self, entry: ParameterEntry, *, by_model: bool) -> None:
        if (unit := self._unit_of.get(entry.name)) is None:
            return
        unit.is_suspect = True
        # It may run before the ranks next agree.
        if by_model and unit.memory.is_set_aside:
            unit.was_edited = True
            unit.drop()

    def remark_on(self, unit: nn.Module) -> str:
        kept = self._units.get(unit)
        return ", whose weights it has edited" if kept is not None and kept.was_edited else ""

    def drop_weights(self) -> None:
        self._is_open = False
        for unit in self._units.values():
            unit.drop()

    def reduce_deferred(self) -> None:
        if self.has_deferred:
            self._ranks.note("the reduction of the kept gradients")
            internals.reduce_leftovers(self._root)

    def drop_deferred(self) -> None:
        for gradients in self._deferred:
            gradients.drop()

    def _agree(self) -> list[bool]:
        """Drop what any rank doubts. Returns, for each unit, whether any has a hook on it."""
        units = self._units.values()
        with torch._C.DisableTorchFunctionSubclass():
            stale = [unit.may_be_stale() for unit in units]
            hooked = [unit.has_gradient_hook() for unit in units]
        message = torch.tensor([stale, hooked], dtype=torch.int32, device="cpu")
        self._ranks.sum_on_host(message)
        stale, hooked = message.bool().tolist()
        for unit, is_stale in zip(units, stale, strict=True):
            if is_stale:
                unit.drop()
        return list(hooked)
