"""Why a backend or checkpointing cannot be chosen: it would be refused, or change the result."""

import warnings
from collections.abc import Collection

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.optim import Optimizer

from stoke_like.backends import backend_class
from stoke_like.backends.deepspeed.library import deepspeed_for
from stoke_like.backends.fsdp2.units import check_types, choose_units
from stoke_like.configs import FairscaleFSDPConfig
from stoke_like.errors import StokeError, StokeWarning
from stoke_like.model.blocks import repeated_blocks
from stoke_like.parallel.communicator import Communicator
from stoke_like.status import StokeStatus
from stoke_like.training.combined_optimizer import members_of
from stoke_like.training.optimizer_binding import Divider
from stoke_like.training.optimizer_probe import OptimizerSharding, needs_of

#: The packages whose hooks are made to run under checkpointing.
_HARMLESS_HOOKS = ("torch.nn.utils.", "transformers.", "peft.")


def by_settings(status: StokeStatus, usual: StokeStatus) -> str | None:
    """Why the configs rule out this backend, where `usual` is the one that the ranks have met by.

    A backend ignores the others' configs, so a change of backend could drop what one of them asks
    for, or bring in what another asks for.
    """
    if status.backend == usual.backend:
        return None
    if status.is_distributed_horovod:
        return "It has buffers that the estimate cannot see, so it is left to horovodrun."
    ours, theirs = _meaning(status), _meaning(usual)
    changed = [name for name in ours if ours[name] != theirs[name]]
    return f"The configs give it another {changed[0]} than {usual.backend}." if changed else None


def _meaning(status: StokeStatus) -> dict[str, object]:
    """What the active configs say about a run, apart from its speed and memory."""
    buffers = {
        "ddp": status.ddp_config.broadcast_buffers,
        "fairscale-oss": status.ddp_config.broadcast_buffers,
        "fairscale-sddp": status.sddp_config.broadcast_buffers,
    }
    wire = status.deepspeed_config.extra.get("communication_data_type", "fp32")
    quantizes = any(
        "quantized" in key and value
        for key, value in status.deepspeed_config.zero_optimization.extra.items()
    )
    inexact = (
        (status.oss and status.oss_config.broadcast_fp16)
        or (status.sharded and status.sddp_config.reduce_fp16)
        or (status.fully_sharded and _divides_by_hand(status.fsdp_config))
        or (status.is_distributed_deepspeed and (wire != "fp32" or quantizes))
    )
    is_alone = status.ranks.world_size == 1
    return {
        "GPU": status.device_index if status.gpu else None,
        "process group": is_alone or status.process_group_backend,
        "batch norm": is_alone or status.sync_batch_norm,
        "sharing of buffers": is_alone or buffers.get(status.backend, True),
        "rounding or averaging": inexact,
    }


def _divides_by_hand(config: FairscaleFSDPConfig) -> bool:
    return bool(config.gradient_predivide_factor or config.gradient_postdivide_factor)


def by_objects(
    status: StokeStatus, module: nn.Module, optimizer: Optimizer, world: Communicator
) -> str | None:
    """Why this backend would refuse the model or the optimizer. It changes neither.

    This imports the backend's library, so it is asked only of one that is about to be chosen.
    """
    try:
        backend = backend_class(status.backend)
        backend.check_module(module, status)
        _check_layers(status, module)
        _check_optimizer(status, optimizer, backend.optimizer_sharding, world)
        if status.is_distributed_deepspeed:
            with deepspeed_for(world):
                pass
    except (StokeError, StokeWarning) as error:
        return str(error)
    except (ImportError, OSError) as error:
        return f"Its library cannot be imported: {error}."
    return None


def _check_layers(status: StokeStatus, module: nn.Module) -> None:
    """Refuse what the backends that gather layers one by one would find only later."""
    gathered = set(module.modules())
    if status.backend == "fsdp2":
        with warnings.catch_warnings(action="ignore", category=StokeWarning):
            check_types(module, units := choose_units(module, status.fsdp2_config))
        gathered = set(units.values())
    guesses_units = {
        "fsdp2": status.fsdp2_config.wrap is None,
        "deepspeed-zero3": status.deepspeed_config.zero_optimization.leaf_module is None,
    }
    for name, layer in module.named_modules() if guesses_units.get(status.backend) else ():
        routes = name.rpartition(".")[2] == "experts" and not gathered.isdisjoint(layer.children())
        routes &= isinstance(layer, nn.ModuleList | nn.ModuleDict)
        if routes or isinstance(layer, nn.AdaptiveLogSoftmaxWithLoss) or _drops_layers(layer):
            raise StokeError(
                f"{repr(name) if name else 'The model'} runs other layers on each rank, which "
                f"{status.backend} would gather one by one."
            )


def _drops_layers(layer: nn.Module) -> bool:
    config = getattr(layer, "config", None)
    settings = vars(layer) | getattr(config, "__dict__", {})
    return any(
        key.endswith("layerdrop") and isinstance(rate, float) and rate > 0
        for key, rate in settings.items()
    )


def _check_optimizer(
    status: StokeStatus, optimizer: Optimizer, sharding: OptimizerSharding, world: Communicator
) -> None:
    if status.tensor_parallel > 1:
        return  # The cut divides the optimizer on every backend, and the set-up says if it cannot.
    for member in members_of(optimizer):
        # The warning says that the trials could not tell.
        with warnings.catch_warnings(action="error", category=StokeWarning):
            needs = needs_of(member, sharding, Divider(status.backend), world.device)
        if needs.steps_frozen:
            raise StokeError(
                f"{type(member).__name__} also steps frozen parameters, of which "
                f"{status.backend} gives a rank only a flat part."
            )


def against_checkpointing(module: nn.Module, written_buffers: Collection[str]) -> str | None:
    """Why running the repeated blocks twice would not do, given the buffers that a forward writes.

    Checkpointing keeps its second pass out of the statistics of norm layers, and of no others.
    """
    blocks = repeated_blocks(module)
    if not blocks:
        return "The model has no repeated blocks."
    inside = {layer for block in blocks.values() for layer in block.modules()}
    for name in written_buffers:
        layer = module.get_submodule(name.rpartition(".")[0])
        if layer in inside and not isinstance(layer, _NormBase):
            return changed_twice(repr(name))
    if (hooked := hooked_layer(module, inside)) is not None:
        return f"{hooked!r} has a forward hook, which a recomputation would call a second time."
    return None


def changed_twice(what: str) -> str:
    """The reason against checkpointing a block that changes `what`."""
    return f"The forward changes {what}, which a recomputation would do a second time."


def hooked_layer(module: nn.Module, among: Collection[nn.Module]) -> str | None:
    """The name of one of these layers with a forward hook of the script's, which no trace calls."""
    for name, layer in module.named_modules():
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
        homes = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
        if layer in among and not all(home.startswith(_HARMLESS_HOOKS) for home in homes):
            return str(name)
    return None


def batch_norm_in(module: nn.Module) -> str | None:
    """The name of a layer whose result depends on which samples share a micro-batch, if any."""
    layers = module.named_modules()
    return next((name for name, layer in layers if isinstance(layer, _BatchNorm)), None)
