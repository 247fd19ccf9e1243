"""The steps of `add_frozen(shard=True)`."""

import itertools
import weakref

import torch
from torch import nn

from stoke_like.errors import StokeError
from stoke_like.facade import ownership
from stoke_like.facade.run import Run
from stoke_like.model.frozen import DIFFERENT_MODELS, FrozenModel
from stoke_like.model.weights import InitialWeights
from stoke_like.weights.frozen_shards import FrozenShards, check_shardable

_numbers = itertools.count(1)


def add_sharded(
    run: Run, module: nn.Module, device: torch.device | str | int | None
) -> FrozenModel:
    """Freeze `module` and shard it over all ranks, which call this together."""
    world = run.mesh.world
    elsewhere = device is not None and torch.empty(0, device=device).device != world.device
    if elsewhere or getattr(module, "hf_device_map", None):
        raise StokeError(
            "shard=True puts a part of the model on each rank's own device. Leave out `device` "
            "and device_map, or shard=True."
        )
    _check_shares_nothing(run, module)
    check_shardable(module)
    frozen = FrozenModel(module, run.precision, world.device, None, move=False)
    with world.call("add_frozen(shard=True)"):
        tensors = (*module.named_parameters(), *module.named_buffers())
        forms = repr([(name, tensor.shape, tensor.dtype) for name, tensor in tensors])
        numbers, everyones = zip(*world.gather_objects((next(_numbers), forms)), strict=True)
        if len(set(everyones)) > 1:
            raise StokeError(DIFFERENT_MODELS)
        weights = InitialWeights(module, world, widen=(), contiguous=True)
        shards = FrozenShards(module, weights, world, f"sharded frozen model {numbers[0]}")
    ownership.mark_sharded([layer for layer in module.modules() if layer._parameters])
    # Weakly, so that a script which drops the model gets its memory back.
    run.undo.callback(_close, weakref.ref(shards))
    return frozen


def _check_shares_nothing(run: Run, module: nn.Module) -> None:
    """Sharding frees a parameter's memory, which the trained model would go on using."""
    trained = {id(p) for entry in run.table.values() for p in (entry.original, entry.parameter)}
    for name, parameter in module.named_parameters():
        if id(parameter) in trained:
            raise StokeError(
                f"{name!r} is also a parameter of the trained model, so it cannot be sharded as a "
                f"frozen one. Give the frozen model a copy of its own."
            )


def _close(reference: "weakref.ref[FrozenShards]") -> None:
    if (shards := reference()) is not None:
        shards.close()
