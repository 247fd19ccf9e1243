"""The ranks of a run, arranged in named axes. No other module makes a process group.

Code that communicates takes the axis that it means, such as `mesh.data`, and not "all ranks".
Under plain data parallelism most axes are one and the same object, so they cost nothing.
"""

import sys
from typing import NamedTuple

import attrs
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from stoke_like.parallel.communicator import Communicator, transport_timeout
from stoke_like.runtime.open_files import allow_sockets


class Axis(NamedTuple):
    """A way of grouping the ranks: `size` ranks to a group, with their numbers `stride` apart."""

    size: int
    stride: int

    def groups(self, world_size: int) -> list[list[int]]:
        """The ranks of each group."""
        span = self.size * self.stride
        return [
            list(range(first, block + span, self.stride))
            for block in range(0, world_size, span)
            for first in range(block, block + self.stride)
        ]


@attrs.frozen
class MeshShape:
    """The sizes of a mesh's axes. This is arithmetic only; `Mesh` says what each axis is for.

    Neighbouring ranks cut a layer's matrices among them, since they talk the most. The ranks that
    then hold the same piece are divided in two independent ways: into `context` and `data` by what
    they read, and into `shard` and `replicate` by what they store.
    """

    world_size: int
    shard: int = 1
    context: int = 1
    tensor: int = 1

    def __attrs_post_init__(self) -> None:
        if any(self.world_size % (self.tensor * size) for size in (self.shard, self.context)):
            raise ValueError(f"The axes of {self} do not divide its ranks.")

    def axis(self, name: str) -> Axis:
        """The axis that `Mesh` has under this name."""
        others = self.world_size // self.tensor
        return {
            "tensor": Axis(self.tensor, 1),
            "gradient": Axis(others, self.tensor),
            "context": Axis(self.context, self.tensor),
            "data": Axis(others // self.context, self.tensor * self.context),
            "batch": Axis(self.tensor * self.context, 1),
            "model": Axis(self.tensor * self.shard, 1),
            "shard": Axis(self.shard, self.tensor),
            "replicate": Axis(others // self.shard, self.tensor * self.shard),
        }[name]


class Mesh:
    """This rank's communicator on each axis. All ranks construct it, and call it, together."""

    def __init__(self, world: Communicator, shape: MeshShape) -> None:
        self.shape = shape
        self.device = world.device
        #: All ranks: for agreeing on settings, for checkpoints, and for the update's message.
        self.world = world
        self._made: dict[Axis, Communicator] = {}
        # The groups that were made here, which `close` ends.
        self._groups: list[dist.ProcessGroup] = []
        #: Ranks with different samples: loaders, seeds, `gather` and the window's weights.
        self.data = self._communicator("data")
        #: Ranks whose gradients the backend averages.
        self.gradient = self._communicator("gradient")
        #: Ranks whose shards together make one copy of what the backend sees.
        self.shard = self._communicator("shard")
        #: Ranks that hold the same shard.
        self.replicate = self._communicator("replicate")
        #: Ranks that share each sequence of one batch.
        self.context = self._communicator("context")
        #: Ranks that share each matrix of a layer.
        self.tensor = self._communicator("tensor")
        #: Ranks that get the same batch: `tensor` and `context` together.
        self.batch = self._communicator("batch")
        #: Ranks whose masters together make the uncut model: `tensor` and `shard` together.
        self.model = self._communicator("model")

    def device_mesh(self) -> DeviceMesh:
        """The `gradient` ranks as torch's mesh. Its last dimension is `shard`."""
        if self.shard is self.gradient and self.shard.group is not None:
            names = None if self.shard is self.world else (_dimension("shard", self.shard.group),)
            return DeviceMesh.from_group(self.shard.group, self.device.type, mesh_dim_names=names)
        groups = [self.replicate.group or self._new_group("replicate")]
        groups += [self.shard.group or self._new_group("shard")]
        ranks = torch.arange(self.world.size, device="cpu").view(-1, self.shape.tensor)
        ours = ranks[:, self.tensor.rank].reshape(-1, self.shape.shard)
        both = _dimension("replicate", groups[0]), _dimension("shard", groups[1])
        return DeviceMesh.from_group(groups, self.device.type, ours, mesh_dim_names=both)

    def second_data_group(self) -> dist.ProcessGroup:
        """The `data` ranks again, for messages that must not queue behind the gradients."""
        # They are on the device, so beside NCCL they need no Gloo with its socket for each rank.
        return self._new_group("data", "nccl" if self.world.uses_nccl else None)

    def world_for_a_thread(self) -> Communicator:
        """All ranks again, for host messages that run beside those of the main thread.

        They need sockets of their own: when one wait times out, Gloo closes all of its group's.
        """
        if self.world.size == 1:
            return Communicator.alone(self.device)
        group = new_host_group(self.world.timeout)
        self._groups.append(group)
        return Communicator(self.device, group, group)

    def close(self) -> None:
        """Destroy the groups that were made here."""
        groups, self._groups = self._groups, []
        # NCCL's destroy waits for the other ranks, which a rank that fails alone must not.
        if sys.exception() is None or not self.world.uses_nccl:
            for group in groups:
                if group in dist.distributed_c10d._world.pg_map:
                    dist.destroy_process_group(group)

    def _communicator(self, name: str) -> Communicator:
        axis = self.shape.axis(name)
        if axis.size == self.world.size:
            return self.world
        # A library takes no group to mean all ranks, so the backend's axis always has one.
        if axis.size == 1 and name != "gradient":
            return Communicator.alone(self.device)
        if axis not in self._made:
            group = self._new_group(name)
            host_group = group if carries_host_tensors(group) else self._new_group(name, "gloo")
            self._made[axis] = self.world.on_groups(group, host_group)
        return self._made[axis]

    def _new_group(self, name: str, transport: str | None = None) -> dist.ProcessGroup:
        if transport != "nccl":
            allow_sockets(self.shape.axis(name).size - 1)
        group: dist.ProcessGroup
        group, _ = dist.new_subgroups_by_enumeration(
            self.shape.axis(name).groups(self.world.size),
            transport_timeout(self.world.timeout),
            transport,
        )
        self._groups.append(group)
        return group


def _dimension(axis: str, group: dist.ProcessGroup) -> str:
    """A dimension's name in torch's mesh, which tells it from one of the same ranks.

    DTensor caches its results by the mesh's ranks and names. So it would hand a later run the mesh
    of an earlier one, whose groups are destroyed.
    """
    return f"{axis}_{group.group_name}"


def carries_host_tensors(group: dist.ProcessGroup | None) -> bool:
    """Whether a group takes CPU tensors, which one that a script has made for NCCL does not."""
    return "cpu:" in dist.get_backend_config(group)


def new_host_group(timeout: float) -> dist.ProcessGroup:
    """A new Gloo group of all ranks."""
    allow_sockets(dist.get_world_size() - 1)
    group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=transport_timeout(timeout))
    return group
