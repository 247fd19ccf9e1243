"""Which run each layer belongs to, so that no two runs have their hooks on one model."""

import enum
import weakref

from torch import nn

from stoke_like.errors import StokeError
from stoke_like.facade.run import Run
from stoke_like.runtime.library_shards import flattened_by, is_dtensor


class _Left(enum.Enum):
    """What a run has made of a layer for good."""

    SHARDED = enum.auto()


# Only layers with parameters are here, and only once a run has taken them.
_owners: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Run] | _Left]"
_owners = weakref.WeakKeyDictionary()


def check_is_plain(module: nn.Module) -> None:
    """Refuse a model that is already sharded or wrapped, or that has no shapes yet."""
    for name, layer in module.named_modules():
        label = repr(name) if name else "The model"
        has_shards = any(is_dtensor(p) or flattened_by(p) for p in layer.parameters(False))
        if has_shards or _owners.get(layer) is _Left.SHARDED:
            raise StokeError(
                f"{label} is already sharded or cut, by an earlier Stoke or by hand. Pass a plain "
                f"model: build it anew, and load the earlier s.full_state_dict() into it."
            )
        if isinstance(layer, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            raise StokeError(f"{label} is wrapped in {type(layer).__name__}. Pass its `.module`.")
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise StokeError(f"Parameter {name!r} is lazy. Run one forward before Stoke(...).")
    for name, buffer in module.named_buffers():
        if nn.parameter.is_lazy(buffer):
            raise StokeError(f"Buffer {name!r} is lazy. Run one forward before Stoke(...).")


def take_over(run: Run) -> list[nn.Module]:
    """Give the model's layers to `run`, and return them.

    Wrapping a model again, as a notebook's cell does, closes the run that had it.
    """
    layers = [layer for layer in run.module.modules() if layer._parameters]
    for layer in layers:
        if earlier := _open_run_of(layer):
            earlier.close("its model, or a part of it, was given to another Stoke")
    _owners.update(dict.fromkeys(layers, weakref.ref(run)))
    return layers


def mark_sharded(layers: list[nn.Module]) -> None:
    """Record that these layers stay sharded, even after their run has closed."""
    _owners.update(dict.fromkeys(layers, _Left.SHARDED))


def is_trained(module: nn.Module) -> bool:
    """Whether a part of `module` belongs to an open Stoke, or was left sharded by one."""
    return any(
        _owners.get(layer) is _Left.SHARDED or _open_run_of(layer) for layer in module.modules()
    )


def _open_run_of(layer: nn.Module) -> Run | None:
    owner = _owners.get(layer)
    run = owner() if isinstance(owner, weakref.ref) else None
    return run if run is not None and run.why_closed is None else None
