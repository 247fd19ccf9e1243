"""Every rank learning where all ranks are, at a few requests to the store each.

If each read all positions, the store would serve the square of the number of ranks. So one rank
reads them and publishes a *survey*, which the others read as one key. No rank keeps that job,
since any may die: a rank takes it whenever nobody else has done so since its last look.
"""

import json
import time
import zlib
from collections.abc import Iterable

import attrs
import torch.distributed as dist

from stoke_like.liveness.pauses import across_a_pause
from stoke_like.liveness.positions import CallState

# Up to so many ranks, reading the others' positions takes no more keys than sharing a survey.
_FEW_RANKS = 3

#: A rank, how often it has published its state, and that state.
Position = tuple[int, int, CallState]


def publish_position(store: dist.Store, rank: int, state: CallState) -> None:
    """Put a rank's call state in the store."""
    store.set(f"position/{rank}", state.encode())


def read_positions(store: dist.Store, ranks: Iterable[int]) -> dict[int, CallState]:
    """Return the last published call state of each of these ranks that has one."""
    keys = {rank: f"position/{rank}" for rank in ranks}
    if not store.check(list(keys.values())):
        keys = {rank: key for rank, key in keys.items() if store.check([key])}
    values = across_a_pause(store.multi_get, list(keys.values())) if keys else []
    return dict(zip(keys, map(CallState.decode, values), strict=True))


class Surveys:
    """One rank's part in the surveys. `gap` is the least time between two that it asks for."""

    def __init__(self, rank: int, world_size: int, gap: float) -> None:
        self._rank, self._world_size, self._gap = rank, world_size, gap
        # The number of the latest survey that is known to have begun, and the rank that took it.
        self._turn = ""
        self._is_published = False

    def read(self, store: dist.Store, *, current: bool) -> list[Position]:
        """Return the positions in the latest survey, or with `current` in one that begins now.

        The ranks that ask for a current one at about the same time share it.
        """
        if self._world_size <= _FEW_RANKS:
            others = (rank for rank in range(self._world_size) if rank != self._rank)
            return [(r, state.beat, state) for r, state in read_positions(store, others).items()]
        if self._claim(store):
            return self._take(store)
        too_old = self._number
        while True:
            if current:
                time.sleep(self._gap)
            number, positions = self._latest(store)
            if number > too_old or not current:
                return positions
            if self._claim(store):
                return self._take(store)

    @property
    def _number(self) -> int:
        return int(self._turn.partition(" ")[0] or 0)

    def _claim(self, store: dist.Store) -> bool:
        """Try to take the next survey, which succeeds if none has begun since the last try."""
        own = f"{self._number + 1} {self._rank}"
        self._turn = store.compare_set("survey/turn", self._turn, own).decode()
        return self._turn == own

    def _take(self, store: dist.Store) -> list[Position]:
        # Most ranks are in the same state, apart from their beats, so each state is stored once.
        groups: dict[str, list[tuple[int, int]]] = {}
        for rank, state in read_positions(store, range(self._world_size)).items():
            groups.setdefault(attrs.evolve(state, beat=1).encode(), []).append((rank, state.beat))
        columns = {state: list(zip(*members, strict=True)) for state, members in groups.items()}
        survey = zlib.compress(json.dumps([self._number, columns]).encode())
        store.set("survey/latest", survey)  # type: ignore[arg-type]
        return _decode(survey)[1]

    def _latest(self, store: dist.Store) -> tuple[int, list[Position]]:
        self._is_published = self._is_published or store.check(["survey/latest"])
        if not self._is_published:
            return 0, []
        return _decode(across_a_pause(store.get, "survey/latest"))


def _decode(survey: bytes) -> tuple[int, list[Position]]:
    number, columns = json.loads(zlib.decompress(survey))
    positions = []
    for encoded, (ranks, beats) in columns.items():
        state = CallState.decode(encoded)
        positions += [(rank, beat, state) for rank, beat in zip(ranks, beats, strict=True)]
    return number, positions
