"""The facade: one loop of `model`, `loss`, `backward` and `step` for every backend."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset, Sampler

from stoke_like.checkpoint.full_state import full_state_dict
from stoke_like.checkpoint.last_save import LastSave
from stoke_like.checkpoint.manager import Loaded, SaveOptions
from stoke_like.checkpoint.model_folder import ModelFolder
from stoke_like.checkpoint.parts.base import LoadOptions
from stoke_like.checkpoint.termination import SaveOnSigterm, checked_signals
from stoke_like.configs import (
    ClipGradConfig,
    ClipGradNormConfig,
    DistributedOptions,
    FP16Options,
    StokeOptimizer,
)
from stoke_like.data import Placement, StokeDataLoader
from stoke_like.data.focus import FOCUS
from stoke_like.data.in_hand import IN_HAND
from stoke_like.data.placement import agreed_batch_size
from stoke_like.errors import StokeError
from stoke_like.facade.aliases import Loss, Stoke02Aliases, read_only
from stoke_like.facade.assembly import Assembly
from stoke_like.facade.ownership import is_trained
from stoke_like.facade.run import Run
from stoke_like.facade.sharded_frozen import add_sharded
from stoke_like.model.frozen import FrozenModel, take_main_ranks_weights
from stoke_like.model.precision import NO_CONTEXT
from stoke_like.model.weights import read_pretrained
from stoke_like.monitoring.progress import Watched
from stoke_like.monitoring.regions import Region, profiler
from stoke_like.monitoring.sinks import LogSink, sinks_for
from stoke_like.parallel.joining import GatherOptions
from stoke_like.status.stoke_status import StokeStatus, status_from_arguments
from stoke_like.training.arguments import checked_losses, checked_weight
from stoke_like.training.combined_optimizer import members_of
from stoke_like.training.losses import LossFunctions
from stoke_like.training.update import NOT_DUE, StepResult
from stoke_like.validation.request import OFF_UNLESS_CHOSEN
from stoke_like.weights.average import Average, Decay
from stoke_like.weights.reading import with_whole_values
from stoke_like.weights.rewriting import rewriting

T = TypeVar("T")
_OptimizerForm = StokeOptimizer | Optimizer | Callable[[Any], Optimizer | Sequence[Optimizer]]
Location = TypeVar("Location", bound=str | os.PathLike[str])


class Stoke(Stoke02Aliases):
    """Trains a model with one loop, on whichever backend and in whichever precision.

        s = Stoke(model, optimizer, loss, batch_size_per_device=16)
        for x, y in s.DataLoader(dataset, shuffle=True):
            s.backward(s.loss(s.model(x), y))
            s.step()

    Each `backward` adds a micro-batch to the *window*, and `step` applies a full window as one
    update. Every process of the job, or *rank*, constructs its Stoke at the same time, and all
    start from rank 0's weights. An argument that disagrees with a launcher's flag is an error.

    Args:
        model: The module to train. It is moved to the device and trained in place.
        optimizer: An optimizer built on the model, a function from the model to an optimizer, or
            `StokeOptimizer(optimizer=AdamW, optimizer_kwargs={...})`. Or a list of those, or a
            function to a list, for different parameters. Or None, to evaluate only.
        loss: The function that `loss` calls, or a list of them that all get the same arguments.
            Leave it out if the script computes the loss itself.
        batch_size_per_device: The samples in one rank's micro-batch. It may come from `config`.
            "auto" takes the largest that fits, given `global_batch_size` and `example_batch`.
        grad_accum_steps: The micro-batches in a window.
        grad_clip: A `ClipGradNormConfig` or a `ClipGradConfig`, applied at each update.
        gpu: True to train on CUDA, or "auto" to do so where there is a GPU.
        fp16: Stoke 0.2's spelling of `precision`: "amp", "apex_O1", "apex_O2" or "deepspeed".
        distributed: Stoke 0.2's spelling of `backend`: "ddp", "deepspeed" or "horovod".
        fairscale_oss: With `distributed="ddp"`, the same as `backend="fairscale-oss"`.
        fairscale_sddp: With `fairscale_oss`, the same as `backend="fairscale-sddp"`.
        fairscale_fsdp: With `distributed="ddp"`, the same as `backend="fairscale-fsdp"`.
        configs: Config objects, such as `DDPConfig(...)`. Those of other backends are ignored.
        info_rank: The rank or ranks on which `print` and the status are shown.
        verbose: Whether to print the status at the start, and each save, deletion and load.
        ema_weight: The newest loss's weight in `ema_loss`.
        backend: A name such as "ddp", "fsdp2" or "deepspeed-zero2". The default is "single" in
            one process, and "ddp" in several. "auto" chooses the fastest set-up that fits in
            `memory`, with `FSDP2Config.keep` and `activation_checkpointing` unless they are given.
        precision: "fp32" (the default), "bf16", "fp16", "apex_O1", "apex_O2" or "deepspeed_fp16".
        scheduler: A function from the optimizer to a learning-rate scheduler, which is then
            stepped after each applied update, and saved.
        seed: Seeds Python, NumPy and torch with a stream for each rank, and the shuffle with one
            for all. It comes too late for the model's initial weights: see `seed_everything`.
        global_batch_size: The samples in one update over all ranks, in place of `grad_accum_steps`.
        activation_checkpointing: True to recompute the model's repeated blocks in the backward and
            not keep their activations, or the classes of the blocks, or their names. With
            `"selective"` the repeated blocks keep the results of matrix products and attention.
        chunked_loss: Whether a language model that is called with `labels` computes its loss a few
            tokens at a time, without ever holding all logits. Its `.logits` is then None.
        tensor_parallel: How many ranks share each block's matrices, and so get the same batch. The
            plan is that of a `TensorParallelConfig` in `configs`, or else the model's own.
        context_parallel: How many ranks share each sequence, and so get the same batch.
        compile: True, or keywords for `torch.compile`, to compile the forward.
        skip_nonfinite: Whether all ranks skip an update whose gradient is not finite. This is
            always on in fp16.
        timeout: The seconds that a rank waits for the others before it gives up.
        config: The path of a config file: our own, Accelerate's or DeepSpeed's. It supplies
            whatever the arguments leave at its default.
        memory: What a rank may use, as "80GB", "24GiB" or bytes. The default is the device's. With
            nothing left to "auto", a set-up that is estimated to need more gives a warning.
        example_batch: The arguments of one `model` call, as a tuple or a dict, with any number of
            samples. It lets the estimate of memory count the activations.

    Raises:
        StatusError: The settings cannot be run. It lists every problem, with its remedy.
        StokeError: The backend cannot train this model or optimizer, the ranks differ, or "auto"
            finds nothing that fits.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: _OptimizerForm | Sequence[_OptimizerForm] | None,
        loss: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        batch_size_per_device: int | str | None = None,
        grad_accum_steps: int | None = 1,
        grad_clip: ClipGradConfig | ClipGradNormConfig | None = None,
        gpu: bool | str = False,
        fp16: FP16Options | str | None = None,
        distributed: DistributedOptions | str | None = None,
        fairscale_oss: bool = False,
        fairscale_sddp: bool = False,
        fairscale_fsdp: bool = False,
        configs: Sequence[object] | None = None,
        info_rank: int | Sequence[int] | None = 0,
        verbose: bool = True,
        ema_weight: float = 0.1,
        *,
        backend: str | None = None,
        precision: str | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        seed: int | None = None,
        global_batch_size: int | None = None,
        activation_checkpointing: (
            bool | str | type[nn.Module] | Sequence[type[nn.Module] | str]
        ) = OFF_UNLESS_CHOSEN,
        chunked_loss: bool = False,
        tensor_parallel: int = 1,
        context_parallel: int = 1,
        compile: bool | Mapping[str, Any] = False,
        skip_nonfinite: bool = False,
        timeout: float = 600,
        config: str | os.PathLike[str] | None = None,
        memory: float | str | None = None,
        example_batch: tuple[Any, ...] | Mapping[str, Any] | None = None,
    ) -> None:
        arguments = dict(locals())
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        if scheduler is not None and not callable(scheduler):
            raise TypeError(
                "scheduler must be a function of the optimizer, such as "
                "`lambda optimizer: StepLR(optimizer, 10)`. A built one is yours to step."
            )
        if scheduler is not None and optimizer is None:
            raise TypeError("There is a scheduler, but optimizer is None.")
        if not isinstance(example_batch, tuple | Mapping | None):
            raise TypeError(
                f"example_batch must be the arguments of one s.model call, as a tuple or a dict, "
                f"not a {type(example_batch).__name__}. For one argument write example_batch=(x,)."
            )
        self._run = Run(model, LossFunctions(loss), status_from_arguments(arguments))
        Assembly(self._run, optimizer, scheduler, loss, example_batch).assemble()
        self._announce(self.status)

    # The loop.

    def model(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward, in the run's precision.

        Where parameters are sharded or the model is cut, all ranks call it together.
        """
        _region = profiler._is_profiler_enabled and Region("Stoke.model")
        run, with_gradients = self._run.require_open(), torch.is_grad_enabled()
        if with_gradients and run.swap.set_aside:
            with run.swap.without_gradients((args, kwargs)):
                return self.model(*args, **kwargs)
        if run.cut_model is None:
            return run.forward(args, kwargs, with_gradients)
        with run.cut_model.forward((args, kwargs)):
            return run.forward(args, kwargs, with_gradients)

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        """Call the loss function and return its plain result, or a list for a list of functions.

        It neither communicates nor waits for the device.
        """
        _region = profiler._is_profiler_enabled and Region("Stoke.loss")
        run = self._run.require_open()
        if run.precision.low is None and run.precision.old is None:
            result, scalars = run.loss_functions(args, kwargs)
        else:
            result, scalars = run.precision.call_loss(run.loss_functions, args, kwargs)
        run.batches.on_loss(args, kwargs)
        if scalars and not run.batches.in_filler():
            run.losses.record(scalars, training=run.module.training and torch.is_grad_enabled())
        return result

    def backward(self, loss: Loss, weight: float | Tensor | None = None) -> None:
        """Add a micro-batch's gradients to the window. All ranks call it together.

        `loss` is a mean, and a list of losses counts as their sum. `weight` is how many things it
        is the mean of, such as tokens. By default that is the samples in the batch from
        `DataLoader`; without one, all micro-batches weigh the same.
        """
        _region = profiler._is_profiler_enabled and Region("Stoke.backward")
        run = self._run.require_open()
        if not run.trains:
            raise StokeError(
                "This Stoke has optimizer=None, so it only evaluates. Give it one to train."
            )
        if run.swap.set_aside:
            run.swap.refuse("backward()")
        losses = checked_losses(loss)
        if run.loaders.unchecked:
            run.loaders.check_seeds(run.mesh.data)
        weight = run.batches.weigh(losses, weight)
        weight = None if weight is None else checked_weight(weight)
        if run.cut_model is None:
            return run.backward(losses, weight)
        with run.cut_model.backward():
            return run.backward(losses, weight)

    def step(self, *, norms: bool = False) -> StepResult:
        """Apply the update if the window is full. All ranks call it after each `backward`.

        With `norms=True` on all ranks, the result of an update has each trained parameter's
        `grad_norms` and `weight_norms`. That waits for the device.
        """
        _region = profiler._is_profiler_enabled and Region("Stoke.step")
        run = self._run.require_open()
        return run.update(norms=norms) if run.window.acknowledge_step() else NOT_DUE

    def flush(self, *, norms: bool = False) -> StepResult:
        """Apply the window however short it is, as at an epoch's end. All ranks call it together.

        Nothing happens if the window is empty. `norms` is as in `step`.
        """
        _region = profiler._is_profiler_enabled and Region("Stoke.flush")
        run = self._run.require_open()
        return NOT_DUE if run.window.is_empty else run.update(norms=norms)

    def zero_grads(self) -> None:
        """Drop the window's gradients, but not its count. All ranks call it together."""
        self._run.require_open().window.discard()

    def reset(self) -> None:
        """Drop the window: its gradients, its count and its loss. All ranks call it together."""
        self.zero_grads()
        self._run.window.start_anew()
        self._run.losses.new_window()

    def reset_tracking(self) -> None:
        """Set all counters and tracked losses to zero. The gradients stay."""
        self._run.window.set_counters(0, 0)
        self._run.losses.reset()

    def reset_ema(self) -> None:
        """Start `ema_loss` anew."""
        self._run.losses.reset_ema()

    # Data, and more than one model.

    def DataLoader(
        self,
        dataset: Dataset[T],
        shuffle: bool = False,
        sampler: Sampler[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[T]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        batch_size: int | None = None,
        prefetch_factor: int | None = 2,
        persistent_workers: bool = False,
        shard: bool | None = None,
    ) -> StokeDataLoader[T]:
        """Make a loader that gives each sample to one rank, on that rank's device.

        All ranks call it together. The arguments are those of torch's `DataLoader`, but
        `batch_size` is per rank, and by default the Stoke's. A rank that runs out of samples early
        gets filler batches, which count for nothing. The loader's position is saved in checkpoints.

        `shard=False` says that each rank already has data of its own, and `shard=True` that all
        have the same. By default the loader finds out.
        """
        options = {name: value for name, value in locals().items() if name != "self"}
        run = self._run.require_open()
        own_size = agreed_batch_size(options.pop("batch_size"), batch_sampler, run.mesh.data)
        placement = Placement(
            run.mesh.data,
            own_size or self.batch_size,
            self.grad_accum,
            run.loaders.seed,
            run.backend.wants_fork_server,
        )
        loader: StokeDataLoader[T] = StokeDataLoader(placement=placement, **options)
        run.loaders.add(loader, reports=self.is_main)
        if self.status.global_batch_size and placement.batch_size != self.batch_size:
            run.batches.off_global_batch_size.add(loader._course)
        return loader

    def add_average(self, decay: Decay) -> Average:
        """Keep a running average of the trained weights, which starts as the weights now.

        All ranks call it together. After each applied update it becomes `decay * average +
        (1 - decay) * weights`. `decay` may be a function of the number of updates averaged so far.
        The model has it inside `with average.applied():`, and checkpoints hold it.
        """
        return self._run.require_open().averages.add(decay)

    def add_frozen(
        self,
        module: nn.Module,
        device: torch.device | str | int | None = None,
        *,
        shard: bool = False,
    ) -> FrozenModel:
        """Add a model that is only evaluated, such as a teacher. Call the result like the module.

        All ranks call this together. The module goes beside the trained model, or on `device`, or
        stays where its `device_map` has spread it. With `shard`, each of N ranks holds about 1/N of
        it, and all call the result together.
        """
        if not isinstance(module, nn.Module):
            raise TypeError(f"add_frozen takes a torch.nn.Module, not {type(module).__name__}.")
        if is_trained(module):
            raise StokeError(
                "This module shares layers with a model that is being trained, so it cannot be "
                "frozen. Add a copy.deepcopy() of it, which all ranks take together."
            )
        if shard and self.world_size > 1:
            return add_sharded(self._run.require_open(), module, device)
        run = self._run.require_open()
        read_pretrained(module, self.device if device is None else device)
        frozen = FrozenModel(module, run.precision, self.device, device)
        with run.mesh.world.call("add_frozen()"):
            take_main_ranks_weights(module, run.mesh.world)
        return frozen

    def frozen(self) -> AbstractContextManager[None]:
        """A context in which gradients flow through the model but not into it, as a GAN needs."""
        return self._run.require_open().backend.frozen()

    @contextlib.contextmanager
    def unsharded(self, *, write: bool = False) -> Iterator[Any]:
        """A context that yields the whole module, without gradients, for `generate` and the like.

        All ranks enter together. Inside, they may run unequal numbers of forwards. With `write`,
        it has the master weights in full precision, and afterwards all ranks have rank 0's edits.
        """
        run = self._run.require_open()
        run.edits.settle_for_forward()
        whole, autocast = run.backend.unsharded(), run.precision.autocast()
        if run.cut_model is not None:
            whole = run.cut_model.uncut(whole)
        if write:
            run.swap.refuse("unsharded(write=True)")
            whole = rewriting(
                whole, run.uncut, run.state_keys, run.edits, run.buffers, run.precision
            )
        # Under autocast, an edit that multiplies matrices would be rounded.
        with torch.no_grad(), whole, NO_CONTEXT if write else autocast:
            yield run.module

    def train(self, mode: bool = True) -> None:
        """Put the module in training mode, or with False in evaluation mode."""
        self._run.require_open().module.train(mode)

    def eval(self) -> None:
        """Put the module in evaluation mode."""
        self._run.require_open().module.eval()

    # Collectives. They act alike on every backend, and in one process.

    def barrier(self) -> None:
        """Wait until all ranks have called it."""
        _region = profiler._is_profiler_enabled and Region("Stoke.barrier")
        self._run.require_open().mesh.world.barrier()

    def main_first(self) -> AbstractContextManager[None]:
        """A context that rank 0 goes through before the others, to fill a cache that they read."""
        return self._run.require_open().mesh.world.main_first()

    def all_reduce(self, x: Any, op: str = "mean") -> Any:
        """The "mean", "sum", "min" or "max" of `x` over all ranks, as a new value.

        `x` is a number, a tensor, or a list or dict of them. Ranks that share a batch count once.
        """
        _region = profiler._is_profiler_enabled and Region("Stoke.all_reduce")
        IN_HAND.warn_of_unnoticed_filler()
        return self._run.require_open().mesh.data.all_reduce(with_whole_values(x), op)

    def broadcast(self, obj: T, src: int = 0) -> T:
        """The object that rank `src` passes, on all ranks."""
        _region = profiler._is_profiler_enabled and Region("Stoke.broadcast")
        received: T = self._run.require_open().mesh.world.broadcast(with_whole_values(obj), src)
        return received

    def gather(self, x: T, *, pad: float | None = None, grad: bool = False) -> T:
        """All ranks' tensors joined on dimension 0, and their lists of strings or other objects.

        `x` may be any nest of those. Fillers are left out. `pad` fills later dimensions on the
        right, up to the widest. With `grad=True` gradients flow back to the rank that each row came
        from, as a contrastive loss needs; without it the result is detached. Ranks that share a
        batch count once.
        """
        _region = profiler._is_profiler_enabled and Region("Stoke.gather")
        run, options = self._run.require_open(), GatherOptions(pad, grad)
        if grad and torch.is_grad_enabled() and run.mesh.data.size > 1:
            run.batches.on_differentiable_gather(x)
            run.window.expect_collective()
        filler, rows = FOCUS.for_gather(x)
        IN_HAND.warn_of_unnoticed_filler()
        x = with_whole_values(x, for_gradients=grad)
        joined: T = run.mesh.data.gather(x, options, leave_out=filler, rows=rows)
        return joined

    # Checkpoints. All ranks call these together, and a path may be any fsspec URL.

    def full_state_dict(self, trainable_only: bool = False) -> dict[str, Any]:
        """The model's state dict with whole master weights, on the CPU of rank 0.

        All ranks call it together. The others get an empty dict.
        """
        run = self._run.require_open()
        with run.mesh.world.call("full_state_dict()"):
            run.edits.settle_together()
            run.edits.compare()
            return full_state_dict(
                run.uncut, run.state_keys, trainable_only=trainable_only, is_main=self.is_main
            )

    def save(
        self,
        path: Location,
        name: str | None = None,
        extension: str = "pt",
        create_directory: bool = True,
        extras: Any = None,
        *,
        keep: int | None = None,
        blocking: bool = True,
        trainable_only: bool = False,
    ) -> tuple[Location, str]:
        """Write a checkpoint that any backend can resume, and return `(path, tag)`.

        All ranks call it together.

        Args:
            path: A folder that all hosts share, or a URL. The checkpoint is its subfolder `tag`.
            name: Goes into the tag, beside the number of micro-batches so far.
            extension: The tag's ending.
            create_directory: Whether to make `path` if it does not exist.
            extras: Values of the script's own, which `load` and `resume` return.
            keep: Afterwards, delete all but so many of the run's saves of this name, numbers aside.
            blocking: With False, a copy is written while training goes on.
            trainable_only: Leave the frozen parameters out.
        """
        _region = profiler._is_profiler_enabled and Region("Stoke.save")
        run = self._run.require_open()
        options = SaveOptions(name, extension, create_directory, keep, blocking, trainable_only)
        with run.mesh.world.call("save()"):
            run.edits.settle_together()
            steps = run.window.backward_steps
            tag = run.checkpoints.save(path, steps, extras, options, self._announce)
            # Afterwards, so that even a run whose ranks have drifted apart loses nothing.
            run.edits.compare()
        self._announce(f"{'Saved' if blocking else 'Saving'} {str(path).rstrip('/')}/{tag}")
        return path, tag

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        tokenizer: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Write the folder that transformers' `from_pretrained` reads, or an adapter's for PEFT.

        All ranks call it together, and none holds the whole model. The weights are the masters,
        in `dtype` if that is given. `tokenizer` may also be a processor.
        """
        _region = profiler._is_profiler_enabled and Region("Stoke.save_pretrained")
        run = self._run.require_open()
        with run.mesh.world.call("save_pretrained()"):
            run.edits.settle_together()
            model = ModelFolder(run.module, run.uncut, run.state_keys, run.mesh.world)
            model.save(folder, tokenizer, dtype, sharded=run.status.shards_parameters)
            run.edits.compare()
        self._announce(f"Saved {folder}")

    def load(
        self,
        path: Location,
        tag: str | None = None,
        strict: bool = True,
        *,
        keep_settings: bool = False,
    ) -> Any:
        """Load `path/tag`, or the newest whole checkpoint in `path`, and return its `extras`.

        All ranks call it together. `strict=False` loads what matches of another model's weights.
        With `keep_settings`, a learning rate, schedule or other option that the script has changed
        since the save keeps its new value. Without, the checkpoint's holds, with a warning.
        """
        _region = profiler._is_profiler_enabled and Region("Stoke.load")
        run = self._run.require_open()
        with run.mesh.world.call("load()"), run.edits.replacing_masters():
            return self._extras(run.checkpoints.load(path, tag, LoadOptions(strict, keep_settings)))

    def resume(self, path: Location, *, keep_settings: bool = False) -> Any:
        """Like `load(path)`, but return None if, and only if, there is no checkpoint yet."""
        _region = profiler._is_profiler_enabled and Region("Stoke.resume")
        run = self._run.require_open()
        with run.mesh.world.call("resume()"), run.edits.replacing_masters():
            loaded = run.checkpoints.load_if_any(
                path, None, LoadOptions(keep_settings=keep_settings)
            )
        if loaded is None:
            return None
        return {} if self._extras(loaded) is None else loaded.extras

    def wait_for_save(self) -> None:
        """Wait until a save with `blocking=False` is whole, or raise its error."""
        self._run.checkpoints.wait()

    def save_on_sigterm(
        self,
        path: Location,
        extras: Callable[[], Any] | None = None,
        *,
        keep: int | None = None,
        signals: Iterable[int | str] | int | str = (),
    ) -> None:
        """Make all ranks save and exit with 143 after any gets SIGTERM, or one of `signals`.

        All ranks call it. They save when the loop's body has ended after the next update. `extras`
        is a function, so that it gives the values of that moment. It is also tried now.
        """
        SaveOptions(keep=keep)  # It refuses a bad value now, and not at the signal.
        if extras is not None and not callable(extras):
            raise TypeError(
                "extras must be a function here, so that it gives that update's values."
            )

        def save(values: Any) -> None:
            run.swap.undo()  # The loop's body may end inside `applied()`.
            self.save(path, extras=values, keep=keep)

        run, numbers = self._run.require_open(), checked_signals(signals)
        world = run.mesh.world
        last = LastSave(save, run.checkpoints.wait, extras, world)
        run.hooks.append(SaveOnSigterm(last, numbers, world, run.window, self.grad_accum, run.undo))
        # So that `close` waits for a save in the background while the signal is still handled.
        run.undo.callback(run.checkpoints.wait)

    # Monitoring. Only rank 0 shows or writes anything.

    def progress(
        self, loader: Iterable[T], description: str | None = None, *, every: float = 30.0
    ) -> Iterable[T]:
        """The loader's batches, with a bar on a terminal, or a line `every` so many seconds."""
        if not every >= 0:
            raise ValueError(f"every must be 0 or more seconds, not {every}.")
        return Watched(
            loader,
            description,
            every,
            shown=self.is_main,
            batch_size=getattr(loader, "batch_size", None) or self.batch_size,
            world_size=self._run.mesh.data.size,
            figures=self._run.figures_of_pass,
        )

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Record the mean over ranks of each number or tensor, without waiting for the device.

        All ranks call it together, with the same names. `step` defaults to `optimizer_steps`.
        """
        _region = profiler._is_profiler_enabled and Region("Stoke.log")
        if not isinstance(values, Mapping):
            raise TypeError(f'log takes a dict, such as {{"loss": loss}}, not {values!r}.')
        run = self._run.require_open()
        if step is None and "step" in values:
            values = dict(values)
            step = values.pop("step")
        step = self.optimizer_steps if step is None else operator.index(step)
        if values:
            run.log.add(step, with_whole_values(values), counts=FOCUS.counts_in_log())

    def log_to(
        self, target: str | os.PathLike[str] | LogSink, *, tensorboard: bool = False
    ) -> None:
        """Add a destination for `log`: a sink, a `.jsonl` file, or a folder for `metrics.jsonl`.

        `tensorboard` also writes TensorBoard's events, in the same folder. "wandb://project" and
        "mlflow://experiment" name those trackers.
        """
        run = self._run.require_open()
        for sink in sinks_for(target, tensorboard=tensorboard, writes=self.is_main):
            run.log.add_sink(sink)

    # The end of a run.

    def close(self) -> None:
        """Take our hooks off the model, and end the process group if it is ours and unused."""
        try:
            for hook in self._run.hooks:
                hook.before_close()
        finally:
            self._run.close()

    def __enter__(self) -> "Stoke":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # Settings.

    status: StokeStatus = read_only("status", "All settings in effect, resolved and checked.")
    backend: str = read_only("status.backend", 'The name of the backend, such as "fsdp2".')
    precision: str = read_only("status.precision", 'The name of the precision, such as "bf16".')
    gpu: bool = read_only("status.gpu", "Whether the run is on CUDA.")
    batch_size: int = read_only("status.batch_size", "The samples in one rank's micro-batch.")
    grad_accum: int = read_only("status.grad_accum", "The micro-batches in a window.")
    effective_batch_size: int = read_only(
        "status.effective_batch_size", "The samples in one update, over all ranks."
    )
    grad_clip: ClipGradConfig | ClipGradNormConfig | None = read_only(
        "status.grad_clip", "How gradients are clipped, or None."
    )

    # This process's place.

    rank: int = read_only("mesh.world.rank", "This process's number in the job, from 0.")
    local_rank: int = read_only("status.ranks.local_rank", "This process's number on its host.")
    world_size: int = read_only("mesh.world.size", "The number of processes in the job.")
    data_rank: int = read_only("mesh.data.rank", "The number of this rank's share of the samples.")
    data_world_size: int = read_only("mesh.data.size", "How many ranks see different samples.")
    device: torch.device = read_only("mesh.device", "The device that this rank computes on.")

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def is_filler(self) -> bool:
        """Whether the batch in hand only keeps this rank in step, and counts for nothing."""
        return FOCUS.is_filler()

    # What is being trained, and how far it has come.

    model_access: Any = read_only(
        "backend.user_module",
        "The module, for `train()`, `eval()` and its attributes. Under DeepSpeed, its engine.",
    )
    loss_access: Any = read_only("loss_functions.given", "The loss function, or the list of them.")
    scheduler: LRScheduler | None = read_only(
        "updater.scheduler", "The scheduler that the `scheduler` argument has built, or None."
    )
    optimizer_steps: int = read_only("window.optimizer_steps", "The applied updates so far.")
    step_loss: Any = read_only(
        "losses.last",
        "This rank's latest loss, as a float or a list of them. Reading it waits for the device.",
    )
    ema_loss: Any = read_only(
        "losses.ema", "The moving average of this rank's training losses, shaped like `step_loss`."
    )

    @property
    def optimizer(self) -> Any:
        """The optimizer, for its groups and schedulers, or None. `step` steps it.

        Of several optimizers it is one `Optimizer` with all their groups.
        """
        return self._run.updater.optimizer if self._run.trains else None

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers that this Stoke was given, or has built: several, one or none."""
        return list(members_of(self._run.user_optimizer))

    @property
    def loss_scale(self) -> float | None:
        """The current loss scale in any form of fp16, and else None."""
        return min((state["scale"] for state in self._run.scaling.states()), default=None)

    def _announce(self, message: Any) -> None:
        if self.status.verbose:
            self.print(message)

    def _extras(self, loaded: Loaded) -> Any:
        self._announce(f"Loaded {loaded.where}")
        return loaded.extras
