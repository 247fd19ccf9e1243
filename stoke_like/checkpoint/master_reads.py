"""Rank 0 reading any span of any parameter's master weights, wherever they are held."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.parallel.regions import Span

T = TypeVar("T")
_DONE = -1


class MasterReads:
    """Requests from rank 0, which the other ranks answer.

    No message is under way between two requests, so rank 0 may fail there and leave no rank
    waiting. All ranks construct it together.
    """

    def __init__(self, table: ParameterTable, world: Communicator) -> None:
        self._table, self._world = table, world
        self._entries = list(table.values())
        self._indices = {entry.name: index for index, entry in enumerate(self._entries)}
        self._holders = table.holders(self._entries)

    def serve(self, work: Callable[[], T]) -> T | None:
        """Run `work`, which may call `read`, on rank 0. The others answer until it has ended."""
        if self._world.rank == 0:
            try:
                return work()
            finally:
                self._request(_DONE, 0, 0)
        while (request := self._request(0, 0, 0))[0] != _DONE:
            self._exchange(*request, None)
        return None

    def read(self, name: str, start: int, destination: Tensor) -> None:
        """Fill a CPU vector of the master's type with the flattened parameter from `start` on."""
        self._exchange(*self._request(self._indices[name], start, len(destination)), destination)

    def _request(self, index: int, start: int, size: int) -> tuple[int, int, int]:
        # It is sent even for what rank 0 holds itself, so that no rank's wait times out.
        message = torch.tensor([index, start, size], device="cpu")
        self._world.sum_on_host(message)
        index, start, size = message.tolist()
        return index, start, size

    def _exchange(self, index: int, start: int, size: int, destination: Tensor | None) -> None:
        entry, holders = self._entries[index], self._holders[index]
        self._table.bring_to_main(entry, holders, Span(start, size), destination)
