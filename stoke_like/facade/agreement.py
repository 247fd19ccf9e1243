"""Catching ranks that were started with different settings or models, or on the same GPU."""

import hashlib

import torch
from torch import nn
from torch.optim import Optimizer

from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.status import StokeStatus
from stoke_like.status.stoke_status import as_asked
from stoke_like.training.combined_optimizer import name_of
from stoke_like.validation import open_choices

_SETTINGS = (
    "backend",
    "precision",
    "gpu",
    "batch_size",
    "grad_accum",
    "grad_clip",
    "skip_nonfinite",
    "seed",
    "sync_batch_norm",
    "activation_checkpointing",
    "chunked_loss",
    "amp_config",
    "apex_config",
    "deepspeed_config",
    "horovod_config",
    "fsdp2_config",
    "oss_config",
    "sddp_config",
    "fsdp_config",
)


def check_agreement(
    communicator: Communicator, status: StokeStatus, module: nn.Module, optimizer: Optimizer
) -> None:
    """Refuse ranks whose settings, model or optimizer differ, and name the differences."""
    if communicator.size == 1:
        return
    facts = _facts(status, module, optimizer)
    digests = communicator.gather_objects(hashlib.sha256(repr(facts).encode()).digest())
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return
    first, second = (communicator.broadcast(facts, rank) for rank in (0, other))
    differences = [
        f"{key} is {first.get(key, 'absent')} on rank 0 and {second.get(key, 'absent')} on "
        f"rank {other}"
        for key in first | second
        if first.get(key) != second.get(key)
    ]
    raise StokeError(
        f"The ranks were started differently: "
        f"{'; '.join(differences[:5]) or 'their parameters are in different orders'}. Give every "
        f"rank the same model, optimizer and arguments."
    )


def check_own_gpu(communicator: Communicator, status: StokeStatus) -> None:
    """Refuse tasks of srun that share a GPU over NCCL.

    srun may show each task other GPUs under the same indices, so only their ids can tell.
    """
    if status.ranks.launcher != "slurm" or not communicator.uses_nccl:
        return
    own = getattr(torch.cuda.get_device_properties(communicator.device), "uuid", communicator.rank)
    first_user: dict[str, int] = {}
    for rank, gpu in enumerate(communicator.gather_objects(str(own))):
        if first_user.setdefault(gpu, rank) != rank:
            raise StokeError(
                f"Ranks {first_user[gpu]} and {rank} have the same GPU, which NCCL does not allow. "
                f"Give srun one GPU for each task, with --gpus-per-node or --gpus-per-task=1."
            )


def _facts(status: StokeStatus, module: nn.Module, optimizer: Optimizer) -> dict[str, str]:
    facts = {name: repr(getattr(status, name)) for name in _SETTINGS}
    facts['what is left to "auto"'] = open_choices.summary(as_asked(status))
    facts["the optimizer"] = name_of(optimizer)
    groups: dict[int, str] = {}
    for number, group in enumerate(optimizer.param_groups):
        groups |= {id(parameter): f" in group {number}" for parameter in group["params"]}
        for key, value in group.items():
            if isinstance(value, (int, float, tuple)):
                facts[f"{key} of optimizer group {number}"] = repr(value)
    for name, parameter in module.named_parameters():
        kind = "trainable" if parameter.requires_grad else "frozen"
        facts[f"parameter {name!r}"] = (
            f"{kind} {parameter.dtype} {tuple(parameter.shape)}{groups.get(id(parameter), '')}"
        )
    for name, buffer in module.named_buffers():
        facts[f"buffer {name!r}"] = f"{buffer.dtype} {tuple(buffer.shape)}"
    return facts
