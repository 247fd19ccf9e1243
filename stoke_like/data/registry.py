"""A Stoke's loaders: which seed each one gets, and which saved position belongs to which."""

import gc
import itertools
import weakref
from functools import partial
from typing import Any

import attrs
import torch

from stoke_like.data.course import Course
from stoke_like.data.indexed import IndexedSource
from stoke_like.data.loader import StokeDataLoader
from stoke_like.data.samplers import layers_of, length_of
from stoke_like.data.seeding import mix
from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.runtime.warning import warn_the_script

_IDENTITY = ("dataset", "length", "sampler")
_UNCHECKED_KEPT = 32


@attrs.define(eq=False)
class _Entry:
    """A loader that exists or has existed."""

    identity: dict[str, Any]
    course: Course
    loader: weakref.ref[StokeDataLoader[Any]] | None = None
    #: The saved position that it has taken, which goes back if the loader is only looked at.
    taken: dict[str, Any] | None = None

    @property
    def alive(self) -> StokeDataLoader[Any] | None:
        """The loader, unless it is gone."""
        return self.loader() if self.loader else None

    @property
    def may_give_back(self) -> bool:
        """Whether it has taken a saved position, and not been trained on since."""
        return self.taken is not None and not self.course.trained

    @property
    def trained(self) -> bool:
        """Whether it has been trained on, here or before the checkpoint."""
        return self.course.trained or bool(self.taken and self.taken.get("trained", True))


class LoaderRegistry:
    """Gives a Stoke's loaders orders of their own, saves their positions, and hands those back.

    A loader is known by its dataset's class and length and its sampler's class, and among equals by
    the order in which they were made. So it may be made before or after a resume. Loaders are held
    weakly, and one that is gone leaves its `Course` to the next of its kind.
    """

    def __init__(self, seed: int) -> None:
        #: What the first loader shuffles by, the same on all ranks.
        self.seed = seed
        self._entries: list[_Entry] = []
        #: The loaders after the first that were made since the last `check_seeds`.
        self.unchecked: list[Course] = []
        self._made = 0
        # Saved positions that no loader has taken.
        self._unassigned: list[dict[str, Any]] = []
        # For each length of dataset, the generator that last shuffled one, and its seed then.
        self._generators: dict[int | None, tuple[torch.Generator, int]] = {}

    def add(self, loader: StokeDataLoader[Any], *, reports: bool) -> None:
        """Register a new loader, and give it a loaded position that fits it, or else a seed.

        With `reports`, what does not carry over is a warning on this rank.
        """
        self._tidy()
        entry = _Entry(_identity(loader), loader._course, weakref.ref(loader))
        if not entry.course.given_seed:
            entry.course.seed = self._unused_seed(entry.identity, _draws_beyond_shuffle(loader))
        entry.course.succeed = partial(self._succeed, entry)
        if self._reuses_generator(loader, entry.identity["length"]) and reports:
            entry.course.caution = (
                "This loader has the same generator= as an earlier one, and so repeats its order: "
                "only the generator's initial_seed() is used. Leave the generator out, or call "
                "loader.set_epoch(epoch)."
            )
        self._entries.append(entry)
        self._made += 1
        if self._made > 1:
            self.unchecked = [*self.unchecked[-_UNCHECKED_KEPT:], entry.course]
        if any(e.may_give_back and e.identity == entry.identity for e in self._entries):
            entry.course.reclaim = partial(self._reclaim, entry, reports)
        for note in self._assign_position(entry):
            if reports:
                warn_the_script(note)

    def check_seeds(self, communicator: Communicator) -> None:
        """Raise if new loaders shuffle differently on the ranks. All ranks call it together.

        They do if an earlier loader is gone on some ranks only. A loader's first batch cannot
        compare that, since one rank may look at it alone.
        """
        courses, self.unchecked = self.unchecked, []
        mine = [None if c.succeed else (c.seed, c.first_epoch) for c in courses]
        reports = communicator.gather_objects(mine, name="backward() after a new DataLoader")
        if any(len(set(seeds) - {None}) > 1 for seeds in zip(*reports, strict=False)):
            raise StokeError(
                "A new loader shuffles differently on the ranks, because some of them still refer "
                "to the loader that it replaces. Drop that reference, or call "
                "loader.set_epoch(epoch) on each new loader."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the seed, the loaders' states, and where those that are gone have left off."""
        self._tidy()
        for entry in list(self._entries):
            if entry.alive is not None:
                entry.course.look_for_predecessor()
        states = [
            entry.identity | {"state": loader.state_dict(), "trained": entry.trained}
            for entry in self._entries
            if (loader := entry.alive) is not None
        ]
        gone = [
            e.identity | {"seed": e.course.seed, "epoch": e.course.next_epoch, "trained": e.trained}
            for e in self._entries
            if e.alive is None
        ]
        return {"seed": self.seed, "loaders": states + self._unassigned, "gone": gone}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Give the existing loaders their positions, and keep the rest for later ones.

        Returns messages on what could not carry over.
        """
        self.seed, self._unassigned = state["seed"], list(state["loaders"])
        alive = [entry for entry in self._entries if entry.alive is not None]
        self._entries = [*map(_gone, state.get("gone", ())), *alive]
        for entry in alive:
            entry.taken = None
            entry.course.reseed_run(self.seed)
        return [note for entry in alive for note in self._assign_position(entry)]

    def _tidy(self) -> None:
        """Forget the loaders that are gone without a trace, and take back their positions."""
        returned = []
        for entry in [entry for entry in self._entries if entry.alive is None]:
            course, taken = entry.course, entry.taken
            if (
                taken
                and not course.trained
                and (entry.trained or course.next_epoch == _next(taken))
            ):
                returned.append(taken)
                self._entries.remove(entry)
            elif course.given_seed or not course.next_epoch:
                self._entries.remove(entry)
        self._unassigned[:0] = returned

    def _reclaim(self, entry: _Entry, reports: bool) -> None:
        """Give `entry` the position of an unused loader, as after `loader = s.DataLoader(...)`."""
        gc.collect()  # A loader in a reference cycle must be gone on all ranks or on none.
        self._tidy()
        if any(entry.identity.items() <= saved.items() for saved in self._unassigned):
            for note in self._assign_position(entry):
                if reports:
                    warn_the_script(note)

    def _unused_seed(self, identity: dict[str, Any], draws_beyond_shuffle: bool) -> int:
        """Return the run's seed, unless the loader would then repeat the draws of another."""
        others = [(e.identity, e.course.seed, e.trained) for e in self._entries]
        others += [(s, s["state"]["seed"], s.get("trained", True)) for s in self._unassigned]
        used = {
            seed
            for other, seed, trained in others
            if _may_draw_alike(identity, other) or (trained and draws_beyond_shuffle)
        }
        varied = (mix(self.seed, "loader", *identity.values(), n) for n in itertools.count())
        return next(seed for seed in itertools.chain([self.seed], varied) if seed not in used)

    def _succeed(self, entry: _Entry) -> None:
        """Let `entry` go on from a loader of its kind that is gone, after those made before it."""
        if entry.course.given_seed or entry not in self._entries:
            return
        alike = [other for other in self._entries if other.identity == entry.identity]
        if any(e is not entry and e.course.next_epoch and e.alive is not None for e in alike):
            # A loader in a reference cycle must be gone on all ranks or on none.
            gc.collect()
        self._tidy()
        waiting = [
            e for e in alike[: alike.index(entry) + 1] if e.course.succeed and e.alive is not None
        ]
        gone = [e for e in alike if e.alive is None and e in self._entries]
        for new, old in zip(waiting, gone, strict=False):
            new.course.succeed = None
            if not new.course.fixed:
                new.course.seed, new.course.first_epoch = old.course.seed, old.course.next_epoch
            # It takes the old one's place, so that equals keep their order from epoch to epoch.
            self._entries.remove(new)
            self._entries[self._entries.index(old)] = new

    def _reuses_generator(self, loader: StokeDataLoader[Any], length: int | None) -> bool:
        """Whether it shuffles by the very generator, and seed, that the last of its length had."""
        layers = [*layers_of(loader.batch_sampler), loader.sampler]
        for generator in (getattr(layer, "generator", None) for layer in layers):
            if isinstance(generator, torch.Generator):
                earlier, seed = self._generators.get(length, (None, None))
                self._generators[length] = generator, generator.initial_seed()
                return earlier is generator and seed == generator.initial_seed()
        return False

    def _assign_position(self, entry: _Entry) -> list[str]:
        """Load the first saved position that fits the loader, and return any warnings."""
        identity, loader = entry.identity, entry.alive
        assert loader is not None
        for saved in self._unassigned:
            if identity.items() <= saved.items():
                self._unassigned.remove(saved)
                entry.taken = saved
                notes = loader.load_state_dict(saved["state"])
                entry.course.new = not (_has_begun(saved) or entry.course.given_seed)
                return notes
        begun = list(filter(_has_begun, self._unassigned))
        alike = [other for other in self._entries if other.identity == identity]
        if not begun or any(other.alive is None or other.may_give_back for other in alike):
            return []
        return [
            f"The loader of {_described(identity)} starts at epoch 0: the checkpoint has positions "
            f"only for {', '.join(map(_described, begun))}. To go on at a later epoch with other "
            f"data, call loader.set_epoch()."
        ]


def _gone(saved: dict[str, Any]) -> _Entry:
    course = Course(saved["seed"])
    course.first_epoch, course.trained = saved["epoch"], saved["trained"]
    return _Entry({key: saved[key] for key in _IDENTITY}, course)


def _has_begun(saved: dict[str, Any]) -> bool:
    return bool(saved["state"]["epoch"] or saved["state"]["position"])


def _next(saved: dict[str, Any]) -> int:
    """Return `Course.next_epoch` of a loader that has just taken this position."""
    return int(saved["state"].get("first_epoch", 0) + saved["state"]["epoch"])


def _may_draw_alike(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two loaders would pair the same indices under one seed, though both shuffle."""
    sequential = [identity["sampler"] == "SequentialSampler" for identity in (first, second)]
    return bool(first["length"] == second["length"]) and sequential[0] == sequential[1]


def _draws_beyond_shuffle(loader: StokeDataLoader[Any]) -> bool:
    """Whether its seed decides something that another length of dataset would not change."""
    plain = type(loader.sampler).__name__ in ("SequentialSampler", "RandomSampler")
    return loader.num_workers > 0 or not plain


def _identity(loader: StokeDataLoader[Any]) -> dict[str, Any]:
    """Describe a loader alike on all ranks, since a checkpoint has only rank 0's description."""
    dataset: Any = loader.dataset
    length = None
    if isinstance(source := loader._source, IndexedSource):
        length = length_of(dataset) if source.main_length is None else source.main_length
    return {
        "dataset": type(dataset).__name__,
        "length": length,
        "sampler": type(loader.sampler).__name__,
    }


def _described(identity: dict[str, Any]) -> str:
    length = "" if identity["length"] is None else f" of {identity['length']} samples"
    return f"{identity['dataset']}{length} with {identity['sampler']}"
