"""What each backend holds in the course of a window, laid over the timeline of a trace.

These follow the code in `backends` and in the libraries. tests/system/test_estimate.py holds them
to real runs.
"""

from collections import Counter
from collections.abc import Mapping

import attrs

from stoke_like.catalog import BACKENDS
from stoke_like.memory.costs import Cost
from stoke_like.memory.job import Job
from stoke_like.memory.recorder import Event, Moment
from stoke_like.memory.step import Step
from stoke_like.memory.trace import Trace

PARTS = (
    *("parameters", "gradients", "optimizer", "buckets"),
    *("gathered", "activations", "temporaries"),
)
#: The default of HOROVOD_FUSION_THRESHOLD.
_HOROVOD_BUFFER = 128 * 2**20


@attrs.frozen(kw_only=True)
class Inventory:
    """All that a schedule needs to know of a model and its run."""

    job: Job
    cost: Cost
    step: Step
    #: The elements of each trainable parameter.
    trained: Mapping[str, int]
    #: For each of FSDP2's units, of which the root is "": its trainable and its frozen elements.
    units: Mapping[str, tuple[int, int]]
    #: The bytes of the model's buffers.
    buffers: int
    on_cpu: bool
    #: The parts that are kept on the host, beside a device.
    offloaded: tuple[str, ...] = ()


class Schedule:
    """A backend that keeps the whole model, and whose gradients stay where they arrive."""

    #: Whether the optimizer gets whole tensors, and not some rows of each.
    steps_whole_tensors = True
    #: Whether the peak varies from run to run, with the moment at which a message is let go.
    races = False

    def __init__(self, inventory: Inventory) -> None:
        self.inventory, self.job, self.cost = inventory, inventory.job, inventory.cost
        self.held: dict[str, float] = dict.fromkeys(PARTS, 0)
        self.held["parameters"] = self.cost.parameters + inventory.buffers
        self.held["optimizer"] = self.cost.optimizer
        self.held["buckets"] = self.cost.buckets
        if inventory.job.gradient_as_bucket_view:
            self.held["gradients"] = self.cost.gradients
        self.is_first = self.is_last = True
        self._peak = dict.fromkeys(PARTS, 0.0)

    def peak(self, trace: Trace) -> dict[str, int]:
        """Go through a window and its update, and return the parts at the highest point."""
        count = min(self.job.micro_batches, 3)
        for number in range(count):
            self.is_first, self.is_last = number == 0, number == count - 1
            for event in trace.events:
                self.held["activations"] = event.peak
                self.look()
                self.held["activations"] = event.live
                self._follow(event)
                self.look()
        self.held["activations"] = trace.left
        if self.job.optimizer != "none":
            self.update()
        return {part: round(size) for part, size in self._peak.items()}

    def peak_by_formula(self) -> dict[str, int]:
        """The same without a trace, and so without activations."""
        self.held["gradients"] = self.cost.gradients
        self.look(temporaries=self.cost.transient)
        if self.job.optimizer != "none":
            self.update()
        return {part: round(size) for part, size in self._peak.items()}

    def look(self, **more: float) -> None:
        """Take note of what is held now, with `more` that is there only for this moment."""
        now = {part: size + more.get(part, 0) for part, size in self.held.items()}
        now |= dict.fromkeys(self.inventory.offloaded, 0)
        if sum(now.values()) > sum(self._peak.values()):
            self._peak = now

    def _follow(self, event: Event) -> None:
        {
            Moment.ENTER: self.enter,
            Moment.LEAVE: self.leave,
            Moment.BEGIN_BACKWARD: self.begin_backward,
            Moment.GRADIENT: self.take_gradient,
            Moment.END_BACKWARD: self.end_backward,
        }[event.moment](event.name)

    def enter(self, unit: str) -> None:
        """A unit's forward starts."""

    def leave(self, unit: str) -> None:
        """A unit's forward ends."""

    def begin_backward(self, unit: str) -> None:
        """A unit's backward starts."""

    def end_backward(self, unit: str) -> None:
        """A unit's backward ends."""

    def take_gradient(self, name: str) -> None:
        """A parameter's gradient has been computed."""
        if self.is_first:
            size = self.job.weight_bytes * self.inventory.trained[name]
            whole = self.job.weight_bytes * self.job.model.trainable
            self.held["gradients"] = min(self.held["gradients"] + size, whole)

    def update(self) -> None:
        """The optimizer steps, once all gradients are there."""
        self.held["gradients"] = self.cost.gradients
        if "optimizer" not in self.inventory.offloaded:
            # Gloo's threads may still hold the last messages to the owners, so half are counted.
            late = self.cost.to_owners / 2 * self.inventory.on_cpu
            self.look(temporaries=self.cost.in_update + late + self._of_the_step())

    def _of_the_step(self) -> float:
        share = self.cost.stepped / max(self.job.model.trainable, 1)
        return self.inventory.step.temporaries_of(share, whole_tensors=self.steps_whole_tensors)


class _Horovod(Schedule):
    """Gradients are reduced in one buffer, whose size does not depend on the model."""

    def peak(self, trace: Trace) -> dict[str, int]:
        self.held["buckets"] = _HOROVOD_BUFFER * (self.job.ranks > 1)
        return super().peak(trace)


class _ByFormula(Schedule):
    """A backend whose course is not followed. All that it ever adds is there for each pass."""

    def enter(self, unit: str) -> None:
        self.held["temporaries"] = self.cost.transient
        self.held["gradients"] = self.cost.gradients

    def take_gradient(self, name: str) -> None:
        pass

    def update(self) -> None:
        self.held["temporaries"] = 0
        super().update()


class _FairscaleFSDP(_ByFormula):
    """The model is one unit, whose gradient is padded and stacked after the backward."""

    def enter(self, unit: str) -> None:
        self.held["gathered"] = self.job.mean_gathered_bytes * self.job.model.total

    def begin_backward(self, unit: str) -> None:
        self.held["temporaries"] = self.job.gathered_bytes * self.job.model.trainable

    def end_backward(self, unit: str) -> None:
        if not unit:
            self.held["temporaries"] = 0
            self.look(temporaries=4 * self.job.model.trainable * (2.1 + 1 / self.job.ranks))
            self.held["gathered"], self.held["gradients"] = 0, self.cost.gradients


class _Zero1(Schedule):
    """The new weights are gathered into the flat model, which Gloo does through a copy."""

    def update(self) -> None:
        super().update()
        self._gather_weights()

    def _gather_weights(self) -> None:
        self.held["gradients"] = 0
        whole = self.job.weight_bytes * self.job.model.trainable
        self.look(temporaries=whole * self.inventory.on_cpu)


class _Zero2(_Zero1):
    """Each gradient is copied into a bucket, which is flattened once more to be reduced.

    From there it goes to a partition, of which each backward makes a new one.
    """

    races = True

    def __init__(self, inventory: Inventory) -> None:
        super().__init__(inventory)
        self._bucket, self._filled = self.job.weight_bytes * self.job.zero_bucket, 0
        sizes = list(inventory.trained.values())
        self._partition = self.job.weight_bytes * _largest_partition(sizes, self.job.ranks)

    def take_gradient(self, name: str) -> None:
        size = self.job.weight_bytes * self.inventory.trained[name]
        self.held["buckets"] = self._bucket
        if self._filled and self._filled + size > self._bucket:
            self._reduce(beside=size)
        self.look(gradients=size)
        # One that is larger than the bucket waits where it is.
        self.held["temporaries"] = size if size > self._bucket else 0
        self._filled += size

    def end_backward(self, unit: str) -> None:
        if not unit:
            self._reduce(beside=0)
            self.held["buckets"], self.held["gradients"] = 0, self._partition

    def _reduce(self, beside: int) -> None:
        self.look(gradients=beside, temporaries=self._filled)
        before = self.held["gradients"]
        self.held["gradients"] = self._partition * (1 if self.is_first else 2)
        # Whether Gloo's thread has let go of the message by now is a race, so half is counted.
        new = self.held["gradients"] - before
        late = max(0, self._filled - new / 2) if self.inventory.on_cpu else 0
        self.look(gradients=beside, temporaries=late)
        self.held["temporaries"] = self._filled = 0

    def update(self) -> None:
        if self.job.whole_elements or self.job.half_model or self.inventory.offloaded:
            super().update()
            return
        # The partition is flattened, and is freed before the optimizer steps.
        self.look(temporaries=self.cost.in_update)
        self.held["gradients"] = self.cost.gradients
        self.look(temporaries=self._of_the_step())
        self._gather_weights()


def _largest_partition(sizes: list[int], ranks: int) -> int:
    """The most elements in the tensors of which one rank's span of the flat model has a part."""
    span, start = max(-(-sum(sizes) // ranks), 1), 0
    held: Counter[int] = Counter()
    for size in sizes:
        held.update(dict.fromkeys(range(start // span, (start + size - 1) // span + 1), size))
        start += size
    return max(held.values(), default=0)


class _FSDP2(Schedule):
    """A unit is gathered into one buffer and copied out, and its gradients are copied into one."""

    steps_whole_tensors = False
    races = True

    def __init__(self, inventory: Inventory) -> None:
        super().__init__(inventory)
        job, self._units = self.job, inventory.units
        frozen = 2 if job.mixed else job.frozen_bytes / max(job.model.frozen, 1)
        self._size = {
            unit: job.gathered_bytes * trained + frozen * others
            for unit, (trained, others) in self._units.items()
        }
        self._whole: set[str] = set()
        #: The units whose forwards have ended, and those whose backwards have begun, in order.
        self._ended: list[str] = []
        self._begun: list[str] = []
        self._prefetched: str | None = None
        #: The bytes of the last gather's buffer, and of the last reduction's.
        self._gather_buffer = self._reduce_buffer = 0.0
        #: The bytes of the gradients that each unit has not reduced, and of all that are sharded.
        self._arrived = dict.fromkeys(self._units, 0.0)
        self._summed: dict[str, float] = {}
        self._sharded: dict[str, float] = {}
        #: The bytes that are counted for a message which Gloo has not let go of yet.
        self._late = 0.0
        self._count()

    def peak(self, trace: Trace) -> dict[str, int]:
        if self.inventory.on_cpu and self.job.shards > 1:
            # Whether Gloo's thread still has a block's last message is a race, so half is counted.
            blocks = [trained for unit, (trained, _) in self._units.items() if unit]
            self._late = 4 * max(blocks, default=0) / 2
        return super().peak(trace)

    def _count(self) -> None:
        self.held["gathered"] = sum(self._size[unit] for unit in sorted(self._whole))
        prefetched = 0 if self._prefetched is None else self._size[self._prefetched]
        self.held["buckets"] = self._gather_buffer + self._reduce_buffer + prefetched + self._late
        self.held["gradients"] = sum(self._sharded.values())
        self.held["temporaries"] = sum(self._arrived.values()) + sum(self._summed.values())

    def _look_at_gather(self, size: float) -> None:
        """Gloo gathers into a buffer of its own, and 16-bit shards are cast first."""
        own = size / self.job.shards if self.job.mixed or self.inventory.offloaded else 0
        self.look(buckets=size + max(own, size * self.inventory.on_cpu))

    def enter(self, unit: str) -> None:
        if unit not in self._whole:
            self._look_at_gather(self._size[unit])
            self._whole.add(unit)
            self._gather_buffer = self._size[unit] if self.job.shards > 1 else 0
            self._count()

    def leave(self, unit: str) -> None:
        self._ended.append(unit)
        if not unit:
            self._gather_buffer = 0
        elif self.job.reshard_after_forward and self.job.keep == "nothing":
            self._whole.discard(unit)
        self._count()

    def begin_backward(self, unit: str) -> None:
        for other in [u for u in self._begun if u and not unit.startswith(f"{u}.")]:
            self.end_backward(other)
        self._begun.append(unit)
        if unit not in self._whole:
            if self._prefetched != unit:
                self._look_at_gather(self._size[unit])
            self._prefetched = None
            self._whole.add(unit)
            self._count()
            self.look(buckets=self._size[unit])
        if unit in self._ended:
            del self._ended[len(self._ended) - 1 - self._ended[::-1].index(unit) :]
        if self._ended and self._ended[-1] not in self._whole and self._prefetched is None:
            self._look_at_gather(self._size[self._ended[-1]])
            self._prefetched = self._ended[-1]
        self._count()

    def take_gradient(self, name: str) -> None:
        units = (unit for unit in self._units if name.startswith(f"{unit}."))
        unit = max(units, key=len, default="")
        self._arrived[unit] += self.job.gathered_bytes * self.inventory.trained[name]
        self._count()

    def end_backward(self, unit: str) -> None:
        if not unit:
            for other in [u for u in self._units if u and (u in self._begun or self._arrived[u])]:
                self.end_backward(other)
        elif unit not in self._begun and not self._arrived[unit]:
            return
        self._begun = [other for other in self._begun if other != unit]
        defers = self.job.keep == "gradients" and self.job.shards > 1
        if defers and not (self.is_first and self.is_last):
            self._add_to_sums(unit)
        if self.is_last or self.job.keep == "nothing":
            self._whole.discard(unit)
        if self.is_last or not defers:
            self._reduce(unit)
        if not unit:
            self._reduce_buffer, self._prefetched, self._ended = 0, None, []
            if self.is_last or self.job.keep == "nothing":
                self._whole.clear()
        self._count()

    def _add_to_sums(self, unit: str) -> None:
        self._summed[unit], self._arrived[unit] = 4 * self._units[unit][0], 0
        self._count()
        self.look()

    def _reduce(self, unit: str) -> None:
        size = 4 * self._units[unit][0]
        if not size:
            return
        self._reduce_buffer = size
        self._count()
        self.look()
        self._arrived[unit] = self._summed[unit] = 0
        self._count()
        # Gloo reduces a whole copy.
        copy = size if self.inventory.on_cpu and self.job.shards > 1 else 0
        self.look(buckets=size / self.job.shards + copy)
        self._sharded[unit] = size / self.job.shards


_SCHEDULES: dict[str, type[Schedule]] = {
    "horovod": _Horovod,
    "fsdp2": _FSDP2,
    "fairscale-fsdp": _FairscaleFSDP,
    "deepspeed-zero1": _Zero1,
    "deepspeed-zero2": _Zero2,
}


def schedule_of(backend: str, inventory: Inventory) -> Schedule:
    """A backend's schedule. One that has none gets the plain one, or from stage 2 the formula's."""
    default = Schedule if BACKENDS[backend].stage < 2 else _ByFormula
    return _SCHEDULES.get(backend, default)(inventory)
