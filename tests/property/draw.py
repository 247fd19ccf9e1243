"""What a seed stands for: a model, a loop, what the script does on the way, and where it saves.

A draw is plain data. Each default is the simplest choice, and a draw prints only what differs.
"""

import random

import attrs

from stoke_like.status import BACKENDS

#: Samples in one micro-step on all ranks together. One, two or three ranks can share them.
GLOBAL_BATCH = 6
EDITS = ("in_place", "data", "assignment", "batched", "index", "copy", "init")
#: The calls after which a script may look at the model. It changes something only after the last.
MOMENTS = ("forward", "backward", "step")
_SHARDED = ("fsdp2", "deepspeed-zero3", "fairscale-fsdp")


class _Brief:
    """Prints as the call that makes it, without the defaults."""

    def __repr__(self):
        values = [(field, getattr(self, field.name)) for field in attrs.fields(type(self))]
        shown = [f"{field.name}={value!r}" for field, value in values if value != field.default]
        return f"{type(self).__name__}({', '.join(shown)})"


@attrs.frozen(repr=False)
class Model(_Brief):
    """The features of `network.Network`, which explains them."""

    depth: int = 2
    width: int = 4
    norm: bool = False
    tied: str | None = None
    frozen: str | None = None
    unused: str | None = None
    scalar: bool = False
    empty: bool = False
    runs_twice: bool = False
    skips: bool = False
    buffers: bool = False
    between_blocks: str = "tensor"
    output: str = "tensor"
    kept_terms: bool = False
    reaches_in: str | None = None
    teacher: str | None = None
    follows_by: str = "in_place"
    writes: str | None = None
    embedding: str | None = None


@attrs.frozen(repr=False)
class Loop(_Brief):
    """How the model is trained. Without a loader, the script slices whole batches itself."""

    epochs: int = 1
    samples: int = 3 * GLOBAL_BATCH
    accumulation: int = 1
    optimizer: str = "sgd"
    groups: bool = False
    built_first: bool = False
    scheduler: str | None = None
    clip: str | None = None
    uneven_weights: bool = False
    loader: bool = False
    flushes: bool = False
    two_forwards: bool = False

    @property
    def steps_per_epoch(self):
        return -(-self.samples // GLOBAL_BATCH)

    @property
    def steps(self):
        return self.epochs * self.steps_per_epoch


@attrs.frozen(repr=False)
class Event(_Brief):
    """Something that the script does in the micro-step `step`, after the call `after`."""

    step: int
    kind: str
    after: str = "step"
    #: Chooses the parameters, for the kinds that take some.
    target: int = 0
    means: str = "in_place"


@attrs.frozen(repr=False)
class Leg(_Brief):
    """One Stoke's part of the run. It resumes at the micro-step `start`, and ends with a save."""

    backend: str
    start: int = 0
    world: int = 2
    checkpointing: bool = False
    #: Whether the backend keeps parameters gathered where it can.
    keeps_gathered: bool = False
    #: Another way to divide the parameters, which `on_stoke.configs_of` explains.
    layout: str | None = None
    background_save: bool = False

    @property
    def ranks(self):
        return 1 if self.backend == "single" else self.world


@attrs.frozen
class Draw:
    """A whole run."""

    model: Model
    loop: Loop
    events: tuple[Event, ...]
    legs: tuple[Leg, ...]

    def __str__(self):
        events, legs = ("".join(f"\n    {x!r}," for x in xs) for xs in (self.events, self.legs))
        return f"Draw(\n  {self.model!r},\n  {self.loop!r},\n  ({events}),\n  ({legs}),\n)"

    def events_at(self, step, after):
        return [event for event in self.events if (event.step, event.after) == (step, after)]


class _Dice(random.Random):
    def chance(self, probability=0.3):
        return self.random() < probability

    def maybe(self, *choices, probability=0.3):
        return self.choice(choices) if self.chance(probability) else None


def draw(backend, seed):
    """The run of a seed. It starts on `backend`, and each backend has draws of its own."""
    dice = _Dice(f"{backend} {seed}")
    loop = _loop(dice)
    model = _model(dice, loop)
    events = [_event(dice, model, loop) for _ in range(dice.randint(0, 7))]
    starts = sorted(dice.sample(range(1, loop.steps), dice.choice([0, 1, 1, 2])))
    legs = [_leg(dice, backend, 0)]
    for start in starts:
        other = dice.maybe(*BACKENDS, *_SHARDED, probability=0.4)
        legs.append(_leg(dice, other or backend, start))
    return Draw(model, loop, tuple(sorted(events, key=lambda event: event.step)), tuple(legs))


def _loop(dice):
    loader, steps = dice.chance(0.6), dice.randint(3, 4)
    optimizers = ["sgd"] * 12 + ["nesterov", "adamw", "amsgrad", "rmsprop", "adagrad"] * 3
    return Loop(
        epochs=dice.randint(1, 2),
        samples=steps * GLOBAL_BATCH - (dice.randrange(GLOBAL_BATCH) if loader else 0),
        accumulation=dice.choice([1, 2, 2, 3]),
        optimizer=dice.choice([*optimizers, "adafactor"]),
        groups=dice.chance(0.4),
        built_first=dice.chance(),
        scheduler=dice.maybe("linear", "cosine", probability=0.4),
        clip=dice.maybe("norm", "largest", "value", probability=0.4),
        uneven_weights=dice.chance(0.4),
        loader=loader,
        flushes=dice.chance(0.6),
        two_forwards=dice.chance(0.15),
    )


def _model(dice, loop):
    # A filler would renormalize rows that the global batch does not have.
    embeddings = ["plain", "padded", "tied"] + ([] if loop.loader else ["max_norm"] * 2)
    # In plain torch, a write that autograd sees must not come between a forward and its backward.
    seen = [] if loop.two_forwards else ["no_grad"]
    return Model(
        depth=dice.randint(1, 3),
        width=dice.choice([3, 4, 5, 7, 11]),
        norm=dice.chance(),
        tied=dice.maybe("blocks", "block_and_root", "module"),
        frozen=dice.maybe("stem", "block", "biases"),
        unused=dice.maybe("root", "block", "whole_block"),
        scalar=dice.chance(),
        # Plain torch has neither Adafactor's mean nor a largest element of an empty tensor.
        empty=dice.chance(0.2) and loop.optimizer != "adafactor" and loop.clip != "largest",
        runs_twice=dice.chance(),
        skips=dice.chance(0.15),
        buffers=dice.chance(),
        between_blocks=dice.choice(["tensor"] * 3 + ["dict", "box", "closure"]),
        output=dice.choice(["tensor"] * 3 + ["dict", "box", "closure", "distribution"]),
        kept_terms=dice.chance(),
        reaches_in=dice.maybe("weight", "layer", "penalty"),
        teacher=dice.maybe("between_updates", "in_forward"),
        follows_by=dice.choice(EDITS[:4]),
        writes=dice.maybe("own", "parent", *seen),
        embedding=dice.maybe(*embeddings, probability=0.4),
    )


def _event(dice, model, loop):
    step, target = dice.randrange(loop.steps), dice.randrange(1, 100)
    if dice.chance(0.45):
        kind = dice.choice(["evaluate", "unsharded", "read", "read", "state_dict"])
        moments = MOMENTS[1:] if model.writes == "no_grad" else MOMENTS
        return Event(step, kind, dice.maybe(*moments, probability=0.5) or "step", target)
    kinds = ["edit"] * 3 + ["edit_unsharded", "freeze", "freeze", "unfreeze", "zero_grads", "save"]
    return Event(step, dice.choice(kinds), target=target, means=dice.choice(EDITS))


def _leg(dice, backend, start):
    sharded = backend in _SHARDED
    return Leg(
        backend,
        start,
        world=3 if dice.chance(0.15) else 2,
        checkpointing=dice.chance(),
        keeps_gathered=dice.chance(0.4) and sharded,
        layout=dice.maybe("first", "second", probability=0.35) if sharded else None,
        background_save=dice.chance(0.2),
    )
