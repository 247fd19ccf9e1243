"""The question for the memory estimate, as a request that leaves nothing open puts it."""

from typing import Any

from stoke_like.configs import DDPConfig, FairscaleFSDPConfig, FSDP2Config, TensorParallelConfig
from stoke_like.configs.fields import is_default
from stoke_like.memory.candidate import Candidate
from stoke_like.validation.resolution import Resolution


def candidate_for(resolution: Resolution) -> Candidate:
    """All that the memory of this run depends on. Only the active configs count."""
    plan = resolution.config(TensorParallelConfig).plan
    return Candidate(
        backend=resolution.backend.name,
        ranks=resolution.world_size,
        precision=resolution.precision.name,
        batch_size=resolution.batch_size,
        grad_accum=resolution.grad_accum,
        checkpointing=resolution.request.activation_checkpointing,
        chunked_loss=resolution.request.chunked_loss,
        tensor=resolution.tensor_parallel,
        context=resolution.context_parallel,
        tensor_plan=None if plan is None else tuple(plan.items()),
        offload=_offload(resolution) if resolution.gpu else "nothing",
        **_from_config(resolution),
    )


def _from_config(resolution: Resolution) -> dict[str, Any]:
    backend, zero = resolution.backend, resolution.zero
    if backend.name == "fsdp2":
        config = resolution.config(FSDP2Config)
        names = ("keep", "wrap", "reshard_after_forward", "shard_size")
        return {name: getattr(config, name) for name in names}
    if backend.name in ("ddp", "fairscale-oss"):
        return {"gradient_as_bucket_view": resolution.config(DDPConfig).gradient_as_bucket_view}
    if backend.library == "deepspeed" and not is_default(zero, "reduce_bucket_size"):
        return {"reduce_bucket_size": zero.reduce_bucket_size}
    return {}


def _offload(resolution: Resolution) -> Any:
    backend, zero = resolution.backend, resolution.zero
    if backend.library == "deepspeed":
        parameters, optimizer = (
            section is not None and section.device != "none"
            for section in (zero.offload_param, zero.offload_optimizer)
        )
        return "nothing" if not optimizer else "everything" if parameters else "optimizer"
    offloads = {
        "fsdp2": resolution.config(FSDP2Config).cpu_offload,
        "fairscale-fsdp": resolution.config(FairscaleFSDPConfig).move_params_to_cpu,
    }
    return "everything" if offloads.get(backend.name) else "nothing"
