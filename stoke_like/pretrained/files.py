"""A model's files of weights, as pending tensors."""

import errno
import json
import mmap
import os
import re
import weakref
from functools import partial

import torch
from torch import Tensor

from stoke_like.errors import CheckpointError
from stoke_like.pretrained import internals
from stoke_like.pretrained.pending import Pending, Recipe

# A mapping holds a file descriptor, which a small tensor is not worth.
_MAPPED_FROM_BYTES = 2**20


def pending_tensors(path: str, *, weights_only: bool) -> dict[str, Tensor]:
    """The tensors of a safetensors file or of a `.bin` file, of which no value has been read."""
    if not os.path.isfile(path):
        raise CheckpointError(f"{path} is missing. Copy or download the model again.")
    safe, origin = path.endswith(".safetensors"), _identity(path)
    try:
        # torch maps a `.bin` file, unless it is in the format of before torch 1.6.
        tensors = internals.read_file(path, "meta" if safe else "cpu", weights_only)
    except Exception as error:
        raise CheckpointError(
            f"{path} is damaged or incomplete ({error}). Copy or download the model again."
        ) from error
    file = _Safetensors(path) if safe else None
    return {
        key: Pending.of(Recipe(origin + key, partial(file.read, key, t) if file else t.clone), t)
        for key, t in tensors.items()
    }


def is_full_disk(error: BaseException) -> bool:
    """Whether `error` says that there is no room for a file.

    The Hub's Xet client and the tokenizers are written in Rust, and give the number only as text.
    """
    return any(
        getattr(error, "errno", None) == number or f"(os error {number})" in str(error)
        for number in (errno.ENOSPC, errno.EDQUOT)
    )


def _identity(path: str) -> str:
    """A text that two ranks have in common only if their files have the same content."""
    real, status = os.path.realpath(path), os.stat(path)
    # The Hub's cache names a file by its hash, so each host's download counts as the same.
    if re.fullmatch(r"[0-9a-f]{40,}", name := os.path.basename(real)):
        return name
    return f"{real} {status.st_size} {status.st_mtime_ns}"


class _Safetensors:
    """An open file whose header has been checked. It can be read even if it is replaced or deleted.

    Each tensor gets a mapping of its own, where the library maps the whole file. So a rank touches
    only the share that it copies, and those pages leave its memory with the tensor.
    """

    def __init__(self, path: str) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._first_stamp = self._stamp()
        size = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        self._header, self._start = json.loads(os.pread(self._descriptor, size, 8)), 8 + size

    def read(self, key: str, like: Tensor) -> Tensor:
        if self._stamp() != self._first_stamp:
            raise CheckpointError(
                f"{self._path} was overwritten after from_pretrained() had opened it, and before "
                f"its weights were read. Call from_pretrained() again."
            )
        if not like.nbytes:
            return torch.empty_like(like, device="cpu")
        start = self._start + self._header[key]["data_offsets"][0]
        skip = start % mmap.ALLOCATIONGRANULARITY
        memory = mmap.mmap(
            self._descriptor, skip + like.nbytes, access=mmap.ACCESS_COPY, offset=start - skip
        )
        data = torch.frombuffer(memory, dtype=torch.uint8, offset=skip)
        if like.nbytes < _MAPPED_FROM_BYTES or start % like.element_size():
            data = data.clone()
        return data.view(like.dtype).view(like.shape)

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
