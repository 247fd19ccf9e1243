"""The search for the fastest set-up that fits, with as few traces of the model as it can."""

import bisect
import math
from collections.abc import Iterator
from typing import Any

import attrs

from stoke_like.choosing import refusals
from stoke_like.choosing.candidates import candidate_for
from stoke_like.choosing.judge import Judge, Option, Refused
from stoke_like.choosing.limit import Limit
from stoke_like.validation import open_choices
from stoke_like.validation.open_choices import Selection
from stoke_like.validation.resolution import Resolution

_KEEPS = ("gradients", "weights", "nothing")
#: Each saves more memory than the one before.
_CHECKPOINTINGS = (False, "selective", True)


def divisors(number: int) -> list[int]:
    """The divisors of `number`, the largest first."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)}, reverse=True)


class Search:
    """One search among the set-ups that a request leaves open. All ranks make it together.

    A *plain* option is a backend, with a `keep`, on the largest micro-batch and without chosen
    checkpointing. Nothing that saves memory makes it faster, so its time is a bound for all its
    variants, and a variant is traced only while it could still win.
    """

    def __init__(self, asked: Resolution, limit: Limit, judge: Judge) -> None:
        self._asked, self._limit, self._judge = asked, limit, judge
        self._has_batch_norm = refusals.batch_norm_in(judge.module) is not None
        #: The micro-batches to choose from, the largest first.
        self.batch_sizes = self._batch_sizes()
        #: Why a backend, or "checkpointing", was left out.
        self.passed_over: dict[str, str] = {}
        self._plain = sorted(self._plain_options(), key=self._rank)
        if not self._plain:
            raise self._refusal()
        #: Why activations are not counted, or None if they are.
        self.untraced = self._plain[0].estimate.untraced
        self._checkpointings = self._checkpointings_to_try()

    def best(self) -> Option | None:
        """The fastest option that fits, and whose backend takes the model and the optimizer."""
        while (found := self._fastest()) and not self._is_accepted(found):
            pass
        return found

    def first_choice(self) -> Option:
        """The option that would be taken if memory had no limit."""
        return self._first_accepted(self._plain)

    def smallest(self) -> Option:
        """The option that needs the least memory."""
        options = [
            option
            for plain in self._plain
            for checkpointing in self._checkpointings
            if (option := self._smallest_variant(plain, checkpointing))
        ]
        return self._first_accepted(sorted(options, key=lambda option: option.peak))

    def _batch_sizes(self) -> list[int]:
        asked, total = self._asked, self._asked.request.global_batch_size
        if not open_choices.chooses_batch_size(asked) or (asked.request.grad_accum or 1) > 1:
            return [asked.batch_size]
        assert total is not None
        sizes = divisors(total // asked.data_world_size)
        # One sample has no statistics.
        return sizes[:-1] if self._has_batch_norm and len(sizes) > 1 else sizes

    def _backends(self) -> list[str]:
        """Those to try. With no other rank to shard among, a library helps only by offloading."""
        asked = self._asked
        if not asked.chooses_backend:
            return [asked.backend.name]
        usual, names = open_choices.stand_in(asked).backend.name, asked.permitted_backends
        if asked.gradient_world_size > 1:
            return names
        runs = {name: Selection.of(asked, name).applied_to(asked) for name in names}
        return [n for n in names if n == usual or candidate_for(runs[n]).offload != "nothing"]

    def _plain_options(self) -> Iterator[Option]:
        asked = self._asked
        for backend in self._backends():
            if reason := self._judge.against_settings(asked, backend):
                self.passed_over[backend] = reason
                continue
            plain = attrs.evolve(Selection.of(asked, backend), batch_size=self.batch_sizes[0])
            has_keep = backend == "fsdp2" and open_choices.chooses_keep(asked)
            try:
                for keep in _KEEPS if has_keep else (None,):
                    yield self._judge.option(asked, attrs.evolve(plain, keep=keep))
            except Refused as error:
                self.passed_over[backend] = str(error)

    def _checkpointings_to_try(self) -> tuple[Any, ...]:
        as_asked = (self._asked.request.activation_checkpointing,)
        if self.untraced or not open_choices.chooses_checkpointing(self._asked):
            return as_asked
        written = self._plain[0].estimate.written_buffers
        if reason := refusals.against_checkpointing(self._judge.module, written):
            self.passed_over["checkpointing"] = reason
            return as_asked
        return _CHECKPOINTINGS

    def _rank(self, option: Option) -> tuple[int, float]:
        """Lower is better. Batch norm's result is the least changed by the largest micro-batch."""
        return -option.selection.batch_size if self._has_batch_norm else 0, option.seconds

    def _fastest(self) -> Option | None:
        best = None
        for plain in self._plain:
            if best and self._rank(best) <= self._rank(plain):
                break
            if plain.selection.backend not in self.passed_over:
                found = [*filter(None, [best]), *self._fitting_variants(plain)]
                best = min(found, key=self._rank, default=None)
        return best

    def _fitting_variants(self, plain: Option) -> Iterator[Option]:
        """For each checkpointing, the largest micro-batch that fits, if it is a gain."""
        sizes = self.batch_sizes
        for checkpointing in self._checkpointings:
            if found := self._largest_fitting(plain, checkpointing, sizes):
                yield found
                # Selective checkpointing may be slower than full, where the kernels are small.
                end = sizes.index(found.selection.batch_size) + (checkpointing == "selective")
                sizes = sizes[:end]

    def _largest_fitting(
        self, plain: Option, checkpointing: Any, sizes: list[int]
    ) -> Option | None:
        def fits(size: int) -> bool:
            option = self._variant(plain, checkpointing, size)
            return option is not None and self._limit.admits(option.estimate)

        if not sizes:
            return None
        index = 0 if fits(sizes[0]) else bisect.bisect_left(sizes, True, lo=1, key=fits)
        return self._variant(plain, checkpointing, sizes[index]) if index < len(sizes) else None

    def _smallest_variant(self, plain: Option, checkpointing: Any) -> Option | None:
        options = (self._variant(plain, checkpointing, size) for size in self.batch_sizes[::-1])
        return next(filter(None, options), None)

    def _variant(self, plain: Option, checkpointing: Any, size: int) -> Option | None:
        """None if the model fails under these settings, or would give another result than plain."""
        selection = attrs.evolve(plain.selection, checkpointing=checkpointing, batch_size=size)
        try:
            option = self._judge.option(self._asked, selection)
        except Refused:
            return None
        changed = option.estimate.changed_again
        if changed and checkpointing != plain.selection.checkpointing:
            self.passed_over["checkpointing"] = refusals.changed_twice(changed)
            return None
        return option if option.estimate.is_traced or not plain.estimate.is_traced else None

    def _is_accepted(self, option: Option) -> bool:
        backend = option.selection.backend
        if not open_choices.has_backends_to_choose_from(self._asked):
            return True  # Its set-up has the last word, as it has without "auto".
        if reason := self._judge.against_objects(self._asked, backend):
            self.passed_over[backend] = reason
        return not reason

    def _first_accepted(self, options: list[Option]) -> Option:
        if found := next(filter(self._is_accepted, options), None):
            return found
        raise self._refusal()

    def _refusal(self) -> Refused:
        """The error of the usual backend, where no backend will do."""
        names = (self._asked.backend.name, *self._asked.permitted_backends)
        return Refused(next(self.passed_over[n] for n in names if n in self.passed_over))
