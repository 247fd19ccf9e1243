"""Twins: copies of a block with random weights, on which a cut can be tried without a trace.

The block's own weights will not do. They may be sharded, cut or still unread, and a layer that
starts at zero hides whatever goes wrong before it.
"""

import contextlib
import copy
import functools
import inspect
import types
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from stoke_like.model.alterations import hook_tables
from stoke_like.model.logit_chunks import saving_as_usual
from stoke_like.model.precompiled import is_compile_wrapper
from stoke_like.runtime.randomness import random_state, set_random_state

#: The largest relative difference that is rounding, also in TF32. Wrong cuts are off by far more.
TOLERANCE = 5e-3
#: Each layer of a block, with its twin.
Twins = dict[nn.Module, nn.Module]
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout)
# How many objects deep an attribute is copied, so that a twin writes to no cache of the block's.
_DEPTH = 3


class Blueprint:
    """A block's layers as they are now, without their weights and the script's hooks."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        # A TorchScript module keeps its state in C++, where only its own methods can copy it.
        self._scripts = {m: copy.deepcopy(m) for m in block.modules() if _is_script(m)}
        self._layers = {m: (type(m), _attributes(m)) for m in block.modules() if not _is_script(m)}
        # Ties are undone, so that each use of a parameter has a gradient of its own to compare.
        self._forms = {
            layer: {
                key: None if p is None else (p.shape, p.dtype, p.requires_grad)
                for key, p in layer._parameters.items()
            }
            for layer in self._layers
        }

    def twin(self, device: torch.device) -> nn.Module:
        """A new twin of the block in evaluation mode, in which all that can be is trainable."""
        twin = self.build(device)[self._block].eval()
        for parameter in twin.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        return twin

    def build(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Twins:
        """New twins. Their weights are the same at each call and on each rank."""
        generator = torch.Generator().manual_seed(0)

        def parameter(key: str, shape: torch.Size, own: torch.dtype, trains: bool) -> nn.Parameter:
            values = _random_weights(shape, key.endswith("weight"), generator)
            values = values.to(dtype) if own.is_floating_point else values.abs().to(own)
            return nn.Parameter(values.to(device), trains)

        scripts = {layer: copy.deepcopy(m).to(device, dtype) for layer, m in self._scripts.items()}
        twins = self.layers(scripts)
        for layer, forms in self._forms.items():
            own = vars(twins[layer])
            own["_parameters"] = {k: f and parameter(k, *f) for k, f in forms.items()}
            own["_buffers"] = {k: _copied(b, device, dtype) for k, b in layer._buffers.items()}
        return twins

    def layers(self, made: Mapping[Any, Any]) -> Twins:
        """New twins without parameters and buffers. `made` has those of scripts and parameters."""
        twins: Twins = {layer: object.__new__(kind) for layer, (kind, _) in self._layers.items()}
        twins |= made
        for layer, (_, attributes) in self._layers.items():
            own = vars(twins[layer])
            own.update(_rebound(attributes, twins, _DEPTH), training=layer.training)
            if is_compile_wrapper(layer):
                own["forward"] = twins[layer.get_submodule("_orig_mod")]
        return twins


def _is_script(layer: nn.Module) -> bool:
    return isinstance(layer, torch.jit.ScriptModule)


def _attributes(layer: nn.Module) -> dict[str, Any]:
    own: dict[str, Any] = vars(layer) | {name: OrderedDict() for name, _ in hook_tables(layer)}
    own |= {"_parameters": {}, "_buffers": {}, "_compiled_call_impl": None}
    # By these, weight norm and pruning compute a layer's weight.
    for key, hook in layer._forward_pre_hooks.items():
        if type(hook).__module__.startswith("torch.nn.utils."):
            own["_forward_pre_hooks"][key] = hook
    if own.get("gradient_checkpointing") is True:
        own["gradient_checkpointing"] = False
    if forward := own.pop("forward", None):
        # What wraps a forward, such as another cut or a compiler, belongs to the original.
        inner = inspect.unwrap(forward, stop=inspect.ismethod)
        if inspect.isroutine(inner) or isinstance(inner, functools.partial):
            own["forward"] = inner
    return own


def _random_weights(shape: torch.Size, is_weight: bool, generator: torch.Generator) -> Tensor:
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    if values.ndim < 2 or not values.numel():
        return values.mul_(0.3).add_(float(is_weight))
    # With rows of one size, a statistic of half the features would be close to that of all.
    sizes = torch.linspace(0.5, 1.5, len(values), device="cpu") / values[0].numel() ** 0.5
    return values.mul_(sizes.view(-1, *[1] * (values.ndim - 1)))


def _copied(buffer: Tensor | None, device: torch.device, dtype: torch.dtype) -> Tensor | None:
    if buffer is None:
        return None
    values = torch.ones_like(buffer, device=device) if buffer.is_meta else buffer.detach()
    return values.to(device, dtype if buffer.is_floating_point() else buffer.dtype, copy=True)


def _rebound(value: Any, twins: Twins, depth: int = 0) -> Any:
    """An attribute for a twin, in which whatever leads to a layer leads to that layer's twin."""
    if isinstance(value, (nn.Module, nn.Parameter)):
        return twins.get(cast(nn.Module, value), value)
    if type(value) is Tensor:
        return value.detach().clone()
    if type(value) in (list, tuple, set):
        return type(value)(_rebound(item, twins, depth) for item in value)
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _rebound(item, twins, depth)) for key, item in value.items())
    if depth and not (callable(value) or isinstance(value, Tensor)) and hasattr(value, "__dict__"):
        with contextlib.suppress(TypeError):  # It cannot be copied, as a Python module cannot.
            if (made := copy.copy(value)) is not value:
                vars(made).update(_rebound(vars(value), twins, depth - 1))
                return made
    if inspect.ismethod(value):
        return types.MethodType(value.__func__, _rebound(value.__self__, twins))
    if type(value) is functools.partial:
        function, args, keywords = _rebound((value.func, value.args, value.keywords), twins)
        return functools.partial(function, *args, **keywords)
    if inspect.isfunction(value) and value.__closure__:
        cells = tuple(_rebound_cell(cell, twins) for cell in value.__closure__)
        code, names = value.__code__, value.__globals__
        closure = types.FunctionType(code, names, None, value.__defaults__, cells)
        closure.__kwdefaults__ = value.__kwdefaults__
        return closure
    return value


def _rebound_cell(cell: types.CellType, twins: Twins) -> types.CellType:
    with contextlib.suppress(ValueError):  # The cell is empty.
        if isinstance(cell.cell_contents, (nn.Module, nn.Parameter, types.MethodType)):
            return types.CellType(_rebound(cell.cell_contents, twins))
    return cell


@contextlib.contextmanager
def apart_from_the_run(device: torch.device) -> Iterator[None]:
    """A context for twins in the midst of a forward, in which autograd is on and nothing else.

    Autocast, torch's modes and a checkpoint's hooks are off, and the random streams are put back.
    """
    state = random_state(device)
    with contextlib.ExitStack() as stack:
        stack.callback(set_random_state, state, device)
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(_pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(saving_as_usual())
        yield


class WithoutDropout(TorchFunctionMode):
    """Switches dropout off, and leaves the rest of a layer's training mode as it is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)


def differences(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """How far each tensor is from the expected one, relative to that one's size.

    A gradient that is zero but for rounding, as a key's bias has, is measured against the others.
    """
    sizes = {name: _size(_finite(tensor)) for name, tensor in expected.items()}
    floor = 1e-2 * sorted(sizes.values())[len(sizes) // 2] + 1e-12 if sizes else 1.0
    gaps = dict.fromkeys(expected, float("inf"))
    for name, tensor in expected.items():
        if name in found and found[name].shape == tensor.shape:
            gaps[name] = _size(_finite(found[name]) - _finite(tensor)) / max(sizes[name], floor)
    return gaps


def worst_difference(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor]
) -> tuple[str, float]:
    """The name of the tensor that is the furthest from the expected one, and how far."""
    return max(differences(found, expected).items(), key=lambda pair: pair[1], default=("", 0.0))


def _finite(tensor: Tensor) -> Tensor:
    """Masks that blocks pass on hold infinities, or the lowest number that there is."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.detach().float().nan_to_num(0.0).clamp_(-1e9, 1e9)


def _size(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / float(max(tensor.numel(), 1) ** 0.5)
