"""Which run a checkpoint belongs to, and which of two was saved later, wherever they are copied.

A *leg* is the saves of one `Stoke` from one load to the next. Each manifest names the legs that its
state has come through, and those whose checkpoints it has seen. That is a vector clock, so it needs
neither the hosts' clocks nor the files' times.
"""

import hashlib
import time
import uuid
from collections.abc import Iterable, Sequence

import attrs

from stoke_like.checkpoint.manifest import TAG, Lineage, Manifest
from stoke_like.checkpoint.storage import Folder

# How many legs a manifest names, so that it stays small. A run never deletes what it has forgotten.
_MOST_REMEMBERED, _MOST_SEEN = 1000, 100
# The newest are ordered by lineage. The rest matter only to a listing, and go by sequence.
_PLACES_DECIDED = 32


def is_after(later: Manifest, earlier: Manifest) -> bool:
    """Whether `later` is known to have been saved after `earlier`."""
    if later.sequence <= earlier.sequence:
        return False
    if later.lineage is not None:
        seen = later.lineage.seen
        if seen.get(earlier.leg, 0) >= earlier.sequence:
            return True
        if len(seen) < _MOST_SEEN or earlier.sequence > min(seen.values()):
            return False
    elif earlier.lineage is not None:
        # A fresh run's sequence starts low, so this is as likely its copy beside older saves.
        return False
    # With no record, the two sequences may be of different folders, so the clock has to agree.
    return later.created >= earlier.created


def latest(manifests: Iterable[Manifest]) -> list[Manifest]:
    """Return those that no other is known to come after, with the likeliest newest first."""
    found: dict[str, Manifest] = {}
    for manifest in sorted(manifests, key=lambda m: m.sequence, reverse=True):
        if not any(is_after(other, manifest) for other in found.values()):
            found.setdefault(manifest.save, manifest)
    by_sequence = list(found.values())
    by_clock = sorted(by_sequence, key=_clock, reverse=True)
    if len(found) > 1 and not any(manifest.lineage for manifest in by_sequence):
        first, *others = by_sequence
        # Where sequence and steps agree, it is a host's clock that is wrong.
        if all(first.sequence > m.sequence and first.steps > m.steps for m in others):
            return by_sequence
    return by_clock


def newest_first(manifests: Iterable[Manifest]) -> list[str]:
    """Return the ids of these saves, from the newest to the oldest."""
    rest = {m.save: m for m in sorted(manifests, key=lambda m: (m.sequence, _clock(m)))}
    order = []
    for _ in range(min(len(rest), _PLACES_DECIDED)):
        order.append(rest.pop(latest(rest.values())[0].save).save)
    return [*order, *reversed(rest)]


def _clock(manifest: Manifest) -> tuple[str, int, int, str]:
    exact = manifest.lineage.nanoseconds if manifest.lineage else 0
    return manifest.created, exact, manifest.steps, manifest.tag


class RunHistory:
    """What one `Stoke` knows of the checkpoints of its run. Only rank 0's is kept up to date."""

    def __init__(self) -> None:
        self._lineage = Lineage(leg=_new_id())
        self._legs = {self._lineage.leg}
        self._loaded: Manifest | None = None
        #: The saves after the loaded one that have its very name, until its series is saved again.
        self._namesakes: set[str] = set()
        self._torn: set[str] = set()
        #: By place and tag, this `Stoke`'s saves that `keep` has yet to delete, in any folder.
        self._rotating: dict[tuple[str, str], Manifest] = {}

    @property
    def leg(self) -> str:
        """The id of the present leg."""
        return self._lineage.leg

    def found_torn(self, saves: Iterable[str]) -> None:
        """Record the saves that a load has found torn. Their job is taken to be over."""
        self._torn.update(saves)

    def has_ended(self, save: str, leg: str) -> bool:
        """Whether nobody is still writing the torn `save`, which was begun in `leg`."""
        return leg in self._legs or save in self._torn

    def go_on_from(self, loaded: Manifest, beside: Sequence[Manifest], *, in_doubt: bool) -> None:
        """Begin a leg at the checkpoint `loaded`, which was found among those `beside` it."""
        past = loaded.lineage or Lineage(leg=loaded.leg, series=[loaded.series])
        seen = _seen(self._lineage.seen, [loaded, *beside])
        # Going back to "best" in one folder leaves behind the run's "epoch3" in another.
        others = set(past.series) - {loaded.series} if loaded.leg in self._legs else set()
        known = [*beside, *(m for m in self._rotating.values() if m.series in others)]
        adopted = [m.save for m in known if self._comes_with(loaded, past, m)]
        self._loaded = loaded
        later = [m for m in known if is_after(m, loaded)]
        self._namesakes = {m.save for m in later if _name(m.tag) == _name(loaded.tag)}
        self._lineage = Lineage(
            leg=_new_id(),
            ancestors=_highest(past.ancestors | {loaded.leg: loaded.sequence}, _MOST_REMEMBERED),
            adopted=list(dict.fromkeys(adopted + past.adopted))[:_MOST_REMEMBERED],
            series=past.series,
            seen=seen,
            spared=max(seen.values()) if in_doubt else past.spared,
        )
        self._legs.add(self.leg)

    def start_over(self) -> None:
        """Begin another run, as after a load of weights that belong to no checkpoint."""
        self._loaded = None
        self._lineage = Lineage(leg=_new_id(), seen=self._lineage.seen)
        self._legs.add(self.leg)

    def _comes_with(self, loaded: Manifest, past: Lineage, other: Manifest) -> bool:
        """Whether `other` is of the run of `loaded`, although that does not name it."""
        if other.lineage is None:
            # Two experiments of one length differ only in their names.
            fewer = other.steps < loaded.steps + (other.series != loaded.series)
            return loaded.lineage is None and fewer and is_after(loaded, other)
        # What a rollback leaves behind. Another job that began at `loaded` too is an experiment.
        left_at = other.lineage.ancestors.get(loaded.leg, 0)
        our_own = left_at == loaded.sequence and other.leg in self._legs
        # A numbered name that the run took up only after `loaded`, as "fold1" after "base", may be
        # the first of several experiments.
        goes_on = other.leg == loaded.leg and "#" not in other.series
        same_series = goes_on or other.series in past.series
        return same_series and (left_at > loaded.sequence or our_own)

    def strays(self, root: Folder, series: str, beside: Sequence[Manifest]) -> list[Manifest]:
        """Return the checkpoints of other branches of this run that were copied here unnoticed."""
        return [
            other
            for other in beside
            if other.lineage and other.lineage.place != _place(root) and other.series == series
            if self._is_related(other) and self._lineage.seen.get(other.leg, 0) < other.sequence
            if not self._owns(other)
        ]

    def add_save(
        self, root: Folder, tag: str, series: str, beside: Sequence[Manifest], *, in_doubt: bool
    ) -> tuple[int, Lineage]:
        """Record a save into `root`, and return its sequence and its lineage."""
        past = self._lineage
        seen = _seen(past.seen, beside)
        sequence = 1 + max(seen.values(), default=0)
        forked_from = self._forked_from(tag, series)
        self._lineage = attrs.evolve(
            past,
            ancestors=past.ancestors | {past.leg: sequence},
            adopted=[save for save in past.adopted if save not in forked_from],
            series=list(dict.fromkeys([series, *past.series]))[:_MOST_SEEN],
            seen=_highest(seen | {past.leg: sequence}, _MOST_SEEN),
            spared=sequence - 1 if in_doubt else past.spared,
            place=_place(root),
            nanoseconds=time.time_ns(),
        )
        return sequence, self._lineage

    def _forked_from(self, tag: str, series: str) -> set[str]:
        """Return the saves that are another experiment's after all, given a save as `tag`.

        A run that went on as "lr1e-3" after the loaded "lr1e-3" does not count with that number.
        So a first save as "lr1e-4" is a new experiment, and not a rollback.
        """
        loaded = self._loaded
        if loaded is None or loaded.series != series:
            return set()
        namesakes, self._namesakes = self._namesakes, set()
        return namesakes if _name(tag) != _name(loaded.tag) else set()

    def surplus(self, new: Manifest, beside: Sequence[Manifest], keep: int) -> list[Manifest]:
        """Return those `beside` the `new` checkpoint that `keep` deletes, the oldest first."""
        ours = [m for m in beside if m.series == new.series and self._owns(m)]
        name = _name(new.tag)
        if new.series and any(_name(m.tag) == name for m in ours):
            # The number in this name does not count up. So one without a lineage is another
            # experiment's if it has another number, as "fold1" beside "fold2".
            ours = [m for m in ours if m.lineage or self._has_leg(m.leg) or _name(m.tag) == name]
        ours = sorted((m for m in ours if m.tag != new.tag), key=lambda m: -m.sequence)
        return [m for m in reversed(ours[keep - 1 :]) if m.sequence > self._lineage.spared]

    def rotated(self, root: Folder, new: Manifest, deleted: Sequence[Manifest]) -> None:
        """Record what `keep` does in `root`, so that a rollback from another folder knows of it."""
        self._rotating[_place(root), new.tag] = attrs.evolve(new, files={})
        for manifest in deleted:
            self._rotating.pop((_place(root), manifest.tag), None)
        if len(self._rotating) > _MOST_SEEN:
            del self._rotating[next(iter(self._rotating))]

    def may_replace(self, other: Manifest) -> bool:
        """Whether a save of the same tag as `other` only redoes this run's own work."""
        redone = self._loaded is not None and self._loaded.series == other.series
        return self._owns(other) or (redone and (other.lineage is None or self._is_related(other)))

    def _owns(self, other: Manifest) -> bool:
        own = self._lineage
        return own.ancestors.get(other.leg, 0) >= other.sequence or other.save in own.adopted

    def _is_related(self, other: Manifest) -> bool:
        return other.lineage is not None and any(map(self._has_leg, other.lineage.ancestors))

    def _has_leg(self, leg: str) -> bool:
        return leg in self._legs or leg in self._lineage.ancestors


def _seen(before: dict[str, int], manifests: Iterable[Manifest]) -> dict[str, int]:
    seen = dict(before)
    for manifest in manifests:
        theirs = manifest.lineage.seen if manifest.lineage else {}
        for leg, sequence in (*theirs.items(), (manifest.leg, manifest.sequence)):
            seen[leg] = max(sequence, seen.get(leg, 0))
    return _highest(seen, _MOST_SEEN)


def _highest(sequences: dict[str, int], count: int) -> dict[str, int]:
    return dict(sorted(sequences.items(), key=lambda item: item[1])[-count:])


def _name(tag: str) -> str:
    """Return the `name` that was given to the save of `tag`."""
    match = TAG.fullmatch(tag)
    return match[1] if match else tag


def _place(root: Folder) -> str:
    return hashlib.sha256(str(root).encode()).hexdigest()[:12]


def _new_id() -> str:
    return uuid.uuid4().hex[:12]
