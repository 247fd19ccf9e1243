"""The environment variables that the launcher gives its ranks, beside torchrun's."""

import os
import sys

from stoke_like.runtime.host import usable_cores
from stoke_like.runtime.network import LOOPBACK_INTERFACE

_CONFIG_VARIABLES = ("STOKE_CONFIG", "ACCELERATE_CONFIG_FILE", "ACCELERATE_CONFIG")


def rank_environment(
    count: int,
    *,
    backend: str | None = None,
    precision: str | None = None,
    gpu: bool = False,
    config: str | os.PathLike[str] | None = None,
    tensor_parallel: int | None = None,
    context_parallel: int | None = None,
    one_host: bool = True,
) -> dict[str, str]:
    """Return the variables for `count` ranks on this host.

    They carry the launcher's flags to each `Stoke`. They also choose the number of threads and
    Gloo's interface, unless the user has.
    """
    path = None if config is None else _absolute(config)
    flags = {"BACKEND": backend, "PRECISION": precision, "GPU": gpu and "1", "CONFIG": path}
    sizes = {"TENSOR_PARALLEL": tensor_parallel, "CONTEXT_PARALLEL": context_parallel}
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // count))}
    if one_host:
        # Gloo otherwise listens on whichever address the host's name resolves to.
        defaults["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    return {f"STOKE_{name}": str(value) for name, value in (flags | sizes).items() if value} | {
        name: value for name, value in defaults.items() if name not in os.environ
    }


def find_config_file(flag: str | None) -> str | None:
    """Return the file of `--config`, or else one that a variable names, which is announced."""
    if flag is not None:
        return _absolute(flag)
    for name in _CONFIG_VARIABLES:
        if path := os.environ.get(name):
            print(f"stoke-like: using the config file {path}, from {name}", file=sys.stderr)
            return _absolute(path)
    return None


def _absolute(path: str | os.PathLike[str]) -> str:
    """Make a path absolute, since a script may change its directory before it makes a Stoke."""
    return os.path.abspath(os.path.expanduser(path))
