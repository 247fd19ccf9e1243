"""Several optimizers, or none, as the one that the update steps and a scheduler adjusts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from stoke_like.errors import StokeError


class CombinedOptimizer(Optimizer):
    """Steps `optimizers` in turn. Its groups are the very same dicts as theirs."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        super().__init__([{"params": []}], {})
        self.optimizers = list(optimizers)
        self.param_groups = [group for each in optimizers for group in each.param_groups]
        self.state = _JointState(self.optimizers)  # type: ignore[assignment]
        # A scheduler looks here for the options that it may set in every group.
        first = optimizers[0].defaults if optimizers else {}
        self.defaults = {k: v for k, v in first.items() if all(k in o.defaults for o in optimizers)}

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Step each optimizer."""
        for optimizer in self.optimizers:
            optimizer.step()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse, since the group has to belong to one of the optimizers."""
        if hasattr(self, "optimizers"):
            raise StokeError(
                "There are several optimizers. Add the group to one of them, as in "
                "s.optimizers[0].add_param_group(group)."
            )

    def state_dict(self) -> dict[str, Any]:
        """The state dict of each optimizer, as a list under "optimizers"."""
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Give each optimizer its part of what `state_dict` has returned."""
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizers": self.optimizers}


class _JointState(Mapping[Any, Any]):
    """A live view of the optimizers' `state`, by parameter."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers

    def __getitem__(self, key: Any) -> Any:
        for optimizer in self._optimizers:
            groups = optimizer.param_groups
            if key in optimizer.state or any(key is p for g in groups for p in g["params"]):
                return optimizer.state[key]
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return any(key in optimizer.state for optimizer in self._optimizers)

    def __iter__(self) -> Iterator[Any]:
        return iter({key: None for optimizer in self._optimizers for key in optimizer.state})

    def __len__(self) -> int:
        return sum(1 for _ in self)


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that the user gave: several, one or none."""
    return optimizer.optimizers if isinstance(optimizer, CombinedOptimizer) else [optimizer]


def name_of(optimizer: Optimizer) -> str:
    """The names of their classes, as in "AdamW" or "Muon + AdamW"."""
    return " + ".join(type(member).__name__ for member in members_of(optimizer)) or "None"
