"""A teacher or reference model beside the one that is trained."""

from typing import Any

import torch
from torch import nn

from stoke_like.errors import StokeError
from stoke_like.model.copies import drop_kept_precision
from stoke_like.model.precision import Precision
from stoke_like.parallel.communicator import Communicator
from stoke_like.runtime.transfers import arguments_to_device

DIFFERENT_MODELS = "The ranks passed different models to add_frozen(). Build the same on all."


class FrozenModel(nn.Module):
    """A module that is only evaluated: without gradients, and in the run's precision.

    Call it like the module. Unless it is sharded it is whole on every rank, so ranks may call it
    unequally often. Without `move`, the caller is going to put it on the student's device.
    """

    def __init__(
        self,
        module: nn.Module,
        precision: Precision,
        student_device: torch.device,
        device: torch.device | str | int | None,
        *,
        move: bool = True,
    ) -> None:
        super().__init__()
        spread = bool(getattr(module, "hf_device_map", None))
        if spread and device is not None:
            raise StokeError(
                "This model was placed by its device_map, and cannot be moved. Leave out `device`."
            )
        if not spread:
            if any(parameter.is_meta for parameter in module.parameters()):
                raise StokeError("A frozen model needs its weights: load them before add_frozen().")
            if move:
                module.to(student_device if device is None else device)
        drop_kept_precision(module)
        self.module = module.requires_grad_(False).eval()
        self._student_device = student_device
        devices = (p.device for p in module.parameters() if not p.is_meta)
        self._input_device = next(devices, student_device) if move else student_device
        # A student that was widened gives fp32 to a teacher that is still in 16 bits.
        old = precision.old if precision.low is None else None
        self._precision = Precision(self._input_device.type, precision.low, old=old)
        self.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = arguments_to_device((args, kwargs), self._input_device)
        with torch.no_grad(), self._precision.autocast():
            output = self.module(*args, **kwargs)
        return arguments_to_device(output, self._student_device)

    def train(self, mode: bool = True) -> "FrozenModel":
        return self

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


@torch.no_grad()
def take_main_ranks_weights(module: nn.Module, communicator: Communicator) -> None:
    """Give every rank rank 0's weights, sending only the tensors that differ.

    A copy of an unseeded student differs by rank, and a loaded teacher does not.
    """
    if communicator.size == 1:
        return
    tensors = [t for t in (*module.parameters(), *module.buffers()) if not t.is_meta]
    own = [(tuple(t.shape), float(t.sum(dtype=torch.float32).nan_to_num())) for t in tensors]
    everyones = communicator.gather_objects(own)
    if len({tuple(shape for shape, _ in sums) for sums in everyones}) > 1:
        raise StokeError(DIFFERENT_MODELS)
    for tensor, sums in zip(tensors, zip(*everyones, strict=True), strict=True):
        if len(set(sums)) > 1:
            on_host = tensor.detach().cpu()
            communicator.copy_from_main([on_host])
            tensor.copy_(on_host)
