"""Finds the programs that runtimes drive."""

import shutil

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
