"""Initialize DTensors of many layouts on 3 differently seeded ranks, and save what each holds."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from stoke_like import init
from stoke_like.utils import count_parameters

INITIALIZERS = {
    "diagonal": lambda t: init.diagonal_(t, 2.0),
    "orthogonal": init.orthogonal_,
    "max_fan_normal": lambda t: init.max_fan_normal_(t, gain=3.0),
    "kaiming": lambda t: init.apply_(t, nn.init.kaiming_uniform_, mode="fan_out"),
    "rescale": lambda t: init.apply_(t, torch.Tensor.mul_, 0.5),
}
# Mesh shape, placements and tensor shape. No size divides by 3, and one leaves a rank no rows.
LAYOUTS = {
    "rows": ((3,), [Shard(0)], (7, 5)),
    "columns": ((3,), [Shard(1)], (4, 8)),
    "empty_shard": ((3,), [Shard(0)], (2, 5)),
    "convolution": ((3,), [Shard(0)], (4, 2, 3, 3)),
    "replicated": ((3,), [Replicate()], (7, 5)),
    "hybrid_sharded": ((1, 3), [Replicate(), Shard(0)], (7, 5)),
    "hybrid_replicated": ((3, 1), [Replicate(), Shard(0)], (7, 5)),
    "both_dimensions": ((1, 3), [Shard(0), Shard(1)], (7, 5)),
}


def start_values(shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    meshes = {shape: init_device_mesh("cpu", shape) for shape in [(3,), (1, 3), (3, 1)]}
    seen = {}
    for layout, (mesh_shape, placements, shape) in LAYOUTS.items():
        for name, initialize in INITIALIZERS.items():
            tensor = distribute_tensor(start_values(shape), meshes[mesh_shape], placements)
            parameter = nn.Parameter(tensor)
            torch.manual_seed(rank)
            assert initialize(parameter) is parameter
            seen[layout, name] = parameter.detach().full_tensor()

    # The other ranks do not take part, and so must not be waited for.
    if rank == 1:
        seen["alone"] = init.orthogonal_(torch.empty(3, 3))
    pair = DeviceMesh("cpu", [1, 2])
    tensor = distribute_tensor(torch.zeros(5, 3), pair, [Shard(0)])
    torch.manual_seed(rank)
    init.orthogonal_(tensor)
    if rank > 0:
        seen["pair"] = tensor.full_tensor()

    try:
        init.orthogonal_(distribute_tensor(torch.zeros(5), meshes[3,], [Shard(0)]))
    except ValueError as error:
        seen["error"] = str(error)

    layer = fully_shard(nn.Linear(5, 7, bias=False), mesh=meshes[3,])
    init.orthogonal_(layer.weight)
    seen["count"] = count_parameters(layer)
    seen["forward"] = layer(torch.eye(5)).detach()

    torch.save(seen, Path(sys.argv[1], f"{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
