"""Running a function as several ranks, from a notebook or any other Python process."""

import operator
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from stoke_like.catalog import BACKEND_OPTIONS, PRECISIONS
from stoke_like.configs.checks import ConfigError, integer, one_of
from stoke_like.errors import StokeError
from stoke_like.launcher.environment import rank_environment
from stoke_like.launcher.errors import Stopped
from stoke_like.launcher.sizes import as_keyword, backend_problem, sizes_problem

T = TypeVar("T")


def launch(
    fn: Callable[..., T],
    n: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    precision: str | None = None,
    gpu: bool = False,
    config: str | os.PathLike[str] | None = None,
    tensor_parallel: int | None = None,
    context_parallel: int | None = None,
) -> list[T]:
    """Call `fn(*args, **kwargs)` in `n` processes, and return their results in rank order.

    The processes are new, not forked, so it does not matter what this one has done with autograd
    or CUDA. `fn` is copied to them, with the globals that it uses. A rank's exception is raised
    here. The other keywords act as the flags of `stoke-like launch`.
    """
    from stoke_like.launcher.call_files import without_files
    from stoke_like.launcher.calls import call_on_ranks

    flags: dict[str, Any] = {"backend": backend, "precision": precision}
    flags |= {"tensor_parallel": tensor_parallel, "context_parallel": context_parallel}
    flags = _checked(fn, n, gpu, flags, has_config=config is not None)
    environment = rank_environment(n, gpu=gpu, config=config, **flags)
    # A notebook often reaches its modules, and perhaps this package, through sys.path alone.
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, [os.curdir, *sys.path]))
    call = partial(without_files, partial(fn, *args, **(kwargs or {})))
    try:
        outcome = call_on_ranks(call, n, environment, show_output=True)
    except Stopped as stop:
        # Now that the ranks are gone, the signal does what it would have done.
        signal.raise_signal(stop.signum)
        raise KeyboardInterrupt from None
    if outcome.failure and outcome.error:
        raise outcome.error.rebuilt()
    if outcome.failure:
        raise StokeError(f"The run failed: {outcome.failure}.")
    # A rank that left through `sys.exit(0)` has no result, and gives None.
    results: dict[int, Any] = dict.fromkeys(range(n)) | outcome.results()
    return list(results.values())


def _checked(
    fn: object, n: int, gpu: bool, flags: dict[str, Any], *, has_config: bool
) -> dict[str, Any]:
    """Return the flags in their stored form, or refuse the request before any process starts."""
    if not callable(fn):
        raise TypeError(f"launch takes a function, not {type(fn).__name__}: launch(train, 2).")
    if operator.index(n) < 1:
        raise ValueError(f"n must be 1 or more, not {n}.")
    if not isinstance(gpu, bool):
        raise TypeError(f"gpu must be True or False, not {gpu!r}.")
    checks = {"backend": one_of(BACKEND_OPTIONS), "precision": one_of(PRECISIONS)}
    flags = dict(flags)
    for name, value in flags.items():
        try:
            if value is not None:
                flags[name] = checks.get(name, integer(1))(value)
        except ConfigError as error:
            raise ValueError(f"{name} {error}") from None
    tensor = flags["tensor_parallel"]
    problem = sizes_problem(n, tensor, flags["context_parallel"], spell=as_keyword) or (
        backend_problem(flags["backend"], n, tensor, has_config=has_config, spell=as_keyword)
    )
    if problem:
        raise ValueError(problem)
    return flags
