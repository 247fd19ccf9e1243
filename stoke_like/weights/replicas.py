"""Comparing the ranks' weights by a digest of four numbers for each parameter."""

import functools
from collections import Counter
from collections.abc import Container, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator

# A prime, so that the rows of a matrix fall on different columns of the digest.
_WIDTH = 1021
# A comparison waits for the device. So only a parameter's first edits get one each.
_EDITS_COMPARED_AT_ONCE = 3
# Relative to the parameter's norm. An edit that one rank makes and undoes leaves rounding behind.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 2e-6, 1e-2


class Repeats(NamedTuple):
    """Under tensor parallelism, the parameters that are not cut, which all `tensor` ranks have."""

    names: Container[str]
    tensor: Communicator
    world: Communicator


class ReplicaCheck:
    """Refuses weights that differ between `ranks`, and `repeats` that differ between theirs.

    An update can hide a difference, by giving all ranks the owner's values. So the digests of
    edited parameters are taken before it, and summed until they are compared.
    """

    def __init__(
        self, ranks: Communicator, *, rounded: bool, repeats: Repeats | None = None
    ) -> None:
        self._ranks, self._repeats = ranks, repeats
        self._tolerance = _TOLERANCE_IN_16_BITS if rounded else _TOLERANCE
        self._sums: dict[str, Tensor] = {}
        self._edits: Counter[str] = Counter()

    def record(self, name: str, whole: Tensor) -> None:
        """Keep the digest of a parameter that this rank has edited."""
        if self._ranks.size > 1 or self._repeats:
            self._sums[name] = _digest(whole, self._ranks.device) + self._sums.get(name, 0)

    def count(self, names: list[str]) -> bool:
        """Count an edit of these parameters. Returns whether to compare the records now."""
        self._edits.update(names)
        return any(self._edits[name] <= _EDITS_COMPARED_AT_ONCE for name in names)

    def compare_records(self) -> None:
        """Compare what was recorded. All ranks call it together, and have counted alike."""
        sums, self._sums = self._sums, {}
        nothing = torch.zeros(4, device=self._ranks.device)
        digests = {name: sums.get(name, nothing) for name in self._edits}
        self._compare(self._ranks, digests, self._tolerance)

    def compare(
        self,
        tensors: Mapping[str, Tensor],
        ranks: Communicator | None = None,
        *,
        exactly: bool = False,
    ) -> None:
        """Compare these tensors now. All `ranks` call it together, with the same names.

        `exactly` says that no rank has a rounded view of them, whatever holds for the others.
        """
        ranks = ranks or self._ranks
        if ranks.size > 1 or self._repeats:
            digests = {name: _digest(tensor, ranks.device) for name, tensor in tensors.items()}
            self._compare(ranks, digests, _TOLERANCE if exactly else self._tolerance)

    def _compare(self, ranks: Communicator, digests: dict[str, Tensor], tolerance: float) -> None:
        if not digests or (ranks.size == 1 and not self._repeats):
            return
        own = torch.stack(list(digests.values()))
        differs = _differs(ranks, own, tolerance)
        if (repeats := self._repeats) is not None:
            is_repeated = torch.tensor([name in repeats.names for name in digests], device="cpu")
            differs |= _differs(repeats.tensor, own, tolerance) & is_repeated
            # So that all ranks raise, and not only the groups in which it differs.
            differs = repeats.world.all_reduce(differs, "max")
        if names := [name for name, flag in zip(digests, differs.tolist(), strict=True) if flag]:
            raise differing_error(names)


def differing_error(names: list[str]) -> StokeError:
    """The refusal of an edit that the ranks have not made alike."""
    others = f", as do {len(names) - 1} more" if len(names) > 1 else ""
    return StokeError(
        f"Parameter {names[0]!r} differs between the ranks{others}. Something has edited "
        f"it on only some of them, or with each rank's own data or random numbers. Make "
        f"the same edit on all ranks: combine what it depends on with s.all_reduce or "
        f"s.broadcast first. Or make it a buffer, of which all ranks take rank 0's."
    )


def _differs(ranks: Communicator, digests: Tensor, tolerance: float) -> Tensor:
    """For each row of `digests`, whether it differs between the ranks."""
    highest, negated_lowest = ranks.all_reduce(torch.stack([digests, -digests]), "max").cpu()
    allowed = tolerance * (highest[:, :1] + highest.abs())
    differs: Tensor = (highest + negated_lowest > allowed).any(1)
    return differs


@torch.no_grad()
def _digest(tensor: Tensor, device: torch.device) -> Tensor:
    """The norm, and three weighted sums of the elements. It reads them twice, and copies none."""
    values = tensor.data
    if type(values) is not Tensor or values.layout != torch.strided or values.is_quantized:
        return torch.zeros(4, device=device)
    flat = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
    if flat.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        flat = flat.float()
    body, tail = flat.tensor_split([len(flat) // _WIDTH * _WIDTH])
    columns = body.view(-1, _WIDTH).sum(0, dtype=torch.float32)
    columns[: len(tail)] += tail
    norm = torch.linalg.vector_norm(flat, dtype=torch.float32)
    sums = (columns * _weights(flat.device)).sum(1)
    return torch.cat([norm[None], sums]).nan_to_num(0, 0, 0).to(device)


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Three rows of numbers without a pattern, made without touching any random stream."""
    steps = torch.arange(1, 3 * _WIDTH + 1, device=device, dtype=torch.float64)
    return steps.square().sin().float().view(3, _WIDTH)
