"""What the model's own `state_dict()` holds, taken without holding the model whole."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

from stoke_like.checkpoint.collective_steps import run_everywhere
from stoke_like.checkpoint.own_code import OwnCode
from stoke_like.checkpoint.plain_models import PlainState, plain_state
from stoke_like.model.state_keys import StateKeys, prefixed
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.weights.deferred import Deferred, Value


@attrs.frozen
class OfParameter:
    """An entry that is a parameter itself."""

    name: str


@attrs.frozen
class OfBuffer:
    """An entry that is a buffer itself."""

    path: str


@attrs.frozen
class Computed:
    """An entry that the model's code has computed from the parameters `origins`."""

    origins: frozenset[str]


class ModelState:
    """The result of the model's `state_dict()` on rank 0. All ranks make it together.

    With `trainable_only`, entries that depend on frozen parameters alone are left out. With
    `spread`, the computed tensors are dealt out among the ranks, and else rank 0 has them all.
    """

    def __init__(
        self,
        table: ParameterTable,
        keys: StateKeys,
        doing: str,
        *,
        trainable_only: bool,
        spread: bool,
    ) -> None:
        self._table, self._keys, self._doing = table, keys, doing
        self._code, self._world = OwnCode(table, keys), keys.mesh.world
        self._wanted = {entry.name for entry in table.select(trainable_only=trainable_only)}
        #: By key, one of the three classes above, or else the value itself.
        self.entries: dict[str, Any] = {}
        self.metadata: dict[str, Any] = {}
        #: The persistent buffers by path, in the state dict or not.
        self.buffers: dict[str, Tensor] = {}
        #: The computed entries that this rank holds, on the CPU.
        self.computed: dict[str, Tensor] = {}
        #: The keys of the tensors that were on the accelerator.
        self.on_device: list[str] = []
        self._values: dict[str, Value] = {}
        self._edits: dict[str, Tensor] = {}
        to_compute, has_edited = self._everywhere(
            self._run, merge=lambda a, b: (a[0], a[1] or b[1])
        )
        load = [0] * (self._world.size if spread else 1)
        for key in to_compute:
            holder = load.index(min(load))
            load[holder] += self._compute(key, holder)
        if has_edited:
            for name, part in self._edits.items():
                table[name].shard.master.data.copy_(part)
            keys.publish()
        #: The parameters whose values the model's code has read, for whatever entry.
        self.computed_from = sorted(self._code.read)

    def buffer(self, path: str) -> Tensor:
        """A copy of a buffer on the CPU, in the type that the model's own code has given it."""
        buffer = self.buffers[path].detach()
        dtype = self._keys.own_type(path, buffer)
        return buffer.cpu().clone() if dtype == buffer.dtype else buffer.to("cpu", dtype)

    def _everywhere(self, work: Callable[[], Any], **options: Any) -> Any:
        return run_everywhere(
            self._world, self._doing, partial(self._code.serving, work), **options
        )

    def _run(self) -> tuple[list[str], bool]:
        """Returns the keys of the entries to compute, and whether a hook has edited parameters."""
        if (plain := plain_state(self._keys)) is not None:
            self._take_plain(plain)
            return [], False
        self._read_state_dict()
        self._code.deferral.end()
        self._edits = {n: self._code.own_part(n, v) for n, v in self._code.written().items()}
        return list(self._values), bool(self._edits)

    def _take_plain(self, plain: PlainState) -> None:
        self.metadata, is_on_cpu = plain.metadata, self._keys.mesh.device.type == "cpu"
        for key, entry in plain.entries.items():
            if isinstance(entry, Tensor):
                self.entries[key], self.buffers[key] = OfBuffer(key), entry
            elif entry in self._wanted:
                self.entries[key] = OfParameter(entry)
            if not (entry.is_cpu if isinstance(entry, Tensor) else is_on_cpu):
                self.on_device.append(key)

    def _read_state_dict(self) -> None:
        root, prefix = self._keys.root()
        with self._code.running():
            state = root.state_dict()
        self.metadata = prefixed(getattr(state, "_metadata", {}), prefix)
        slots = self._keys.buffer_slots().items()
        self.buffers = {path: b for path, slot in slots if (b := slot.get()) is not None}
        paths = {id(buffer): path for path, buffer in reversed(self.buffers.items())}
        names = {memory.value: name for name, memory in self._code.memories.items()}
        for key, given in prefixed(state, prefix).items():
            entry = self._code.deferral.substitutes.get(id(given), given)
            if isinstance(entry, Tensor) and not entry.is_cpu:
                self.on_device.append(key)
            if isinstance(entry, Deferred):
                value = entry.value()
                origins = frozenset({names[value]}) if value in names else value.origins
                if origins and origins.isdisjoint(self._wanted):
                    continue
                if value in names:
                    entry = OfParameter(names[value])
                else:
                    entry, self._values[key] = Computed(origins), value
            elif path := paths.get(id(self._code.deferral.before_detach(entry))):
                entry = OfBuffer(path)
            self.entries[key] = entry

    def _compute(self, key: str, holder: int) -> int:
        """Compute an entry on rank 0 and give it to `holder`. Returns its size in bytes."""
        rank = self._world.rank

        def compute() -> Any:
            if rank != 0:
                return None
            values = self._values.pop(key).compute()
            self.computed[key] = values.to("cpu", memory_format=torch.contiguous_format, copy=True)
            return values.shape, values.dtype

        shape, dtype = self._everywhere(compute)
        size: int = shape.numel() * dtype.itemsize
        if holder != 0 and size:
            with self._world.call(f"the passing of {key!r}"):
                if rank == 0:
                    self._world.send(self.computed.pop(key).view(-1), holder)
                elif rank == holder:
                    self.computed[key] = torch.empty(shape, dtype=dtype, device="cpu")
                    self._world.receive(self.computed[key].view(-1), 0)
        return size
