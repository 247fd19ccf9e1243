"""The loader that `Stoke.DataLoader` returns."""

import multiprocessing
import operator
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from stoke_like.data.course import Course
from stoke_like.data.in_hand import IN_HAND
from stoke_like.data.indexed import IndexedSource
from stoke_like.data.passes import Pass, Position, ResumePoint
from stoke_like.data.placement import Placement
from stoke_like.data.samplers import EpochListeners, UserSampler
from stoke_like.data.streams import StreamSource
from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.runtime.transfers import to_device
from stoke_like.runtime.warning import warn_the_script

T_co = TypeVar("T_co", covariant=True)


class StokeDataLoader(DataLoader[T_co]):
    """A DataLoader that shards its data, moves batches to the device, and can be resumed.

    Make it with `Stoke.DataLoader`, on all ranks together. It takes torch's arguments and these:

    - `shard` says whether the ranks share one order or stream (True), or each has its own (False).
      With None the loader finds out by comparing the ranks.
    - `placement` describes the run. Without one the loader serves a single process, and `gpu` says
      whether its batches go to the current GPU.
    - `fp16` is accepted and unused: batches keep their dtypes, and the model's forward does the
      casting.
    """

    def __init__(
        self,
        dataset: Dataset[T_co],
        gpu: bool = False,
        fp16: Any = None,
        *,
        placement: Placement | None = None,
        shard: bool | None = None,
        **torch_kwargs: Any,
    ) -> None:
        if shard is not None and not isinstance(shard, bool):
            raise ValueError(f"shard must be True, False or None, not {shard!r}.")
        placement = placement or _alone(gpu)
        super().__init__(dataset, **_torch_arguments(torch_kwargs, placement))
        if self.generator is not None:
            seed = placement.communicator.broadcast(self.generator.initial_seed())
            placement = attrs.evolve(placement, seed=seed)
        self._device = placement.communicator.device
        self._course = Course(int(placement.seed), given_seed=self.generator is not None)
        # Counts calls of `load_state_dict`, so that a pass under way notices one.
        self._loads = 0
        self._source: IndexedSource | StreamSource
        if isinstance(dataset, IterableDataset):
            self._source = StreamSource(self, placement, shard)
            self._listeners = EpochListeners([dataset])
        else:
            sampler = _users_sampler(torch_kwargs)
            shuffle = bool(torch_kwargs.get("shuffle"))
            self._source = IndexedSource(self, placement, sampler, shuffle, shard)
            self._listeners = EpochListeners(sampler.layers if sampler else [])

    def __len__(self) -> int:
        """The batches of a whole epoch, fillers included."""
        return len(self._source)

    def __iter__(self) -> "_Iterator":  # type: ignore[override]
        """Start a pass, at a loaded position if there is one. All ranks iterate together."""
        chosen = self._listeners.set_by_user()
        self._course.look_for_position()
        if chosen is not None:
            self._course.cursor = self._course.cursor.moved_to(chosen)
        return _Iterator(self)

    @property
    def epoch(self) -> int:
        """The epoch under way or about to start."""
        return self._course.cursor.latest.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass. A position loaded for that same epoch is kept.

        On a new loader, it also makes the order depend on the run's seed and `epoch` alone, and not
        on the loaders that were made before.
        """
        if operator.index(epoch) < 0:
            raise ValueError(f"epoch must be 0 or more, not {epoch}.")
        self._listeners.set_by_user()
        self._course.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the seed, epoch and position as plain JSON values, the same on all ranks.

        The batch in hand counts as consumed. Nothing is sent between ranks.
        """
        course = self._course
        course.look_for_predecessor()
        point = course.cursor.latest.resume_point()
        return {
            "seed": course.seed,
            "epoch": point.epoch,
            "position": list(point.position),
            "layout": dict(point.ordering or {}) if point.position else {},
        } | ({"first_epoch": course.first_epoch} if course.first_epoch else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> list[str]:
        """Make the next pass go on from `state`. Returns what could not carry over, in words."""
        if missing := [key for key in ("seed", "epoch", "position", "layout") if key not in state]:
            raise ValueError(f"This is not a loader's state: it lacks {', '.join(missing)}.")
        point = ResumePoint(int(state["epoch"]), tuple(state["position"]), dict(state["layout"]))
        reason = point.why_incompatible(self._source.ordering(point.ordering))
        self._loads += 1
        self._course.restore(
            int(state["seed"]),
            int(state.get("first_epoch", 0)),
            ResumePoint(point.epoch) if reason else point,
        )
        self._listeners.set_by_user()
        return [reason] if reason else []


def batches_done(loader: StokeDataLoader[Any]) -> int:
    """Return how many batches of its epoch `loader` has yielded, with those before a resume.

    For an iterable dataset it is 0, since a stream's position is no count of batches.
    """
    source, position = loader._source, loader._course.cursor.latest.resume_point().position
    return source.batches_before(position) if isinstance(source, IndexedSource) else 0


class _Iterator:
    """One pass over a loader. Dropping it, as `break` does, ends the pass."""

    def __init__(self, loader: StokeDataLoader[Any]) -> None:
        self._loader = loader
        self._start()

    def _start(self) -> None:
        loader = self._loader
        self._cursor, self._loads = loader._course.cursor, loader._loads
        self._pass = self._cursor.open()
        self._feed = IN_HAND.open(self._pass, loader._course, loader.batch_size)
        self._batches = _batches(loader, self._pass)
        self._device = None if loader._device.type == "cpu" else loader._device
        self._failed = False
        loader._listeners.set_epoch(self._pass.epoch)

    def __iter__(self) -> "_Iterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._loads != self._loader._loads:
            # A checkpoint was loaded in the middle of this pass, which goes on from there.
            IN_HAND.close(self._feed)
            self._start()
        this_pass = self._pass
        try:
            data, samples, position = next(self._batches)
        except StopIteration:
            self._finish()
            raise
        except BaseException:
            self._failed = True
            raise
        if self._device is not None:
            data = to_device(data, self._device)
        this_pass.position = position
        self._cursor.newest = this_pass
        IN_HAND.set_current(data, samples, self._feed)
        return data

    def _finish(self) -> None:
        if self._failed:
            raise StokeError(
                "This pass over the loader ended with an error and cannot go on. Handle bad "
                "samples in the dataset or in collate_fn."
            ) from None
        this_pass, split = self._pass, self._loader._source.split
        if not this_pass.live:
            return
        IN_HAND.close(self._feed)
        self._cursor.close(this_pass, exhausted=True)
        self._loader._course.finish_pass(empty=not self._feed.drawn)
        IN_HAND.warn_of_doubts()
        if split.drop_last and not this_pass.position:
            warn_the_script(
                f"drop_last=True leaves nothing: the data does not fill one window of "
                f"{split.window} samples. Pass drop_last=False, or use a smaller batch."
            )

    def __del__(self) -> None:
        if self._pass.live:
            IN_HAND.close(self._feed)
            self._cursor.close(self._pass, exhausted=False)


def _batches(loader: StokeDataLoader[Any], this_pass: Pass) -> Iterator[tuple[Any, int, Position]]:
    """Yield the batches of a pass.

    The seed is settled at the first of them. Until `batches = iter(new_loader)` has been assigned,
    the old iterator keeps the loader alive that this one replaces.
    """
    course = loader._course
    course.begin()
    this_pass.first_epoch = course.first_epoch
    yield from loader._source.batches(loader, course.seed, this_pass)


def _alone(gpu: bool) -> Placement:
    """Return the placement of a loader that is made without a Stoke."""
    device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
    return Placement(Communicator.alone(device), 1, 1, torch.initial_seed())


def _users_sampler(arguments: Mapping[str, Any]) -> UserSampler | None:
    for name in ("batch_sampler", "sampler"):
        if arguments.get(name) is not None:
            return UserSampler(arguments[name], batched=name == "batch_sampler")
    return None


def _torch_arguments(given: Mapping[str, Any], placement: Placement) -> dict[str, Any]:
    """Return the arguments for torch's DataLoader, with the run's defaults filled in.

    Those that would have no effect are left out, since torch refuses them.
    """
    arguments = {"batch_size": placement.batch_size, **given}
    if not arguments.get("in_order", True):
        raise ValueError(
            "in_order=False would make the order depend on the workers' timing, so that neither "
            "the ranks nor a resumed run could agree on it. Leave it out."
        )
    if arguments.get("batch_sampler") is not None:
        del arguments["batch_size"]
    if not arguments.get("num_workers"):
        arguments.pop("prefetch_factor", None)
    elif (
        placement.fork_server
        and arguments.get("multiprocessing_context") is None
        and "forkserver" in multiprocessing.get_all_start_methods()
    ):
        arguments["multiprocessing_context"] = "forkserver"
    return arguments
