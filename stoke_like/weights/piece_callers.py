"""Telling whose code uses a piece of a cut tensor, by the frames above the operation."""

import sys
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stoke_like.weights.pieces import Mark

#: torch's modules that compute with a parameter's shape, and then use the parameter as a whole.
_NEED_THE_WHOLE_SHAPE = ("torch.nn.init", "torch.nn.utils.", "torch.nn.modules.module")
#: These pass on what a forward does: torch's modes and subclasses of ours, and ZeRO-3's `F.linear`.
RELAYS = (
    *("torch._compile", "torch._dynamo.eval_frame", "deepspeed.runtime.zero.linear"),
    *("stoke_like.cutting.context.", "stoke_like.model.deferred_logits"),
    *("stoke_like.model.precision", "stoke_like.model.old_types"),
)
_OURS_OR_RELAYS = ("stoke_like.", "torch._tensor", "torch.overrides", *RELAYS)
_MODULE_CALL = nn.Module._call_impl.__code__


class Caller:
    """Whose code is making the operation, as far as it matters."""

    def __init__(self, mark: Mark) -> None:
        self.is_the_model = False
        #: Dynamo inspects the tensors that it meets, and has to see them as they are.
        self.is_the_compiler = False
        #: Whether a backward may repeat the operation, when the pieces are not guarded.
        self.is_checkpointed = False
        #: An optimizer's state has the shape of the pieces.
        self.is_an_optimizer = False
        frame: Any = sys._getframe(2)
        while frame.f_back and _module_of(frame).startswith(_OURS_OR_RELAYS):
            frame = frame.f_back
        self.needs_whole_shape = _module_of(frame).startswith(_NEED_THE_WHOLE_SHAPE)
        while frame is not None and not mark.holders.in_hook:
            if frame.f_code is _MODULE_CALL:
                self.is_the_model |= id(frame.f_locals["self"]) in mark.holders.layers
            elif _module_of(frame) == "torch._dynamo.convert_frame":
                self.is_the_compiler = True
            elif _module_of(frame) == "torch.utils.checkpoint":
                self.is_checkpointed = True
            elif frame.f_code.co_varnames[:1] == ("self",):
                self.is_an_optimizer |= issubclass(type(frame.f_locals.get("self")), Optimizer)
            frame = frame.f_back


def _module_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))
