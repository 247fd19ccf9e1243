"""How much memory a rank has, and how much of that an estimate may fill."""

import contextlib
import math
import os
from pathlib import Path

import attrs
import torch

from stoke_like.memory.candidate import Estimate

#: An estimate is within a tenth of the true peak. CUDA's allocator also leaves gaps.
_MARGINS = {"cpu": 1.1, "cuda": 1.2}
#: For an estimate that is not loose. A larger one would only rule out faster set-ups that fit.
_TIGHT_MARGIN = 1.03
#: What tensors may take of a host's memory. Python, the libraries and the system need the rest.
_HOST_SHARE = 0.9
#: What CUDA's context, NCCL and the kernels' workspaces take outside torch's tensors. A small
#: limit is a share of a device, and so is charged only a part of it.
_CUDA_RESERVE, _MOST_RESERVED = 2**30, 0.1


@attrs.frozen
class Limit:
    """The bytes that a rank has on a kind of device."""

    size: int
    device: str

    def admits(self, estimate: Estimate) -> bool:
        """Whether an estimated peak fits, with the margin for its error."""
        return self.needed_for(estimate) <= self.size

    def needed_for(self, estimate: Estimate) -> int:
        """The smallest limit that admits this estimate."""
        tensors = estimate.peak * (_MARGINS[self.device] if estimate.is_loose else _TIGHT_MARGIN)
        if self.device == "cuda":
            tensors = min(tensors + _CUDA_RESERVE, tensors / (1 - _MOST_RESERVED))
        return math.ceil(tensors)


def device_memory(device: torch.device, local_ranks: int) -> int:
    """All of a GPU's memory, or one rank's share of most of the host's."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(_HOST_SHARE * host_memory()) // local_ranks


def host_memory(
    groups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The host's memory, or the tightest limit of this process's cgroup and those above it."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 has a tree for each controller, and version 2 one for all.
        tree, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or a limit of "max"
                sizes.append(int((groups / tree / group / name).read_text()))
    return min(sizes)
