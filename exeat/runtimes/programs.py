"""Finds the programs that runtimes drive, and vets what they make a sandbox from."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from exeat.links import route, within
from policies.errors import ExeatError

# Not the user's PATH: it may lead into a folder where a sandbox has left a program of its own.
TRUSTED_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/bin:/run/current-system/sw/bin"


def installed(name: str) -> str | None:
    return shutil.which(name, path=TRUSTED_PATH)


def require(name: str, package: str) -> str:
    if path := installed(name):
        return path
    hint = f"install the package {package}, or put {name} in /usr/local/bin"
    raise ExeatError(f"{name} is not installed", hint)


def require_out_of_reach(what: str, path: Path, writable: Iterable[Path]) -> None:
    """Or one sandbox could choose what a later one runs, or link to the host's own files."""
    steps = route(path)
    for folder in writable:
        if within(folder, steps[-1]) or any(within(step.parent, folder) for step in steps):
            raise ExeatError(
                f"{what} {path} overlaps {folder}, where a sandbox could write",
                "keep it in a folder that no sandbox has been able to write",
            )
