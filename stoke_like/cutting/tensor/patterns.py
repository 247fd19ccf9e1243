"""Finding the layers that a plan names: the user's plan, or else the model's own."""

import difflib
import fnmatch
import re
from collections.abc import Iterator, Mapping

import attrs
from torch import nn

from stoke_like.cutting.tensor.styles import STYLE_NAMES, Style, parse_style
from stoke_like.errors import StokeError
from stoke_like.model.precompiled import is_compile_wrapper
from stoke_like.pretrained.tensor_plans import STYLES_LEFT_WHOLE, is_wrapper, library_plan

_Path = tuple[str, ...]
HOW_TO_PLAN = (
    'configs=[TensorParallelConfig(plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"})]'
)


@attrs.frozen
class Match:
    """A layer that the plan names, or with `key` one of its parameters."""

    name: str
    layer: nn.Module
    key: str | None
    #: None for a style of transformers that we cannot cut by.
    style: Style | None
    #: Whether a library's plan names it, so that nobody has asked for this layer in particular.
    is_optional: bool


def match_plan(module: nn.Module, plan: Mapping[str, str] | None) -> list[Match]:
    """What `plan` names in `module`. Without one, what the plans of the models in it name."""
    if plan is not None:
        return _match(module, "", plan, is_optional=False)
    return [match for found in _own_plans(module, "") for match in found]


def _own_plans(module: nn.Module, prefix: str) -> Iterator[list[Match]]:
    # Wrappers answer for the model inside them, under whose names its plan holds.
    if not is_wrapper(module) and not is_compile_wrapper(module):
        if (plan := library_plan(module)) is not None:
            yield _match(module, prefix, plan, is_optional=True)
            return
        if plan := getattr(module, "tp_plan", None) or getattr(module, "_tp_plan", None):
            is_valid = isinstance(plan, Mapping) and all(
                isinstance(part, str) for item in plan.items() for part in item
            )
            if not is_valid:
                raise StokeError(
                    f"The tp_plan of {type(module).__name__} must map names of layers to names of "
                    f"styles. Change it, or pass {HOW_TO_PLAN}."
                )
            yield _match(module, prefix, plan, is_optional=False)
            return
    for name, child in module.named_children():
        yield from _own_plans(child, f"{prefix}{name}.")


def _match(
    module: nn.Module, prefix: str, plan: Mapping[str, str], is_optional: bool
) -> list[Match]:
    targets = list(_targets(module, prefix, [()]))
    by_last_part: dict[str, list[tuple[_Path, str, nn.Module, str | None]]] = {}
    for target in targets:
        by_last_part.setdefault(target[0][-1], []).append(target)
    chosen: dict[tuple[nn.Module, str | None], tuple[str, Match]] = {}
    # A pattern with fewer wildcards makes an exception from one with more.
    for pattern in sorted(plan, key=lambda pattern: -pattern.count("*")):
        style, parts = parse_style(plan[pattern]), pattern.split(".")
        if style is None and not (is_optional and plan[pattern] in STYLES_LEFT_WHOLE):
            raise StokeError(
                f"The tensor-parallel plan gives {pattern!r} the style {plan[pattern]!r}, which is "
                f"unknown. The styles are {STYLE_NAMES}. A packed style may name its sections, as "
                f"in 'packed_colwise:3'."
            )
        found = [
            Match(name, layer, key, style, is_optional)
            for last in fnmatch.filter(by_last_part, parts[-1])
            for path, name, layer, key in by_last_part[last]
            if len(path) == len(parts) and all(map(fnmatch.fnmatchcase, path, parts))
        ]
        if not found and not is_optional:
            raise StokeError(_unmatched(pattern, [path for path, *_ in targets]))
        for match in found:
            rival, earlier = chosen.get((match.layer, match.key), (pattern, match))
            if earlier.style != style and rival.count("*") == pattern.count("*"):
                raise StokeError(
                    f"The tensor-parallel plan gives {match.name!r} two styles, by {rival!r} and "
                    f"by {pattern!r}. Remove one."
                )
            chosen[match.layer, match.key] = pattern, attrs.evolve(match, name=earlier.name)
    return [match for _, match in chosen.values()]


def _targets(
    module: nn.Module, prefix: str, paths: list[_Path]
) -> Iterator[tuple[_Path, str, nn.Module, str | None]]:
    """Each layer and parameter, under each path by which a plan may know it.

    A path starts at the root or at a model of transformers, and may leave out what wrappers add.
    """
    if prefix and () not in paths and library_plan(module) is not None:
        paths = [*paths, ()]
    for key, parameter in module._parameters.items():
        if parameter is not None:
            yield from (((*path, key), prefix + key, module, key) for path in paths)
    for name, child in module._modules.items():
        if child is None:
            continue
        inner = [(*path, name) for path in paths]
        yield from ((path, prefix + name, child, None) for path in inner)
        is_added = is_wrapper(module) or is_compile_wrapper(module)
        yield from _targets(child, f"{prefix}{name}.", inner + paths if is_added else inner)


def _unmatched(pattern: str, paths: list[_Path]) -> str:
    names = {re.sub(r"(?<=\.)\d+(?=\.)", "*", ".".join(path)) for path in paths}
    close = difflib.get_close_matches(pattern, sorted(names), n=3, cutoff=0.0)
    return (
        f"The tensor-parallel plan names {pattern!r}, but the model has no such layer. The closest "
        f"names are {', '.join(map(repr, close))}. A * stands for one part of a dotted name."
    )
