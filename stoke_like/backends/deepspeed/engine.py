"""Driving DeepSpeed's engine, whatever the stage."""

import abc
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoke_like.backends.base import Backend, Setup
from stoke_like.backends.deepspeed import internals
from stoke_like.backends.deepspeed.library import deepspeed_for
from stoke_like.backends.deepspeed.model_parallel import ModelParallelUnit
from stoke_like.backends.deepspeed.settings import engine_settings
from stoke_like.backends.parameter_types import ParameterTypes
from stoke_like.configs import DeepspeedActivationCheckpointingConfig
from stoke_like.parallel.shards import Shard
from stoke_like.training.reducer import BackwardCall

_NO_CHECKPOINTING = DeepspeedActivationCheckpointingConfig()


class _StepCallbackOptimizer(Optimizer):
    """The optimizer that the engine knows. Its step is the moment when gradients are final.

    The user's optimizer runs there, on each parameter's part of the engine's flat partitions.
    Handed over itself, it would decay unused parameters and lose which state is whose.
    """

    def __init__(self, parameters: list[Tensor], on_step: Callable[[], None]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._on_step = on_step

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._on_step()

    # Or torch would run the hooks that a script has for all optimizers around this step too.
    step.hooked = True  # type: ignore[attr-defined]


class DeepSpeed(Backend):
    """What all ZeRO stages share: starting the engine, and reaching its gradients.

    The engine never accumulates by count: each of our updates is one `engine.step()`.
    """

    parameter_types = ParameterTypes.TRAINS_FP32

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        #: The engine's flat fp32 vectors, in the order of its steps, with the shards cut from each.
        self._partitions: list[tuple[Tensor, list[Shard]]] = []
        self._apply: Callable[[], None] | None = None
        self._stepped = 0
        self._pending = False
        self._engines_optimizer = _StepCallbackOptimizer(self.leaves, self._on_step)
        mesh = setup.mesh
        self._mpu = ModelParallelUnit(mesh) if mesh.tensor.size > 1 else None
        # The mean size of a piece, so that ranks with uneven ones get the same settings.
        count = sum(
            math.prod(entry.piece.shape) // mesh.tensor.size if entry.piece else entry.shape.numel()
            for entry in self.table.values()
        )
        self._settings = engine_settings(self.status, parameter_count=count)
        with (
            deepspeed_for(mesh.world) as self._library,
            internals.starting(self._library),
            internals.on_groups_of(self._mpu),
        ):
            self._library.init_distributed(
                torch.distributed.get_backend(),
                auto_mpi_discovery=False,
                verbose=self.status.deepspeed_config.verbose,
            )
            self._wrap(setup)

    @abc.abstractmethod
    def _wrap(self, setup: Setup) -> None:
        """Place the weights, call `_start_engine`, and fill in the table."""

    def _start_engine(self) -> None:
        self._track_leaves()
        if self.precision.half_model:
            for buffer in self.module.buffers():
                buffer.data = buffer.half() if buffer.dtype == torch.float32 else buffer
        self.engine, *_ = self._library.initialize(
            model=self.module,
            optimizer=self._engines_optimizer,
            config=self._settings,
            mpu=self._mpu,
        )
        self.undo.callback(internals.destroy, self._library, self.engine)
        if self.status.deepspeed_config.activation_checkpointing not in (None, _NO_CHECKPOINTING):
            # The engine leaves this section to models that call deepspeed.checkpointing.
            self._library.checkpointing.configure(None, deepspeed_config=self._settings)
        self.user_module = self.engine
        internals.ignore_foreign_backwards(self.engine, lambda: self.tracker.in_backward)

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._optimizer = optimizer
        return optimizer

    def forward(self, args: Any, kwargs: dict[str, Any], backward_pending: bool) -> Any:
        return self.engine(*args, **kwargs)

    def backward(self, call: BackwardCall) -> None:
        self._pending = True
        with internals.on_groups_of(self._mpu):
            self.engine.backward(call.loss * call.factor, scale_wrt_gas=False)

    def update(self, apply: Callable[[], None]) -> None:
        self._apply, self._stepped = apply, 0
        # For its monitors.
        for group in self._optimizer.param_groups[:1]:
            self._engines_optimizer.param_groups[0]["lr"] = group.get("lr", 0.0)
        try:
            with internals.on_groups_of(self._mpu):
                self.engine.step()
        finally:
            self._apply, self._pending = None, False

    def clear_gradients(self) -> None:
        """Only a step clears all of the engine's buffers, so take one that changes nothing."""
        if self._pending:
            with self.communicator.call("zero_grads()"):
                self.update(lambda: None)

    def _on_step(self) -> None:
        if self._apply is None:
            return
        if self._partitions:
            partition, shards = self._partitions[self._stepped]
            assert partition.grad is not None
            for shard in shards:
                shard.take_gradient(partition, partition.grad)
            self._stepped += 1
        # The norm needs all gradients, so earlier partitions wait for the last.
        if self._stepped == len(self._partitions):
            self._apply()
            self._after_apply()

    def _after_apply(self) -> None:
        for _, shards in self._partitions:
            for shard in shards:
                shard.master.grad = None

    def own_scale_states(self) -> list[dict[str, Any]]:
        return [internals.scale_state(self.engine)] if self.precision.half_model else []

    def load_own_scale_state(self, state: dict[str, Any]) -> None:
        if self.precision.half_model:
            internals.load_scale_state(self.engine, state)
