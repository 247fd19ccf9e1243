"""The table that says what this rank holds of each parameter.

The backend fills it in. The update, the checkpoints and `verify` read it, and so are written once
for all backends.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence

import attrs
import torch
from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.holders import Holders
from stoke_like.parallel.regions import Piece, Region, Span
from stoke_like.parallel.shards import Shard


@attrs.define(eq=False)
class ParameterEntry:
    """One parameter: what it was in the user's model, and what the backend has made of it."""

    name: str
    #: Of the whole parameter, or of this rank's `piece` if there is one.
    shape: torch.Size
    #: Whether it required a gradient when the model was wrapped.
    trainable: bool
    #: The object that the user's model had, and by which the user's optimizer knows it.
    original: nn.Parameter
    #: The object that the module has now. Most backends keep the original.
    parameter: nn.Parameter
    #: This rank's master weights. To begin with, that is the parameter itself.
    shard: Shard
    #: Whether updates overwrite a whole `parameter` from a separate master.
    overwritten_from_master: bool = False
    #: Whether the backend holds views of the parameter's memory, which must then stay in place.
    aliased_by_backend: bool = False
    #: Under tensor parallelism, what this rank has of a cut parameter. The backend sees only that.
    piece: Piece | None = None
    #: Whether it is uncut and an earlier tensor rank has it too, so that a sum must leave it out.
    is_repeat: bool = False


class ParameterTable(Mapping[str, ParameterEntry]):
    """The entries by name, in the model's order. A tied parameter is there under its first name."""

    def __init__(self, module: nn.Module, world: Communicator) -> None:
        self._world = world
        #: Whether it stands for the uncut model, whose holders are on several tensor ranks.
        self.joins_pieces = False
        self._entries = {
            name: ParameterEntry(name, p.shape, p.requires_grad, p, p, Shard.of(p))
            for name, p in module.named_parameters()
        }
        #: The trainable entries. Per-step code knows a parameter by its index here.
        self.trainable = [entry for entry in self._entries.values() if entry.trainable]

    def __getitem__(self, name: str) -> ParameterEntry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def select(self, *, trainable_only: bool) -> list[ParameterEntry]:
        """All entries, or the trainable ones."""
        return self.trainable if trainable_only else list(self._entries.values())

    def copy(self) -> "ParameterTable":
        """A table with entries of its own, which may be given other shards."""
        table = copy.copy(self)
        table._entries = {name: attrs.evolve(entry) for name, entry in self.items()}
        table.trainable = [table[entry.name] for entry in self.trainable]
        return table

    def cut(self, pieces: Mapping[str, Piece], tensor_rank: int) -> None:
        """Make these entries stand for this rank's pieces, before a backend fills the table in."""
        for name, entry in self.items():
            entry.piece = pieces.get(name)
            entry.is_repeat = entry.piece is None and tensor_rank > 0
            if entry.piece is not None:
                entry.shape = entry.piece.own_shape
                entry.shard = Shard(entry.parameter, Region(0, entry.shape.numel()))

    def uncut(self) -> "ParameterTable":
        """The same masters, with the shapes and regions of the model before it was cut."""
        if not any(entry.piece or entry.is_repeat for entry in self.values()):
            return self
        table = self.copy()
        table.joins_pieces = True
        for entry in table.values():
            if (piece := entry.piece) is not None:
                entry.shape, entry.piece = torch.Size(piece.shape), None
                entry.shard = Shard(entry.shard.master, entry.shard.region.within(piece))
        return table

    def copies(self, entries: Sequence[ParameterEntry]) -> list[int]:
        """How many copies of each entry the ranks hold together. All ranks call it together."""
        held = [0 if entry.is_repeat else entry.shard.region.size for entry in entries]
        totals = torch.tensor(held, dtype=torch.int64, device="cpu")
        if entries:
            with self._world.call("the count of the parameters' copies"):
                self._world.sum_on_host(totals)
        pairs = zip(entries, totals.tolist(), strict=True)
        return [max(1, total // max(1, entry.shape.numel())) for entry, total in pairs]

    def is_of_copy(self, entry: ParameterEntry, copy: int, copies: int) -> bool:
        """Whether this rank holds any of that copy of an entry which has `copies`.

        Replicas are the mesh's outermost axis, so each copy is with one block of adjacent ranks.
        """
        if not entry.shape.numel():
            return self._world.rank == 0
        in_block = self._world.rank * copies // self._world.size == copy
        return in_block and not entry.is_repeat and entry.shard.region.size > 0

    def holders(self, entries: Sequence[ParameterEntry]) -> list[Holders]:
        """Who holds what of the first copy of each entry. All ranks call it together."""
        world = self._world
        own = [
            Holders.of(e.shard.region, world.rank) if self.is_of_copy(e, 0, copies) else Holders()
            for e, copies in zip(entries, self.copies(entries), strict=True)
        ]
        found = world.merge_objects(own, lambda first, later: [*map(Holders.merge, first, later)])
        for entry, holders in zip(entries, found, strict=True):
            if holders.size != (size := entry.shape.numel()):
                raise StokeError(
                    f"The ranks hold {holders.size} of the {size} elements of {entry.name}."
                )
        return found

    def gather_on_main(self, entries: Sequence[ParameterEntry]) -> dict[str, Tensor]:
        """The whole master weights as CPU tensors on rank 0, and nothing on the other ranks.

        All ranks call it together. They send one parameter at a time, so they need no more memory.
        """
        whole = {}
        for entry, holders in zip(entries, self.holders(entries), strict=True):
            flat = None
            if self._world.rank == 0:
                dtype = entry.shard.master.dtype
                whole[entry.name] = torch.empty(entry.shape, dtype=dtype, device="cpu")
                flat = whole[entry.name].view(-1)
            self.bring_to_main(entry, holders, Span(0, entry.shape.numel()), flat)
        return whole

    def bring_to_main(
        self, entry: ParameterEntry, holders: Holders, span: Span, destination: Tensor | None
    ) -> None:
        """Fill rank 0's CPU vector `destination` with a span of the flattened master weights.

        The other ranks pass None. Each holder sends one message.
        """
        world, master = self._world, entry.shard.master.detach()
        for holder, region in holders:
            if world.rank not in (0, holder):
                continue
            place, part = region.clip(span)
            if not part.size:
                continue
            if destination is None:
                world.send(master.reshape(-1)[place].cpu(), 0)
            elif holder == 0:
                part.write(destination, master.reshape(-1)[place].cpu(), span.start)
            elif part.is_cut:
                world.receive(values := destination.new_empty(part.size), holder)
                part.write(destination, values, span.start)
            else:
                world.receive(part.read(destination, span.start), holder)

    def gather_everywhere(self, entry: ParameterEntry, ranks: Communicator) -> Tensor:
        """A whole copy of one parameter's master weights, on the device of each of `ranks`.

        Those are the mesh's `shard` axis, or for an uncut table its `model` axis. They call it
        together, within a `call`.
        """
        master = entry.shard.master.detach()
        whole = torch.zeros(entry.shape, dtype=master.dtype, device=ranks.device)
        if not (self.joins_pieces and entry.is_repeat):
            entry.shard.region.write(whole, master)
        # Each element has one holder, so the sum of the bytes is that rank's value, in any type.
        ranks.sum_bytes(whole)
        return whole
