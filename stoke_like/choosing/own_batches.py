"""Catching a loop that cuts its own batches, and not to the size that "auto" has chosen."""

from contextlib import ExitStack
from typing import Any

from stoke_like.data.batch_tracker import BatchTracker
from stoke_like.data.in_hand import IN_HAND
from stoke_like.memory.batches import samples_in
from stoke_like.runtime.patching import replace
from stoke_like.runtime.warning import warn_the_script


def check_first_batch(batches: BatchTracker, size: int) -> None:
    """Have the first forward with gradients warn if its batch is not of this size.

    With other batches, the samples of an update would depend on the memory. `s.DataLoader` has a
    check of its own.
    """
    follow, undo = batches.on_forward, ExitStack()

    def on_forward(args: Any, kwargs: Any, with_gradients: bool, training: bool) -> None:
        if with_gradients:
            undo.close()
            is_own = not (IN_HAND.live or IN_HAND.batches_of((args, kwargs)))
            if is_own and (samples := samples_in((args, kwargs))) not in (0, size):
                warn_the_script(
                    f'batch_size_per_device="auto" has chosen micro-batches of {size}, but this '
                    f"one has {samples} samples, so an update would not have global_batch_size of "
                    f"them. Take the batches from s.DataLoader, or cut them to s.batch_size."
                )
        follow(args, kwargs, with_gradients, training)

    replace(batches, "on_forward", on_forward, undo)
