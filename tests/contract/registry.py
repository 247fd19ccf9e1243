"""The cases by name."""

import importlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

CASES = {}


@dataclass(frozen=True)
class Case:
    run: object
    #: Also run on three ranks, where sizes do not divide.
    on_three: bool
    #: For a case that is about a feature: which backends have it.
    applies: object


def case(function=None, *, on_three=False, applies=lambda backend: True, **variants):
    """Register `function(job)`, or one case for each variant's keyword arguments."""
    if function is None:
        return partial(case, on_three=on_three, applies=applies, **variants)
    for label, arguments in (variants or {"": {}}).items():
        name = "-".join(filter(None, [function.__name__, label]))
        assert name not in CASES, name
        CASES[name] = Case(partial(function, **arguments), on_three, applies)
    return function


def load_cases():
    for path in sorted(Path(__file__).parent.glob("cases_*.py")):
        importlib.import_module(f"contract.{path.stem}")
    return CASES
