"""How an optimizer's work may be divided among ranks, found by trying it on a few small tensors."""

import contextlib
import enum
import itertools
import warnings
from collections.abc import Callable

import attrs
import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from stoke_like.errors import StokeError, StokeWarning
from stoke_like.runtime.nests import tensors_in
from stoke_like.runtime.randomness import random_state, set_random_state
from stoke_like.training.optimizer_binding import Divider, Place, refuse_stray_tensors
from stoke_like.training.optimizer_parts import MEMBERS, Group, optimizers_in
from stoke_like.training.optimizer_trials import Outcome, Share, Trials, corner
from stoke_like.training.optimizer_twin import counters_of, twin_of
from stoke_like.training.shape_watch import Communicated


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
# How much the gradients grow in each step of a trial. The second reaches any limit on their norm.
_GAINS = (1.0, 8.0)
# A step after any warm-up, and a multiple of the usual periods. An fp32 counter holds it exactly.
_LATE = 2**8 * 3**2 * 5**4 * 7


@attrs.frozen
class Needs:
    """What an optimizer needs in order to be divided."""

    #: The groups whose updates or state would be wrong on flat spans.
    whole: list[Group] = attrs.Factory(list)
    #: Whether it fails on an empty group, and has to step within `filling_empty_groups`.
    placeholders: bool = False
    #: Whether it would step the frozen parameters in `whole`, which get no owner.
    steps_frozen: bool = False


def is_known_elementwise(optimizer: Optimizer) -> bool:
    """Whether this is one of torch's optimizers that update each element by itself."""
    return type(optimizer) in _ELEMENTWISE and not optimizer._optimizer_state_dict_post_hooks


def kind_of(group: Group) -> str:
    """What groups have in common that an optimizer treats alike, whatever their rates."""
    options = {key: value for key, value in group.items() if key not in (*MEMBERS, "lr")}
    return repr({k: bool(v) if isinstance(v, float) else v for k, v in sorted(options.items())})


def needs_of(
    optimizer: Optimizer, sharding: OptimizerSharding, divider: Divider, device: torch.device
) -> Needs:
    """What it takes for the optimizer to make plain torch's updates under `sharding`.

    Raises:
        StokeError: The optimizer cannot be divided at all.
    """
    if sharding is OptimizerSharding.NONE or is_known_elementwise(optimizer):
        return Needs()
    groups = optimizer.param_groups if sharding is OptimizerSharding.BY_ELEMENT else []
    if type(optimizer) in _BY_PARAMETER:
        return Needs(list(groups))
    refuse_stray_tensors(optimizer, twin_of(optimizer, {})[1], divider)
    state = random_state(device)
    try:
        # Compiled code would be compiled for the trial's shapes, and could hide from the watch.
        with torch.compiler.set_stance("force_eager"):
            return _Probe(optimizer, device, divider).needs(groups)
    except Communicated as call:
        raise StokeError(
            f"{type(optimizer).__name__} calls torch.distributed.{call} in its step, as if all "
            f"ranks held the same parameters, but {divider} gives each rank only some. Use its "
            f"variant for a single device, whose work is then divided, or pass {divider.way_out}."
        ) from None
    finally:
        set_random_state(state, device)


class _Probe:
    """Chooses the trials for an optimizer, and draws the conclusions."""

    def __init__(self, optimizer: Optimizer, device: torch.device, divider: Divider) -> None:
        self._optimizer, self._device, self._divider = optimizer, device, divider
        #: The trainable parameters, by kind of group.
        self._trained: dict[str, list[Tensor]] = {}
        for group in optimizer.param_groups:
            trained = [p for p in group["params"] if p.requires_grad and p.numel()]
            self._trained.setdefault(kind_of(group), []).extend(trained)
        self._samples = self._choose_samples(lambda _: True)
        self._trials = Trials(optimizer, device)

    def needs(self, groups: list[Group]) -> Needs:
        """Make all trials. `groups` are those that the backend would cut into flat spans."""
        self._trials.fills = not self._steps_with_nothing()
        state = random_state(self._device)
        if not self._is_divisible(cuts=bool(groups)):
            drawn_by = "cuda" if self._device.type == "cuda" else "torch"
            cause = "combines statistics of all parameters"
            if not torch.equal(random_state(self._device)[drawn_by], state[drawn_by]):
                cause = "draws random numbers"
            elif self._trials.fills and not self._steps_with_nothing():
                cause = "cannot step a group that has no parameter"
            raise self._refusal(cause)
        elementwise = set(filter(self._is_elementwise, set(map(kind_of, groups))))
        whole = [group for group in groups if kind_of(group) not in elementwise]
        has_frozen = any(not p.requires_grad for group in whole for p in group["params"])
        return Needs(
            whole,
            placeholders=self._trials.fills and self._steps_with_nothing(),
            steps_frozen=has_frozen and self._steps_without_gradients(),
        )

    def _refusal(self, cause: str) -> StokeError:
        return StokeError(
            f"{type(self._optimizer).__name__} {cause}, but {self._divider} gives each rank only "
            f"some parameters, which changes its updates. Pass {self._divider.way_out}, or use an "
            f"optimizer that steps each parameter of its groups by itself, such as AdamW or Muon."
        )

    def _choose_samples(self, may_take: Callable[[Tensor], bool]) -> dict[str, list[Tensor]]:
        """By kind of group: the two largest of each set of parameters that it may treat alike."""
        samples: dict[str, list[Tensor]] = {}
        for kind, parameters in self._trained.items():
            alike: dict[str, list[Tensor]] = {}
            for parameter in filter(may_take, parameters):
                alike.setdefault(self._marks(parameter), []).append(parameter)
            samples[kind] = [
                p for own in alike.values() for p in sorted(own, key=Tensor.numel)[-2:]
            ]
        return samples

    def _marks(self, parameter: Tensor) -> str:
        """What an optimizer may choose its rule by: the dimensions, and flags that were set."""
        state = self._optimizer.state.get(parameter)
        flags = vars(parameter) | (state if isinstance(state, dict) else {})
        return repr(
            [parameter.ndim, {k: v for k, v in flags.items() if isinstance(v, (bool, str))}]
        )

    def _steps_with_nothing(self) -> bool:
        """Whether a rank that holds no parameter can step."""
        with contextlib.suppress(Exception):
            self._trials.step(self._trials.twin({}))
            return True
        return False

    def _steps_without_gradients(self) -> bool:
        """Whether it works on parameters that have no gradient, as frozen ones have not."""
        places = self._trials.tiny_places(_joined(self._samples))
        with contextlib.suppress(Exception):
            self._trials.step(self._trials.twin(places))
        return any(getattr(place.tensor, "grad", None) is not None for place in places.values())

    def _is_divisible(self, *, cuts: bool) -> bool:
        """Whether the parameters move alike when two optimizers have half of them each."""
        if (whole := self._undivided()) is None:
            return True
        held = (value for each in optimizers_in(self._optimizer) for value in vars(each).values())
        has_moved = any(moved.any() for moved in whole[_GAINS[0]].moved)
        if cuts and not has_moved and any(isinstance(value, torch.nn.Module) for value in held):
            raise self._refusal("steps the model's parameters, and not those in its groups")
        samples = _joined(self._samples)
        halves: list[Share] = [
            lambda number, values: None if number % 2 else values,
            lambda number, values: values if number % 2 else None,
        ]
        with contextlib.suppress(Exception):
            return len(samples) < 2 or all(
                whole[gain].moved_like(self._trials.run(samples, halves, gain)) for gain in _GAINS
            )
        return False

    def _undivided(self) -> dict[float, Outcome] | None:
        """One optimizer's outcome for each gain. None, after a warning, if it takes no samples."""
        # State that a constructor has made may fit only those that are taken whole.
        small = self._choose_samples(lambda p: corner(p) == list(p.shape))
        for chosen in [self._samples, small] if len(_joined(small)) > 1 else [self._samples]:
            try:
                whole = {gain: self._trials.run(_joined(chosen), [_all], gain) for gain in _GAINS}
            except Exception as error:
                failure = error
            else:
                self._samples = chosen
                return whole
        warnings.warn(
            f"Could not try {type(self._optimizer).__name__} on a few small tensors ({failure!r}). "
            f"Under {self._divider} it is right only if it steps each parameter by itself.",
            StokeWarning,
            stacklevel=2,
        )
        return None

    def _is_elementwise(self, kind: str) -> bool:
        """Whether groups of this kind give the same weights and state on flat spans."""
        samples = self._samples[kind]
        spans: list[Share] = [
            lambda _, values: values.reshape(-1)[: values.numel() // 3 + 1],
            lambda _, values: values.reshape(-1)[values.numel() // 3 + 1 :],
        ]
        with contextlib.suppress(Exception):
            whole = self._trials.run(samples, [_all])
            if samples and whole.other_state is not None and not whole.saw_whole:
                divided = self._trials.run(samples, spans)
                return (
                    whole.moved_like(divided)
                    and whole.other_state == divided.other_state
                    and not self._looks_at_others_or_later(kind)
                )
        return False

    def _looks_at_others_or_later(self, kind: str) -> bool:
        """Whether it looks at the whole of a parameter that is no sample, or after many steps."""

        def step(twin: Optimizer, places: dict[int, Place]) -> bool:
            for tensor in tensors_in([place.tensor for place in places.values()]):
                tensor.grad = torch.full_like(tensor, 0.5)
            return self._trials.step(twin)

        everything = self._trials.tiny_places(self._trained[kind])
        if step(self._trials.twin(everything), everything):
            return True
        places = self._trials.tiny_places(self._samples[kind])
        step(twin := self._trials.twin(places), places)
        before = {(id(home), key): value for home, key, value in counters_of(twin)}
        step(twin, places)
        for home, key, value in counters_of(twin):
            if before.get((id(home), key)) == value - 1:
                home[key] = home[key] + (_LATE - 1 - int(value))
        return step(twin, places) or step(twin, places)


def _joined(samples: dict[str, list[Tensor]]) -> list[Tensor]:
    return list(itertools.chain.from_iterable(samples.values()))


def _all(_: int, values: Tensor) -> Tensor:
    return values
