"""Putting a run together: a list of named steps, in the one order that works for every backend."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stoke_like.backends import backend_class
from stoke_like.backends.base import Setup
from stoke_like.catalog import PRECISIONS
from stoke_like.checkpoint.manager import Checkpoints
from stoke_like.checkpoint.parts.average import SavedAverages
from stoke_like.checkpoint.parts.loop import SavedLoaders, SavedRankState
from stoke_like.checkpoint.parts.model import SavedModel
from stoke_like.checkpoint.parts.optimizer import SavedOptimizer
from stoke_like.checkpoint.parts.schedule import SavedSchedule
from stoke_like.checkpoint.parts.window import SavedWindow
from stoke_like.cutting.context.cut import ContextCut
from stoke_like.cutting.tensor.cut import TensorCut
from stoke_like.data.registry import LoaderRegistry
from stoke_like.data.same_batch import SameBatch
from stoke_like.errors import StokeError
from stoke_like.facade import ownership
from stoke_like.facade.agreement import check_agreement, check_own_gpu
from stoke_like.facade.cut_model import CutModel, refuse_partial_gradients
from stoke_like.facade.direct_calls import DirectCalls
from stoke_like.facade.run import Run
from stoke_like.facade.way_back import WayBack
from stoke_like.model.changes import ChangeGuard
from stoke_like.model.chunked_loss import chunk_losses
from stoke_like.model.copies import Copies
from stoke_like.model.forwards import checkpoint_activations
from stoke_like.model.precision import Precision
from stoke_like.model.recurrent import keep_weights_in_place
from stoke_like.model.state_keys import StateKeys
from stoke_like.model.sync_batch_norm import StatisticsGroup, synchronize_batch_norm
from stoke_like.model.weights import InitialWeights
from stoke_like.model.widening import Widening
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.destroyed_groups import drop_destroyed_groups
from stoke_like.parallel.mesh import Mesh, MeshShape
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.parallel.session import Session, pick_device
from stoke_like.parallel.timeouts import timeout_on_every_group
from stoke_like.runtime.collective_dispatch import dispatch_collectives
from stoke_like.runtime.randomness import rank_seed
from stoke_like.status.stoke_status import as_asked
from stoke_like.training.clipping import GradientClipper
from stoke_like.training.combined_optimizer import members_of
from stoke_like.training.gradient_reads import GradientReadGuard
from stoke_like.training.gradient_tracker import GradientTracker
from stoke_like.training.loss_scale import LossScaling
from stoke_like.training.optimizer import build_optimizer
from stoke_like.training.optimizer_binding import bind
from stoke_like.training.optimizer_guards import guard_optimizer
from stoke_like.training.update import Updater
from stoke_like.training.window import Window
from stoke_like.utils import seed_everything
from stoke_like.validation import open_choices
from stoke_like.weights.alignment import Alignment
from stoke_like.weights.average import Averages
from stoke_like.weights.buffers import SharedBuffers
from stoke_like.weights.cut_parameters import CutParameters
from stoke_like.weights.edits import WatchedEdits
from stoke_like.weights.optimizer_methods import follow_own_methods
from stoke_like.weights.owner_step import OwnerSteps
from stoke_like.weights.piece_hooks import ScriptInUpdate
from stoke_like.weights.swap import WeightSwap

SchedulerFactory = Callable[[Optimizer], LRScheduler]


class Assembly:
    """Gives a new `Run` its parts. If a step fails, those before it are undone."""

    def __init__(
        self,
        run: Run,
        optimizer: Any,
        scheduler: SchedulerFactory | None,
        loss: Any = None,
        example_batch: Any = None,
    ) -> None:
        self._run = run
        self._given_optimizer = optimizer
        self._build_scheduler = scheduler
        self._given_loss, self._example_batch = loss, example_batch
        self._layers: list[nn.Module] = []
        self._backend_class = backend_class(run.status.backend)
        self._device = pick_device(run.status)
        self._until_assembled = ExitStack()
        self._divide_tokens: Any = None
        self._uneven_pieces = False
        self._way_back: WayBack | None = None

    def assemble(self) -> None:
        """Go through the steps, on all ranks together."""
        try:
            self._check_model()
            self._build_optimizer()
            self._find_a_trainable_parameter()
            world = self._choose(self._connect())
            self._try_optimizer()
            self._take_over_model()
            # From here on the ranks talk to each other, and one that is missing must be named.
            with world.call("Stoke()"), timeout_on_every_group(world):
                self._compare_ranks(world)
                self._build_mesh(world)
                self._seed()
                self._choose_types()
                self._describe_model()
                self._remember_plain_model()
                self._prepare_weights()
                self._cut_model()
                self._synchronize_batch_norm()
                self._chunk_losses()
                self._prepare_layers()
                self._checkpoint_activations()
                self._wrap_in_backend()
                self._bind_optimizer()
            self._build_updater()
            self._build_window()
            self._follow_edits()
            self._enable_averages()
            self._follow_cuts()
            self._follow_state()
            self._guard_against_slips()
            self._enable_checkpoints()
            self._enable_copies()
            self._keep_cut()
        except BaseException:
            self._run.close()
            raise
        finally:
            self._until_assembled.close()

    def _check_model(self) -> None:
        ownership.check_is_plain(self._run.module)
        if not as_asked(self._run.status).chooses_backend:
            self._backend_class.check_module(self._run.module, self._run.status)

    def _build_optimizer(self) -> None:
        run = self._run
        run.user_optimizer = build_optimizer(self._given_optimizer, run.module)
        run.trains = self._given_optimizer is not None

    def _find_a_trainable_parameter(self) -> None:
        """Let the smallest parameter of a frozen model pass for trainable until the set-up ends.

        No library wraps a model without one, and only a run with no optimizer can lack it.
        """
        module = self._run.module
        if any(parameter.requires_grad for parameter in module.parameters()):
            return
        sizes = {n: p.numel() for n, p in module.named_parameters() if p.is_floating_point()}
        if not any(sizes.values()):
            raise StokeError("The model has no floating-point parameter. Call it directly.")
        name = min(filter(sizes.get, sizes), key=sizes.__getitem__)
        original = module.get_parameter(name).requires_grad_()
        self._until_assembled.callback(original.requires_grad_, False)
        self._until_assembled.callback(lambda: module.get_parameter(name).requires_grad_(False))

    def _connect(self) -> Communicator:
        if not self._backend_class.needs_process_group and self._run.status.tensor_parallel == 1:
            return Communicator.alone(self._device)
        dispatch_collectives()
        session = Session.acquire(self._run.status, self._backend_class.open_store)
        self._run.undo.callback(drop_destroyed_groups, self._run)
        self._run.undo.callback(session.release)
        return session.communicator(self._device, self._run.status.timeout)

    def _choose(self, world: Communicator) -> Communicator:
        """Settle what is "auto", among the ranks that have met by a stand-in's settings."""
        run = self._run
        if not open_choices.needs_estimate(as_asked(run.status)):
            return world
        # On use, as they load fake tensors.
        from stoke_like.choosing.chooser import Chooser, Work
        from stoke_like.choosing.own_batches import check_first_batch

        # An earlier Stoke's hooks and checkpoints would be traced with the model.
        self._take_over_model()
        work = Work(
            run.module, run.user_optimizer, run.trains, self._given_loss, self._example_batch
        )
        with world.call("Stoke()"), timeout_on_every_group(world):
            check_agreement(world, run.status, run.module, run.user_optimizer)
            run.status = Chooser(run.status, work, world).settled()
        self._backend_class = backend_class(run.status.backend)
        self._backend_class.check_module(run.module, run.status)
        if run.trains and open_choices.chooses_batch_size(as_asked(run.status)):
            check_first_batch(run.batches, run.status.batch_size)
        return self._connect() if world.group is None else world

    def _try_optimizer(self) -> None:
        """This follows the connection, without which an optimizer would not try to communicate."""
        run, sharding = self._run, self._backend_class.optimizer_sharding
        self._owners = OwnerSteps(run.user_optimizer, sharding, run.status, self._device)

    def _take_over_model(self) -> None:
        self._layers = self._layers or ownership.take_over(self._run)

    def _compare_ranks(self, world: Communicator) -> None:
        run = self._run
        run.status.set_post_init_values(world.size)
        check_agreement(world, run.status, run.module, run.user_optimizer)
        check_own_gpu(world, run.status)

    def _build_mesh(self, world: Communicator) -> None:
        status = self._run.status
        tensor, context = status.tensor_parallel, status.context_parallel
        shard = self._backend_class.shard_size(status, world.size // tensor)
        self._run.mesh = Mesh(world, MeshShape(world.size, shard, context, tensor))
        self._run.undo.callback(self._run.mesh.close)

    def _seed(self) -> None:
        run, seed = self._run, self._run.status.seed
        run.batches.weights_matter = run.mesh.data.size > 1 or run.status.grad_accum > 1
        if seed is None:
            run.loaders = LoaderRegistry(run.mesh.world.broadcast(torch.initial_seed()))
        else:
            run.loaders = LoaderRegistry(seed)
            seed_everything(rank_seed(seed, run.mesh.data.rank))
        run.same_batch = SameBatch(run.mesh.batch, run.undo)

    def _choose_types(self) -> None:
        """This precedes the description, so that a widened buffer is saved with all its bits."""
        run = self._run
        self._widening = Widening(run.module, PRECISIONS[run.status.precision])
        self._widening.begin()
        run.precision = Precision.of(run.status, self._device, self._widening.old_types)

    def _describe_model(self) -> None:
        run = self._run
        run.table = ParameterTable(run.module, run.mesh.world)
        run.state_keys = StateKeys(run.module)

    def _cut_model(self) -> None:
        run = self._run
        # First, because its check takes twins of the blocks before their matrices are cut.
        if run.mesh.context.size > 1:
            run.cuts.append(context := ContextCut(run.module, run.status, run.mesh, run.undo))
            self._divide_tokens = context.divide_tokens
        if run.mesh.tensor.size > 1:
            run.cuts.append(cut := TensorCut(run.module, run.status, run.mesh, run.undo))
            run.table.cut(cut.pieces, run.mesh.tensor.rank)
            self._weights.cut(cut.pieces)
            shapes = run.mesh.tensor.gather_objects([entry.shape for entry in run.table.values()])
            self._uneven_pieces = any(other != shapes[0] for other in shapes)
            self._way_back = WayBack(run, self._layers)

    def _prepare_weights(self) -> None:
        run = self._run
        self._weights = InitialWeights(
            run.module,
            run.mesh.world,
            widen=self._widening.chosen,
            contiguous=not self._backend_class.keeps_strides,
        )

    def _remember_plain_model(self) -> None:
        run = self._run
        self._copies = Copies(run.module, run.table, run.mesh, run.precision)

    def _synchronize_batch_norm(self) -> None:
        """Convert all layers if the config asks for it, and always those that torch converted."""
        run = self._run
        kind = _BatchNorm if run.status.sync_batch_norm else nn.SyncBatchNorm
        layers = [
            layer
            for layer in run.module.modules()
            if isinstance(layer, kind) and getattr(layer, "process_group", None) is None
        ]
        if layers and run.mesh.world.group is not None:
            # A group of its own: its messages would interleave with the gradients' by chance.
            group = run.mesh.second_data_group()
            ranks = StatisticsGroup(group, run.batches.in_filler, run.mesh.world.call)
            synchronize_batch_norm(layers, ranks, run.undo)

    def _chunk_losses(self) -> None:
        run = self._run
        if run.status.chunked_loss:
            chunk_losses(run.module, run.status, run.undo, self._divide_tokens)

    def _prepare_layers(self) -> None:
        run = self._run
        run.precision.prepare_layers(run.module, run.undo, compiled=run.status.compile is not None)

    def _checkpoint_activations(self) -> None:
        if blocks := self._run.status.activation_checkpointing:
            checkpoint_activations(self._run.module, blocks, self._device, self._run.undo)

    def _wrap_in_backend(self) -> None:
        run = self._run
        setup = Setup(
            module=run.module,
            status=run.status,
            mesh=run.mesh,
            table=run.table,
            precision=run.precision,
            weights=self._weights,
            tracker=GradientTracker([entry.name for entry in run.table.trainable], run.undo),
            edit_guard=run.edit_guard,
            undo=run.undo,
            uneven_pieces=self._uneven_pieces,
        )
        run.backend = self._backend_class(setup)
        run.uncut = run.table.uncut()
        if run.uncut is not run.table and not run.status.shards_parameters:
            # ZeRO's stages 1 and 2 leave frozen parameters out of their shards, so all have them.
            for entry in run.uncut.values():
                entry.is_repeat |= not entry.trainable and run.mesh.shard.rank > 0
        keep_weights_in_place(run.module, run.table, run.undo)
        if run.status.shards_parameters:
            ownership.mark_sharded(self._layers)

    def _bind_optimizer(self) -> None:
        run = self._run
        held = self._owners.assign(run.uncut, run.mesh.model)
        run.bound = bind(run.user_optimizer, held, is_divided=self._owners.is_divided)

    def _build_updater(self) -> None:
        run, status = self._run, self._run.status
        optimizer = run.backend.wrap_optimizer(run.user_optimizer)
        scheduler = self._build_scheduler and _checked_scheduler(self._build_scheduler(optimizer))
        masters_device = run.table.trainable[0].shard.master.device
        repeats = [entry.shard.master for entry in run.table.trainable if entry.is_repeat]
        clipper = GradientClipper(
            status.grad_clip, status.skip_nonfinite, run.mesh.model, masters_device, repeats
        )
        run.updater = Updater(optimizer, scheduler, clipper, run.hooks)

    def _build_window(self) -> None:
        run, losses = self._run, self._run.loss_functions.width or 1
        run.scaling = LossScaling(run.status, losses, run.table, run.mesh.world, run.backend)
        run.window = Window(
            run.status,
            run.mesh,
            run.table,
            run.backend,
            run.backend.tracker,
            run.edit_guard,
            GradientReadGuard(run.table, run.status.backend, run.edit_guard, run.undo),
            run.scaling,
            run.updater,
        )

    def _follow_edits(self) -> None:
        run = self._run
        run.edits = run.backend.follow_edits(run.mesh)
        for optimizer, owners in self._owners.of.items():
            owners.take_over_step(optimizer, run.window, run.undo)
        if not isinstance(run.edits, WatchedEdits):
            return
        run.hooks.append(run.edits)
        if self._uneven_pieces and run.mesh.gradient.size > 2:
            is_sharded = run.status.shards_parameters
            run.hooks.append(Alignment(run.table, run.mesh, run.edits, is_sharded=is_sharded))
        run.edits.checks += [owners.refuse_edits for owners in self._owners.of.values()]
        for optimizer in members_of(run.user_optimizer):
            if not (run.edits.has_separate_masters or self._owners.of.get(optimizer)):
                continue
            shown = run.updater.optimizer if optimizer is run.user_optimizer else optimizer
            run.edits.follow_step_hooks(optimizer)
            follow_own_methods(
                optimizer, shown, run.edits, self._owners.of.get(optimizer), run.undo
            )

    def _enable_averages(self) -> None:
        run = self._run
        run.swap = WeightSwap(run.table, run.mesh, run.backend, run.edits, run.undo)
        run.averages = Averages(run.table, run.mesh.world, run.edits, run.swap, run.hooks)

    def _follow_cuts(self) -> None:
        run, pieces = self._run, None
        if run.cuts and isinstance(cut := run.cuts[-1], TensorCut):
            places, precision = run.state_keys.places, run.precision
            pieces = CutParameters(
                run.table, run.uncut, places, run.mesh, run.edits, precision, cut
            )
            run.undo.callback(pieces.close)
            run.hooks.insert(0, ScriptInUpdate(pieces, run.user_optimizer))
        if run.mesh.context.size > 1:
            refuse_partial_gradients(run.table, run.backend.tracker, run.undo)
        if run.cuts:
            run.cut_model = CutModel(run.cuts, run.mesh.world, run.same_batch, pieces)
            DirectCalls(run.module, run.cut_model.check_direct_call, run.undo)

    def _follow_state(self) -> None:
        run = self._run
        run.state_keys.cuts = [cut.suspended for cut in run.cuts]
        run.buffers = SharedBuffers(run.module, run.mesh.world)
        if run.mesh.world.size > 1 and run.backend.shares_buffers:
            run.hooks.append(run.buffers)
        publish = partial(run.edits.publish, "an edit by a hook of the state dict")
        is_whole = run.backend.shows_whole_parameters()
        run.state_keys.finish_set_up(run.mesh, run.precision.low, publish, is_whole=is_whole)

    def _guard_against_slips(self) -> None:
        run = self._run
        run.changes = ChangeGuard(run.module, run.table, run.backend.reshard, run.edits.settle)
        guard_optimizer(
            run.bound, run.updater.optimizer, run.window, self._owners.add_group, run.undo
        )

    def _enable_checkpoints(self) -> None:
        run = self._run
        parts = [
            SavedAverages(run.averages, run.swap, run.uncut),
            SavedModel(run.uncut, run.state_keys, run.backend),
            SavedOptimizer(run.bound, run.mesh.model, self._owners.using_copies, run.backend),
            SavedSchedule(run.bound.optimizer, run.updater.scheduler, run.window),
            SavedWindow(run.window, run.scaling, run.uncut),
            SavedLoaders(run.loaders),
            SavedRankState(run.mesh, run.losses),
        ]
        run.checkpoints = Checkpoints(parts, run.status, run.mesh, run.uncut, run.state_keys)
        run.hooks.append(run.checkpoints)
        run.undo.callback(run.checkpoints.wait)

    def _enable_copies(self) -> None:
        """It comes last, because copies leave out what was added to the model until now."""
        run, is_whole = self._run, self._run.backend.shows_whole_parameters
        if run.cut_model is not None and run.cut_model.pieces is not None:
            is_whole = run.cut_model.pieces.are_whole
        self._copies.enable(
            run.backend.user_module, run.uncut, is_whole, run.edits.settle, run.undo
        )

    def _keep_cut(self) -> None:
        """Nothing can fail any more, so the whole weights go."""
        cut_model = self._run.cut_model
        if self._way_back is not None and cut_model is not None and cut_model.pieces is not None:
            self._way_back.give_up()
            cut_model.pieces.begin()


def _checked_scheduler(scheduler: LRScheduler) -> LRScheduler:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise StokeError(
            "ReduceLROnPlateau needs a metric, so Stoke cannot step it. Build it on s.optimizer "
            "and step it yourself."
        )
    if not callable(getattr(scheduler, "step", None)):
        raise TypeError(f"scheduler must return a learning-rate scheduler, not {scheduler!r}.")
    return scheduler
