"""Run pip in this interpreter, and the error that every installer raises."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping


class InstallError(RuntimeError):
    """An installation cannot go on. The message says why, and the way out."""


def pip_command(*arguments: str) -> list[str]:
    """Return the command line that runs this interpreter's pip."""
    if importlib.util.find_spec("pip") is None:
        raise InstallError(
            f"This environment has no pip. Add it with `{sys.executable} -m ensurepip`."
        )
    return [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]


def run_pip(*arguments: str, env: Mapping[str, str] | None = None) -> str:
    """Run pip with ``env`` added to the environment, and return its standard output."""
    result = subprocess.run(
        pip_command(*arguments),
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        raise InstallError(
            f"`pip {' '.join(arguments)}` failed:\n{last_lines(result.stdout + result.stderr)}"
        )
    return result.stdout


def install_missing(names: Iterable[str]) -> None:
    """Install those of the named distributions that are absent, and leave the others alone."""
    missing = [name for name in names if not _is_installed(name)]
    if missing:
        run_pip("install", *missing)


def last_lines(text: str, count: int = 15) -> str:
    """Return the end of a program's output, indented for an error message."""
    return "\n".join(f"    {line}" for line in text.strip().splitlines()[-count:])


def _is_installed(name: str) -> bool:
    try:
        importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True
