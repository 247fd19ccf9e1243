"""The plain torch loader that does the reading, in this process or in workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from stoke_like.data.worker_signals import start_protected


class Workers:
    """Provides each pass with a torch loader over a reader, which yields finished batches.

    Persistent workers are kept between passes. A pass that starts while another has them gets its
    own, since torch would restart the first one's iterator.
    """

    def __init__(self) -> None:
        self._idle: DataLoader[Any] | None = None

    @contextmanager
    def inner_loader(
        self, outer: DataLoader[Any], make_reader: Callable[[], Any], seed: int
    ) -> Iterator[DataLoader[Any]]:
        """Provide a loader with the worker settings of `outer`, for the length of one pass.

        `make_reader` builds its dataset, unless an idle loader is reused. One that has failed is
        not reused.
        """
        inner, self._idle = self._idle, None
        if inner is None:
            inner = _like(outer, make_reader())
        # Without a generator, torch draws the workers' seed from the global one.
        inner.generator = torch.Generator().manual_seed(seed)
        failed = False
        try:
            yield inner
        except Exception:
            failed = True
            raise
        finally:
            if inner.persistent_workers and not failed:
                self._idle = inner


def set_worker_info(**fields: Any) -> None:
    """Change what `get_worker_info()` reports. Its record refuses plain assignment."""
    for name, value in fields.items():
        object.__setattr__(get_worker_info(), name, value)


class _InnerLoader(DataLoader[Any]):
    """A torch loader whose workers leave it to the rank to act on a signal."""

    def _get_iterator(self) -> Any:
        return start_protected(DataLoader._get_iterator, self)


def _like(outer: DataLoader[Any], reader: Any) -> DataLoader[Any]:
    return _InnerLoader(
        reader,
        batch_size=None,
        sampler=getattr(reader, "sampler", None),
        collate_fn=_unchanged,
        num_workers=outer.num_workers,
        pin_memory=outer.pin_memory,
        timeout=outer.timeout,
        worker_init_fn=partial(_start_worker, outer.worker_init_fn),
        multiprocessing_context=outer.multiprocessing_context,
        prefetch_factor=(outer.prefetch_factor or 2) if outer.num_workers else None,
        persistent_workers=outer.persistent_workers,
    )


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    """Set up a new worker process, and then call the user's `worker_init_fn`."""
    # User code looks for its own dataset here, not for the reader around it.
    info: Any = get_worker_info()
    set_worker_info(dataset=info.dataset.dataset)
    if users_init is not None:
        users_init(worker)


def _unchanged(batch: Any) -> Any:
    return batch
