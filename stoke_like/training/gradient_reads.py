"""Noticing a script that uses `parameter.grad` while that is not plain torch's gradient."""

import collections
import sys
import warnings
import weakref
from contextlib import ExitStack
from types import FrameType
from typing import Any

from torch import Tensor, nn

from stoke_like.errors import StokeError, StokeWarning
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.runtime.callers import called_by_a_library
from stoke_like.training.edit_guard import GradientEditGuard

_WAYS_OUT = (
    "For each parameter's norm call s.step(norms=True), and to clip pass "
    "grad_clip=ClipGradNormConfig(...) to Stoke."
)


class GradientReadGuard:
    """Refuses a use of `.grad` where the backend hides it, and warns where it is not yet final.

    It listens from the end of a backward to the next backward or the update, so gradient hooks and
    optimizers do not meet it. Listening takes a property on the parameters' class, which slows
    every use of `.grad` a little. So that is put there only once there is something to say.
    """

    def __init__(
        self, table: ParameterTable, backend: str, edit_guard: GradientEditGuard, undo: ExitStack
    ) -> None:
        self._backend = backend
        self._edit_guard = edit_guard
        self._undo = undo
        self._entries = {id(t): e for e in table.trainable for t in (e.original, e.parameter)}
        self._has_replaced = any(e.original is not e.parameter for e in table.trainable)
        self._installed = self._warned = self._hidden = False
        self._flaw = ""
        #: Whether there are gradients for a script to ask for.
        self.listening = False
        #: Whether torch was seen to clip. A clip that changes no value leaves no other trace.
        self.saw_clipping = False

    def listen(self, flaw: str = "", *, hidden: bool = False) -> None:
        """Start listening. `flaw` completes "The gradient ...", and is empty for true ones."""
        self.listening, self._flaw, self._hidden = True, flaw, hidden
        if not self._installed and (flaw or hidden or self._has_replaced):
            self._install()

    def on_use(self, tensor: Tensor, caller: FrameType) -> None:
        """Raise or warn, if need be, before the code in `caller` gets or sets `tensor.grad`."""
        entry, module = self._entries[id(tensor)], f"{caller.f_globals.get('__name__')}."
        clips = module == "torch.nn.utils.clip_grad."
        if module.startswith("torch.") and not clips and caller.f_code.co_name != "zero_grad":
            return
        self.saw_clipping |= clips and not self._flaw
        if tensor is not entry.parameter:
            if clips or not module.startswith("torch."):
                raise StokeError(
                    f"{self._backend} has replaced parameter {entry.name!r}, so the object from "
                    f"before Stoke(...) gets no gradient. Take it from the model anew. {_WAYS_OUT}"
                )
        elif not tensor.requires_grad:
            return
        elif module.startswith("torch."):
            # Clipping and clearing are edits, which are refused also for a part of the model.
            if self._hidden:
                self._edit_guard.expect_edit(tensor)
            elif self._flaw and clips:
                self._edit_guard.arm(tensor)
        elif self._hidden:
            raise StokeError(
                f"The .grad of parameter {entry.name!r} was used, but {self._backend} shards the "
                f"gradients and keeps them to itself. {_WAYS_OUT}"
            )
        elif self._flaw and not self._warned:
            self._warned = True
            warnings.warn(
                f"The .grad of parameter {entry.name!r} {self._flaw}, so it is not the gradient "
                f"that the update will use. {_WAYS_OUT}",
                StokeWarning,
                stacklevel=4,
            )

    def _install(self) -> None:
        self._installed = True
        tensors = [t for entry in self._entries.values() for t in (entry.original, entry.parameter)]
        # A parameter that is a DTensor only claims to be an `nn.Parameter`.
        classes: set[type[Tensor]] = {
            nn.Parameter if issubclass(type(t), nn.Parameter) else type(t) for t in tensors
        }
        _guards.update(dict.fromkeys(self._entries, self))
        for kind in classes:
            _users[kind] += 1
            kind.grad = _GRAD  # type: ignore[assignment]
        # A script may drop a Stoke without closing it.
        self._undo.callback(weakref.finalize(self, _release, classes))
        self._undo.callback(self._forget_parameters)

    def _forget_parameters(self) -> None:
        for key in self._entries:
            _guards.pop(key, None)


# By the `id` of each parameter, which the guard keeps alive.
_guards: "weakref.WeakValueDictionary[int, GradientReadGuard]" = weakref.WeakValueDictionary()
# How many guards need the property on each class.
_users: collections.Counter[type[Tensor]] = collections.Counter()
_TORCHS_GRAD: Any = Tensor.grad


def _release(classes: set[type[Tensor]]) -> None:
    for kind in classes:
        _users[kind] -= 1
        if not _users[kind]:
            del kind.grad


def _tell_guard(tensor: Tensor) -> None:
    guard = _guards.get(id(tensor))
    if guard is not None and guard.listening and not called_by_a_library(2):
        guard.on_use(tensor, sys._getframe(2))


def _get(tensor: Tensor) -> Any:
    _tell_guard(tensor)
    return _TORCHS_GRAD.__get__(tensor)


def _set(tensor: Tensor, gradient: Tensor | None) -> None:
    _tell_guard(tensor)
    _TORCHS_GRAD.__set__(tensor, gradient)


def _delete(tensor: Tensor) -> None:
    _tell_guard(tensor)
    _TORCHS_GRAD.__delete__(tensor)


_GRAD = property(_get, _set, _delete, _TORCHS_GRAD.__doc__)
