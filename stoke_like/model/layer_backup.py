"""A backup of all that a model's own load code may change, apart from its parameters."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.model.state_keys import is_flat

_OF_TORCH = vars(nn.Module()).keys() - {"_buffers", "_non_persistent_buffers_set", "training"}
_CONTAINERS = (dict, list, set)


class LayerBackup:
    """The layers' attributes, with the contents of their containers, buffers and extra state."""

    def __init__(self, module: nn.Module) -> None:
        self._attributes = [(layer, dict(vars(layer))) for layer in module.modules()]
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._extra_states = []
        for layer, attributes in self._attributes:
            for name, value in attributes.items():
                if name not in _OF_TORCH and name not in layer._parameters:
                    self._remember(value)
            self._remember([buffer for _, buffer in layer._buffers.items()])
            if type(layer).set_extra_state is not nn.Module.set_extra_state:
                # A layer may have none to give before its first load.
                with contextlib.suppress(Exception):
                    self._extra_states.append((layer, copy.deepcopy(layer.get_extra_state())))

    def _remember(self, value: Any) -> None:
        if type(value) is Tensor and id(value) not in self._tensors and not value.is_meta:
            self._tensors[id(value)] = value, value.data, value.detach().to("cpu", copy=True)
        elif isinstance(value, _CONTAINERS) and id(value) not in self._containers:
            items = list(value.values() if isinstance(value, dict) else value)
            self._containers[id(value)] = value, dict(value) if isinstance(value, dict) else items
            for item in items:
                self._remember(item)

    @torch.no_grad()
    def restore(self) -> None:
        """Make the layers as they were. Each object stays the one it was."""
        for layer, state in self._extra_states:
            layer.set_extra_state(state)
        for layer, attributes in self._attributes:
            vars(layer).clear()
            vars(layer).update(attributes)
        for container, content in self._containers.values():
            # A mapping of a library's may refuse all changes.
            with contextlib.suppress(Exception):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, memory, values in self._tensors.values():
            if tensor.layout != torch.strided or tensor.is_quantized:
                tensor.copy_(values)
                continue
            tensor.data = memory
            # An expanded tensor takes no write, so it has had none.
            if is_flat(memory):
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(values)
