"""Giving every rank rank 0's initial weights, on its own device."""

import zlib
from collections.abc import Callable, Container, Iterable, Mapping

import torch
from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.model.meta import MetaValues
from stoke_like.model.state_keys import is_flat
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.regions import Piece, Span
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


class InitialWeights:
    """Moves parameters to the device, or makes them if they are on meta, with rank 0's values.

    A sharding backend asks for a few at a time and shards them before the next, so that no rank
    holds the whole model. `widen` has the ids of the parameters that become fp32.

    The pending weights of `from_pretrained` are read here, and by each rank only its own share.
    """

    def __init__(
        self,
        module: nn.Module,
        communicator: Communicator,
        *,
        widen: Container[int],
        contiguous: bool,
        pieces: Mapping[str, Piece] | None = None,
    ) -> None:
        self._pieces = pieces or {}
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

    def place(
        self, parameters: Iterable[nn.Parameter], share: Callable[[Tensor], Span] | None = None
    ) -> None:
        """Make these real and ready. Each stays the object it is, so ties and references hold.

        The caller must copy what it keeps, since a pending weight may become a mapping of its file.
        `share` says which elements of a parameter those are. The others may then be left unset.
        """
        self._trimmer.freed(self._last_size)
        given, cut, self._last_size = [], [], 0
        for parameter in parameters:
            name = self._waiting.pop(id(parameter), None)
            if name is None:
                continue
            if name in self._pieces:
                cut.append((parameter, self._pieces[name]))
            if not is_pending(parameter):
                value = parameter.data
            elif share and name in self._read_by_all and name not in self._pieces:
                value = self._read_share(parameter, share(parameter))
            else:
                value = value_of(parameter)
            self._last_size += value.nbytes if is_pending(parameter) else 0
            value = self._on_device(name, value)
            if id(parameter) in self._widen:
                value = value.float()
            if self._contiguous:
                value = value.contiguous()
            parameter.grad = None
            if parameter.is_meta:
                real = nn.Parameter(value, parameter.requires_grad)
                vars(real).update(vars(parameter))
                torch.utils.swap_tensors(parameter, real)
            else:
                parameter.data = value
                if name not in self._read_by_all:
                    given.append(parameter)
        self._communicator.copy_from_main(given)
        for parameter, piece in cut:
            parameter.data = piece.read(parameter.data)

    def place_all(self) -> None:
        """Place all parameters that are left."""
        if self._communicator.device.type == "cpu":
            # What stays in the host's memory must not depend on a file any more.
            for parameter in self._module.parameters():
                fill(parameter)
        self.place(self._module.parameters())
        # Nothing is left to move, but recurrent layers repack their weights here.
        self._module.to(self._communicator.device)

    def _read_share(self, parameter: Tensor, span: Span) -> Tensor:
        """A whole tensor with values only in `span`. On the host, the rest takes no memory."""
        dtype = torch.float32 if id(parameter) in self._widen else parameter.dtype
        value = torch.empty(parameter.shape, dtype=dtype, device=self._communicator.device)
        part = slice(span.start, span.start + span.size)
        value.view(-1)[part] = elements_of(parameter, part)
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
