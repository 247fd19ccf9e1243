"""Fairscale's OSS, which gives each whole parameter to one rank's optimizer, and sharded DDP."""

import attrs
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import oss
from torch.optim import Optimizer

from stoke_like.backends.base import Setup
from stoke_like.backends.ddp import DDP, ParametersOnlyModule
from stoke_like.backends.fairscale import internals
from stoke_like.backends.ordered_reducer import OrderedReducer
from stoke_like.backends.parameter_types import ParameterTypes
from stoke_like.backends.replicated import Replicated
from stoke_like.parallel.shards import Shard
from stoke_like.runtime.patching import replaced
from stoke_like.training.optimizer_probe import OptimizerSharding
from stoke_like.training.reducer import BackwardCall


class _ShardedOptimizer(Replicated):
    """What both backends share: each rank steps the parameters it owns, and broadcasts them."""

    optimizer_sharding = OptimizerSharding.BY_PARAMETER
    parameter_types = ParameterTypes.ONE_REAL_TYPE
    sparse_gradients = keeps_strides = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._require_fp32(self.table.trainable)
        # It wants to build the inner optimizer. The user's replaces that in `wrap_optimizer`.
        self.oss = oss.OSS(
            self.leaves,
            optim=lambda groups: Optimizer(groups, {}),
            group=self.communicator.group,
            **attrs.asdict(self.status.oss_config),
        )
        self._rounds_weights = self.status.oss_config.broadcast_fp16
        owned = {id(p) for p in self.oss.partition_parameters()[self.oss.rank][0]["params"]}
        self._owned = [id(leaf) in owned for leaf in self.leaves]
        for entry, mine in zip(self.table.trainable, self._owned, strict=True):
            entry.aliased_by_backend = not self.status.oss_config.broadcast_fp16
            if not mine:
                entry.shard = Shard.nothing(entry.parameter)

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        internals.share_groups(self.oss, optimizer)
        sharded: Optimizer = self.oss
        return sharded

    def copy_masters_to_model(self) -> None:
        # In 16 bits it would round the masters too, and move them to new memory.
        with replaced(self.oss, "broadcast_fp16", False):
            internals.broadcast_parameters(self.oss)


class OSS(_ShardedOptimizer, DDP):
    """Fairscale's sharded optimizer, with gradients that torch's DDP reduces."""


class ShardedDDP(_ShardedOptimizer):
    """Fairscale's sharded DDP, which sends each gradient only to its parameter's owner."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config = self.status.sddp_config
        self.shares_buffers = config.broadcast_buffers
        options = attrs.asdict(config) | ({"reduce_buffer_size": 0} if config.reduce_fp16 else {})
        self.sddp = ShardedDataParallel(
            ParametersOnlyModule(self.module, self.leaves),
            self.oss,
            self.communicator.group,
            **options,
        )
        self._reducers = internals.ShardedReducers(self.sddp, self.leaves)
        self._order = OrderedReducer(
            self.leaves, self._reducers.send, self.tracker, self.communicator
        )
        self.tracker.on_arrival(self._order.advance)
        self.undo.callback(super().clear_gradients)

    def backward(self, call: BackwardCall) -> None:
        reduces = call.closes_window or not self.status.ddp_config.no_sync
        super().backward(call._replace(closes_window=reduces))

    def _backward_and_reduce(self, call: BackwardCall) -> None:
        self._reducers.begin()
        self._order.begin(overlap=True)
        self._run_backward(call)
        self._finish()

    def _reduce(self) -> None:
        self._reducers.begin()
        self._finish()

    def _finish(self) -> None:
        self._order.finish()
        self._reducers.wait()

    def shows_mean_gradients(self) -> bool:
        return False

    def _reopen(self) -> None:
        """Turn the owner's mean back into a sum, which the next reduction will divide again."""
        for leaf, mine in zip(self.leaves, self._owned, strict=True):
            if leaf.grad is not None and mine:
                leaf.grad *= self.communicator.size
            elif leaf.grad is not None:
                leaf.grad.zero_()

    def clear_gradients(self) -> None:
        self._reduced = False
        self._reducers.clear()
