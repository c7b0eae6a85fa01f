"""A sandbox's file system, as a list of steps. Plain data, so that it can cross to the sandbox."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """At one target, steps are taken in this order."""

    SHOW = "show"  # the host's `source`, with the rights that any user has
    LEND = "lend"  # the same, with its owner's rights
    SCRATCH = "scratch"  # an empty folder, in memory
    LINK = "link"  # a symbolic link to `source`
    PIN = "pin"  # can't be renamed or removed
    PROTECT = "protect"  # read-only, and pinned
    OMIT = "omit"  # a read-only folder, without `names`
    KEEP = "keep"  # a read-only folder, with only `names`
    HIDE = "hide"  # empty; the sandbox ends if the host replaces it
    BLOCK = "block"  # a socket of the host's, which may come and go
    FORBID = "forbid"  # a file that is removed if it appears


class Step(NamedTuple):
    kind: Kind
    target: str
    source: str = ""
    writable: bool = False
    names: tuple[str, ...] = ()
