"""What a block's own code needs, beyond its pieces, to compute on a rank's share of the features.

Code that keeps its head count in an attribute has to see this rank's count. Which attributes those
are cannot be read off their names, so the self-check tries the candidates that are listed here.
"""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import CodeType
from typing import Any

import attrs
from torch import Tensor, nn

from stoke_like.cutting.tensor.exchange import Exchange
from stoke_like.cutting.tensor.heads import HEAD_COUNT, HEAD_SIZE, named_numbers
from stoke_like.cutting.tensor.plan import Block
from stoke_like.cutting.tensor.styles import Shares, divide, width_of
from stoke_like.runtime.nests import map_tensors
from stoke_like.runtime.patching import replace

_MOST_CANDIDATES, _MOST_AT_ONCE = 8, 4
_NEVER = ("nf", "layer_idx", "layer_id", "layer_number")


@attrs.frozen
class Attribute:
    """This rank's value for an attribute of the layer at `path` within a block."""

    path: str
    key: str
    #: For a config, which other layers share, the values that its copy has in place of its own.
    value: Any


@attrs.frozen
class Fit:
    """How one kind of call of one kind of block is run. Tensors go by their place in the nest."""

    attributes: tuple[Attribute, ...] = ()
    #: The inputs that have a slice for each head, such as a bias on the scores.
    per_head_inputs: tuple[int, ...] = ()
    #: The outputs of which each rank has a share, such as attention weights, and their dimension.
    partial_outputs: dict[int, tuple[int, Shares]] = attrs.Factory(dict)
    #: Whether the block's views name the uncut width, and need `NarrowedViews`.
    narrows_views: bool = False
    #: False if the layers must each be whole by themselves.
    opens_region: bool = True

    def adapt(self, block: nn.Module, undo: ExitStack) -> None:
        """Set the attributes until `undo` is closed."""
        for attribute in self.attributes:
            layer, value = block.get_submodule(attribute.path), attribute.value
            if isinstance(value, dict):
                value = copy.copy(vars(layer)[attribute.key])
                vars(value).update(attribute.value)
            replace(layer, attribute.key, value, undo)

    def split_inputs(self, inputs: Any, exchange: Exchange) -> Any:
        """The inputs, with this rank's heads of those that have heads."""
        return _map_some(
            lambda _, x: exchange.split(x, divide([x.shape[1]], exchange.size), 1),
            self.per_head_inputs,
            inputs,
        )

    def gather_outputs(self, output: Any, exchange: Exchange, drop_weights: bool) -> Any:
        """The whole output. With `drop_weights`, attention weights become None and are not sent."""

        def whole(place: int, x: Tensor) -> Tensor | None:
            dim, shares = self.partial_outputs[place]
            if drop_weights and place and x.ndim == 4 and dim == 1:
                return None
            return exchange.gather(x, shares, dim)

        return _map_some(whole, self.partial_outputs, output)


def _map_some(change: Callable[[int, Tensor], Any], places: Any, nest: Any) -> Any:
    if not places:
        return nest
    count = itertools.count()
    return map_tensors(lambda x: change(n, x) if (n := next(count)) in places else x, nest)


def candidate_fits(block: Block, per_head: list[int], exchange: Exchange) -> Iterator[Fit]:
    """The fits to try, those that change least first. All ranks list the same ones."""
    changes: list[Any] = [*_attributes(block, exchange)][:_MOST_CANDIDATES]
    changes += [tuple(per_head)] if per_head else []
    for narrows_views, count in itertools.product((False, True), range(_MOST_AT_ONCE + 1)):
        for chosen in itertools.combinations(changes, count):
            attributes = tuple(c for c in chosen if isinstance(c, Attribute))
            inputs = tuple(per_head) if len(attributes) < count else ()
            yield Fit(attributes, inputs, narrows_views=narrows_views)


def _attributes(block: Block, exchange: Exchange) -> Iterator[Attribute]:
    """The numbers that the block's code reads, and that could count heads or features."""
    ranks = exchange.size
    widths = {
        width: width_of(divide(sections, ranks)[exchange.rank])
        for layer in block.layers
        for width, sections in [(sum(layer.sections), layer.sections)]
        + [(section, (section,)) for section in layer.sections]
        if width
    }

    def own(number: Any) -> int | None:
        if type(number) is not int or number <= 0:
            return None
        return widths.get(number, None if number % ranks else number // ranks)

    read = {name for layer in block.module.modules() for name in _names_read_by(type(layer))}
    found = []
    for path, layer in block.module.named_modules():
        for key, value in vars(layer).items():
            if key not in read or key in _NEVER or HEAD_SIZE.fullmatch(key):
                continue
            if type(value) in (list, tuple) and value and all(map(own, value)):
                found.append(Attribute(path, key, type(value)(map(own, value))))
            elif own(value):
                found.append(Attribute(path, key, own(value)))
            elif not callable(value) and (counts := named_numbers(value, HEAD_COUNT)):
                changed = {name: own(n) for name, n in counts.items()}
                if all(changed.values()) and not read.isdisjoint(changed):
                    found.append(Attribute(path, key, changed))
    yield from sorted(found, key=lambda attribute: not HEAD_COUNT.fullmatch(attribute.key))


def _names_read_by(kind: type) -> Iterator[str]:
    """The attributes that the methods of a class may read after it was built."""
    for base in kind.__mro__:
        if base.__module__.startswith("torch."):
            continue
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and name not in ("__init__", "extra_repr", "__repr__"):
                yield from _names_in(getattr(inspect.unwrap(function), "__code__", None))


def _names_in(code: object) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)
