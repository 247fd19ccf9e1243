"""Stepping copies of an optimizer on small tensors, as one pretend rank or as several."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.optim import Optimizer

from stoke_like.runtime.nests import map_tensors, tensors_in
from stoke_like.training.optimizer_binding import Place
from stoke_like.training.optimizer_parts import filling_empty_groups
from stoke_like.training.optimizer_state import split
from stoke_like.training.optimizer_twin import twin_of
from stoke_like.training.shape_watch import ShapeWatch

_STEPS = 8
# The most that a trial takes of a parameter's first two dimensions, and of each later one. Some
# optimizers treat a matrix as one only from 128 rows on.
_WIDEST, _WIDEST_LATER = 130, 3

#: Cuts a rank's part out of a sample's values, given the sample's number. None for no part.
Share = Callable[[int, Tensor], Tensor | None]


@attrs.frozen
class Outcome:
    """What a trial has made of its samples."""

    #: How far each one has moved.
    moved: list[Tensor]
    #: The state that the first pretend rank has for each, other than that with one value for each
    #: element. None if that is more than single numbers, so that no rank could save a part of it.
    other_state: list[str] | None
    #: Whether the optimizer has looked at a shape, or at a statistic of several elements.
    saw_whole: bool

    def moved_like(self, other: "Outcome") -> bool:
        """Whether the weights are the same, up to rounding."""
        pairs = zip(self.moved, other.moved, strict=True)
        return all((ours - theirs).norm() <= 1e-3 * ours.norm() for ours, theirs in pairs)


class Trials:
    """Makes and steps the copies of one optimizer."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        #: Whether each step runs within `filling_empty_groups`.
        self.fills = False

    def tiny_places(self, parameters: list[Tensor]) -> dict[int, Place]:
        """Tensors with at most two elements in each dimension, for a look at what a step does."""

        def cut(whole: Tensor) -> Tensor:
            return whole[(slice(2),) * whole.ndim]

        places = {}
        for parameter in parameters:
            shape = [min(size, 2) for size in parameter.shape]
            tensor = torch.nn.Parameter(torch.ones(shape, device=self._device))
            vars(tensor).update(vars(parameter))
            places[id(parameter)] = Place(parameter.shape, tensor, cut)
        return places

    def run(self, samples: list[Tensor], ranks: list[Share], gain: float = 1.0) -> Outcome:
        """Make a few steps, with an optimizer for each pretend rank."""
        generator = torch.Generator().manual_seed(0)

        def draw() -> list[Tensor]:
            draws = (torch.randn(corner(p), generator=generator, device="cpu") for p in samples)
            return [x.to(self._device) * (3.0 if n % 2 else 0.1) for n, x in enumerate(draws)]

        start = draw()
        weights = [values.clone() for values in start]
        places = [self._places(samples, weights, share) for share in ranks]
        twins = [self.twin(own) for own in places]
        saw_whole = False
        for step in range(_STEPS):
            # A trend, so that optimizers which estimate a step size from it do change theirs.
            gradients = [noise + values for noise, values in zip(draw(), start, strict=True)]
            for twin, own in zip(twins, places, strict=True):
                for sample, gradient in zip(samples, gradients, strict=True):
                    if (place := own.get(id(sample))) and place.tensor is not None:
                        place.tensor.grad = place.cut(gradient) * gain**step
                saw_whole |= self.step(twin)
        for own in places:
            for sample, values in zip(samples, weights, strict=True):
                # An assignment to `.data` has made it a view of something else.
                if (place := own.get(id(sample))) and place.tensor is not None:
                    place.cut(values).copy_(place.tensor.detach())
        moved = [after - before for after, before in zip(weights, start, strict=True)]
        held = [place.tensor for place in places[0].values() if place.tensor is not None]
        return Outcome(moved, _other_state(twins[0], held), saw_whole)

    def _places(
        self, samples: list[Tensor], weights: list[Tensor], share: Share
    ) -> dict[int, Place]:
        """One pretend rank's tensors, which are views of `weights`."""
        places = {}
        for number, (sample, values) in enumerate(zip(samples, weights, strict=True)):

            def cut(whole: Tensor, number: int = number) -> Any:
                return share(number, whole[tuple(map(slice, corner(whole)))])

            if (part := cut(values)) is not None and part.numel():
                tensor = torch.nn.Parameter(part.data)
                vars(tensor).update(vars(sample))
                places[id(sample)] = Place(sample.shape, tensor, cut)
        return places

    def twin(self, places: dict[int, Place]) -> Optimizer:
        """A copy of the optimizer that holds `places` for its parameters, ready to step."""
        twin, _ = twin_of(self._optimizer, places)
        # A schedule-free optimizer refuses to step until it is told to train.
        if callable(train := getattr(type(twin), "train", None)):
            with contextlib.nullcontext() if places else contextlib.suppress(Exception):
                train(twin)
        return twin

    def step(self, twin: Optimizer) -> bool:
        """Make one step. Returns whether the optimizer has looked at a tensor as a whole."""
        filled = (
            filling_empty_groups(twin, self._device) if self.fills else contextlib.nullcontext()
        )
        with filled, ShapeWatch() as watch:
            type(twin).step(twin)
        return bool(watch.saw_whole)


def corner(tensor: Tensor) -> list[int]:
    """The shape of the part of a parameter that a trial takes."""
    return [min(n, _WIDEST if dim < 2 else _WIDEST_LATER) for dim, n in enumerate(tensor.shape)]


def _other_state(twin: Optimizer, held: list[Tensor]) -> list[str] | None:
    """See `Outcome.other_state`."""
    entries = split(twin, {id(tensor): str(n) for n, tensor in enumerate(held)}).entries

    def others(tensor: Tensor, value: Any) -> Iterator[Any]:
        for item in value.values() if isinstance(value, dict) else [value]:
            if not (isinstance(item, Tensor) and item.shape == tensor.shape):
                yield item

    found = [
        [item for entry in entries.get(str(n), []) for item in others(tensor, entry.value)]
        for n, tensor in enumerate(held)
    ]
    if any(tensor.numel() > 1 for tensor in tensors_in(found)):
        return None
    return [repr(map_tensors(Tensor.tolist, items)) for items in found]
