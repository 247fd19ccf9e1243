"""Giving a stored state dict to the model's own `load_state_dict`."""

import contextlib
import inspect
import math
import re
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.checkpoint.own_code import OwnCode
from stoke_like.checkpoint.parts.base import Loading, listed
from stoke_like.checkpoint.plain_models import plain_state
from stoke_like.checkpoint.reading import Stored
from stoke_like.checkpoint.special_tensors import is_special, put_together, unpacked
from stoke_like.checkpoint.values import dtype_name, dtype_named
from stoke_like.errors import CheckpointError
from stoke_like.model.layer_backup import LayerBackup
from stoke_like.model.precompiled import uncompiled_name
from stoke_like.model.state_keys import Slot, StateKeys, is_flat, prefixed
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.parallel.regions import Region
from stoke_like.weights.deferred import Deferred, Memory, Value

_MISFIT = re.compile(r"size mismatch for (.+?): .*?Size\(\[(.*?)\]\).*?Size\(\[(.*?)\]\)")
# An entry with more elements is read only when it is needed.
_SMALL = 2**12
_NEED_LOAD_CODE = ("extra_state", "unlisted", "changed_buffers", "special_tensors")


class ModelLoad:
    """One run of the model's load code. It changes the layers, but not yet the masters."""

    def __init__(self, table: ParameterTable, keys: StateKeys, loading: Loading) -> None:
        self._table, self._keys, self._loading = table, keys, loading
        self._source, self._state = loading.source, loading.state
        self.code = OwnCode(table, keys)
        #: The parameters that take a stored tensor as it is, each with that tensor's key.
        self.stored: dict[str, str] = {}
        #: This rank's part of each other parameter that the load code has written to.
        self.computed: dict[str, Tensor] = {}
        self._backup: LayerBackup | None = None
        self._root, self._prefix = keys.root()
        self._is_checkpoint = isinstance(self._source, Stored)
        #: Release 0.1 stored parameters, buffers and extra state, and ran no load code.
        self._is_released = self._is_checkpoint and "metadata" not in self._state
        #: The parameters and buffers whose own values are stored beside the state dict.
        self._exact: set[str] = set()
        self._missing: list[str] = []
        self._unexpected: list[str] = []
        self._errors: list[str] = []

    def run(self) -> None:
        """Run the load code, and raise if the checkpoint does not fit."""
        if self._take_as_stored():
            return
        self._replace_inference_buffers()
        self._backup = LayerBackup(self._keys.module)
        self._load()
        self.code.deferral.end()
        for name, value in self.code.written().items():
            if value.stored is not None:
                self.stored[name] = value.stored
            else:
                self.computed[name] = self.code.own_part(name, value)

    def undo(self) -> None:
        """Make the layers as they were before `run`."""
        if self._backup is not None:
            self._backup.restore()

    def _take_as_stored(self) -> bool:
        """Ask for the stored tensors, if they fit exactly and the model has no load code."""
        state, plain = self._state, plain_state(self._keys)
        if plain is None or any(map(state.get, _NEED_LOAD_CODE)):
            return False
        saved, stored, buffers = state["model"], {}, {}
        for key, entry in plain.entries.items():
            if key not in saved:
                is_frozen = isinstance(entry, str) and not self._table[entry].trainable
                if is_frozen and state.get("trainable_only"):
                    continue
                return False
            form = state["tensors"][saved[key]]
            if isinstance(entry, str):
                stored[entry], fits = saved[key], self._table[entry].shape == tuple(form["shape"])
            else:
                buffers[id(entry)] = saved[key], entry
                own = list(entry.shape), dtype_name(self._keys.own_type(key, entry))
                fits = own == (form["shape"], form["dtype"]) and _takes_bytes(entry)
            if not fits:
                return False
        if not saved.keys() <= plain.entries.keys():
            return False
        self.stored = stored
        for key, buffer in buffers.values():
            self._loading.want(key, Region(0, buffer.numel()), buffer)
        return True

    def _replace_inference_buffers(self) -> None:
        """A buffer that an evaluation has made in inference mode takes no `copy_`."""
        copies: dict[Tensor, Tensor] = {}
        for slot in self._keys.buffer_slots().values():
            if (buffer := slot.get()) is not None and buffer.is_inference():
                setattr(slot.layer, slot.attribute, copies.setdefault(buffer, buffer.clone()))

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {uncompiled_name(key): key for key in self._keys.names}

    @cached_property
    def _on_device(self) -> set[str]:
        return set(map(self._own, self._state.get("on_device", ())))

    def _load(self) -> None:
        saved, unlisted = self._section("model"), self._section("unlisted")
        if self._is_released:
            unlisted = {key: saved.pop(key) for key in self._keys.converted if key in saved}
        changed, metadata = self._section("changed_buffers"), self._metadata()
        real = self._read_at_once(unlisted | changed | saved, {*unlisted.items(), *changed.items()})
        state = {key: self._entry(key, stored, real) for key, stored in saved.items()}
        for key, encoded in self._section("extra_state").items():
            state[key] = unpacked(self._source.value(encoded))
            if isinstance(state[key], Tensor):
                state[key] = state[key].to(self._device_of(key))
        self._shape_buffers(state, {path: real[key] for path, key in changed.items()})
        buffers = {path: real[key] for path, key in unlisted.items() if key in real}
        self._set_exact_parameters(unlisted, metadata)
        self._set_exact_buffers(buffers)
        with self.code.running():
            self._complete(state)
            failure = self._call_load_code(state, metadata)
        self._set_exact_buffers(buffers)
        self._judge(failure, found=bool(self._exact or state.keys() - set(self._unexpected)))

    def _section(self, name: str) -> dict[str, Any]:
        return {self._own(key): value for key, value in self._state.get(name, {}).items()}

    def _own(self, key: str) -> str:
        return self._spellings.get(uncompiled_name(key)) or self._keys.own_key(key)

    def _metadata(self) -> dict[str, Any] | None:
        """The stored version numbers, by this model's paths."""
        if self._is_released:
            return self._keys.metadata
        if (stored := self._source.value(self._state.get("metadata"))) is None:
            return None
        stored = {uncompiled_name(path): values for path, values in stored.items()}
        paths = [path for path, _ in self._keys.module.named_modules(remove_duplicate=False)]
        own = {p: stored[uncompiled_name(p)] for p in paths if uncompiled_name(p) in stored}
        return {self._prefix + path: values for path, values in stored.items() if path} | own

    def _read_at_once(self, saved: dict[str, str], more: set[tuple[str, str]]) -> dict[str, Tensor]:
        """Read the buffers and small entries, which every rank holds whole, in one pass."""
        special = self._state.get("special_tensors", {})
        real = {key: put_together(self._source.value(record)) for key, record in special.items()}
        buffers, dense = self._keys.buffer_slots(), {}
        for key, stored in {*saved.items(), *more}:
            if stored in real or self._parameter_of(key):
                continue
            form = self._state["tensors"][stored]
            is_buffer = key in buffers or (self._is_checkpoint and (key, stored) in more)
            if is_buffer or math.prod(form["shape"]) <= _SMALL:
                dtype = dtype_named(form["dtype"])
                dense[stored] = torch.empty(form["shape"], dtype=dtype, device="cpu")
        self._source.fill([(stored, 0, tensor) for stored, tensor in dense.items()])
        return real | dense

    def _parameter_of(self, key: str) -> str | None:
        source = self._keys.sources.get(key)
        return source if isinstance(source, str) else self._keys.parameters.get(key)

    def _device_of(self, key: str) -> torch.device:
        return self._keys.mesh.device if key in self._on_device else torch.device("cpu")

    def _entry(self, key: str, stored: str, real: dict[str, Tensor]) -> Tensor:
        """An entry of the state dict, on the kind of device that it was saved from."""
        device = self._device_of(key)
        if stored in real:
            return real[stored].to(device)
        form, source = self._state["tensors"][stored], self._source
        like = torch.empty(form["shape"], dtype=dtype_named(form["dtype"]), device="meta")
        value = Value(lambda: source.tensor(stored).to(device), stored=stored)
        return self.code.deferral.tensor(Memory(value), like, device)

    def _shape_buffers(self, state: dict[str, Any], changed: dict[str, Tensor]) -> None:
        """Give the buffers the form that they had at the save, where either run has changed it."""
        keys, slots = self._keys, self._keys.buffer_slots()
        for path, slot in slots.items():
            buffer, stored = slot.get(), state.get(path)
            is_new = buffer is None or keys.has_changed(path, buffer)
            if isinstance(stored, Tensor) and not isinstance(stored, Deferred):
                # `copy_` needs the same number of stored elements, or the same kind of scale.
                fits = buffer is not None and is_special(stored) and stored.shape == buffer.shape
                if is_new or fits:
                    changed.setdefault(path, stored)
            elif is_new and stored is None and path not in changed:
                was_none = path in keys.first_buffers and keys.first_buffers[path] is None
                if was_none and self._has_all_buffers():
                    setattr(slot.layer, slot.attribute, None)
        made: dict[int, Tensor] = {}
        for path, stored in changed.items():
            owner, _, attribute = path.rpartition(".")
            try:
                layer = keys.module.get_submodule(owner)
            except AttributeError:
                continue
            old = slots[path].get() if path in slots else None
            form = None if old is None else (old.shape, keys.own_type(path, old))
            if not is_special(stored) and form == (stored.shape, stored.dtype):
                continue
            if id(stored) not in made:
                made[id(stored)] = stored.to(
                    keys.mesh.device if old is None else old.device
                ).clone()
            vars(layer).pop(attribute, None)
            layer.register_buffer(attribute, made[id(stored)])

    def _has_all_buffers(self) -> bool:
        return self._is_checkpoint and not self._is_released

    def _set_exact_parameters(self, unlisted: dict[str, str], metadata: Any) -> None:
        """Start each parameter that the state dict converts or omits from its stored master."""
        versions = {
            path: (metadata or {}).get(path, {}).get("version", layer._version) == layer._version
            for path, layer in self._keys.module.named_modules()
        }
        newer = tuple(f"{path}.".lstrip(".") for path, is_same in versions.items() if not is_same)
        for path, stored in unlisted.items():
            name = self._keys.parameters.get(path)
            if name and tuple(self._state["tensors"][stored]["shape"]) == self._table[name].shape:
                to = self._keys.mesh.device, self._table[name].shard.master.dtype
                memory = self.code.memories[name]
                memory.write(Value(partial(_read, self._source, stored, *to), stored=stored))
                # Load code may mean to change the weights of a layer's earlier version.
                memory.is_fixed = not path.startswith(newer)
                self._exact.add(path)

    def _set_exact_buffers(self, stored: dict[str, Tensor]) -> None:
        for path, slot in self._keys.buffer_slots().items() if stored else ():
            buffer = slot.get()
            if path in stored and buffer is not None and buffer.shape == stored[path].shape:
                buffer.copy_(stored[path])
                self._exact.add(path)

    def _complete(self, state: dict[str, Any]) -> None:
        """Add the model's present entries for those that this kind of checkpoint never has."""
        keys, is_partial = self._keys, self._state.get("trainable_only")
        unstored = {key for key in keys.names if key not in keys.sources or key in keys.converted}
        if not (is_partial or (self._is_released and unstored)):
            return
        frozen = {name for name, entry in self._table.items() if not entry.trainable}
        for key, entry in prefixed(self._root.state_dict(), self._prefix).items():
            origins = entry.value().origins if isinstance(entry, Deferred) else None
            is_left_out = is_partial and origins and origins <= frozen
            if is_left_out or (self._is_released and key in unstored):
                state.setdefault(key, entry)
        if self._is_released and (lost := sorted(unstored - keys.converted)):
            self._loading.notes.append(f"It is of a release that did not save {listed(lost)}.")

    def _call_load_code(self, state: dict[str, Any], metadata: Any) -> RuntimeError | None:
        """Returns the error with which torch has refused the state dict, if it has."""
        root, prefix = self._root, self._prefix
        given = self._keys.new_state_dict(_within(metadata or {}, prefix))
        given.update({key.removeprefix(prefix): entry for key, entry in state.items()})
        if metadata is None:
            del given._metadata  # type: ignore[attr-defined]
        errors: list[list[str]] = []
        parameters = inspect.signature(root.load_state_dict).parameters.values()
        takes_strict = any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in parameters)
        options = {"strict": self._loading.options.strict} if takes_strict else {}

        def excuse(_: nn.Module, faults: Any) -> None:
            self._excuse(
                state, faults.missing_keys, faults.unexpected_keys, errors[-1] if errors else []
            )

        with contextlib.ExitStack() as hooks:
            if not isinstance(root, torch.jit.ScriptModule):
                before = root._register_load_state_dict_pre_hook(lambda *a: errors.append(a[-1]))
                hooks.enter_context(before)
            root._load_state_dict_post_hooks[id(self)] = excuse
            hooks.callback(root._load_state_dict_post_hooks.pop, id(self))
            try:
                root.load_state_dict(given, **options)
            except RuntimeError as error:
                if not str(error).startswith("Error(s) in loading state_dict"):
                    raise
                return error
            finally:
                given.clear()
        return None

    def _excuse(
        self, state: dict[str, Any], missing: list[str], unexpected: list[str], errors: list[str]
    ) -> None:
        """Take out of torch's lists of faults those that lose nothing, and note the rest."""
        keys, prefix, unread = self._keys, self._prefix, []
        restored, names = set(self._exact), set(keys.names)
        for key in [prefix + key for key in unexpected]:
            source, entry = keys.sources.get(key), state.get(key)
            if isinstance(entry, Tensor) and source and key not in keys.converted:
                # A hook renames it in the state dict, and none names it back.
                paths = self._copy_to(source, entry)
                restored |= paths
                if not paths:
                    continue
            elif self._is_checkpoint and key in names:
                unread.append(key)
            elif key not in self._state.get("spare", ()):
                continue
            unexpected.remove(key.removeprefix(prefix))
        written, is_whole = self.code.written(), state.keys() >= names
        late = keys.buffer_slots().keys() - {p for p, form in keys.first_buffers.items() if form}
        missing[:] = [
            key
            for key in missing
            if not ((path := prefix + key) in restored or path in late)
            and keys.parameters.get(path) not in written
            and path not in self._state.get("optional", ())
            # The model's own state dict lacks it too.
            and not (is_whole and path not in names)
        ]
        misfits = {error: _MISFIT.match(error) for error in errors}
        errors[:] = [e for e, m in misfits.items() if not (m and prefix + m[1] in self._exact)]
        self._missing, self._unexpected = ([prefix + k for k in x] for x in (missing, unexpected))
        self._errors = list(errors)
        if unread:
            self._loading.notes.append(f"The model has no code that loads {listed(unread)}.")

    def _copy_to(self, source: str | Slot, entry: Tensor) -> set[str]:
        """Load a parameter or buffer if the entry fits it. Returns its paths if so."""
        if isinstance(source, str):
            target = self._keys.module.get_parameter(source)
            paths = {path for path, name in self._keys.parameters.items() if name == source}
        else:
            target = source.get()
            paths = {p for p, slot in self._keys.buffer_slots().items() if slot.get() is target}
        if not paths or target is None or target.shape != entry.shape:
            return set()
        target.copy_(entry)
        return paths

    def _judge(self, failure: RuntimeError | None, *, found: bool) -> None:
        matches = [match for error in self._errors if (match := _MISFIT.match(error))]
        misfits = [
            f"{self._prefix}{m[1]} is {_shape(m[2])} there and {_shape(m[3])} here" for m in matches
        ]
        faults = {
            "it lacks": self._missing,
            "the model lacks": self._unexpected,
            "shapes differ:": misfits,
            "its load code says:": [error for error in self._errors if not _MISFIT.match(error)],
        }
        report = "; ".join(f"{fault} {listed(keys)}" for fault, keys in faults.items() if keys)
        if failure or (report and not found):
            could_load = report and self._loading.options.strict and not self._errors
            way_out = " Pass strict=False to load what matches." if could_load else ""
            raise CheckpointError(f"it is of another model: {report or failure}.{way_out}")
        if report:
            self._loading.notes.append(f"Only the matching weights were loaded: {report}.")


def _takes_bytes(buffer: Tensor) -> bool:
    return type(buffer) is Tensor and not is_special(buffer) and is_flat(buffer)


def _read(source: Any, key: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    tensor: Tensor = source.tensor(key).to(device, dtype)
    return tensor


def _within(metadata: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The metadata of the layers under `prefix`, by their paths from there."""
    paths = [path for path in metadata if f"{path}.".startswith(prefix)]
    return {path[len(prefix) :]: dict(metadata[path]) for path in paths}


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(",") if size)
