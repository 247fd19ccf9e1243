"""Labelled regions in torch's profiler.

A method that is to show there starts with

    _region = profiler._is_profiler_enabled and Region("Stoke.model")

and the region ends when the method returns and drops the variable. While no profiler runs, that
reads one flag. A `with` block or a decorator would cost ten times as much, which a small model's
step would show. The flag is private, and known for torch 2.11 to 2.14.
"""

from torch.autograd import profiler

__all__ = ["Region", "profiler"]


class Region:
    """A region that lasts for as long as this object."""

    def __init__(self, label: str) -> None:
        self._record = profiler.record_function(label).__enter__()

    def __del__(self) -> None:
        self._record.__exit__(None, None, None)
