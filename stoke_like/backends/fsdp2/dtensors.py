"""Making FSDP2's sharded tensors give a script what plain tensors would.

A DTensor does most of that itself. But it reads a sum as this rank's part of it, raises when it
meets a plain tensor, and answers some indexing with a copy, an edit of which is lost. So while an
FSDP2 run is open, DTensors pass a script's operations through this module.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from stoke_like.backends.fsdp2.borrowing import Borrowing
from stoke_like.backends.fsdp2.internals import (
    assign_parametrized_with,
    local_tensor,
    memory_of,
    replace_local_tensor,
)
from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.parameters import ParameterEntry, ParameterTable
from stoke_like.runtime.callers import operation_is_a_librarys
from stoke_like.runtime.nests import map_tensors, tensors_in
from stoke_like.runtime.torch_internals import memory_id
from stoke_like.weights import operations
from stoke_like.weights.piece_operations import on_cut_tensors
from stoke_like.weights.refusals import other_form_error, overwritten_error, tied_error
from stoke_like.weights.sharded import Gatherer, ShardedEdits
from stoke_like.weights.watch import form_of, is_backup, mark_as_backup

_NEED_WHOLE_VALUES = {
    *("item", "tolist", "numpy", "__array__", "__format__", "__float__", "__int__", "__index__"),
    *("__bool__", "__complex__", "rand_like", "randn_like", "randint_like", "allclose", "equal"),
}
# A collective writes to its first argument, and leaves no trace of it.
_COLLECTIVES = {"all_reduce", "broadcast", "reduce", "recv", "scatter"}
# These raise on an empty shard, and so on some ranks only.
_NEED_AN_ELEMENT = {
    *("max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "_foreach_max"),
    *("norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm"),
}
# DTensor may communicate within these, depending on the shape and on the version of torch.
_REDUCTIONS = _NEED_AN_ELEMENT | {"mean", "std", "var", "std_mean", "var_mean", "logsumexp"}
_PASSING_COPY = "_copy_of_a_shard"
_TORCHS_OWN = DTensor.__torch_function__


class ShardedTensors:
    """Runs a script's operations on the DTensors of one run."""

    def __init__(
        self,
        table: ParameterTable,
        mesh: DeviceMesh,
        ranks: Communicator,
        gatherer: Gatherer,
        edits: ShardedEdits,
        borrowing: Borrowing,
        undo: contextlib.ExitStack,
    ) -> None:
        self._mesh, self._ranks = mesh, ranks
        self._gatherer, self._edits, self._borrowing = gatherer, edits, borrowing
        sharded = [entry for entry in table.values() if isinstance(entry.parameter, DTensor)]
        self._entries = {memory_of(entry.parameter): entry for entry in sharded}
        #: What `.data` has returned for each parameter.
        self._aliases: dict[str, list[weakref.ref[Tensor]]] = {}
        self._assigned: set[str] = set()
        _runs.add(self)
        undo.callback(self._close)
        assign_parametrized_with(_assign_parametrized)
        DTensor.__torch_function__ = classmethod(_on_operation)  # type: ignore[assignment]

    def _close(self) -> None:
        _runs.discard(self)
        if not _runs:
            DTensor.__torch_function__ = _TORCHS_OWN  # type: ignore[method-assign]

    def _run(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        name, is_attribute = operations.name_of(func)
        if name == "data" and len(args) == 2:
            return self._assign(*args)
        if name in operations.OF_FORM and self._is_scalar(args[0]):
            return func(torch.empty((), dtype=args[0].dtype, device="meta"), *args[1:], **kwargs)
        if name in operations.OF_THE_OBJECT or (is_attribute and name not in operations.OF_VALUES):
            return func(*args, **kwargs)
        if name == "__iter__" and args[0].ndim:
            return iter(self._run(Tensor.unbind, args, {}, tensors))
        targets = operations.written_by(name, args, kwargs)
        _refuse_passing_copies(targets)
        if self._needs_whole(name, tensors, targets):
            return self._on_whole(name, func, args, kwargs)
        with self._call_if_reduced(name, tensors[0]):
            try:
                result = func(*args, **kwargs)
            except (RuntimeError, NotImplementedError, AssertionError):
                # DTensor finds that it has no rule for an operation before it runs it.
                return self._on_whole(name, func, args, kwargs)
        if entries := list(filter(None, map(self._entry_of, targets))):
            numbers = _plain_numbers([*args, *kwargs.values()], self._ranks.device)
            for entry in entries:
                self._edits.shard_edited(entry, numbers)
        return result if targets else self._adjusted(name, tensors[0], result)

    def _needs_whole(self, name: str, tensors: list[Tensor], targets: list[Tensor]) -> bool:
        if name in operations.OF_FORM or name in operations.BY_EXAMPLE:
            return False
        # These take no gradient, and an edit of them must reach the shard and not a borrowed copy.
        if name in ("data", "detach"):
            return False
        if name in _NEED_WHOLE_VALUES or name in _COLLECTIVES:
            return True
        if any(map(self._is_borrowed, tensors)):
            return True
        if name in _NEED_AN_ELEMENT and any(map(_has_an_empty_shard, tensors)):
            return True
        if any(map(self._is_scalar, tensors)):
            return True
        if targets and not operations.is_element_wise(name):
            return True
        entries = filter(None, map(self._entry_of, targets))
        if any(self._gatherer.gathered_copy(entry) is not None for entry in entries):
            return True
        plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
        # A plain number is fine beside a shard, but not beside a number that is a DTensor.
        return bool(plain) and (
            any(tensor.ndim for tensor in plain)
            or not all(isinstance(target, DTensor) for target in targets)
            or not any(tensor.ndim for tensor in tensors)
        )

    def _on_whole(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        wholes: dict[int, tuple[DTensor, Tensor, int]] = {}

        def whole_of(tensor: Tensor) -> Tensor:
            if isinstance(tensor, DTensor) and id(tensor) not in wholes:
                whole = self._whole(tensor, name)
                wholes[id(tensor)] = tensor, whole, whole._version
            return wholes[id(tensor)][1] if isinstance(tensor, DTensor) else tensor

        args, kwargs = map_tensors(whole_of, (args, kwargs))
        result = func(*args, **kwargs)
        if name in _COLLECTIVES and result is not None and hasattr(result, "wait"):
            result.wait()
        for tensor, whole, version in wholes.values():
            if name == "numpy" and self._entry_of(tensor):
                # An edit of it could not reach the shards.
                result.setflags(write=False)
            if whole._version != version or name in _COLLECTIVES:
                self._write(tensor, whole)
                result = tensor if result is whole else result
        copies = {memory_id(w) for t, w, _ in wholes.values() if self._entry_of(t)}
        if any(memory_id(t) in copies and not t.requires_grad for t in tensors_in(result)):
            result = map_tensors(
                lambda t: self._passing(t) if memory_id(t) in copies else t, result
            )
        return result

    def _passing(self, view: Tensor) -> Tensor:
        """A view of a whole copy, as a DTensor that can be read but not written to."""
        marked = DTensor.from_local(view, self._mesh, self._replicated)
        vars(marked)[_PASSING_COPY] = True
        return marked

    def _whole(self, tensor: DTensor, name: str) -> Tensor:
        entry = self._entry_of(tensor)
        with self._call_for(tensor, f"{name} of {repr(entry.name) if entry else 'a tensor'}"):
            if entry is not None and self._is_borrowed(tensor):
                return self._borrowing.borrow(entry)
            whole = tensor.full_tensor()
            return whole.reshape(()).clone() if self._is_scalar(tensor) else whole

    def _is_scalar(self, tensor: Tensor) -> bool:
        """Whether this is a parameter without a dimension, which FSDP2 holds with one."""
        return (entry := self._entry_of(tensor)) is not None and not entry.shape

    @torch.no_grad()
    def _write(self, tensor: DTensor, whole: Tensor) -> None:
        entry = self._entry_of(tensor)
        if entry is not None and _shows_all_of(tensor, entry):
            self._edits.write_back(entry, whole)
            return
        tensor.copy_(DTensor.from_local(whole, self._mesh, self._replicated))
        if entry is not None:
            self._gatherer.master_written(entry)

    def _adjusted(self, name: str, source: Tensor, result: Any) -> Any:
        if isinstance(result, DTensor) and not result.ndim and not _is_replicated(result):
            # Now, while all ranks are here, so that one of them alone can print it later.
            with self._call_for(result, f"{name} of a tensor"):
                result = result.redistribute(placements=self._replicated)
        for view in tensors_in(result) if isinstance(source, DTensor) else ():
            is_view = view is not source and (view._base is not None or name in ("data", "detach"))
            if is_view and (_PASSING_COPY in vars(source) or memory_of(view) != memory_of(source)):
                vars(view)[_PASSING_COPY] = True
        if name == "data" and (entry := self._entry_of(source)) is not None:
            alive = [alias for alias in self._aliases.get(entry.name, ()) if alias() is not None]
            self._aliases[entry.name] = [*alive, weakref.ref(result)]
        return result

    @torch.no_grad()
    def _assign(self, tensor: Tensor, value: Tensor) -> None:
        """Do what `tensor.data = value` does, but leave the shard where FSDP2 has it."""
        entry = self._entry_of(tensor)
        if entry is None or tensor is not entry.parameter:
            self._assign_to_other(tensor, value)
            return
        aliases = [
            alias for ref in self._aliases.get(entry.name, ()) if (alias := ref()) is not None
        ]
        is_alias = value is tensor or any(value is alias for alias in aliases)
        if (other := self._entry_of(value)) is entry:
            if entry.name in self._assigned and not is_alias:
                raise overwritten_error(entry.name)
            return
        if other is not None:
            raise tied_error(entry.name, other.name)
        if value.dtype != tensor.dtype or value.shape not in (tensor.shape, entry.shape):
            raise other_form_error(entry.name)
        # In plain torch an earlier `.data` keeps the old values, and scripts restore from it.
        for alias in aliases:
            replace_local_tensor(alias, local_tensor(alias).clone())
            mark_as_backup(alias)
        if is_backup(value):
            self._edits.note_restored(entry.name)
        self._aliases.pop(entry.name, None)
        self._assigned.add(entry.name)
        self._run(Tensor.copy_, (tensor, value), {}, [tensor, value])

    def _assign_to_other(self, tensor: Tensor, value: Tensor) -> None:
        """The same for a gradient, or for a tensor of the script's own."""
        if not isinstance(tensor, DTensor) or form_of(value) != form_of(tensor):
            raise StokeError(
                "A sharded tensor's `.data` cannot take or give another shape, type or device. "
                "Make a new tensor instead."
            )
        replace_local_tensor(tensor, local_tensor(tensor).clone())
        self._run(Tensor.copy_, (tensor, value), {}, [tensor, value])

    def _is_borrowed(self, tensor: Tensor) -> bool:
        """Whether a forward uses this parameter for a gradient, though its unit is not running."""
        entry = self._entry_of(tensor) if self._borrowing.is_possible() else None
        return entry is not None and tensor is entry.parameter and tensor.requires_grad

    def _entry_of(self, tensor: Tensor) -> ParameterEntry | None:
        return self._entries.get(memory_of(tensor)) if isinstance(tensor, DTensor) else None

    def _call_for(self, tensor: DTensor, what: str) -> contextlib.AbstractContextManager[None]:
        if _is_replicated(tensor):
            return contextlib.nullcontext()
        return self._ranks.call(f"{what} that is sharded")

    def _call_if_reduced(
        self, name: str, tensor: Tensor
    ) -> contextlib.AbstractContextManager[None]:
        if name in _REDUCTIONS and isinstance(tensor, DTensor):
            return self._call_for(tensor, f"{name} of a tensor")
        return contextlib.nullcontext()

    @property
    def _replicated(self) -> list[Replicate]:
        return [Replicate()] * self._mesh.ndim


_runs: "weakref.WeakSet[ShardedTensors]" = weakref.WeakSet()


def _on_operation(
    cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if not all(issubclass(cls, kind) or kind is torch.nn.Parameter for kind in types):
        return NotImplemented
    kwargs, is_the_scripts = kwargs or {}, not operation_is_a_librarys()
    is_the_scripts = is_the_scripts and not torch.compiler.is_compiling()
    if is_the_scripts and (result := on_cut_tensors(func, args, kwargs)) is not NotImplemented:
        return result
    with torch._C.DisableTorchFunctionSubclass():
        if is_the_scripts:
            tensors = list(tensors_in((args, kwargs)))
            if run := _run_of([tensor for tensor in tensors if isinstance(tensor, DTensor)]):
                return run._run(func, args, kwargs, tensors)
        return func(*args, **kwargs)


def _assign_parametrized(torchs: Callable[..., None], parameter: Tensor, value: Tensor) -> None:
    """Set the parameter behind a parametrized weight, which torch would swap for a plain one."""
    with torch._C.DisableTorchFunctionSubclass():
        if isinstance(parameter, DTensor) and (run := _run_of([parameter])):
            run._assign(parameter, value.detach())
            return
    torchs(parameter, value)


def _run_of(tensors: list[DTensor]) -> ShardedTensors | None:
    """The run that has one of these for a parameter, or else any on their mesh."""
    runs = [run for run in _runs if any(tensor.device_mesh == run._mesh for tensor in tensors)]
    owners = (run for run in runs if any(map(run._entry_of, tensors)))
    return next(owners, runs[0] if runs else None)


def _has_an_empty_shard(tensor: Tensor) -> bool:
    if not isinstance(tensor, DTensor):
        return False
    cuts = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    sizes = [(tensor.shape[cut.dim], ranks) for cut, ranks in cuts if isinstance(cut, Shard)]
    return any(-(-size // ranks) * (ranks - 1) >= size for size, ranks in sizes)


def _is_replicated(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def _shows_all_of(tensor: Tensor, entry: ParameterEntry) -> bool:
    return tensor.shape == entry.parameter.shape and tensor.stride() == entry.parameter.stride()


def _plain_numbers(arguments: list[Any], device: torch.device) -> Tensor:
    """A 1 for the operation, and the sum of its numbers. All ranks must have the same."""
    total = torch.ones(2, device=device)
    for item in arguments:
        if isinstance(item, (int, float)) or (type(item) is Tensor and not item.ndim):
            total[1:] += item
    return total


def _refuse_passing_copies(targets: list[Tensor]) -> None:
    if any(_PASSING_COPY in vars(target) for target in targets):
        raise StokeError(
            "A part of a sharded tensor was edited in place, but under fsdp2 that part is a copy. "
            "Assign to it, as in `weight[0] = 0`, or edit it inside `with s.unsharded():`."
        )
