"""The plain torch loader that does the reading, in this process or in workers."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info


class Workers:
    """Lends each pass a torch loader over a reader, which yields finished batches.

    Persistent workers are kept between passes. A pass that starts while another has them gets
    its own, since torch would restart the first one's iterator.
    """

    def __init__(self) -> None:
        self._idle: DataLoader[Any] | None = None

    @contextmanager
    def lend(
        self, outer: DataLoader[Any], make_reader: Callable[[], Any], seed: int
    ) -> Iterator[DataLoader[Any]]:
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


def tell_worker(**facts: Any) -> None:
    """Change what `get_worker_info()` reports. Its record refuses plain assignment."""
    for name, value in facts.items():
        object.__setattr__(get_worker_info(), name, value)


def _like(outer: DataLoader[Any], reader: Any) -> DataLoader[Any]:
    return DataLoader(
        reader,
        batch_size=None,
        sampler=getattr(reader, "tasks", None),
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
    # User code looks for its own dataset here, not for the reader around it.
    info: Any = get_worker_info()
    tell_worker(dataset=info.dataset.dataset)
    if callable(signal.getsignal(signal.SIGTERM)) and hasattr(signal, "sigwaitinfo"):
        _leave_sigterm_to_the_rank()
    if users_init is not None:
        users_init(worker)


def _leave_sigterm_to_the_rank() -> None:
    """Schedulers signal a job's every process. A rank that handles it needs batches a while yet."""

    def wait_for_the_rank() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait_for_the_rank, daemon=True).start()


def _unchanged(batch: Any) -> Any:
    return batch
