"""One leg of a draw's run, as a script on one rank runs it with a Stoke."""

import warnings
from functools import partial

from contract.job import Job
from torch import nn, optim

import stoke_like as sl
from property import script
from property.draw import GLOBAL_BATCH
from property.network import build

_keepers = []


def keep_the_group():
    """Hold the process group open, which would take each Stoke longer to start than its work."""
    model, options = nn.Linear(1, 1), {"backend": "ddp", "verbose": False, "timeout": 60}
    _keepers.append(sl.Stoke(model, optim.SGD(model.parameters()), None, 1, **options))


def configs_of(leg):
    """What `keeps_gathered` and `layout` mean on each backend."""
    reshards = not leg.keeps_gathered
    if leg.backend == "fsdp2":
        layouts = {"first": {"shard_size": 1}, "second": {"wrap": ["stem", "head"]}}
        return [sl.FSDP2Config(reshard_after_forward=reshards, **layouts.get(leg.layout, {}))]
    if leg.backend == "fairscale-fsdp":
        flat = leg.layout is None
        return [
            sl.FairscaleFSDPConfig(flatten_parameters=flat, disable_reshard_on_root=not reshards)
        ]
    if leg.backend == "deepspeed-zero3":
        layouts = {
            "first": {"leaf_module": sl.DeepspeedLeafModuleConfig(classes=["Block"])},
            "second": {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0},
        }
        # Enough for the biases, and for the matrices of a narrow model.
        kept = {"stage3_param_persistence_threshold": 0 if reshards else 20}
        zero = sl.DeepspeedZeROConfig(stage=3, **kept, **layouts.get(leg.layout, {}))
        return [sl.DeepspeedConfig(zero_optimization=zero)]
    return []


def run_leg(draw, number, folder):
    """What this rank has seen, with the oracle's labels. A `StokeWarning` is an error."""
    leg = draw.legs[number]
    with warnings.catch_warnings(), Job(leg.backend, folder) as job:
        warnings.simplefilter("error", sl.StokeWarning)
        return LegRun(draw, number, job).run()


class LegRun:
    """Each leg builds the model from another seed, so all that it has must come from the save."""

    def __init__(self, draw, number, job):
        self.draw, self.leg, self.job, self.seen = draw, draw.legs[number], job, {}
        self.number, self.model = number, build(draw.model, seed=number)
        self.parameters = script.Parameters(self.model)
        loop, clip = draw.loop, None
        if loop.clip:
            limit, norm_type = script.CLIPS[loop.clip]
            clip = (
                sl.ClipGradNormConfig(limit, norm_type) if norm_type else sl.ClipGradConfig(limit)
            )
        make_optimizer = partial(script.optimizer_of, loop)
        self.s = job.stoke(
            self.model,
            make_optimizer(self.model) if loop.built_first else make_optimizer,
            batch_size_per_device=GLOBAL_BATCH // job.world,
            grad_accum_steps=loop.accumulation,
            grad_clip=clip,
            scheduler=script.SCHEDULERS[loop.scheduler],
            activation_checkpointing=["Block"] if self.leg.checkpointing else False,
            configs=configs_of(self.leg),
            timeout=20,
        )

    def run(self):
        s, loop, later = self.s, self.draw.loop, self.draw.legs[self.number + 1 :]
        batches = self._batches()
        if self.number:
            self._resume()
        for step in range(self.leg.start, later[0].start if later else loop.steps):
            self._micro_step(step, next(batches))
        if later:
            self._save(f"leg{self.number}")
        else:
            self.seen["the last weights"] = self.job.weights(s)
            self.seen["the last evaluation"] = script.evaluate(self.model, s.model)
        return self.seen

    def _resume(self):
        """A checkpoint does not say what is frozen, so the script freezes that again."""
        with warnings.catch_warnings():
            if self.draw.legs[self.number - 1].ranks != self.leg.ranks:
                warnings.filterwarnings("ignore", ".*The world size was", sl.StokeWarning)
            assert self.s.resume(self.job.folder / f"leg{self.number - 1}") is not None
        for event in self.draw.events:
            if event.step < self.leg.start and event.kind in ("freeze", "unfreeze"):
                self.parameters.freeze(self.model, event)

    def _save(self, name):
        self.s.save(self.job.folder / name, blocking=not self.leg.background_save)

    def _batches(self):
        """A loader finds its own place after a resume."""
        loop, job = self.draw.loop, self.job
        dataset = script.dataset_of(loop)
        if loop.loader:
            loader = self.s.DataLoader(dataset, sampler=script.Order(loop.samples))
            while True:
                yield from loader
        for step in range(self.leg.start, loop.steps):
            yield dataset[script.indices_at(loop, step)[job.rank :: job.world]]

    def _micro_step(self, step, batch):
        s, loop, weight = self.s, self.draw.loop, batch[-1].sum()
        loss = script.weighted_sum_of_losses(self.draw, s.model, batch, step) / weight
        self._events(step, "forward")
        s.backward(loss, weight=weight if loop.uneven_weights else None)
        self._events(step, "backward")
        result = s.step()
        if not result and loop.flushes and (step + 1) % loop.steps_per_epoch == 0:
            result = s.flush()
        if result:
            self.seen[f"the norm of the update in step {step}"] = result.grad_norm
            if self.draw.model.teacher == "between_updates":
                self.model.teach()
        self._events(step, "step")

    def _events(self, step, after):
        s = self.s
        for number, event in enumerate(self.draw.events_at(step, after)):
            label = f"{event!r} #{number}"
            if event.kind == "evaluate":
                self.seen[label] = script.evaluate(self.model, s.model)
            elif event.kind == "unsharded":
                with s.unsharded() as module:
                    self.seen[label] = script.evaluate(module, module)
            elif event.kind == "read":
                self.seen[label] = self.parameters.read(self.model, event)
            elif event.kind == "state_dict":
                self.seen[label] = {k: v.clone() for k, v in self.job.weights(s).items()}
            elif event.kind == "edit":
                self.parameters.edit(self.model, event)
            elif event.kind == "edit_unsharded":
                with s.unsharded() as module:
                    self.parameters.edit(module, event)
            elif event.kind in ("freeze", "unfreeze"):
                self.parameters.freeze(self.model, event)
            elif event.kind == "zero_grads":
                s.zero_grads()
            else:
                self._save("unused")
