"""`save_pretrained`: the masters, streamed into a folder that transformers or PEFT reads."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.checkpoint.collective_steps import run_everywhere
from stoke_like.checkpoint.export import EXPORTED
from stoke_like.checkpoint.inventory import INDEX, WEIGHTS
from stoke_like.checkpoint.master_reads import MasterReads
from stoke_like.checkpoint.model_state import ModelState, OfBuffer, OfParameter
from stoke_like.checkpoint.parts.base import listed
from stoke_like.checkpoint.storage import Data, Folder
from stoke_like.checkpoint.tensor_files import lay_out, memory_of
from stoke_like.errors import CheckpointError, StokeWarning
from stoke_like.model.state_keys import StateKeys
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.pretrained.files import is_full_disk
from stoke_like.pretrained.layout import Layout
from stoke_like.pretrained.pending import Pending, Recipe, recipe_of
from stoke_like.runtime.heap import Trimmer
from stoke_like.runtime.nests import tensors_in

_STAGE = ".stoke_like-unfinished"
_FILE_BYTES = 5 * 10**9
_PIECE_BYTES = 2**23


class ModelFolder:
    """Writes one model's folder, on rank 0, which holds a few megabytes of it at a time.

    A weight that its library splits or joins for the files is held whole while it is written.
    """

    def __init__(
        self, module: nn.Module, table: ParameterTable, keys: StateKeys, world: Communicator
    ) -> None:
        self._module, self._table, self._keys, self._world = module, table, keys, world
        #: The name of the parameter that each recipe reads.
        self._names: dict[Recipe, str] = {}
        #: The steps of the latest conversion, whose other results usually come next.
        self._known: dict[Recipe, Any] = {}
        self._trimmer = Trimmer()

    def save(
        self, path: str | os.PathLike[str], tokenizer: Any, dtype: Any, *, sharded: bool
    ) -> None:
        """Write the folder, or raise on all ranks. They call it together."""
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise TypeError(f"dtype must be a type such as torch.bfloat16, not {dtype!r}.")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise TypeError(f"tokenizer must be a tokenizer or a processor, not {tokenizer!r:.60}.")
        if "://" in os.fspath(path):
            raise CheckpointError(f"{path} is a URL. Save to a folder on a disk, and upload that.")
        layout = Layout(self._module, sharded=sharded)
        self._reads = MasterReads(self._table, self._world)
        own = ModelState(
            self._table, self._keys, f"Saving {path}", trainable_only=False, spread=False
        )
        write = partial(self._write, Path(path).expanduser(), layout, own, tokenizer, dtype)
        lost = run_everywhere(self._world, f"Saving {path}", partial(self._reads.serve, write))
        if lost and layout.adapters and self._world.rank == 0:
            warnings.warn(
                f"These are trained, but no part of an adapter, so {path} lacks them: "
                f"{listed(lost)}. Name their modules in the adapter's modules_to_save.",
                StokeWarning,
                stacklevel=3,
            )

    def _write(
        self,
        folder: Path,
        layout: Layout,
        own: ModelState,
        tokenizer: Any,
        dtype: torch.dtype | None,
    ) -> list[str]:
        """Returns the trained parameters that are in no file."""
        layout.check(folder)
        files = layout.weights(self._state(own), dtype)
        recipes = [recipe_of(t) for tensors in files.values() for t in tensors.values()]
        saved = {self._names.get(s) for recipe in recipes if recipe for s in recipe.sources()}
        with _staged(folder, list(files)) as stage:
            layout.write_configs(stage, dtype or self._widest_type(saved))
            if tokenizer is not None:
                tokenizer.save_pretrained(stage)
            for name, tensors in files.items():
                self._write_weights(stage / name, tensors)
        computed = any(config.is_prompt_learning for config in layout.adapters.values())
        return [e.name for e in self._table.trainable if e.name not in saved and not computed]

    def _state(self, own: ModelState) -> dict[str, Tensor]:
        """The model's state dict, with each parameter pending."""
        parameters = {}
        for name, entry in self._table.items():
            like = torch.empty(entry.shape, dtype=entry.shard.master.dtype, device="meta")
            recipe = Recipe(name, partial(self._whole, name, like))
            parameters[name], self._names[recipe] = Pending.of(recipe, like), name
        state = own.entries | own.computed
        for key, entry in own.entries.items():
            if isinstance(entry, OfParameter):
                state[key] = parameters[entry.name]
            elif isinstance(entry, OfBuffer):
                state[key] = own.buffer(entry.path)
        return state

    def _widest_type(self, saved: Container[str | None]) -> torch.dtype:
        """The type in which the `saved` parameters can be loaded without rounding one."""
        types = {entry.shard.master.dtype for name, entry in self._table.items() if name in saved}
        inexact = (dtype for dtype in types if dtype.is_floating_point)
        return max(inexact, key=lambda dtype: dtype.itemsize, default=torch.float32)

    def _whole(self, name: str, like: Tensor) -> Tensor:
        whole = torch.empty_like(like, device="cpu")
        self._reads.read(name, 0, whole.view(-1))
        return whole

    def _write_weights(self, file: Path, tensors: dict[str, Tensor]) -> None:
        """Write `file`, or for a large model several files and an index in its place."""
        folder, groups = Folder(str(file.parent)), _in_files(tensors)
        if len(groups) <= 1 or file.name != WEIGHTS:
            folder.write(file.name, self._content(tensors))
            return
        places: dict[str, str] = {}
        for number, keys in enumerate(groups, 1):
            name = f"model-{number:05}-of-{len(groups):05}.safetensors"
            folder.write(name, self._content({key: tensors[key] for key in keys}))
            places |= dict.fromkeys(keys, name)
        sizes = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        folder.write(INDEX, json.dumps({"metadata": sizes, "weight_map": places}).encode())

    def _content(self, tensors: dict[str, Tensor]) -> Iterator[Data]:
        header, order = lay_out({key: (t.dtype, t.shape) for key, t in tensors.items()})
        yield header
        for key in order:
            for piece in self._pieces(tensors[key]):
                yield memory_of(piece)

    def _pieces(self, tensor: Tensor) -> Iterator[Tensor]:
        if (recipe := recipe_of(tensor)) is None:
            yield tensor.detach().reshape(-1)
            return
        if not self._known.keys() >= recipe.sources():
            size = sum(t.nbytes for t in tensors_in(list(self._known.values())))
            self._known.clear()
            self._trimmer.freed(size)
        if (name := self._names.get(recipe.uncast())) is None:
            yield recipe.run(self._known).reshape(-1)
        else:
            stored = self._table[name].shard.master.dtype
            count, step = tensor.numel(), _PIECE_BYTES // stored.itemsize
            for start in range(0, count, step):
                piece = torch.empty(min(step, count - start), dtype=stored, device="cpu")
                self._reads.read(name, start, piece)
                yield piece.to(tensor.dtype)
        self._trimmer.freed(tensor.nbytes)


def _in_files(tensors: dict[str, Tensor]) -> list[list[str]]:
    groups: list[list[str]] = []
    room = 0
    for key, tensor in tensors.items():
        if tensor.nbytes > room or not groups:
            groups.append([])
            room = _FILE_BYTES
        groups[-1].append(key)
        room -= tensor.nbytes
    return groups


@contextlib.contextmanager
def _staged(folder: Path, weights: list[str]) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` if the block ends well.

    So a failure leaves an earlier model there as it was. During the move `folder` has no file by
    which its `weights` would be found, since those go first and come back last.
    """
    stage, is_new = folder / _STAGE, not folder.exists()
    try:
        shutil.rmtree(stage, ignore_errors=True)
        Folder(str(stage)).create()
        yield stage
        heads = [*weights, INDEX] if WEIGHTS in weights else weights
        new = [str(file.relative_to(stage)) for file in stage.rglob("*") if file.is_file()]
        for name in new:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(stage / name, "rb") as file:
                os.fsync(file.fileno())
        shards = filter(EXPORTED.fullmatch, os.listdir(folder)) if WEIGHTS in weights else ()
        for name in (*heads, *shards):
            (folder / name).unlink(missing_ok=True)
        for last in (False, True):
            Folder(str(folder)).sync()
            for name in (name for name in new if (name in heads) == last):
                (stage / name).replace(folder / name)
        Folder(str(folder)).sync()
    except Exception as error:
        if is_full_disk(error):
            raise CheckpointError(
                "the disk is full. Free some space, or choose another folder."
            ) from error
        raise
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if is_new:
            Folder(str(folder)).remove_if_empty()
