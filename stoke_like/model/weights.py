"""Giving every rank rank 0's initial weights, on its own device."""

import zlib
from collections.abc import Callable, Container, Iterable, Mapping

import torch
from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.model.meta import MetaValues
from stoke_like.model.state_keys import is_flat
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.regions import Piece, Region, Span
from stoke_like.pretrained.loading import is_pretrained
from stoke_like.pretrained.pending import (
    elements_of,
    fill,
    is_blank,
    is_pending,
    recipe_of,
    value_of,
)
from stoke_like.runtime.heap import Trimmer

# How much of the uncut parameters may be on the device at once, unless one alone is larger.
_UNCUT_BYTES = 2**24


class InitialWeights:
    """Moves parameters to the device, or makes them if they are on meta, with rank 0's values.

    A sharding backend asks for a few at a time and shards them before the next, so that no rank
    holds the whole model. `widen` has the ids of the parameters that become fp32.

    The pending weights of `from_pretrained` are read here, and by each rank only its own share.
    Construct it before a cut changes the layers, since it copies a meta model to initialize it.
    """

    def __init__(
        self,
        module: nn.Module,
        communicator: Communicator,
        *,
        widen: Container[int],
        contiguous: bool,
    ) -> None:
        self._pieces: Mapping[str, Piece] = {}
        self._contiguous = contiguous
        self._module = module
        self._communicator = communicator
        self._widen = widen
        self._waiting = {id(parameter): name for name, parameter in module.named_parameters()}
        self._meta: MetaValues | None = None
        if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            seed = communicator.broadcast(int(torch.randint(2**62, (), device="cpu")))
            self._meta = MetaValues(module, seed)
        #: The parameters that all ranks are going to read from the same files, and need not send.
        self._read_by_all: set[str] = set()
        if is_pretrained(module):
            self._refuse_blanks()
            self._read_by_all = self._same_sources()
        self._trimmer, self._last_size = Trimmer(), 0
        self._place_buffers()

    def cut(self, pieces: Mapping[str, Piece]) -> None:
        """Have `place` leave only these pieces of the parameters so named."""
        self._pieces = pieces

    def place(
        self, parameters: Iterable[nn.Parameter], share: Callable[[Tensor], Span] | None = None
    ) -> None:
        """Make these real and ready. Each stays the object it is, so ties and references hold.

        The caller must copy what it keeps, since a pending weight may become a mapping of its file.
        `share` says which elements of a parameter those are, or of its piece if it is cut. The
        others may then be left unset.
        """
        self._trimmer.freed(self._last_size)
        given: list[nn.Parameter] = []
        uncut: list[tuple[nn.Parameter, Piece]] = []
        self._last_size = 0
        for parameter in parameters:
            name = self._waiting.pop(id(parameter), None)
            if name is None:
                continue
            piece = self._pieces.get(name)
            is_sent = not parameter.is_meta and name not in self._read_by_all
            self._set(parameter, self._value(name, parameter, None if is_sent else piece, share))
            if is_sent and piece is None:
                given.append(parameter)
            elif is_sent and piece is not None:
                uncut.append((parameter, piece))
                if sum(whole.nbytes for whole, _ in uncut) >= _UNCUT_BYTES:
                    self._send_and_cut(uncut)
        self._send_and_cut(uncut)
        self._communicator.copy_from_main(given)

    def place_all(self) -> None:
        """Place all parameters that are left."""
        if self._communicator.device.type == "cpu":
            # What stays in the host's memory must not depend on a file any more.
            for name, parameter in self._module.named_parameters():
                if name not in self._pieces:
                    fill(parameter)
        self.place(self._module.parameters())
        # Nothing is left to move, but recurrent layers repack their weights here.
        self._module.to(self._communicator.device)

    def _value(
        self,
        name: str,
        parameter: nn.Parameter,
        piece: Piece | None,
        share: Callable[[Tensor], Span] | None,
    ) -> Tensor:
        """This rank's own values of a parameter, or of its `piece`, on the device."""
        is_read = is_pending(parameter)
        if is_read and share and name in self._read_by_all:
            value = self._read_share(parameter, piece, share)
        else:
            value = value_of(parameter) if is_read else parameter.data
            if self._meta and value.is_meta:
                value = self._meta.take(name)
            if piece is not None:
                size, value = value.nbytes, piece.read(value)
                self._trimmer.freed(size)
        self._last_size += value.nbytes if is_read else 0
        value = value.to(self._communicator.device)
        if id(parameter) in self._widen:
            value = value.float()
        return value.contiguous() if self._contiguous else value

    def _set(self, parameter: nn.Parameter, value: Tensor) -> None:
        parameter.grad = None
        if parameter.is_meta:
            real = nn.Parameter(value, parameter.requires_grad)
            vars(real).update(vars(parameter))
            torch.utils.swap_tensors(parameter, real)
            return
        if value.shape != parameter.shape and parameter.requires_grad:
            # A graph that the script has kept holds the node that accumulates this gradient, which
            # would expect the old shape. torch makes a new node only after a change of type.
            other = torch.float64 if value.dtype == torch.float32 else torch.float32
            parameter.data = value.new_empty(0, dtype=other)
        parameter.data = value

    def _send_and_cut(self, uncut: list[tuple[nn.Parameter, Piece]]) -> None:
        """Leave each of these whole parameters with its piece of rank 0's, and empty the list."""
        self._communicator.copy_from_main([parameter for parameter, _ in uncut])
        while uncut:
            parameter, piece = uncut.pop()
            size = parameter.nbytes
            self._set(parameter, piece.read(parameter.data))
            self._trimmer.freed(size)

    def _read_share(
        self, parameter: Tensor, piece: Piece | None, share: Callable[[Tensor], Span]
    ) -> Tensor:
        """A tensor with values only in this rank's share. On the host, the rest takes no memory."""
        dtype = torch.float32 if id(parameter) in self._widen else parameter.dtype
        shape = parameter.shape if piece is None else piece.own_shape
        value = torch.empty(shape, dtype=dtype, device=self._communicator.device)
        # A library's span may reach into its padding.
        place, region = Region(0, value.numel()).clip(share(value))
        region = region if piece is None else region.within(piece)
        start, size = region.bounds()
        value.view(-1)[place] = region.read(
            elements_of(parameter, slice(start, start + size)), start
        )
        # A weight that is fused from several was whole for a moment.
        self._trimmer.freed(value.nbytes)
        return value

    def _refuse_blanks(self) -> None:
        """Only rank 0's values count. A buffer may be NaN on purpose, so those are left alone."""
        blank = [name for name, p in self._module.named_parameters() if is_blank(p)]
        if blank := self._communicator.broadcast(blank):
            raise StokeError(
                f"Parameter {blank[0]!r} is all NaN. A weight from from_pretrained that nothing "
                f"has read yet gives that to torch.tensor(weight), to torch.as_tensor(weight, "
                f"dtype) and to `other.data = weight`. Pass weight.data there, which reads it."
            )

    def _same_sources(self) -> set[str]:
        """One rank may have edited a weight, or may see other files under the same path."""
        recipes = {name: recipe_of(p) for name, p in self._module.named_parameters()}
        own = {name: zlib.crc32(r.origin.encode()) for name, r in recipes.items() if r}
        everyones = self._communicator.gather_objects(own)
        return {name for name in own if all(other.get(name) == own[name] for other in everyones)}

    def _place_buffers(self) -> None:
        placed: dict[Tensor, Tensor] = {}
        # A TorchScript module has no `get_submodule`.
        layers = dict(self._module.named_modules(remove_duplicate=False))
        for name, buffer in list(self._module.named_buffers(remove_duplicate=False)):
            if buffer not in placed:
                placed[buffer] = self._on_device(name, fill(buffer))
            layer, _, attribute = name.rpartition(".")
            setattr(layers[layer], attribute, placed[buffer])
        self._communicator.copy_from_main(list(filter(is_flat, placed.values())))

    def _on_device(self, name: str, tensor: Tensor) -> Tensor:
        value = self._meta.take(name) if self._meta and tensor.is_meta else tensor
        return value.to(self._communicator.device)


def read_pretrained(module: nn.Module, device: torch.device | str | int) -> None:
    """Give a model from `from_pretrained` all its values, on `device`, without the other ranks."""
    if is_pretrained(module) and not any(p.is_meta for p in module.parameters()):
        alone = Communicator.alone(torch.device(device))
        InitialWeights(module, alone, widen=(), contiguous=False).place_all()
