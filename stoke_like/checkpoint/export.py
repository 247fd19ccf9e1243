"""A checkpoint's weights as plain safetensors, a few megabytes at a time."""

import json
import math
import re
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from stoke_like.checkpoint.inventory import INDEX, WEIGHTS
from stoke_like.checkpoint.parts.average import averaged_keys
from stoke_like.checkpoint.parts.base import listed
from stoke_like.checkpoint.reading import Stored
from stoke_like.checkpoint.storage import Data, Folder
from stoke_like.checkpoint.tensor_files import CODES, Form, lay_out, memory_of
from stoke_like.checkpoint.values import dtype_name, dtype_named
from stoke_like.errors import CheckpointError
from stoke_like.model.precompiled import uncompiled_name

ADAPTER = "adapter_model.safetensors"
#: The files that an export into a folder may replace.
EXPORTED = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_PIECE_BYTES = 2**24
_NOT_IN_ADAPTERS = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")


@attrs.frozen
class _Weight:
    """One tensor of an export: where it comes from, and its type and shape in the file."""

    #: The key of a stored tensor, or a layer's extra state.
    origin: str | Tensor
    dtype: torch.dtype
    shape: list[int]

    @property
    def size(self) -> int:
        """Its size in the file, in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


class Export:
    """Streams a checkpoint's weights into safetensors files.

    Making it verifies the checksums of the files that it will read. `trainable_only` leaves out the
    frozen parameters. `peft` does too, and gives the keys that PEFT saves its default adapter
    under. `dtype` converts the floating-point tensors. A tied weight is written under each of its
    names, as `load_state_dict` expects. `average` is the number of a weight average to write in
    place of the trained weights.
    """

    def __init__(
        self,
        source: Stored,
        *,
        trainable_only: bool,
        peft: bool,
        dtype: torch.dtype | None,
        average: int | None = None,
    ) -> None:
        self._source, state = source, source.state
        #: Whether the frozen parameters are left out.
        self.partial: bool = trainable_only or peft or state["trainable_only"]
        #: Keys of the state dict that safetensors cannot hold.
        self.left_out: list[str] = []
        self.weights: dict[str, _Weight] = {}
        frozen = set(state["frozen"]) if self.partial else set()
        averaged = {} if average is None else averaged_keys(state, average)
        if read := [n for n in state.get("computed_from", ()) if f"model/{n}" in averaged]:
            raise CheckpointError(
                f"The model's state_dict() computes with {listed(read)}, and the checkpoint has "
                f"the results only for the trained weights. Resume the run, and call "
                f"s.full_state_dict() inside `with average.applied():`."
            )
        for key, stored in state["model"].items():
            if stored in state.get("special_tensors", ()):
                self.left_out.append(key)
            elif stored not in frozen:
                form = state["tensors"][stored]
                kind = dtype_named(form["dtype"])
                kind = dtype if dtype and kind.is_floating_point else kind
                name = _NOT_IN_ADAPTERS.sub("", uncompiled_name(key)) if peft else key
                self.weights[name] = _Weight(averaged.get(stored, stored), kind, form["shape"])
        origins = [w.origin for w in self.weights.values() if isinstance(w.origin, str)]
        if state["extra_state"]:
            origins += [key for key in state["tensors"] if key.startswith("value/")]
        source.verify(source.files_of(origins))
        for key, encoded in state["extra_state"].items():
            if isinstance(value := source.value(encoded, notes=[]), Tensor):
                self.weights[key] = _Weight(value, value.dtype, list(value.shape))
            else:
                self.left_out.append(key)
        for key, weight in self.weights.items():
            if dtype_name(weight.dtype) not in CODES:
                raise CheckpointError(f"{key} is {weight.dtype}, which safetensors cannot hold.")

    def to_file(self, folder: Folder, name: str, keys: list[str] | None = None) -> list[str]:
        """Write the weights `keys`, by default all, as the file `name`, and return `[name]`."""
        weights = {key: self.weights[key] for key in keys or self.weights}
        folder.create()
        try:
            folder.replace(name, self._content(weights), f"{name}.partial")
        except BaseException:
            folder.remove(f"{name}.partial")
            raise
        return [name]

    def to_folder(self, folder: Folder, shard_size: int) -> list[str]:
        """Replace the export in `folder`, and return the names of the files written.

        Above `shard_size` bytes there are several files and an index, as Hugging Face has them. The
        index comes last, so a torn export does not load.
        """
        shards: list[list[str]] = []
        room = 0
        for key, weight in self.weights.items():
            if weight.size > room or not shards:
                shards.append([])
                room = shard_size
            shards[-1].append(key)
            room -= weight.size
        for name in filter(EXPORTED.fullmatch, reversed(folder.names())):
            folder.remove(name)
        if len(shards) <= 1:
            return self.to_file(folder, WEIGHTS)
        files = {
            f"model-{number:05}-of-{len(shards):05}.safetensors": keys
            for number, keys in enumerate(shards, 1)
        }
        for name, keys in files.items():
            self.to_file(folder, name, keys)
        index = {
            "metadata": {"total_size": sum(weight.size for weight in self.weights.values())},
            "weight_map": {key: name for name, keys in files.items() for key in keys},
        }
        folder.replace(INDEX, json.dumps(index, indent=1).encode(), f"{INDEX}.partial")
        return [*files, INDEX]

    def _content(self, weights: dict[str, _Weight]) -> Iterator[Data]:
        """Yield a safetensors file of `weights` in pieces, which share one buffer."""
        forms: dict[str, Form] = {key: (w.dtype, w.shape) for key, w in weights.items()}
        notes = {"trainable_only": "true"} if self.partial else {}
        if metadata := self._source.state.get("metadata"):
            # The layers' version numbers, without which load code takes the weights for old ones.
            notes["state_dict_metadata"] = json.dumps(metadata, separators=(",", ":"))
        header, order = lay_out(forms, **notes)
        yield header
        buffer = torch.empty(_PIECE_BYTES, dtype=torch.uint8, device="cpu")
        for weight in map(weights.__getitem__, order):
            if isinstance(weight.origin, Tensor):
                yield memory_of(weight.origin.reshape(-1))
                continue
            count, step = math.prod(weight.shape), _PIECE_BYTES // weight.dtype.itemsize
            for start in range(0, count, step):
                piece = buffer.view(weight.dtype)[: count - start]
                self._source.fill([(weight.origin, start, piece)])
                yield memory_of(piece)
