"""`PATH#FIELD`, in which the path may hold names that a chain's issuer assigned."""

import re

from policies.model import NAME_PATTERN
from tokenizer.context import Holder
from tokenizer.secret import unavailable

_BLANK = re.compile(r"\{(agent\.name|agent\.path|issuer)\}")


def split(locator: str) -> tuple[str, str]:
    """The path, and the field if one is named. Raises `ValueError`."""
    path, mark, field = locator.partition("#")
    path = path.strip("/")
    if not path or (not field and (mark or "/" not in path)):
        raise ValueError("write a Vault source with its field, like vault:secret/github#token")
    # hvac collapses dot segments, so the path that was reviewed would not be the path read.
    if {"", ".", ".."} & set(path.split("/")) or re.search(r"[%?\\]", path):
        raise ValueError("a Vault path may hold no empty, . or .. segment, and no %, ? or \\")
    if re.search(r"[{}]", _BLANK.sub("", path) + field):
        raise ValueError("only {agent.name}, {agent.path} and {issuer} are filled in, in the path")
    if has_blanks(path.partition("/")[0]):
        raise ValueError("start the path with a fixed mount, like secret/agents/{agent.path}")
    return path, field


def has_blanks(path: str) -> bool:
    return _BLANK.search(path) is not None


def fill(path: str, holder: Holder | None) -> str:
    """Never from `holder.path`: whoever holds a link can give its child any name."""
    if not has_blanks(path):
        return path
    names = holder.assigned.split("/") if holder else []
    # A name starts with a letter or a digit and holds no slash, so it can't leave the prefix.
    if not holder or not all(re.fullmatch(NAME_PATTERN, n) for n in (*names, holder.issuer)):
        raise unavailable("its path needs a name that an issuer assigned")
    values = {"agent.name": names[-1], "agent.path": holder.assigned, "issuer": holder.issuer}
    return _BLANK.sub(lambda blank: values[blank[1]], path)
