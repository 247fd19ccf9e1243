"""A teacher or reference model beside the one that is trained."""

from typing import Any

import torch
from torch import nn

from stoke_like.errors import StokeError
from stoke_like.runtime.nests import map_tensors
from stoke_like.runtime.precision import Precision


class FrozenModel(nn.Module):
    """Called like the module, without gradients and in the run's precision.

    It is whole on every rank under every backend, so ranks may call it unequally often.
    """

    def __init__(
        self,
        module: nn.Module,
        precision: Precision,
        student_device: torch.device,
        device: torch.device | str | int | None,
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
            module.to(student_device if device is None else device)
        self.module = module.requires_grad_(False).eval()
        self._student_device = student_device
        devices = (p.device for p in module.parameters() if not p.is_meta)
        self._input_device = next(devices, student_device)
        self._precision = Precision(self._input_device.type, precision.low)
        self.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(lambda t: t.to(self._input_device), (args, kwargs))
        with torch.no_grad(), self._precision.autocast():
            output = self.module(*args, **kwargs)
        return map_tensors(lambda t: t.to(self._student_device), output)

    def train(self, mode: bool = True) -> "FrozenModel":
        return self

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)
