"""Giving all ranks rank 0's buffers, also those that appear or change their form in training."""

from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.model.state_keys import is_flat
from stoke_like.parallel.communicator import Communicator
from stoke_like.training.update import NO_SIGNALS, Signal, UpdateHook

_CHANGED = frozenset({Signal.BUFFERS_CHANGED})
#: A layer's number in the model, and the name of one of its buffers.
_Place = tuple[int, str]


class SharedBuffers(UpdateHook):
    """Copies rank 0's persistent buffers to the other ranks.

    The copy sends bare values, so the ranks must agree on each buffer's shape and type. A rank
    whose buffers have changed those says so with a signal, and all then take rank 0's anew.
    """

    def __init__(self, module: nn.Module, ranks: Communicator) -> None:
        self._layers, self._ranks = list(module.modules()), ranks
        self._tables = [layer._buffers for layer in self._layers]
        self._forms = self._present_forms()
        #: What was last copied for each buffer, in the form that the ranks have agreed on.
        self._shared = {place: b.detach() for place, b in self._buffers().items() if is_flat(b)}
        if len(self._shared) < len(self._forms):
            # The set-up has copied only the others.
            self._take_forms()

    def signals(self) -> frozenset[Signal]:
        return NO_SIGNALS if self._present_forms() == self._forms else _CHANGED

    def share(self, signals: frozenset[Signal] = _CHANGED) -> None:
        """Copy the buffers. All ranks call it together, with the signals of all."""
        if Signal.BUFFERS_CHANGED in signals:
            self._take_forms()
        for number, name in self._shared:
            buffer = self._tables[number][name] if name in self._tables[number] else None  # noqa: SIM401
            # The signals may date from the backward. A change since then waits for the next ones.
            if buffer is not None and _form(buffer) == self._forms[number, name]:
                self._shared[number, name] = buffer.detach()
        self._ranks.copy_from_main(list(self._shared.values()))

    def _buffers(self) -> dict[_Place, Tensor]:
        return {
            (number, name): buffer
            for number, table in enumerate(self._tables)
            if table
            for name, buffer in table.items()
            if buffer is not None and name not in self._layers[number]._non_persistent_buffers_set
        }

    def _present_forms(self) -> dict[_Place, Any]:
        return {place: _form(buffer) for place, buffer in self._buffers().items()}

    @torch.inference_mode(False)
    def _take_forms(self) -> None:
        own = self._buffers()
        forms = {p: _form(b) if is_flat(b) else b for p, b in own.items()}
        forms = self._ranks.broadcast(forms, name="the sharing of changed buffers")
        for (number, name), form in forms.items() if self._ranks.rank else ():
            old = own.get((number, name))
            if isinstance(form, Tensor):
                new = form
            elif old is None or _form(old) != form:
                device = "cpu" if form[2] else self._ranks.device
                new = torch.empty(form[0], dtype=form[1], device=device)
            else:
                continue
            vars(self._layers[number]).pop(name, None)
            self._tables[number][name] = new
        now = self._buffers()
        self._shared = {p: now[p].detach() for p, f in forms.items() if not isinstance(f, Tensor)}
        self._forms = self._present_forms()


def _form(buffer: Tensor) -> tuple[Any, ...]:
    """What ranks must agree on. A sparse or quantized buffer is sent whole, after each change."""
    if is_flat(buffer):
        return buffer.shape, buffer.dtype, buffer.is_cpu
    return id(buffer), 0 if buffer.is_inference() else buffer._version
