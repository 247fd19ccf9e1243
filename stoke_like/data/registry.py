"""A Stoke's loaders, and which saved position belongs to which."""

import warnings
import weakref
from typing import Any

from torch.utils.data import IterableDataset

from stoke_like.data.loader import StokeDataLoader
from stoke_like.errors import StokeWarning


class LoaderRegistry:
    """A loader is known by its dataset's class and length and its sampler's class, and among
    equals by the order in which they were made. So it may be made before or after a resume.
    """

    def __init__(self, seed: int) -> None:
        #: What new loaders shuffle by, the same on all ranks.
        self.seed = seed
        self._loaders: list[weakref.ref[StokeDataLoader[Any]]] = []
        self._unclaimed: list[dict[str, Any]] = []
        self._claims: list[tuple[weakref.ref[Any], list[bool], dict[str, Any]]] = []

    def add(self, loader: StokeDataLoader[Any], *, reports: bool) -> None:
        self._take_back_claims()
        self._loaders = [*map(weakref.ref, self._alive()), weakref.ref(loader)]
        for note in self._claim(loader):
            if reports:
                warnings.warn(note, StokeWarning, stacklevel=3)

    def state_dict(self) -> dict[str, Any]:
        self._take_back_claims()
        states = [_identity(loader) | {"state": loader.state_dict()} for loader in self._alive()]
        return {"seed": self.seed, "loaders": states + self._unclaimed}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        self.seed, self._unclaimed = state["seed"], list(state["loaders"])
        self._claims = []
        return [note for loader in self._alive() for note in self._claim(loader)]

    def _take_back_claims(self) -> None:
        """A loader that was only looked at, and is gone, leaves its position for the next."""
        returned = [saved for ref, trained, saved in self._claims if ref() is None and not trained]
        self._claims = [claim for claim in self._claims if claim[0]() is not None]
        self._unclaimed[:0] = returned

    def _alive(self) -> list[StokeDataLoader[Any]]:
        return [loader for ref in self._loaders if (loader := ref()) is not None]

    def _claim(self, loader: StokeDataLoader[Any]) -> list[str]:
        identity = _identity(loader)
        for saved in self._unclaimed:
            if identity.items() <= saved.items():
                self._unclaimed.remove(saved)
                self._claims.append((weakref.ref(loader), loader._trained, saved))
                return loader.load_state_dict(saved["state"])
        begun = [s for s in self._unclaimed if s["state"]["epoch"] or s["state"]["position"]]
        if not begun:
            return []
        return [
            f"The loader of {_described(identity)} starts at epoch 0: the checkpoint has positions "
            f"only for {', '.join(map(_described, begun))}. To go on at a later epoch with other "
            f"data, call loader.set_epoch()."
        ]


def _identity(loader: StokeDataLoader[Any]) -> dict[str, Any]:
    dataset: Any = loader.dataset
    sized = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    return {
        "dataset": type(dataset).__name__,
        "length": len(dataset) if sized else None,
        "sampler": type(loader.sampler).__name__,
    }


def _described(identity: dict[str, Any]) -> str:
    length = "" if identity["length"] is None else f" of {identity['length']} samples"
    return f"{identity['dataset']}{length} with {identity['sampler']}"
