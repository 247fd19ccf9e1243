"""The keys of a model's state dict as the user built it, whatever a backend makes of it."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from stoke_like.model.alterations import hook_tables
from stoke_like.model.precompiled import is_compile_wrapper, uncompiled_name
from stoke_like.parallel.mesh import Mesh

_EXTRA_STATE = "_extra_state"


@attrs.frozen
class Slot:
    """Where a buffer or a layer's extra state lives. The value may be replaced at any time."""

    layer: nn.Module
    attribute: str
    dtype: torch.dtype | None = None

    @property
    def is_buffer(self) -> bool:
        """Whether it is a buffer, and not extra state."""
        return self.attribute != _EXTRA_STATE

    def get(self) -> Any:
        """The live value."""
        return (
            getattr(self.layer, self.attribute) if self.is_buffer else self.layer.get_extra_state()
        )

    def snapshot(self) -> Any:
        """A copy of the value. A tensor is on the CPU, in the type that it was built with."""
        value = self.get()
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        return value.detach().to("cpu", self.dtype, copy=True)


class StateKeys:
    """The model's state as the user built it: its keys, and where each parameter and buffer is.

    It is taken before the model is wrapped, since a sharded model's own state dict cannot be read.
    """

    mesh: Mesh
    #: Brings the module up to date after a write to the masters. All ranks call it together.
    publish: Callable[[], None]
    #: Whether the module has whole parameters at all times.
    is_whole: bool

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        #: For each cut of the run, a context in which the layers are as if it were not there.
        self.cuts: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        #: Each layer's own parameters, by attribute, with their names in the table.
        self.places = {
            layer: {key: names.get(id(p)) for key, p in layer._parameters.items()}
            for layer in module.modules()
        }
        #: The table's name for each path to a parameter, of which a tied one has several.
        self.parameters = {
            path: names[id(p)] for path, p in module.named_parameters(remove_duplicate=False)
        }
        #: The shape and type of each buffer at the set-up, or None where it was None.
        self.first_buffers = {
            path: None if (b := slot.get()) is None else (b.shape, b.dtype)
            for path, slot in self.buffer_slots().items()
        }
        self._own_hooks = {layer: _hooks_of(layer) for layer in self.places}
        self._added_hooks: dict[nn.Module, set[int]] = {}
        self._cast_to: dict[str, set[torch.dtype | None]] = {}
        state = self._first_state_dict()
        #: The keys of the state dict at the set-up.
        self.names = list(state)
        #: For each key that is a parameter, its name in the table, and else any slot that it is.
        self.sources: dict[str, str | Slot] = {}
        slots = {
            id(buffer): attrs.evolve(slot, dtype=buffer.dtype)
            for slot in self.buffer_slots().values()
            if (buffer := slot.get()) is not None
        }
        #: The keys under which release 0.1 has stored a parameter itself, and not the entry.
        self.converted: set[str] = set()
        for key, value in state.items():
            path, _, attribute = key.rpartition(".")
            if attribute == _EXTRA_STATE:
                with contextlib.suppress(AttributeError):
                    self.sources[key] = Slot(module.get_submodule(path), attribute)
            elif source := names.get(id(value)) or slots.get(id(value)):
                self.sources[key] = source
            elif self.parameters.get(key) == key:
                self.sources[key] = key
                self.converted.add(key)

    def _first_state_dict(self) -> dict[str, Any]:
        root, prefix = self.root()
        try:
            state = root.state_dict(keep_vars=True)
        except TypeError:
            # An override need not take the argument.
            state = root.state_dict()
        except (RuntimeError, NotImplementedError):
            # A hook cannot read values on the meta device. A save runs it again.
            state = OrderedDict(root.named_parameters(remove_duplicate=False))
            state.update(root.named_buffers(remove_duplicate=False))
        #: The version numbers that `load_state_dict` reads, by the path of each layer.
        self.metadata = prefixed(getattr(state, "_metadata", {}), prefix)
        return prefixed(state, prefix)

    def finish_set_up(
        self, mesh: Mesh, low: torch.dtype | None, publish: Callable[[], None], *, is_whole: bool
    ) -> None:
        """Note which hooks the set-up has added, and to which types it casts buffers."""
        self.mesh, self.publish, self.is_whole = mesh, publish, is_whole
        self._added_hooks = {m: _hooks_of(m) - own for m, own in self._own_hooks.items()}
        self._cast_to = {
            path: {low, getattr(slot.get(), "dtype", None)}
            for path, slot in self.buffer_slots().items()
        }

    def root(self) -> tuple[nn.Module, str]:
        """The module whose save and load code counts, and what its keys lack of the model's.

        `torch.compile`'s wrapper would bypass a `load_state_dict` of the module's own.
        """
        root, prefix = self.module, ""
        while is_compile_wrapper(root) and not any(
            table.keys() - self._added_hooks.get(root, set())
            for name, table in hook_tables(root)
            if "state_dict" in name
        ):
            root, prefix = root.get_submodule("_orig_mod"), f"{prefix}_orig_mod."
        return root, prefix

    @contextlib.contextmanager
    def without_added_hooks(self) -> Iterator[None]:
        """A context in which the layers have only the user's hooks."""
        tables = [
            (table, list(table), {number: table.pop(number) for number in added & table.keys()})
            for layer, added in self._added_hooks.items()
            if added
            for _, table in hook_tables(layer)
            if not added.isdisjoint(table)
        ]
        try:
            yield
        finally:
            for table, order, removed in tables:
                table.update(removed)
                for number in dict.fromkeys([*order, *table]):
                    if number in table:
                        table[number] = table.pop(number)

    def buffer_slots(self) -> dict[str, Slot]:
        """The persistent buffers that the model has now, by path. Some may be None."""
        return {
            f"{path}.{name}".lstrip("."): Slot(layer, name)
            for path, layer in self.module.named_modules(remove_duplicate=False)
            for name, _ in layer._buffers.items()
            if name not in layer._non_persistent_buffers_set
        }

    def own_type(self, path: str, buffer: Tensor) -> torch.dtype:
        """A buffer's type, unless the run's precision has made it so, and then its first one."""
        first = self.first_buffers.get(path)
        is_cast = first and first[1].is_floating_point and buffer.dtype in self._cast_to[path]
        return first[1] if first and is_cast else buffer.dtype

    def has_changed(self, path: str, buffer: Tensor) -> bool:
        """Whether a buffer is new since the set-up, or has another shape or type."""
        return self.first_buffers.get(path) != (buffer.shape, self.own_type(path, buffer))

    def own_key(self, key: str) -> str:
        """A key of a model that was compiled otherwise, or not at all, as this model spells it."""
        parts: list[str] = []
        layer: nn.Module | None = self.module
        for part in uncompiled_name(key).split("."):
            while layer is not None and is_compile_wrapper(layer):
                parts.append("_orig_mod")
                layer = layer.get_submodule("_orig_mod")
            parts.append(part)
            layer = layer._modules[part] if layer is not None and part in layer._modules else None
        return ".".join(parts)

    def slots(self) -> Iterator[tuple[str, Slot]]:
        """The keys that were buffers or extra state at the set-up, each with its slot."""
        return ((key, slot) for key, slot in self.sources.items() if isinstance(slot, Slot))

    def new_state_dict(self, metadata: dict[str, Any] | None = None) -> dict[str, Any]:
        """An empty state dict, with the version numbers that `load_state_dict` reads."""
        state: OrderedDict[str, Any] = OrderedDict()
        state._metadata = OrderedDict(self.metadata if metadata is None else metadata)  # type: ignore[attr-defined]
        return state


def prefixed(entries: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The entries or the metadata of a layer's state dict, under the keys of the whole model's."""
    return {f"{prefix}{key}" if key else prefix[:-1]: value for key, value in entries.items()}


def is_flat(buffer: Tensor) -> bool:
    """Whether a run of bytes can overwrite a buffer, unlike a sparse or expanded one."""
    if buffer.layout != torch.strided or buffer.is_quantized or buffer.is_nested:
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()


def _hooks_of(layer: nn.Module) -> set[int]:
    return {number for _, table in hook_tables(layer) for number in table}
