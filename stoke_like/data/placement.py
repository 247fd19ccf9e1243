"""Where a loader's batches go."""

import numbers
from typing import Any

import attrs

from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator


@attrs.frozen
class Placement:
    """What a loader needs to know about the run. `seed` is the same on all ranks."""

    communicator: Communicator
    batch_size: int
    grad_accum: int
    seed: int
    #: Whether workers start from a fork server by default, as `HorovodConfig` may ask.
    fork_server: bool = False


def agreed_batch_size(size: Any, batch_sampler: object, ranks: Communicator) -> int | None:
    """Check the `batch_size` that a script has given to one loader, if it has given any."""
    if size is None:
        return None
    sizes = ranks.gather_objects(size, name="DataLoader(batch_size=...)")
    for each in sizes:
        if isinstance(each, bool) or not isinstance(each, numbers.Integral) or int(each) < 1:
            raise ValueError(f"batch_size must be a whole number, 1 or more, not {each!r}.")
    if batch_sampler is not None:
        raise ValueError("A batch_sampler makes the batches itself. Leave batch_size out.")
    if len(set(sizes)) > 1:
        raise StokeError(
            f"The ranks have passed different values of batch_size ({sizes}), so their shares of "
            f"the data would overlap. Pass the same on all ranks."
        )
    return int(size)
