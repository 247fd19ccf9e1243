"""Each library driven as its own documentation has it: AdamW, and clipping to a norm of 1."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

Weights = Callable[[], dict[str, Tensor]]
Driver = tuple[Callable[[Tensor, Tensor], None], Weights]
ADAMW = {"lr": 1e-4, "eps": 1e-5}


def _loop(model: Any, optimizer: Any, clip: Callable[[], object], zero: Any = None) -> Any:
    def update(x: Tensor, y: Tensor) -> None:
        F.cross_entropy(model(x), y).backward()
        clip()
        optimizer.step()
        (zero or optimizer.zero_grad)()

    return update


def _clip(model: nn.Module) -> Callable[[], object]:
    return lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def ddp(model: Any, _: Any) -> Driver:
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    return _loop(wrapped, optimizer, _clip(model)), model.state_dict


def fsdp2(model: Any, _: Any) -> Driver:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(model.head.weight.device.type, (dist.get_world_size(),))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    update = _loop(model, optimizer, _clip(model))
    return update, lambda: {key: value.full_tensor() for key, value in model.state_dict().items()}


def deepspeed_zero(model: Any, settings: dict[str, Any]) -> Driver:
    import deepspeed

    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), **ADAMW),
        config=settings | {"gradient_clipping": 1.0, "managed_gradient_accumulation": True},
    )

    def update(x: Tensor, y: Tensor) -> None:
        engine.backward(F.cross_entropy(engine(x), y))
        engine.step()

    def weights() -> dict[str, Tensor]:
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return {key: value.clone() for key, value in model.state_dict().items()}

    return update, weights


def fairscale_oss(model: Any, _: Any) -> Driver:
    from fairscale.optim import OSS

    optimizer = OSS(model.parameters(), torch.optim.AdamW, **ADAMW)
    wrapped = nn.parallel.DistributedDataParallel(model)
    update = _loop(wrapped, optimizer, lambda: optimizer.clip_grad_norm(1.0))
    return update, model.state_dict


def fairscale_sddp(model: Any, _: Any) -> Driver:
    from fairscale.nn import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(model.parameters(), torch.optim.AdamW, **ADAMW)
    wrapped = ShardedDataParallel(model, optimizer)
    update = _loop(
        wrapped, optimizer, lambda: optimizer.clip_grad_norm(1.0), lambda: wrapped.zero_grad(True)
    )
    return update, model.state_dict


def fairscale_fsdp(model: Any, _: Any) -> Driver:
    from fairscale.nn import FullyShardedDataParallel

    from stoke_like.backends.fairscale.on_cpu import run_on_cpu

    device, world = model.head.weight.device, dist.group.WORLD
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    wrapped = FullyShardedDataParallel(model, world, world, compute_device=device)
    if device.type == "cpu":
        run_on_cpu(wrapped)
    optimizer = torch.optim.AdamW(wrapped.parameters(), **ADAMW)
    (flat,) = wrapped.parameters()

    def clip() -> None:
        # Its own clipping calls .cuda().
        square = flat.grad.norm().square()
        dist.all_reduce(square)
        flat.grad.mul_((1 / (square.sqrt() + 1e-6)).clamp(max=1))

    def weights() -> dict[str, Tensor]:
        # So does its own gathering.
        shards = [torch.empty_like(flat) for _ in range(dist.get_world_size())]
        dist.all_gather(shards, flat.detach())
        sizes = [shape.numel() for shape in shapes.values()]
        parts = torch.cat(shards)[: sum(sizes)].split(sizes)
        return {n: part.view(shape) for (n, shape), part in zip(shapes.items(), parts, strict=True)}

    return _loop(wrapped, optimizer, clip), weights


def horovod(model: Any, _: Any) -> Driver:
    import horovod.torch as hvd

    named = model.named_parameters()
    optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters(), **ADAMW), named)

    def update(x: Tensor, y: Tensor) -> None:
        F.cross_entropy(model(x), y).backward()
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with optimizer.skip_synchronize():
            optimizer.step()
        model.zero_grad()

    return update, model.state_dict


DRIVERS: dict[str, Callable[[Any, Any], Driver]] = {
    "ddp": ddp,
    "fsdp2": fsdp2,
    **{f"deepspeed-zero{stage}": deepspeed_zero for stage in range(4)},
    "fairscale-oss": fairscale_oss,
    "fairscale-sddp": fairscale_sddp,
    "fairscale-fsdp": fairscale_fsdp,
    "horovod": horovod,
}
