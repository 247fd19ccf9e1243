"""Steps that may fail on one rank, and must then fail on all."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from stoke_like.errors import CheckpointError
from stoke_like.parallel.communicator import Communicator

T = TypeVar("T")


class _Failure(NamedTuple):
    """The error that a step has raised on one rank."""

    rank: int
    kind: type[CheckpointError]
    text: str


def run_everywhere(
    communicator: Communicator,
    doing: str,
    work: Callable[[], T],
    merge: Callable[[T, T], T] = lambda first, later: first,
    share: Callable[[T], Any] = lambda merged: merged,
) -> T:
    """Run `work` on every rank, and return the results merged, or by default rank 0's.

    `merge` and `share` are as for `Communicator.merge_objects`. If `work` raises anywhere, all
    ranks raise a `CheckpointError` with the lowest such rank's message. `doing` names the step in
    it, as in "Saving runs/a".
    """

    def merge_outcomes(first: Any, later: Any) -> Any:
        failures = [outcome for outcome in (first, later) if isinstance(outcome, _Failure)]
        return failures[0] if failures else merge(first, later)

    def share_outcome(merged: Any) -> Any:
        return merged if isinstance(merged, _Failure) else share(merged)

    cause: Exception | None = None
    outcome: T | _Failure
    try:
        outcome = work()
    except CheckpointError as error:
        cause, outcome = error, _Failure(communicator.rank, type(error), str(error))
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        cause, outcome = error, _Failure(communicator.rank, CheckpointError, text)
    outcome = communicator.merge_objects(outcome, merge_outcomes, share_outcome)
    if isinstance(outcome, _Failure):
        where = f" on rank {outcome.rank}" if communicator.size > 1 else ""
        raise outcome.kind(f"{doing} failed{where}: {outcome.text}") from cause
    return outcome


def run_on_main(
    communicator: Communicator,
    doing: str,
    work: Callable[[], T],
    share: Callable[[T], Any] = lambda result: result,
) -> T:
    """Run `work` on rank 0, and return its result or raise its error on every rank.

    The other ranks get only `share` of the result.
    """
    on_main: Callable[[], Any] = work if communicator.rank == 0 else lambda: None
    result: T = run_everywhere(communicator, doing, on_main, share=share)
    return result


def nothing(result: object) -> None:
    """The `share` of a result that only rank 0 needs."""
