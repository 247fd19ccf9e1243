"""Copies of a wrapped model, which are plain modules again."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.model.alterations import Alterations, LayerBefore, hook_tables
from stoke_like.model.precision import Precision, cast_floats
from stoke_like.parallel.mesh import Mesh
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.runtime.warning import warn_the_script

# `copy` and `pickle` look for these on the object, so a layer's own attributes outrank its class.
_PROTOCOLS = ("__deepcopy__", "__reduce_ex__")
_Memo = dict[Any, Any]


class Copies:
    """Makes `copy.deepcopy` and `pickle` give a layer as the user built it, with its weights now.

    Left alone they would copy shards, and hooks that belong to a run. So each layer is copied by
    way of a *twin*: an object with the layer's attributes, less all that the set-up has added.
    Make this before the model is altered, and call `enable` afterwards.
    """

    def __init__(
        self, module: nn.Module, table: ParameterTable, mesh: Mesh, precision: Precision
    ) -> None:
        drop_kept_precision(module)
        self._module = module
        self._table = table
        self._mesh = mesh
        self._precision = precision
        # A TorchScript module keeps its state in C++, where only its own methods can copy it.
        layers = [m for m in module.named_modules() if not isinstance(m[1], torch.jit.ScriptModule)]
        self._before = {layer: LayerBefore(layer) for _, layer in layers}
        self._labels = {layer: repr(name) if name else "the model" for name, layer in layers}
        self._own_types = {name: type(entry.original) for name, entry in table.items()}
        self._own_attributes = {name: set(vars(e.original)) for name, e in table.items()}

    def enable(
        self,
        shown: nn.Module,
        uncut: ParameterTable,
        is_whole: Callable[[], bool],
        settle: Callable[[], None],
        undo: ExitStack,
    ) -> None:
        """Give the layers their methods. `is_whole` says whether they have whole parameters.

        `shown` is the model, or the library's wrapper that the script is given in its place.
        `uncut` has the masters, and `settle` writes the script's edits of the weights to them.
        """
        self._table, self._settle = uncut, settle
        self._is_sharded = not is_whole()
        # The model must not keep a backend alive that has no hooks on it.
        self._is_whole = is_whole if self._is_sharded else lambda: True
        self._altered = {layer: Alterations(layer, was) for layer, was in self._before.items()}
        self._before.clear()
        by_id = {id(entry.parameter): entry for entry in self._table.values()}
        self._entries = {
            layer: {key: by_id[id(p)] for key, p in layer._parameters.items() if id(p) in by_id}
            for layer in self._altered
        }
        self._picklable = not self._is_sharded and not any(
            map(self._has_library_state, by_id.values())
        )
        for layer in self._altered:
            vars(layer).update(
                __deepcopy__=partial(self._deepcopy, layer),
                __reduce_ex__=partial(self._reduce, layer),
            )
            undo.callback(_disable, layer, self._is_sharded and _has_parameters(layer))
        if shown is not self._module:
            vars(shown)["__reduce_ex__"] = partial(_refuse_pickling, "s.model_access")

    def _has_library_state(self, entry: ParameterEntry) -> bool:
        return any(
            key not in self._own_attributes[entry.name] and not isinstance(value, (int, str))
            for key, value in vars(entry.parameter).items()
        )

    def _deepcopy(self, layer: nn.Module, memo: _Memo) -> Any:
        if (self, layer) not in memo:
            self._settle()
            self._prepare(layer, memo)
        twin, hooks = memo[self, layer]
        # Something inside the layer, such as a hook, refers back to it.
        if id(twin) in memo:
            return memo[id(twin)]
        made = _deepcopy_by_class(twin, memo)
        for table, own in hooks:
            table.update(copy.deepcopy(own, memo))
        return made

    def _prepare(self, top: nn.Module, memo: _Memo) -> None:
        """Make the twins of `top` and all below it, and tell `memo` what stands for what."""
        layers = [m for m in top.modules() if m in self._altered and (self, m) not in memo]
        with self._weights(top, layers) as values_of:
            for layer in layers:
                twin = self._twin(layer)
                for key, entry in self._entries[layer].items():
                    shown = twin._parameters.get(key)
                    # The user may have removed or replaced it.
                    if shown is None or not (self._is_sharded or shown is entry.parameter):
                        continue
                    if (self, entry) not in memo:
                        memo[self, entry] = values_of(entry, shown, memo)
                    made = twin._parameters[key] = memo[self, entry]
                    aliases = (made, shown, entry.original, entry.parameter)
                    memo.update(dict.fromkeys(map(id, aliases), made))
                memo[self, layer] = twin, _blank_hook_tables(layer, twin, memo)

    @contextmanager
    def _weights(
        self, top: nn.Module, layers: list[nn.Module]
    ) -> Iterator[Callable[[ParameterEntry, nn.Parameter, _Memo], nn.Parameter]]:
        """Yield the function that copies one parameter of these layers."""
        if self._is_whole() or not any(self._entries[layer] for layer in layers):
            yield self._copy_of_whole
            return
        with self._mesh.world.call(f"copy.deepcopy() of {self._labels[top]}"):
            yield lambda entry, shown, memo: nn.Parameter(
                self._table.gather_everywhere(entry, self._mesh.model),
                entry.parameter.requires_grad,
            )

    def _copy_of_whole(
        self, entry: ParameterEntry, shown: nn.Parameter, memo: _Memo
    ) -> nn.Parameter:
        master = entry.shard.master
        is_rounded = shown.dtype == self._precision.low != master.dtype
        if not (is_rounded or self._is_sharded) and type(shown) is self._own_types[entry.name]:
            return copy.deepcopy(shown, memo)
        values: Tensor = shown
        if is_rounded and self._mesh.model.size == 1:
            values = master.view(entry.shape)
        elif is_rounded and (self, "warned") not in memo:
            memo[self, "warned"] = True
            warn_the_script(
                f"This copy of the model has weights that were rounded to {shown.dtype}, which is "
                f"all that one rank has here. For exact ones, load "
                f"s.broadcast(s.full_state_dict()) into it, on all ranks."
            )
        dtype = master.dtype if is_rounded else shown.dtype
        values = values.detach().to(shown.device, dtype, copy=True)
        return nn.Parameter(values, entry.parameter.requires_grad)

    def _reduce(self, layer: nn.Module, protocol: int) -> Any:
        if not self._picklable and _has_parameters(layer):
            _refuse_pickling(self._labels[layer], protocol)
        twin = self._twin(layer)
        recipe: Any = twin.__reduce_ex__(protocol)
        build, arguments, *rest = recipe
        # pickle insists that this function makes the class of the object that it was given.
        if getattr(build, "__name__", "") == "__newobj__" and type(twin) is not type(layer):
            build = object.__new__
        return (build, arguments, *rest)

    def _twin(self, layer: nn.Module) -> nn.Module:
        twin = self._altered[layer].undone()
        attributes = vars(twin)
        for name in _PROTOCOLS:
            attributes.pop(name, None)
        # A class with a `__reduce__` of its own, such as a traced graph, makes its forward anew.
        keeps_forward = type(twin).__reduce__ is object.__reduce__
        if layer is self._module and (self._precision.low or self._precision.old) and keeps_forward:
            attributes["forward"] = _KeptPrecision(
                layer, attributes.get("forward"), self._precision
            )
        return twin


def _blank_hook_tables(
    layer: nn.Module, twin: nn.Module, memo: _Memo
) -> list[tuple[dict[int, Any], dict[int, Any]]]:
    """Give the twin the copy's own tables of hooks, and return each with what it is to be given.

    A hook's handle that the model keeps refers to the layer's table, and must not bring it along.
    """
    tables: list[tuple[dict[int, Any], dict[int, Any]]] = []
    for name, own in hook_tables(twin):
        table = vars(twin)[name] = OrderedDict[int, Any]()
        memo[id(table)] = memo[id(vars(layer)[name])] = table
        tables.append((table, dict(own)))
    return tables


def _deepcopy_by_class(twin: Any, memo: _Memo) -> Any:
    """`copy.deepcopy`, which would ask a wrapper's `__getattr__` and get the inner layer's copy."""
    if hasattr(type(twin), "__deepcopy__"):
        made = memo[id(twin)] = type(twin).__deepcopy__(twin, memo)
        return made
    build, arguments, *rest = twin.__reduce_ex__(4)
    made = memo[id(twin)] = build(*copy.deepcopy(arguments, memo))
    if rest and rest[0] is not None:
        made.__setstate__(copy.deepcopy(rest[0], memo))
    return made


def _disable(layer: nn.Module, stays_sharded: bool) -> None:
    for name in _PROTOCOLS:
        if stays_sharded:
            vars(layer)[name] = _refuse_after_close
        else:
            vars(layer).pop(name, None)


def _has_parameters(layer: nn.Module) -> bool:
    return next(layer.parameters(), None) is not None


def _refuse_pickling(label: str, _: int) -> None:
    raise StokeError(
        f"pickle, torch.save and copy.copy cannot take {label}, which holds parts of this backend. "
        f"Call copy.deepcopy(model) on all ranks and pass the copy, or save s.full_state_dict()."
    )


def _refuse_after_close(_: object) -> None:
    raise StokeError(
        "This model was left sharded or cut by a Stoke that is closed, so it cannot be copied or "
        "pickled. Call copy.deepcopy(model) on all ranks before s.close()."
    )


class _KeptPrecision:
    """The forward of a copy, under the run's autocast, without which its types may not match."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any] | None, precision: Precision
    ) -> None:
        self._module = module
        #: The forward that the user had set on the object, if any.
        self.own = forward
        self._precision = precision

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or type(self._module).forward.__get__(self._module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        old, forward = self._precision.old, self.__wrapped__
        with self._precision.autocast():
            output = old.call(forward, *args, **kwargs) if old else forward(*args, **kwargs)
        dtype = self._precision.output_dtype
        return output if dtype is None else cast_floats(output, dtype)


def drop_kept_precision(module: nn.Module) -> None:
    """Take an earlier run's autocast off a copy, which is about to get another run's precision."""
    for layer in module.modules():
        if isinstance(kept := vars(layer).get("forward"), _KeptPrecision):
            del vars(layer)["forward"]
            if kept.own is not None:
                vars(layer)["forward"] = kept.own
