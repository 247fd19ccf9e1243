"""Giving every rank rank 0's initial weights, on its own device."""

from collections.abc import Container, Iterable

import torch
from torch import Tensor, nn

from stoke_like.model.meta import MetaValues
from stoke_like.model.state_keys import is_flat
from stoke_like.parallel.communicator import Communicator


class InitialWeights:
    """Moves parameters to the device, or makes them if they are on meta, with rank 0's values.

    A sharding backend asks for a few at a time and shards them before the next, so that no rank
    holds the whole model. `widen` has the ids of the parameters that become fp32.
    """

    def __init__(
        self,
        module: nn.Module,
        communicator: Communicator,
        *,
        widen: Container[int],
        contiguous: bool,
    ) -> None:
        self._contiguous = contiguous
        self._module = module
        self._communicator = communicator
        self._widen = widen
        self._waiting = {id(parameter): name for name, parameter in module.named_parameters()}
        self._meta: MetaValues | None = None
        if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            seed = communicator.broadcast(int(torch.randint(2**62, (), device="cpu")))
            self._meta = MetaValues(module, seed)
        self._place_buffers()

    def place(self, parameters: Iterable[nn.Parameter]) -> None:
        """Make these real and ready. Each stays the object it is, so ties and references hold."""
        given = []
        for parameter in parameters:
            name = self._waiting.pop(id(parameter), None)
            if name is None:
                continue
            value = self._on_device(name, parameter.data)
            if id(parameter) in self._widen:
                value = value.float()
            if self._contiguous:
                value = value.contiguous()
            parameter.grad = None
            if parameter.is_meta:
                real = nn.Parameter(value, parameter.requires_grad)
                vars(real).update(vars(parameter))
                torch.utils.swap_tensors(parameter, real)
            else:
                parameter.data = value
                given.append(parameter)
        self._communicator.copy_from_main(given)

    def place_all(self) -> None:
        """Place all parameters that are left."""
        self.place(self._module.parameters())
        # Nothing is left to move, but recurrent layers repack their weights here.
        self._module.to(self._communicator.device)

    def _place_buffers(self) -> None:
        placed: dict[Tensor, Tensor] = {}
        # A TorchScript module has no `get_submodule`.
        layers = dict(self._module.named_modules(remove_duplicate=False))
        for name, buffer in list(self._module.named_buffers(remove_duplicate=False)):
            if buffer not in placed:
                placed[buffer] = self._on_device(name, buffer)
            layer, _, attribute = name.rpartition(".")
            setattr(layers[layer], attribute, placed[buffer])
        self._communicator.copy_from_main(list(filter(is_flat, placed.values())))

    def _on_device(self, name: str, tensor: Tensor) -> Tensor:
        value = self._meta.take(name) if self._meta and tensor.is_meta else tensor
        return value.to(self._communicator.device)
