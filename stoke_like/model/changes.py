"""Noticing a model that was changed after it was wrapped."""

from collections.abc import Callable, Mapping
from itertools import chain

from torch import Tensor, nn

from stoke_like.errors import StokeError


class ChangeGuard:
    """One pass over a few lists per update.

    `mirrors` are parameters that the backend overwrites from master weights, so that an edit
    of one would be lost. `anchored` ones must keep their memory.
    `release` undoes a backend's own, passing changes.
    """

    def __init__(
        self,
        module: nn.Module,
        mirrors: Mapping[str, Tensor],
        anchored: Mapping[str, Tensor],
        release: Callable[[], None],
    ) -> None:
        self._release = release
        self._module = module
        self._parameters = dict(module.named_parameters())
        self._frozen = {name: p for name, p in self._parameters.items() if not p.requires_grad}
        self._mirrors = [(name, mirror, mirror._version) for name, mirror in mirrors.items()]
        self._anchored = [(name, p, p.untyped_storage()._cdata) for name, p in anchored.items()]
        self._remember_tables()

    def check(self) -> None:
        if list(map(id, chain.from_iterable(self._tables))) != self._ids:
            self._check_parameters()
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise StokeError(
                    f"Parameter {name!r} was frozen when the model was wrapped and is trainable "
                    f"now, but no backend state exists for it. Wrap the model while it is "
                    f"trainable; after that you may freeze and unfreeze it at any time."
                )
        for name, mirror, version in self._mirrors:
            if mirror._version != version:
                raise StokeError(
                    f"Parameter {name!r} was edited in place after the model was wrapped. This "
                    f"backend and precision keep master weights, which would undo the edit. "
                    f"Edit or load the weights before Stoke(...), or use s.load()."
                )
        for name, anchored, storage in self._anchored:
            if anchored.untyped_storage()._cdata != storage:
                raise StokeError(
                    f"Parameter {name!r} was given other memory after the model was wrapped, by "
                    f"`.data = ...` or `.to(...)`, and the backend still trains the old. Edit it "
                    f"in place under no_grad, or before Stoke(...)."
                )

    def _remember_tables(self) -> None:
        layers = self._module.modules()
        # Live views of each layer's own dicts.
        self._tables = [t.values() for layer in layers for t in (layer._parameters, layer._modules)]
        # Kept alive, so that no new object can take the id of an old one.
        self._members = list(chain.from_iterable(self._tables))
        self._ids = list(map(id, self._members))

    def _check_parameters(self) -> None:
        self._release()
        now = dict(self._module.named_parameters())
        for name in [*now, *self._parameters]:
            if now.get(name) is not self._parameters.get(name):
                raise StokeError(
                    f"Parameter {name!r} was added, replaced or removed after the model was "
                    f"wrapped, so the optimizer and the other ranks do not know of it. Finish "
                    f"the model before Stoke(...)."
                )
        self._remember_tables()
