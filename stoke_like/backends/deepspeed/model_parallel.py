"""The mesh in the terms that DeepSpeed has from Megatron."""

import torch.distributed as dist

from stoke_like.parallel.mesh import Mesh


class ModelParallelUnit:
    """DeepSpeed's `mpu`. ZeRO runs on its data-parallel group, which is our `gradient` axis.

    The engine uses the model-parallel group only to agree on an overflow.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._data, self._model = mesh.gradient, mesh.tensor

    def get_data_parallel_group(self) -> dist.ProcessGroup | None:
        """The process group of the `gradient` axis."""
        return self._data.group

    def get_data_parallel_rank(self) -> int:
        """This rank's place on the `gradient` axis."""
        return self._data.rank

    def get_data_parallel_world_size(self) -> int:
        """The size of the `gradient` axis."""
        return self._data.size

    def get_model_parallel_group(self) -> dist.ProcessGroup | None:
        """The process group of the `tensor` axis."""
        return self._model.group

    def get_model_parallel_rank(self) -> int:
        """This rank's place on the `tensor` axis."""
        return self._model.rank

    def get_model_parallel_world_size(self) -> int:
        """The size of the `tensor` axis."""
        return self._model.size
