"""One micro-batch of a copy of the model, on fake tensors: when it holds how much."""

import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import attrs
import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.batchnorm import _BatchNorm

from stoke_like.catalog import PRECISIONS
from stoke_like.configs import ApexConfig
from stoke_like.cutting.twins import Blueprint
from stoke_like.memory import python_state
from stoke_like.memory.batches import Batch, assumed_loss, resized, samples_in, time_major_layers
from stoke_like.memory.candidate import Checkpointing
from stoke_like.memory.fakes import Fakes, Untraceable
from stoke_like.memory.recorder import Event, Moment, Recorder
from stoke_like.model.chunked_loss import chunk_losses
from stoke_like.model.forwards import checkpoint_activations
from stoke_like.model.precision import Precision
from stoke_like.model.widening import Widening
from stoke_like.runtime.nests import tensors_in
from stoke_like.runtime.torch_internals import in_any_backward
from stoke_like.status import StokeStatus


@attrs.frozen(kw_only=True)
class Pass:
    """All that the activations of a micro-batch depend on. Many candidates have the same."""

    batch_size: int | None
    precision: str
    checkpointing: Checkpointing
    chunked_loss: bool
    #: Whether the forward gets gathered weights, where that makes a difference.
    is_gathered: bool
    #: The names of the modules whose starts and ends are noted.
    units: tuple[str, ...]
    #: The shapes of the parameters that a tensor cut divides within its blocks.
    pieces: tuple[tuple[str, torch.Size], ...]
    context: int
    trains: bool


@attrs.frozen(kw_only=True)
class Trace:
    """The timeline of a micro-batch, without the parameters and the gradients that they keep."""

    events: tuple[Event, ...]
    #: The bytes of the batch and of the results, which the script still has during the update.
    left: int
    flops: int
    operations: int
    moved: int
    #: Whether the model has asked for values that only training would give.
    has_guessed: bool
    #: The buffers that the model has written to or replaced.
    written_buffers: tuple[str, ...]
    #: What else a recomputation has changed, in words.
    changed_again: str | None
    #: The samples that a layer has found in the second dimension, with the batch's rows as steps.
    time_major_samples: int | None


def trace(module: nn.Module, batch: Batch, loss: Any, device: torch.device, what: Pass) -> Trace:
    """Trace a micro-batch. Raises `Untraceable`, or the `StokeError` that the set-up would raise.

    A model that branches on unknown values is traced both ways, and the larger is taken.
    """
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise Untraceable("the model has a TorchScript module")
    failures: list[Exception] = []
    for strictly in (True,) if what.batch_size is None else (True, False):
        traces = []
        for answer in (False, True):
            recorder = Recorder(Fakes(answer), device)
            with recorder.recording(), ExitStack() as undo:
                run = _Run(module, what, recorder, undo)
                try:
                    traces.append(run.micro_batch(batch, loss, strictly=strictly))
                except Exception as error:
                    failures.append(error.with_traceback(None))
            if not recorder.fakes.guesses:
                break
        if traces:
            return max(traces, key=lambda found: max(event.peak for event in found.events))
    raise _as_untraceable(failures[0])


def _as_untraceable(error: Exception) -> Untraceable:
    """Any error of a trace as one whose text is a clause."""
    if isinstance(error, Untraceable):
        return error
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return Untraceable(f"on fake tensors it raises {type(error).__name__}: {text}")


def _status_for(what: Pass) -> StokeStatus:
    """The few settings that the steps of the set-up read. A real status needs a whole request."""
    settings = types.SimpleNamespace(
        precision=what.precision,
        is_fp16_apex=PRECISIONS[what.precision].apex,
        apex_config=ApexConfig(),
        shards_parameters=what.is_gathered,
        compile=None,
    )
    return cast(StokeStatus, settings)


class _Run:
    """A copy of the model that is prepared as `Stoke` would, and reports to the recorder."""

    def __init__(self, module: nn.Module, what: Pass, recorder: Recorder, undo: ExitStack) -> None:
        self._what, self._recorder = what, recorder
        #: The unit whose backward has begun last.
        self._in_backward = ""
        #: The steps and the samples of the first sequence that a time-major layer has taken.
        self._first_sequence: torch.Size | None = None
        self._widening, device = Widening(module, PRECISIONS[what.precision]), recorder.device
        status = _status_for(what)
        self._precision = Precision.of(status, device, self._widening.old_types)
        try:
            self._twin = twin = self._copy_of(module)
        except Exception as error:
            raise _as_untraceable(error) from None
        if what.chunked_loss:
            chunk_losses(twin, status, undo)
        self._precision.prepare_layers(twin, undo, compiled=False)
        if what.checkpointing:
            checkpoint_activations(twin, what.checkpointing, device, undo)
        self._precision.install(twin, undo)
        for name in what.units:
            unit = twin.get_submodule(name)
            unit.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            unit.register_forward_hook(partial(self._leave, name))
        for layer in time_major_layers(twin):
            layer.register_forward_pre_hook(self._take_sequence, with_kwargs=True)
        for name, parameter in twin.named_parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, name))

    @torch.no_grad()
    def _copy_of(self, module: nn.Module) -> nn.Module:
        """The model with fake parameters in the types of the forward, and without its hooks."""
        recorder, what, low = self._recorder, self._what, self._precision.low
        is_low = low is not None and (what.is_gathered or self._precision.half_model)
        shapes, device = dict(what.pieces), recorder.device

        def type_of(tensor: Tensor) -> torch.dtype:
            return torch.float32 if id(tensor) in self._widening.chosen else tensor.dtype

        def buffer(tensor: Tensor) -> Tensor:
            if tensor.is_meta or type(tensor) is not Tensor:
                return recorder.fakes.empty(tensor.shape, type_of(tensor), device)
            return tensor.detach().to(device, type_of(tensor), copy=True)

        made: dict[Tensor, Tensor] = {}
        for name, p in module.named_parameters():
            narrows = is_low and p.is_floating_point() and p.dtype != torch.float64
            dtype = low if low is not None and narrows else type_of(p)
            empty = recorder.fakes.empty(shapes.get(name, p.shape), dtype, device)
            made[p] = nn.Parameter(empty, p.requires_grad)
        twins = Blueprint(module).layers(made)
        python_state.separate(twins[module])
        for layer in module.modules():
            own = vars(twins[layer])
            own["_parameters"] = {
                k: p if p is None else made[p] for k, p in layer._parameters.items()
            }
            own["_buffers"] = {k: b if b is None else buffer(b) for k, b in layer._buffers.items()}
            # A forward may call `to` on a layer, which torch cannot do to fake parameters.
            own["_apply"] = partial(_unchanged, twins[layer])
            if vars(layer).get("gradient_checkpointing") is True:
                own["gradient_checkpointing"] = True
            if isinstance(layer, nn.SyncBatchNorm):
                own["forward"] = partial(_BatchNorm.forward, cast(_BatchNorm, twins[layer]))
        recorder.leaves = set(map(id, made.values()))
        if what.trains and not module.training:
            set_training(twins[module], True)
        return twins[module]

    def micro_batch(self, example: Batch, function: Any, *, strictly: bool) -> Trace:
        """Run a forward and its backward. The script is taken to keep the output meanwhile."""
        recorder, trains = self._recorder, self._what.trains
        recorder.restart()
        buffers = {name: b.untyped_storage() for name, b in _dense_buffers(self._twin)}
        batch = resized(example, self._what.batch_size, recorder, strictly=strictly)
        args, kwargs = ((), batch) if isinstance(batch, Mapping) else (batch, {})
        recorder.peak, recorder.operations, recorder.moved = recorder.live, 0, 0
        recorder.note(Moment.ENTER, "")
        with torch.set_grad_enabled(trains):
            output = self._twin(*args, **kwargs)
        recorder.note(Moment.LEAVE, "")
        before = self._marks()
        if trains:
            with self._precision.autocast():
                loss, _labels = assumed_loss(output, function)
            recorder.note(Moment.BEGIN_BACKWARD, "")
            loss.backward()
            recorder.note(Moment.END_BACKWARD, "")
        changed = (what for what, mark in self._marks().items() if mark != before.get(what))
        steps, samples = self._first_sequence or (0, 0)
        # A multiple of the batch's rows may be its samples after all, each cut into windows.
        is_time_major = steps == samples_in(batch) > 1 and samples % steps != 0
        return Trace(
            events=tuple(recorder.events),
            left=recorder.live,
            flops=recorder.flops,
            operations=recorder.operations,
            moved=recorder.moved,
            has_guessed=recorder.fakes.guesses > 0,
            written_buffers=tuple(self._written_since(buffers)),
            changed_again=next(changed, None),
            time_major_samples=samples if is_time_major else None,
        )

    def _marks(self) -> dict[str, Any]:
        """The state that a checkpoint does not put back before it runs a block again."""
        if not self._what.checkpointing:
            return {}
        draws = {"a torch.Generator": self._recorder.fakes.own_draws}
        return python_state.marks(self._twin) | draws

    def _written_since(self, before: Mapping[str, UntypedStorage]) -> Iterator[str]:
        for name, buffer in _dense_buffers(self._twin):
            now = buffer.untyped_storage()
            if now is not before.get(name, now) or now in self._recorder.fakes.written:
                yield name

    def _take_sequence(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        first = next(iter(tensors_in((args, kwargs))), None)
        if self._first_sequence is None and first is not None and first.ndim == 3:
            self._first_sequence = first.shape[:2]

    def _enter(self, name: str, unit: nn.Module, args: Any, kwargs: Any) -> None:
        self._recorder.share = 1 / self._what.context
        if not in_any_backward():
            self._recorder.note(Moment.ENTER, name)
            _on_gradient((args, kwargs), partial(self._end_backward, name))

    def _leave(self, name: str, unit: nn.Module, args: Any, output: Any) -> None:
        if not in_any_backward():
            self._recorder.share = 1.0
            self._recorder.note(Moment.LEAVE, name)
            _on_gradient(output, partial(self._begin_backward, name))

    def _begin_backward(self, name: str) -> None:
        self._recorder.share, self._in_backward = 1 / self._what.context, name
        self._recorder.note(Moment.BEGIN_BACKWARD, name)

    def _end_backward(self, name: str) -> None:
        if name == self._in_backward:
            self._recorder.share = 1.0
        self._recorder.note(Moment.END_BACKWARD, name)

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        """From here on the gradient is the backend's."""
        parameter.grad = None
        self._recorder.note(Moment.GRADIENT, name)


def set_training(twin: nn.Module, mode: bool) -> None:
    """Switch a copy's mode without its `train`, in which transformers downloads kernels."""
    for layer in twin.modules():
        layer.training = mode


def _unchanged(layer: nn.Module, *_: object, **__: object) -> nn.Module:
    return layer


def _dense_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, b) for name, b in module.named_buffers() if b.layout == torch.strided]


def _on_gradient(nest: Any, call: Callable[[], None]) -> None:
    """Have `call` run when the backward reaches the first tensor of `nest` that was computed."""
    for tensor in tensors_in(nest):
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda _: call())
            return
