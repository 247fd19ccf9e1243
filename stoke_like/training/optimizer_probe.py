"""How an optimizer's work may be divided among ranks, found by trying it on a few small tensors."""

import contextlib
import copy
import enum
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from stoke_like.errors import StokeError, StokeWarning
from stoke_like.runtime.nests import map_tensors, tensors_in
from stoke_like.runtime.randomness import random_state, set_random_state
from stoke_like.training.optimizer_binding import Place, move, refuse_stray_tensors
from stoke_like.training.optimizer_parts import (
    MEMBERS,
    STEP_HOOKS,
    Group,
    groups_in,
    optimizers_in,
)
from stoke_like.training.optimizer_state import split
from stoke_like.training.shape_watch import ShapeWatch


class OptimizerSharding(enum.Enum):
    """How a backend divides the optimizer's work among the ranks."""

    #: Every rank updates the whole model.
    NONE = enum.auto()
    #: Each rank updates some whole parameters.
    BY_PARAMETER = enum.auto()
    #: Each rank updates flat spans of the parameters.
    BY_ELEMENT = enum.auto()


_ELEMENTWISE = {
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.Adadelta,
    optim.Adagrad,
    optim.ASGD,
    optim.RMSprop,
    optim.Rprop,
}
_BY_PARAMETER = {optim.Adafactor, optim.Muon}
_STEPS = 8
# How much the gradients grow in each step of a trial. The second reaches any limit on their norm.
_GAINS = (1.0, 8.0)
# The most that a trial takes of a parameter's first two dimensions, and of each later one. Some
# optimizers treat a matrix as one only from 128 rows on.
_WIDEST, _WIDEST_LATER = 130, 3

#: Cuts a rank's part out of a sample's values, given the sample's number. None for no part.
_Share = Callable[[int, Tensor], Tensor | None]


@attrs.frozen
class _Outcome:
    """What a trial has made of its samples."""

    #: How far each one has moved.
    moved: list[Tensor]
    #: The state that the first pretend rank has for each, other than that with one value for each
    #: element. None if that is more than single numbers, so that no rank could save a part of it.
    other_state: list[str] | None
    #: Whether the optimizer has looked at a shape, or at a statistic of several elements.
    saw_whole: bool

    def moved_like(self, other: "_Outcome") -> bool:
        """Whether the weights are the same, up to rounding."""
        pairs = zip(self.moved, other.moved, strict=True)
        return all((ours - theirs).norm() <= 1e-3 * ours.norm() for ours, theirs in pairs)


def is_known_elementwise(optimizer: Optimizer) -> bool:
    """Whether this is one of torch's optimizers that update each element by itself."""
    return type(optimizer) in _ELEMENTWISE and not optimizer._optimizer_state_dict_post_hooks


def kind_of(group: Group) -> str:
    """What groups have in common that an optimizer treats alike, whatever their rates."""
    options = {key: value for key, value in group.items() if key not in (*MEMBERS, "lr")}
    return repr({k: bool(v) if isinstance(v, float) else v for k, v in sorted(options.items())})


def groups_needing_whole(
    optimizer: Optimizer, sharding: OptimizerSharding, backend: str, device: torch.device
) -> list[Group]:
    """The groups whose updates or state would be wrong on the flat spans that `sharding` makes.

    Raises:
        StokeError: The optimizer cannot be divided at all.
    """
    if sharding is OptimizerSharding.NONE or is_known_elementwise(optimizer):
        return []
    groups = optimizer.param_groups if sharding is OptimizerSharding.BY_ELEMENT else []
    if type(optimizer) in _BY_PARAMETER:
        return list(groups)
    probe = _Probe(optimizer, device)
    refuse_stray_tensors(optimizer, probe.twin({})[1], backend)
    state, drawn_by = random_state(device), "cuda" if device.type == "cuda" else "torch"
    try:
        if not probe.is_divisible(backend):
            is_random = not torch.equal(random_state(device)[drawn_by], state[drawn_by])
            cause = "draws random numbers" if is_random else "combines statistics of all parameters"
            raise StokeError(
                f"{type(optimizer).__name__} {cause}, but {backend} gives each rank only some "
                f'parameters, which changes its updates. Pass backend="ddp", or use an optimizer '
                f"that steps each parameter by itself, such as AdamW or Muon."
            )
        whole = {kind: not probe.is_elementwise(kind) for kind in set(map(kind_of, groups))}
        return [group for group in groups if whole[kind_of(group)]]
    finally:
        set_random_state(state, device)


class _Probe:
    """Steps copies of an optimizer on the corners of some of its parameters, whole and divided."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._parameters = {id(p): p for g in optimizer.param_groups for p in g["params"]}
        alike: dict[tuple[str, str], list[Tensor]] = {}
        for group in optimizer.param_groups:
            kind = kind_of(group)
            for p in group["params"]:
                if p.requires_grad and p.numel():
                    alike.setdefault((kind, self._marks(p)), []).append(p)
        #: By kind of group: the two largest of each set of parameters that it may treat alike.
        self._samples: dict[str, list[Tensor]] = {}
        for (kind, _), parameters in alike.items():
            self._samples.setdefault(kind, []).extend(sorted(parameters, key=Tensor.numel)[-2:])

    def _marks(self, parameter: Tensor) -> str:
        """What an optimizer may choose its rule by: the dimensions, and flags that were set."""
        state = self._optimizer.state.get(parameter)
        flags = vars(parameter) | (state if isinstance(state, dict) else {})
        return repr(
            [parameter.ndim, {k: v for k, v in flags.items() if isinstance(v, (bool, str))}]
        )

    def is_divisible(self, backend: str) -> bool:
        """Whether the parameters move alike when two optimizers have half of them each."""
        samples = list(itertools.chain.from_iterable(self._samples.values()))
        try:
            whole = {gain: self._trial(samples, [_all], gain) for gain in _GAINS}
        except Exception as error:
            warnings.warn(
                f"Could not try {type(self._optimizer).__name__} on a few small tensors "
                f"({error!r}). Under {backend} it is right only if it steps each parameter by "
                f"itself.",
                StokeWarning,
                stacklevel=2,
            )
            return True
        halves: list[_Share] = [
            lambda number, values: None if number % 2 else values,
            lambda number, values: values if number % 2 else None,
        ]
        with contextlib.suppress(Exception):
            return len(samples) < 2 or all(
                whole[gain].moved_like(self._trial(samples, halves, gain)) for gain in _GAINS
            )
        return False

    def is_elementwise(self, kind: str) -> bool:
        """Whether groups of this kind give the same weights and state on flat spans."""
        samples = self._samples.get(kind, [])
        spans: list[_Share] = [
            lambda _, values: values.reshape(-1)[: values.numel() // 3 + 1],
            lambda _, values: values.reshape(-1)[values.numel() // 3 + 1 :],
        ]
        with contextlib.suppress(Exception):
            whole = self._trial(samples, [_all])
            if whole.other_state is not None and not whole.saw_whole:
                divided = self._trial(samples, spans)
                return whole.moved_like(divided) and whole.other_state == divided.other_state
        return False

    def _trial(self, samples: list[Tensor], ranks: list[_Share], gain: float = 1.0) -> _Outcome:
        """Make a few steps, with an optimizer for each pretend rank."""
        generator = torch.Generator().manual_seed(0)

        def draw() -> list[Tensor]:
            draws = (torch.randn(_corner(p), generator=generator, device="cpu") for p in samples)
            return [x.to(self._device) * (3.0 if n % 2 else 0.1) for n, x in enumerate(draws)]

        start = draw()
        weights = [values.clone() for values in start]
        places = [self._places(samples, weights, share) for share in ranks]
        twins = [self.twin(own)[0] for own in places]
        watch = ShapeWatch()
        for step in range(_STEPS):
            # A trend, so that optimizers which estimate a step size from it do change theirs.
            gradients = [noise + values for noise, values in zip(draw(), start, strict=True)]
            for twin, own in zip(twins, places, strict=True):
                for sample, gradient in zip(samples, gradients, strict=True):
                    if (place := own.get(id(sample))) and place.tensor is not None:
                        place.tensor.grad = place.cut(gradient) * gain**step
                with watch:
                    type(twin).step(twin)
        moved = [after - before for after, before in zip(weights, start, strict=True)]
        held = [place.tensor for place in places[0].values() if place.tensor is not None]
        return _Outcome(moved, _other_state(twins[0], held), watch.saw_whole)

    def _places(
        self, samples: list[Tensor], weights: list[Tensor], share: _Share
    ) -> dict[int, Place]:
        """One pretend rank's tensors, which are views of `weights`."""
        places = {}
        for number, (sample, values) in enumerate(zip(samples, weights, strict=True)):

            def cut(whole: Tensor, number: int = number) -> Any:
                return share(number, whole[tuple(map(slice, _corner(whole)))])

            if (part := cut(values)) is not None and part.numel():
                tensor = torch.nn.Parameter(part.data)
                vars(tensor).update(vars(sample))
                places[id(sample)] = Place(sample.shape, tensor, cut)
        return places

    def twin(self, places: dict[int, Place]) -> tuple[Optimizer, list[str]]:
        """A copy that holds only `places`, and the strays that `move` reports."""
        twin = _copy_of(self._optimizer, self._parameters)
        for each in optimizers_in(twin):
            # State such as Adafactor's has a shape of its own, and cannot be cut to a corner.
            for key, parameter in self._parameters.items():
                shapes = {t.shape for t in tensors_in(each.state.get(parameter)) if t.ndim}
                if key in places and shapes - {parameter.shape}:
                    del each.state[parameter]
        nothing = {key: Place(p.shape, None, torch.clone) for key, p in self._parameters.items()}
        strays = move(twin, nothing | places)
        for group in groups_in(twin):
            # A warm-up may have set these to nothing, and LARS adapts only where there is decay.
            for option in ("lr", "weight_decay"):
                if isinstance(group.get(option), (int, float)):
                    group[option] = max(group[option], 1e-2)
        # A schedule-free optimizer refuses to step until it is told to train.
        if places and callable(train := getattr(type(twin), "train", None)):
            train(twin)
        return twin, strays


def _all(_: int, values: Tensor) -> Tensor:
    return values


def _corner(tensor: Tensor) -> list[int]:
    """The shape of the part of a parameter that a trial takes."""
    return [min(n, _WIDEST if dim < 2 else _WIDEST_LATER) for dim, n in enumerate(tensor.shape)]


def _copy_of(optimizer: Optimizer, parameters: dict[int, Tensor]) -> Optimizer:
    """A copy without step hooks, which shares the parameters and all else that is as large.

    `copy.deepcopy` would drop every attribute that torch does not know of.
    """
    originals = optimizers_in(optimizer)
    shapes = {parameter.shape for parameter in parameters.values() if parameter.numel() > 1}
    memo: dict[int, Any] = {id(each): object.__new__(type(each)) for each in originals}
    held = tensors_in([list(vars(each).values()) for each in originals])
    memo |= parameters | {id(tensor): tensor for tensor in held if tensor.shape in shapes}
    for each in originals:
        attributes = vars(memo[id(each)])
        for name, value in vars(each).items():
            # A scheduler puts its own `step` on the object, and that calls the original's.
            if name == "step":
                continue
            attributes[name] = {} if name in STEP_HOOKS else value
            if name not in STEP_HOOKS and not isinstance(value, torch.nn.Module):
                with contextlib.suppress(Exception):
                    attributes[name] = copy.deepcopy(value, memo)
    twin: Optimizer = memo[id(optimizer)]
    return twin


def _other_state(twin: Optimizer, held: list[Tensor]) -> list[str] | None:
    """See `_Outcome.other_state`."""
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
