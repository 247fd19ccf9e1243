"""Get Horovod's released source package, and patch it for current torch and toolchains."""

from __future__ import annotations

import hashlib
import io
import tarfile
from pathlib import Path
from typing import NamedTuple

from stoke_like.installers import package_index
from stoke_like.installers.pip_runner import InstallError

VERSION = "0.28.1"
FILENAME = f"horovod-{VERSION}.tar.gz"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"


class Patch(NamedTuple):
    """Replaces text that occurs exactly once in a file."""

    path: str
    old: str
    new: str


_COMMON_PATCHES = (
    # torch's headers need C++20. Raising only one of the two gives duplicate Gloo symbols.
    Patch("CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"),
    Patch(
        "horovod/torch/CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"
    ),
    # -O3 with debug information makes the build slow and the wheel large. Horovod's own
    # -ftree-vectorize stays, so the reduction loops are still vectorized.
    Patch(
        "CMakeLists.txt",
        'string(REPLACE "-O2" "-O3" CMAKE_CXX_FLAGS_RELWITHDEBINFO '
        '"${CMAKE_CXX_FLAGS_RELWITHDEBINFO}")',
        'set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O1 -DNDEBUG")',
    ),
    # Gloo uses uint8_t without <cstdint>, which newer standard libraries no longer pull in.
    Patch("CMakeLists.txt", "-Wall -ftree-vectorize", "-Wall -ftree-vectorize -include cstdint"),
    # CMake 4 refuses projects that ask for a version below 3.5.
    Patch("third_party/gloo/CMakeLists.txt", "VERSION 2.8.12", "VERSION 3.5"),
)
_CPU_PATCHES = (
    # Horovod turns CUDA on whenever it sees a toolkit, even on a machine with no GPU.
    Patch("CMakeLists.txt", "enable_language(CUDA)", "# CUDA is off in a CPU build."),
    Patch(
        "cmake/Modules/FindPytorch.cmake",
        'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
        "set(Pytorch_CUDA FALSE)",
    ),
)
_CUDA_PATCHES = (
    # The kernels include no torch header, so C++17, which current toolkits expect, is enough.
    Patch(
        "horovod/common/ops/cuda/CMakeLists.txt",
        "set(CMAKE_CUDA_STANDARD 11)",
        "set(CMAKE_CUDA_STANDARD 17)",
    ),
    Patch("CMakeLists.txt", "${CMAKE_CUDA_FLAGS} -std=c++11", "${CMAKE_CUDA_FLAGS} -std=c++17"),
)


def patches(*, cuda: bool) -> tuple[Patch, ...]:
    """Return the patches of a CPU or a CUDA build."""
    return _COMMON_PATCHES + (_CUDA_PATCHES if cuda else _CPU_PATCHES)


def download() -> bytes:
    """Return the source package from pip's indexes, with its hash checked."""
    return package_index.fetch("horovod", FILENAME, SHA256, package_index.pip_settings())


def read_local(path: Path) -> bytes:
    """Return a local copy of the source package, with its hash checked."""
    way_out = f"Pass an unchanged {FILENAME}, or leave out --source to download it."
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InstallError(f"Cannot read {path}: {error.strerror}. {way_out}") from error
    found = hashlib.sha256(content).hexdigest()
    if found != SHA256:
        raise InstallError(f"{path} has sha256 {found}, expected {SHA256}. {way_out}")
    return content


def unpack(archive: bytes, directory: Path, *, cuda: bool) -> Path:
    """Unpack a checked source package in ``directory``, patch it, and return its root."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(directory)
    root = directory / f"horovod-{VERSION}"
    for patch in patches(cuda=cuda):
        file = root / patch.path
        text = file.read_text(encoding="utf-8")
        if (count := text.count(patch.old)) != 1:
            raise InstallError(
                f"Cannot patch {patch.path}: {patch.old!r} occurs {count} times, expected once."
            )
        file.write_text(text.replace(patch.old, patch.new), encoding="utf-8")
    return root
