"""A decision among ranks that are finishing, none of which may be kept waiting for long."""

import time

import torch.distributed as dist

from stoke_like.runtime.stores import ask, poll_pause

_WAIT_SECONDS = 2.0


def anyone_wishes(store: dist.Store, world_size: int, wish: bool) -> bool:
    """Return whether any rank has come here with `wish`. The answer is the same on all.

    It is no collective, since rank 0 may work for hours after the others have finished. A rank that
    has heard no wish within two seconds settles the answer as False.
    """

    def vote(store: dist.Store) -> bool:
        if wish:
            store.compare_set("outcome", "", "yes")
        store.add("arrived", 1)
        start = time.monotonic()
        while not store.check(["outcome"]) and (waited := time.monotonic() - start) < _WAIT_SECONDS:
            if store.add("arrived", 0) >= world_size:
                break
            time.sleep(poll_pause(waited, 2 * world_size))
        return bool(store.compare_set("outcome", "", "no") == b"yes")

    return bool(ask(store, vote, 5 * _WAIT_SECONDS))
