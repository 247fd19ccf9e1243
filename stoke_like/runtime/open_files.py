"""The limit on a process's open files, which the sockets of a large run would exceed."""

import os

from stoke_like.errors import StokeError

# What a process opens besides, whatever the number of ranks: a checkpoint's files, pipes, logs.
_BESIDES = 32
# Libraries make process groups of their own, each with a socket for every rank.
_HEADROOM = 8


def allow_sockets(count: int, perhaps: int = 0) -> None:
    """Make sure that this process may open `count` more sockets, or raise `StokeError`.

    The soft limit is raised, with room to spare for these or for `perhaps` so many, as far as the
    hard limit allows. It is often 1,024 only for the sake of `select`. It is never lowered.
    """
    if not (count or perhaps) or os.name != "posix":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    in_use = _count_open(soft)
    needed = in_use + count + _BESIDES
    wanted = in_use + _HEADROOM * (max(count, perhaps) + _BESIDES)
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
        except (ValueError, OSError):
            # A sandbox may forbid it, and macOS has a limit of its own below the hard one.
            pass
    if soft < needed:
        raise StokeError(
            f"With this many ranks, a process needs at least {needed} open files, and this one may "
            f"have only {soft}. Raise the hard limit, which `ulimit -Hn` shows: with `nofile` in "
            f"/etc/security/limits.conf, systemd's LimitNOFILE, or Docker's --ulimit nofile."
        )


def _count_open(limit: int) -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except FileNotFoundError:
        return 0
    except OSError:
        # There is no room even for the listing.
        return limit
